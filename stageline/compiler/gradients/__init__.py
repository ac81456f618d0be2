"""Gradients, a family of operators to a module. Importing a module adds its rows to the tables."""

from stageline.compiler.gradients import (  # noqa: F401
    algebra,
    attention,
    elementwise,
    indexing,
    normalization,
    recurrent,
    reductions,
    resampling,
    shapes,
    windows,
)
from stageline.compiler.gradients.tables import DECOMPOSITIONS, GRADIENTS, Unsupported

__all__ = ["DECOMPOSITIONS", "GRADIENTS", "Unsupported"]
