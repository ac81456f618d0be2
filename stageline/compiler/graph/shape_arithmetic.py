"""Folding a model's own arithmetic on shapes, when some of the numbers are sizes that are open.

Such a constant is an array of objects, so NumPy does the arithmetic with each `Size` as it would with an int.
What is not folded runs on the device, which is given the constant anew for each size.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from stageline.ir.dtypes import is_float
from stageline.ir.graph import Node
from stageline.ir.slices import slice_ranges


def _is_equal(a: Any, b: Any) -> bool:
    """In the example, with a guard. A size's own `==` would only say whether that is always so."""
    return not a - b


def _truncated_quotient(a: Any, b: Any) -> Any:
    return a // b if (a >= 0) == (b >= 0) else -(abs(a) // abs(b))


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul},
    "Neg": operator.neg,
    "Abs": abs,
    **{"Div": _truncated_quotient, "Mod": operator.mod, "Max": lambda *x: max(x), "Min": lambda *x: min(x)},
    **{"Less": operator.lt, "LessOrEqual": operator.le, "Greater": operator.gt, "GreaterOrEqual": operator.ge},
    "Equal": _is_equal,
}
_RESHAPES = ("Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten")


def folded_sizes(node: Node) -> np.ndarray | None:
    """The result of a node whose inputs are all constants, and whose result has a fixed shape."""
    x, *others = (np.asarray(value.const) for value in node.operands)
    y, attrs = node.output, node.attrs
    if node.op in _RESHAPES:
        return x.reshape(y.shape)
    if node.op in ("Cast", "CastLike"):  # to a type that holds any size as it is
        return x if y.dtype.name in ("int32", "int64", "float32", "float64") else None
    if node.op == "Where":
        return np.where(x, *(each.astype(object) for each in others))
    if node.op == "Concat":
        return np.concatenate([each.astype(object) for each in (x, *others)], attrs["axis"])
    if node.op == "Gather":
        return np.asarray(np.take(x, others[0], attrs.get("axis", 0))) if not node.operands[1].holds_sizes else None
    if node.op == "Slice":
        for axis, taken in slice_ranges(x.shape, node.inputs[1:]).items():
            if not isinstance(taken.start, int):
                return None
            x = np.take(x, np.array(taken.positions(), int), axis)
        return x
    if node.op == "Expand":
        return np.broadcast_to(x, y.shape)
    if node.op == "Transpose":
        return x.transpose(attrs.get("perm"))
    if is_float(node.operands[0].dtype) or attrs.get("fmod"):
        return None
    if node.op in ("ReduceProd", "ReduceSum") and y.size == 1:
        return np.reshape(functools.reduce(operator.mul if node.op == "ReduceProd" else operator.add, x.flat), y.shape)
    if node.op in _ELEMENTWISE:
        return np.asarray(np.frompyfunc(_ELEMENTWISE[node.op], 1 + len(others), 1)(x, *others), object)
    return None
