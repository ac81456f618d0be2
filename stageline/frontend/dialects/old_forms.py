"""The forms of operators that ONNX's version converter cannot bring up to date.

They are hidden from it in a domain of their own, and read at import by the rules here.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import onnx

from stageline.frontend.dialects.microsoft import FUSED
from stageline.frontend.dialects.usual_forms import with_hidden_size
from stageline.ir import protos
from stageline.ir.errors import Error
from stageline.ops.rules import Rules
from stageline.ops.tensor import Tensor

DOMAIN = "stageline.old"
OLD_SCAN = f"{DOMAIN}.Scan"  # which the importer unrolls
_BROADCASTING = ("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Greater", "Less")

OLD_FORMS = Rules()
_REPLACED_IN = {"Scan": 9}
_NEVER = 2**31


def before(opset: int, op: str) -> Callable[[Any], Any]:
    _REPLACED_IN[op] = opset
    return OLD_FORMS(f"{DOMAIN}.{op}")


def hide_old_forms(model: onnx.ModelProto, opset: int) -> None:
    model.opset_import.add(domain=DOMAIN, version=1)
    for node in protos.all_nodes(model.graph.node):
        usual = node.op_type == "BatchNormalization" and all(x.i for x in node.attribute if x.name == "spatial")
        if opset < _REPLACED_IN.get(protos.full_name(node), 0) and not usual:
            node.domain = DOMAIN


def set_aside_outputs(graph: onnx.GraphProto, opset: int) -> dict[str, list[str]]:
    """The converter refuses a mask of Dropout and the statistics of batch norm. Returns them, by first output.

    Until they are restored, each is a copy of an input that has its type.
    """
    limits = {"Dropout": 10, "BatchNormalization": 14}
    taken: dict[str, list[str]] = {}
    for position, node in reversed(list(enumerate(graph.node))):
        for body in protos.subgraphs(node):
            taken |= set_aside_outputs(body, opset)
        if opset < limits.get(protos.full_name(node), 0) and any(node.output[1:]):
            taken[node.output[0]] = node.output[1:]
            for name in filter(None, node.output[1:]):
                graph.node.insert(position + 1, onnx.helper.make_node("Identity", node.input[-1:], [name]))
            del node.output[1:]
    return taken


def restore_outputs(graph: onnx.GraphProto, taken: Mapping[str, list[str]]) -> None:
    """Such a mask had the data's type, and such a batch norm was in training mode."""
    read = {value.name for value in graph.output}.union(*map(protos.names_read, graph.node))
    stand_ins = {name for names in taken.values() for name in names if name}
    for position, node in reversed(list(enumerate(graph.node))):
        for body in protos.subgraphs(node):
            restore_outputs(body, taken)
        first, *others = taken.get(node.output[0]) or [""]
        if node.op_type == "Identity" and node.output[0] in stand_ins:
            del graph.node[position]
        elif node.op_type == "Dropout" and first in read:
            node.output.append(f"{first}/bool")
            graph.node.insert(position + 1, onnx.helper.make_node("CastLike", node.output[::-1], [first]))
        elif node.op_type == "BatchNormalization" and node.output[0] in taken:
            if saved := read.intersection(others[1:]):
                raise Error(f"The model reads {saved.pop()!r}, a saved statistic whose meaning ONNX never fixed.")
            node.output.extend([first, *others, ""][:2])
            node.attribute.append(onnx.helper.make_attribute("training_mode", 1))


def _broadcast_from_axis(op: str, a: Tensor, b: Tensor, *, broadcast: int = 0, axis: int | None = None) -> Tensor:
    trailing = a.ndim - axis % a.ndim - b.ndim if broadcast and axis is not None else 0
    return a.builder.call(op, a, b.reshape(*b.shape, *[1] * trailing) if trailing > 0 else b)


for _op in _BROADCASTING:
    before(7, _op)(partial(_broadcast_from_axis, _op))


@before(9, "BatchNormalization")
def norm_by_element(x: Tensor, *parameters: Tensor, training_mode: int = 0, **attrs: Any) -> list[Tensor]:
    """With `spatial` off, each element of a sample had statistics of its own."""
    how = {name: attrs.get(name) for name in ("epsilon", "momentum")} | {"training_mode": training_mode}
    flat = x.op.Flatten(x), *(each.reshape(-1) for each in parameters)
    y, *statistics = x.builder.emit("BatchNormalization", flat, how, count=3 if training_mode else 1)
    return [y.reshape(x.shape), *(each.reshape(parameters[2].shape) for each in statistics)]


@before(11, "Clip")
def clip(x: Tensor, **limits: float) -> Tensor:
    return x.op.Clip(x, limits.get("min"), limits.get("max"))


@before(11, "Pad")
def pad(x: Tensor, *, pads: tuple[int, ...], mode: str = "constant", value: float = 0.0) -> Tensor:
    return x.op.Pad(x, pads, value, mode=mode)


def _over_the_rest(op: str, x: Tensor, *, axis: int = 1) -> Tensor:
    """It took all axes from `axis` on as one."""
    if axis % x.ndim == x.ndim - 1:
        return x.builder.call(op, x, axis=-1)
    return x.builder.call(op, x.op.Flatten(x, axis=axis), axis=-1).reshape(x.shape)


for _op in ("Softmax", "LogSoftmax", "Hardmax"):
    before(13, _op)(partial(_over_the_rest, _op))


def _recurrent(op: str, x: Tensor, *rest: Any, output_sequence: int = 0, **attrs: Any) -> Any:
    return with_hidden_size(op, x, *rest, **attrs) or x.builder.call(op, x, *rest, outputs=2 + (op == "LSTM"), **attrs)


for _op in ("RNN", "GRU", "LSTM"):
    before(7, _op)(partial(_recurrent, _op))

before(7, "Gemm")(lambda a, *rest, broadcast=0, **attrs: a.op.Gemm(a, *rest, **attrs))
before(7, "PRelu")(lambda x, slope: x.op.PRelu(x, slope.reshape(-1, *[1] * (x.ndim - 2)) if slope.ndim == 1 else slope))
before(_NEVER, "Scatter")(
    lambda x, places, new, axis=0: x.op.ScatterElements(x, places.astype("int64"), new, axis=axis)
)


@before(_NEVER, "Upsample")
@before(11, "Resize")
def resize(x: Tensor, given: Any = None, *, mode: str = "nearest", scales: Any = None, **sizes: float) -> Tensor:
    scales = scales or (1, 1, sizes.get("height_scale"), sizes.get("width_scale"))
    factors = np.array(scales, np.float32) if given is None else given
    how = {"mode": mode.removeprefix("bi"), "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return x.op.Resize(x, None, factors, **how)


@before(21, "GroupNormalization")
def group_norm(x: Tensor, gain: Tensor, shift: Tensor, *, num_groups: int, **attrs: Any) -> Tensor:
    """It had a gain and a shift for each group, where now there is one for each channel."""
    groups = np.arange(x.shape[1]) * num_groups // x.shape[1]
    return x.op.GroupNormalization(x, gain[groups], shift[groups], num_groups=num_groups, **attrs)


# These were not standard, or not yet, when ONNX Runtime came to run them.
before(_NEVER, "SimplifiedLayerNormalization")(FUSED["SimplifiedLayerNormalization"])
before(17, "LayerNormalization")(lambda x, *rest, **attrs: x.op.LayerNormalization(x, *rest, outputs=3, **attrs))
before(10, "ThresholdedRelu")(lambda x, **attrs: x.op.ThresholdedRelu(x, **attrs))
before(_NEVER, "Affine")(lambda x, alpha=1.0, beta=0.0: x * alpha + beta)
before(_NEVER, "Scale")(lambda x, scale=1.0: x * scale)
before(_NEVER, "ScaledTanh")(lambda x, alpha, beta: alpha * x.op.Tanh(beta * x))
before(_NEVER, "ParametricSoftplus")(lambda x, alpha, beta: alpha * x.op.Softplus(beta * x))
before(_NEVER, "ImageScaler")(lambda x, scale=1.0, bias=(0.0,): x * scale + np.reshape(bias, (-1, 1, 1)))
before(_NEVER, "DynamicSlice")(lambda x, *bounds: x.op.Slice(x, *bounds))
