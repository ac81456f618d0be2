"""What can be said of an operator. Each table has a decorator that adds a row.

A rule takes the node's inputs by position and its attributes by name. Some take the results first, as `y`.
"""

import numpy as np

from stageline.ir.graph import Shape
from stageline.ops.rules import Rules

Types = list[tuple[np.dtype, Shape]]

# `rule(*inputs)` checks the inputs of one of our own operators, and gives its outputs' types.
# ONNX's schemas do that for the standard operators.
signature = SIGNATURES = Rules()

# `rule(y, *inputs)` computes the outputs from more basic operators, or gives None to decline.
# It is applied before anything else, so an operator that always simplifies needs no gradient and no kernel.
simplification = SIMPLIFY = Rules()

# `rule(*inputs)` computes the outputs from simpler standard operators. The node stays whole until it is lowered.
# A backend that has no kernel for it runs the definition, and files carry those of our own operators as functions.
definition = DEFINITIONS = Rules()

# `rule(dy, y, *inputs)` gives the gradient of each input. With several outputs, `dy` and `y` are tuples.
# It may leave out trailing inputs, give None for zero, and ignore broadcasting.
# What it reads of `y` and the inputs is what the forward pass saves.
gradient = GRADIENTS = Rules()

# `rule(y, *inputs)` computes the outputs from operators that have gradients, and reads only the type of `y`.
# It serves the backward pass: the forward pass runs the operator whole, as inference does.
decomposition = DECOMPOSITIONS = Rules()

# `rule(node, *inputs)` lists the axes that the node maps or reduces, as `axes.py` describes.
axes_of = AXES = Rules()

# `rule(node)` counts the multiply-adds of the matrix products within the node.
multiply_adds_of = MULTIPLY_ADDS = Rules()

# How many simple operations take as long as one element of the result. The default is 1.
OPERATIONS: dict[str, int] = {}

# What users have registered.
CUSTOM_OPERATORS, CUSTOM_GRADIENTS = Rules(), Rules()


class Unsupported(Exception):
    """A case that a rule does not cover. The message follows the word "where" in the list of such nodes."""
