"""Gradients, a family of operators to a module. Importing a module adds its rows to the tables."""

from stageline.compiler.gradients import (  # noqa: F401
    algebra,
    attention,
    custom,
    elementwise,
    indexing,
    normalization,
    recurrent,
    reductions,
    regions,
    resampling,
    shapes,
    signals,
    windows,
)
from stageline.compiler.gradients.tables import DECOMPOSITIONS, GRADIENTS, Unsupported

__all__ = ["DECOMPOSITIONS", "GRADIENTS", "Unsupported"]
