"""Writes a lowered graph's nodes with PopART's builder, in the forms of that builder's opset."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx.defs import OpSchema

from stageline.builder import schemas
from stageline.compat.popart.builder import Builder
from stageline.compat.popart.enums import ReductionType
from stageline.compat.popart.exporting.placing import Scope
from stageline.ir import protos
from stageline.ir.dtypes import FLOAT32, INT32, INT64, onnx_type
from stageline.ir.errors import Error, listed
from stageline.ir.graph import Graph, Node, Place, Value, readers
from stageline.ir.operators import CHECKPOINT, CROSS_ENTROPY, DETACH, RANDOM_BITS
from stageline.ops.rules import Rules

_UNIMPORTANT = ("saturate", "stash_type", "round_mode")  # they concern types that PopART does not have
_NEWER_CHOICES = ("wrap", "half_pixel_symmetric")

form = _FORMS = Rules()


class Inexpressible(Error):
    """Says what it is about a node that the opset lacks, if that is not the operator itself."""


class Transcriber:
    """`ids` gives the builder's tensor for each of the graph's inputs. Float32 is written as `floats`."""

    def __init__(self, builder: Builder, graph: Graph, ids: dict[Value, str], floats: np.dtype) -> None:
        self.builder, self.graph, self.ids, self.floats = builder, graph, dict(ids), floats
        self.onnx, self.graphcore = builder.aiOnnx, builder.aiGraphcore
        self.used = {*readers(graph.nodes), *graph.outputs.values()}
        self._local: dict[tuple[Value, Place], str] = {}
        self._place = Place()

    def write(self) -> None:
        refused: dict[str, str] = {}
        for node in self.graph.nodes:
            try:
                if node.is_dynamic:
                    raise Inexpressible("with a shape that the data decides")
                with self.at(node.place):
                    results = _FORMS.get(node.op, _standard)(self, node)
            except Inexpressible as reason:
                what = "A random draw" if node.op == RANDOM_BITS else f"{node.op} {reason}".strip()
                refused.setdefault(what, node.name)
                results = [self.builder.addInputTensor("FLOAT", []) for _ in node.outputs]  # to find the others too
            self.ids.update(zip(node.outputs, [results] if isinstance(results, str) else results, strict=False))
        if refused:
            found = listed((f"{what} (at {name})" for what, name in refused.items()), most=50)
            raise Error(f"PopART at opset {self.onnx.version} cannot express {found}.")

    def at(self, place: Place) -> Scope:
        self._place = place
        return Scope(self.builder, place.device, place.stage)

    def stored_type(self, dtype: np.dtype) -> np.dtype:
        return self.floats if dtype == FLOAT32 else dtype

    def id(self, value: Value | None) -> str:
        """Each stage makes its own constants, and its own casts of inputs that have another float type."""
        if value is None or value.producer:
            return "" if value is None else self.ids[value]
        if (key := (value, self._place)) not in self._local:
            given = self.ids[value] if value.const is None else self.constant(value.const)
            self._local[key] = self.cast(given, self.stored_type(value.dtype))
        return self._local[key]

    def cast(self, id: str, dtype: np.dtype) -> str:
        same = self.builder.hasValueInfo(id) and self.builder.getTensorDtypeString(id) == dtype.name
        return id if same else self.onnx.cast([id], onnx_type(dtype))

    def constant(self, array: np.ndarray) -> str:
        if array.dtype == FLOAT32:  # a mask's large number must stay finite in half floats
            most = np.finfo(self.floats).max
            array = np.where(np.isfinite(array), np.clip(array, -most, most), array).astype(self.floats)
        return self.onnx.constant(array)

    def reshaped(self, id: str, shape: Sequence[int]) -> str:
        same = self.builder.hasValueInfo(id) and self.builder.getTensorShape(id) == list(shape)
        return id if same else self.builder.reshape_const(self.onnx, [id], shape)


def _standard(t: Transcriber, node: Node, count: int | None = None, **changes: Any) -> list[str]:
    """The same operator. Inputs that used to be attributes become such, and what is newer must have its default."""
    if "." in node.op or not onnx.defs.has(node.op, t.onnx.version):
        raise Inexpressible("")
    if any(isinstance(value, onnx.GraphProto) for value in node.attrs.values()):
        raise Inexpressible("with a body that cannot be unrolled")
    old, new = (onnx.defs.get_schema(node.op, version) for version in (t.onnx.version, t.graph.opset))
    attrs = {name: value for name, value in (node.attrs | changes).items() if value is not None}
    for formal, value in zip(new.inputs[old.max_input :], node.inputs[old.max_input :], strict=False):
        if value and (value.const is None or formal.name not in old.attributes):
            raise Inexpressible(f"with the input {formal.name}")
        if value and value.const is not None and value.size:
            attrs[formal.name] = tuple(value.const.reshape(-1).tolist())
    for name, value in list(attrs.items()):
        if (name not in old.attributes and not _is_default(new, name, attrs.pop(name))) or (
            isinstance(value, str) and value in _NEWER_CHOICES
        ):
            raise Inexpressible(f"with {name}={value}")
    inputs = node.inputs[: old.max_input]
    for value, (_, allowed) in zip(inputs, schemas.formal_types(node.op, t.onnx.version), strict=False):
        if value and schemas.type_name(value.dtype) not in allowed:
            raise Inexpressible(f"of {value.dtype}")
    written = Node(node.op, (), (), attrs, node.name, node.place)
    attributes = protos.node_proto(written, t.onnx.version, str).attribute
    ids = [t.id(value) for value in inputs]
    if node.op == "Resize":  # whose region and scales are float32, and must be there even if they are empty
        ids += [""] * (3 - len(ids))
        for at, value in enumerate([*inputs, None, None][1:3], start=1):
            if value is None or value.const is not None:
                ids[at] = t.onnx.constant(np.zeros(0, FLOAT32) if value is None else value.const)
    return t.builder.add_node(node.op, ids, attributes, count or len(node.outputs), node.name)


def _is_default(schema: OpSchema, name: str, value: Any) -> bool:
    default = schema.attributes[name].default_value
    if name == "dilations":
        return set(value) <= {1}
    return name in _UNIMPORTANT or (bool(default.type) and protos.attribute_value(default) == value)


@form("Reshape")
def reshape(t: Transcriber, node: Node) -> str:
    return t.reshaped(t.id(node.inputs[0]), node.output.shape)


@form("Cast")
def cast(t: Transcriber, node: Node) -> str:
    return t.cast(t.id(node.inputs[0]), t.stored_type(node.output.dtype))


@form("Softmax", "LogSoftmax", "Hardmax")
def softmax(t: Transcriber, node: Node) -> list[str]:
    return _standard(t, node, axis=len(node.output.shape) - 1)


@form("Slice")
def slice_(t: Transcriber, node: Node) -> str | list[str]:
    """Bounds are brought into range, as PopART narrows them to 32 bits."""
    x, *bounds = node.inputs
    if not x or any(value and value.const is None for value in bounds):
        return _standard(t, node)
    starts, ends, axes, steps = (
        value.const.tolist() if value and value.const is not None else None for value in [*bounds, None, None][:4]
    )
    axes = [axis % len(x.shape) for axis in axes or range(len(starts or ()))]
    starts, ends = (
        [max(-x.shape[axis] - 1, min(bound, x.shape[axis])) for axis, bound in zip(axes, side or (), strict=True)]
        for side in (starts, ends)
    )
    steps = [] if set(steps or ()) <= {1} else [steps]
    if t.onnx.version >= 10:
        return t.onnx.slice([t.id(x), *(t.constant(np.array(each, INT64)) for each in (starts, ends, axes, *steps))])
    if steps:
        raise Inexpressible("with steps")
    return t.onnx.slice([t.id(x)], starts=starts, ends=ends, axes=axes)


@form("Dropout")
def dropout(t: Transcriber, node: Node) -> list[str]:
    x, ratio = node.operands[:2]
    return t.onnx.dropout([t.id(x)], 1, ratio.number, node.name)


@form("BatchNormalization")
def batch_norm(t: Transcriber, node: Node) -> list[str]:
    """It trains if it has five outputs."""
    return _standard(t, node, 5 if node.attrs.get("training_mode") else 1, training_mode=None)


@form("RoiAlign")
def roi_align(t: Transcriber, node: Node) -> list[str]:
    if node.attrs.get("coordinate_transformation_mode") != "output_half_pixel":
        raise Inexpressible("with coordinate_transformation_mode=half_pixel")
    return _standard(t, node, coordinate_transformation_mode=None)


@form("LayerNormalization")
def layer_norm(t: Transcriber, node: Node) -> list[str]:
    """One group of a matrix."""
    x, gain, *shift = node.operands
    width = math.prod(x.shape[node.attrs.get("axis", -1) :])
    if any(factor.size != width for factor in (gain, *shift)):
        raise Inexpressible("with a broadcast scale")
    factors = [t.reshaped(t.id(factor), [width]) for factor in (gain, *shift)]
    factors += [] if shift else [t.constant(np.zeros(width, x.dtype))]
    rows = t.reshaped(t.id(x), [x.size // width, width])
    results = t.graphcore.groupnormalization([rows, *factors], 1, node.attrs.get("epsilon", 1e-5), node.name)
    return [t.reshaped(id, y.shape) if y in t.used else id for id, y in zip(results, node.outputs, strict=False)]


@form("GroupNormalization")
def group_norm(t: Transcriber, node: Node) -> list[str]:
    groups, epsilon = node.attrs["num_groups"], node.attrs.get("epsilon", 1e-5)
    return t.graphcore.groupnormalization(list(map(t.id, node.inputs)), groups, epsilon, node.name)


@form("Gelu")
def gelu(t: Transcriber, node: Node) -> str:
    method = t.graphcore.gelu if node.attrs.get("approximate") == "tanh" else t.graphcore.geluerf
    return method([t.id(node.inputs[0])], node.name)


@form(DETACH, "BitwiseNot", "BitwiseAnd", "BitwiseOr", "BitwiseXor")
def graphcores_own(t: Transcriber, node: Node) -> str:
    return t.graphcore.add(node.op.rpartition(".")[2], list(map(t.id, node.inputs)), debugContext=node.name)


@form(CHECKPOINT)
def checkpoint(t: Transcriber, node: Node) -> list[str]:
    return t.builder.checkpointOutput([t.id(node.inputs[0])])


@form(CROSS_ENTROPY)
def cross_entropy(t: Transcriber, node: Node) -> str:
    """Only the losses: the other results exist for our own gradient."""
    logits, labels = node.operands
    logs = t.onnx.logsoftmax([t.reshaped(t.id(logits), [labels.size, logits.shape[-1]])], 1)
    classes = t.cast(t.reshaped(t.id(labels), [labels.size]), INT32)
    losses = t.graphcore.nllloss([logs, classes], ReductionType.NoReduction, node.attrs["ignore"], True, node.name)
    return t.reshaped(losses, node.output.shape)
