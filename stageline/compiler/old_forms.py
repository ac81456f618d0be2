"""The forms of operators that ONNX's version converter cannot bring up to date.

They are hidden from it in a domain of their own, and read at import by the rules here.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx

from stageline.builder.definitions import Rules
from stageline.builder.tensor import Tensor
from stageline.compiler.microsoft import FUSED
from stageline.ir import protos

_DOMAIN = "stageline.old"
_BROADCASTING = ("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Greater", "Less")

OLD_FORMS = Rules()
_REPLACED_IN: dict[str, int] = {}


def before(opset: int, op: str) -> Callable[[Any], Any]:
    _REPLACED_IN[op] = opset
    return OLD_FORMS(f"{_DOMAIN}.{op}")


def hide_old_forms(model: onnx.ModelProto, opset: int) -> None:
    model.opset_import.add(domain=_DOMAIN, version=1)
    for node in protos.all_nodes(model.graph.node):
        if opset < _REPLACED_IN.get(protos.full_name(node), 0):
            node.domain = _DOMAIN


def _broadcast_from_axis(op: str, a: Tensor, b: Tensor, *, broadcast: int = 0, axis: int | None = None) -> Tensor:
    trailing = a.ndim - axis % a.ndim - b.ndim if broadcast and axis is not None else 0
    return a.builder.call(op, a, b.reshape(*b.shape, *[1] * trailing) if trailing > 0 else b)


for _op in _BROADCASTING:
    before(7, _op)(partial(_broadcast_from_axis, _op))


@before(11, "Clip")
def clip(x: Tensor, **limits: float) -> Tensor:
    return x.op.Clip(x, limits.get("min"), limits.get("max"))


@before(11, "Pad")
def pad(x: Tensor, *, pads: tuple[int, ...], mode: str = "constant", value: float = 0.0) -> Tensor:
    return x.op.Pad(x, pads, value, mode=mode)


@before(21, "GroupNormalization")
def group_norm(x: Tensor, gain: Tensor, shift: Tensor, *, num_groups: int, **attrs: Any) -> Tensor:
    """It had a gain and a shift for each group, where now there is one for each channel."""
    groups = np.arange(x.shape[1]) * num_groups // x.shape[1]
    return x.op.GroupNormalization(x, gain[groups], shift[groups], num_groups=num_groups, **attrs)


before(2**31, "SimplifiedLayerNormalization")(FUSED["SimplifiedLayerNormalization"])  # it never was standard
