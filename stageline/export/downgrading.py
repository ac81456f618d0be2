"""Saying a node in an older opset. ONNX's own converter goes down for few operators."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from stageline.builder.emitter import Emitter
from stageline.builder.inference import infer
from stageline.compiler.importing.functions import function_body
from stageline.ir import protos
from stageline.ir.errors import MISFITS, Error
from stageline.ir.graph import Graph, Node, Place, Value
from stageline.ops.rules import Rules
from stageline.ops.tables import DEFINITIONS, SIGNATURES
from stageline.ops.tensor import Tensor

_OLDEST = 7  # before it, even an addition broadcast in another way
# Until these opsets the same inputs and attributes meant something else.
_CHANGED = {"Resize": 11, "RoiAlign": 16, "DFT": 20, "GridSample": 20, "GroupNormalization": 21}
_RENAMED = {"K": "k", "constant_value": "value"}  # inputs, and the attributes that they were

_REWRITES = Rules()
_NEEDED_BEFORE: dict[str, int] = {}


def before(opset: int, *ops: str) -> Callable[[Any], Any]:
    """Adds a rule for older opsets. It is written in the new one, and gives None to decline."""
    _NEEDED_BEFORE.update(dict.fromkeys(ops, opset))
    return _REWRITES(*ops)


class Downgrader(Emitter):
    """Takes nodes of `opset`, and makes nodes of `target`. What that cannot say is an Error."""

    def __init__(self, opset: int, target: int, names: Iterable[str]) -> None:
        super().__init__(Graph(opset, names=dict.fromkeys(names, 0)))
        self.target = target
        self.constants: dict[str, np.ndarray] = {}  # that the new nodes read

    def downgraded(self, node: onnx.NodeProto, values: Mapping[str, Value]) -> list[onnx.NodeProto]:
        """`values` has the type of each input, and the content of those that are constants."""
        if all(map(self._is_unchanged, protos.all_nodes([node]))):
            return [node]
        self.graph.nodes = []
        try:
            if self.target < _OLDEST or any(protos.subgraphs(node)):
                raise Error("no rule covers it.")
            with self.at(Place(), node.name or node.output[0]):
                results = self._apply(node, [self.tensor(values[name]) if name else None for name in node.input])
                for name, result in zip(node.output, results, strict=True):
                    own = result.value.producer in self.graph.nodes
                    (result if own else self.op.Identity(result)).value.name = name or result.name
        except (Error, *MISFITS) as error:
            raise Error(f"{protos.full_name(node)} ({node.name or node.output[0]})") from error
        operands = (value for each in self.graph.nodes for value in each.operands)
        self.constants |= {value.name: value.const for value in operands if value.const is not None}
        made = [protos.node_proto(each, self.target, lambda value: value.name) for each in self.graph.nodes]
        for each in made:
            each.name = each.output[0]
        return made

    def _is_unchanged(self, node: onnx.NodeProto) -> bool:
        if "." in (op := protos.full_name(node)):
            return op not in SIGNATURES
        return onnx.defs.get_schema(op, self.graph.opset).since_version <= self.target

    def _apply(self, node: onnx.NodeProto, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        attrs = {x.name: protos.attribute_value(x) for x in node.attribute}
        if node.op_type == "Constant":
            return [self.constant(*attrs.values())]
        return self.emit(protos.full_name(node), inputs, attrs, count=len(node.output))

    def _append(self, node: Node) -> Sequence[Value]:
        inputs, results = [self.tensor(value) if value else None for value in node.inputs], None
        if node.op in SIGNATURES:
            results = DEFINITIONS[node.op](*inputs, **node.attrs)
        elif self.target < _NEEDED_BEFORE.get(node.op, 0):
            results = _REWRITES[node.op](*inputs, **node.attrs)
        if results is None and (not onnx.defs.has(node.op, self.target) or self.target < _CHANGED.get(node.op, 0)):
            results = self._inline(node, inputs)
        if results is not None:
            return [x.value for x in ([results] if isinstance(results, Tensor) else results)][: len(node.outputs)]
        if self.target < 8 and node.op in ("Max", "Min", "Mean") and len({x.shape for x in node.operands}) > 1:
            raise Error("it does not broadcast.")
        respell(node, self.graph.opset, self.target)
        infer(node, len(node.outputs), self.target)  # ONNX checks the inputs, the attributes and the types
        return super()._append(node)

    def _inline(self, node: Node, inputs: list[Tensor | None]) -> list[Tensor]:
        """ONNX defines many newer operators by older ones."""
        schema: Any = onnx.defs.get_schema(node.op, self.graph.opset)
        if not schema.has_function and not schema.has_context_dependent_function:
            raise Error("ONNX does not define it by other operators.")
        body = function_body(protos.node_proto(node, self.graph.opset, lambda x: x.name), inputs, self.graph.opset)
        tensors = dict(zip((x.name for x in body.input), (x for x in inputs if x is not None), strict=True))
        for inner in body.node:
            tensors |= zip(inner.output, self._apply(inner, list(map(tensors.get, inner.input))), strict=True)
        return [tensors[output.name] for output in body.output]


def respell(node: Node, opset: int, target: int) -> None:
    """Inputs that used to be attributes become so again, and attributes that are newer must have their defaults."""
    new: Any = onnx.defs.get_schema(node.op, opset)
    old: Any = onnx.defs.get_schema(node.op, target)
    for name, attribute in new.attributes.items():
        default = protos.attribute_value(attribute.default_value) if attribute.default_value.name else None
        if name not in old.attributes:
            if node.attrs.pop(name, default) != default:
                raise Error(f"it has no attribute {name}.")
        elif default is not None and attribute.default_value != old.attributes[name].default_value:
            node.attrs.setdefault(name, default)
    inputs = list(node.inputs)
    for position, (formal, value) in enumerate(zip(new.inputs, node.inputs, strict=False)):
        name = _RENAMED.get(formal.name, formal.name)
        if name in old.attributes and value is not None and value.const is not None:
            listed = old.attributes[name].type.name.endswith("S")
            node.attrs[name] = tuple(value.const.reshape(-1).tolist()) if listed else value.const.item()
            inputs[position] = None
    while inputs and inputs[-1] is None:
        inputs.pop()
    node.inputs = tuple(inputs)
    if target < 11:  # axes were not yet counted from the end
        rank = len((node.outputs if node.op == "Unsqueeze" else node.operands)[0].shape)
        for name in {"axis", "axes"} & node.attrs.keys():
            axes = [axis + rank if axis < 0 else axis for axis in np.ravel(node.attrs[name]).tolist()]
            node.attrs[name] = axes[0] if name == "axis" else tuple(axes)


before(20, "Gelu")(DEFINITIONS["Gelu"])
before(18, "Mish")(lambda x: x * x.op.Tanh(x.op.Softplus(x)))
before(15, "CastLike")(lambda x, like, **_: x.astype(like.dtype))
before(12, "GreaterOrEqual")(lambda a, b: (a > b) | (a == b))
before(12, "LessOrEqual")(lambda a, b: (a < b) | (a == b))
before(12, "Dropout")(lambda x, *_, **__: x)  # it is off, and its mask used to mean something else
before(12, "Pow")(lambda x, power: None if power.dtype == x.dtype else x ** power.astype(x.dtype))
before(8, "Sum")(lambda *terms: functools.reduce(operator.add, terms))


def _unit(x: Tensor, axis: int, epsilon: float, centred: bool) -> Tensor:
    """As the operators do, it works in float32."""
    axes, wide = range(axis % x.ndim, x.ndim), x.astype("float32") if x.dtype.itemsize < 4 else x
    wide = wide - wide.mean(axes, keepdims=True) if centred else wide
    return (wide / x.op.Sqrt((wide * wide).mean(axes, keepdims=True) + epsilon)).astype(x.dtype)


@before(17, "LayerNormalization")
def layer_norm(
    x: Tensor, gain: Tensor, shift: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5, **_: Any
) -> Tensor:
    y = _unit(x, axis, epsilon, centred=True) * gain
    return y if shift is None else y + shift


@before(23, "RMSNormalization")
def rms_norm(x: Tensor, gain: Tensor, *, axis: int = -1, epsilon: float = 1e-5, **_: Any) -> Tensor:
    return _unit(x, axis, epsilon, centred=False).astype(gain.dtype) * gain


def _along_last_axis(op: str) -> Callable[..., Tensor | None]:
    """The old operator takes all axes from `axis` on as one, which is the same only for the last."""

    def rewrite(x: Tensor, *, axis: int = -1) -> Tensor | None:
        last = axis % x.ndim == x.ndim - 1
        return None if last else x.builder.call(op, x.swapaxes(axis, -1), axis=-1).swapaxes(axis, -1)

    return rewrite


for _op in ("Softmax", "LogSoftmax", "Hardmax"):
    before(13, _op)(_along_last_axis(_op))


@before(15, "Shape")
def some_sizes(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor | None:
    return x.op.Shape(x)[start:end] if start or end is not None else None


@before(10, "Slice")
def without_steps(x: Tensor, *bounds: Any) -> Tensor | None:
    plain = len(bounds) == 4 and bounds[3].value.const is not None and (bounds[3].value.const == 1).all()
    return x.op.Slice(x, *bounds[:3]) if plain else None


@before(18, "Split")
def equal_parts(x: Tensor, *_: Any, axis: int = 0, num_outputs: int | None = None) -> Any:
    if num_outputs is None:
        return None
    part = -(-x.shape[axis] // num_outputs)
    return x.op.Split(x, [min(part, x.shape[axis] - n * part) for n in range(num_outputs)], axis=axis)


@before(11, "Gemm")
def with_bias(a: Tensor, b: Tensor, c: Tensor | None = None, **attrs: Any) -> Tensor | None:
    return a.op.Gemm(a, b, np.zeros(1, a.dtype), **attrs) if c is None else None


@before(11, "Clip")
def computed_bounds(x: Tensor, *bounds: Tensor | None) -> Tensor | None:
    fixed = all(bound is None or bound.value.const is not None for bound in bounds)
    return None if fixed else DEFINITIONS["Clip"](x, *bounds)


@before(18, "Pad")
def on_all_axes(x: Tensor, pads: Tensor, fill: Any = None, axes: Any = None, **attrs: Any) -> Tensor | None:
    if axes is None or axes.value.const is None or pads.value.const is None:
        return None
    widths = np.zeros((2, x.ndim), "int64")
    widths[:, axes.value.const] = pads.value.const.reshape(2, -1)
    return x.op.Pad(x, widths.reshape(-1), fill, **attrs)


@before(13, "Resize")
def with_all_inputs(x: Tensor, roi: Any = None, scales: Any = None, sizes: Any = None, **attrs: Any) -> Tensor | None:
    """An input that is not used had to be an empty tensor."""
    if roi is not None and scales is not None:
        return None
    roi, scales = (np.zeros(0, "float32") if each is None else each for each in (roi, scales))
    return x.op.Resize(x, roi, scales, sizes, **attrs)


@before(14, "Trilu")
def triangle(x: Tensor, k: Any = 0, *, upper: int = 1) -> Tensor:
    zero, one, sizes = x.builder.constant(0), x.builder.constant(1), x.op.Shape(x)
    rows, columns = (x.op.Range(zero, sizes[axis], one) for axis in (x.ndim - 2, x.ndim - 1))
    diagonal = rows[:, None] + k
    return x.op.Where(columns < diagonal if upper else columns > diagonal, 0, x)
