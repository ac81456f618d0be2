"""The two ways to give an operator a gradient.

A gradient rule is its formula: `rule(dy, y, *inputs, **attributes)` gives the gradient of each input. For an operator
with several outputs, `dy` and `y` are tuples. A rule may leave out trailing inputs, give None for zero, and ignore
broadcasting. What it reads of `y` and the inputs is what the forward pass saves.

A decomposition, `rule(y, *inputs, **attributes)`, computes the outputs from operators that have gradients, and reads
only the type of `y`. It serves the backward pass alone: the forward pass runs the operator whole, as inference does.
"""

from typing import Any

from stageline.builder.rules import Rules
from stageline.builder.tensor import Tensor

gradient = GRADIENTS = Rules()
decomposition = DECOMPOSITIONS = Rules()


class Unsupported(Exception):
    """A case that a rule does not cover. The message follows the word "where" in the list of such nodes."""


def known(x: Tensor) -> list[Any]:
    """The numbers in a tensor that a rule needs while compiling."""
    if x.value.const is None:
        raise Unsupported(f"{x.name!r} is not a constant")
    return x.value.const.reshape(-1).tolist()
