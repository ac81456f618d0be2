"""An If whose condition comes from the data, as both its branches and a choice between them, which has a gradient."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx

from stageline.ir.dtypes import is_float
from stageline.ir.errors import Error
from stageline.ir.operators import DETACH
from stageline.ops.tensor import Tensor

# Takes a branch, its number, and stand-ins for what it captures, and gives its results.
Inline = Callable[[onnx.GraphProto, int, Mapping[str, Any]], list[Any]]


def both_branches(
    inline: Inline, condition: Tensor, branches: Sequence[onnx.GraphProto], captured: Mapping[str, Any]
) -> list[Tensor] | None:
    """None unless both branches give tensors of the same fixed shapes."""
    op, condition = condition.op, condition.reshape([])

    def gated(x: Any, taken: Tensor) -> Any:
        """The branch that is not taken may have NaN for a gradient, which even a factor of 0 would let through."""
        varies = isinstance(x, Tensor) and is_float(x.dtype) and x.value.const is None
        return op.Where(taken, x, x.builder.call(DETACH, x)) if varies else x

    try:
        first, second = (
            inline(branch, number, {name: gated(x, taken) for name, x in captured.items()})
            for number, (branch, taken) in enumerate(zip(branches, (condition, ~condition), strict=True))
        )
    except Error:  # a branch may be valid only at the shapes at which it is taken
        return None
    pairs = list(zip(first, second, strict=True))
    if not all(isinstance(x, Tensor) and not x.value.opaque for x in (*first, *second)):
        return None
    return [op.Where(condition, a, b) for a, b in pairs] if all(a.shape == b.shape for a, b in pairs) else None
