"""A home for each operator: its signature, definition, gradient, axes and cost, a family of operators to a file.

`tables.py` says what each of those is. Importing a family adds its rows to the tables.
"""

from stageline.ops import (  # noqa: F401
    algebra,
    attention,
    convolution,
    elementwise,
    indexing,
    losses,
    markers,
    normalization,
    quantised,
    random,
    recurrent,
    reductions,
    regions,
    resampling,
    shapes,
    signals,
    standard_attention,
    windows,
    winograd,
)
