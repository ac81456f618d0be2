"""Attaching a loss to a model that has none."""

import numbers
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import onnx
from onnx import numpy_helper

from stageline.builder.builder import Builder
from stageline.builder.tensor import Tensor
from stageline.ir import protos
from stageline.ir.dtypes import is_float, widened
from stageline.ir.errors import Error, listed, unknown
from stageline.ir.files import PathLike
from stageline.ir.graph import Shape
from stageline.ir.shapes import inferred_types
from stageline.tuning.draft import Draft

LOSS, LABELS = "loss", "labels"

Head = Callable[[Builder, Mapping[str, Tensor]], Tensor | Mapping[str, Tensor]]

_ELEMENTWISE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "binary_cross_entropy": lambda x, y: x.op.Softplus(x) - x * y,
    "mse": lambda x, y: (x - y) ** 2.0,
    "l1": lambda x, y: abs(x - y),
}
KINDS = ("cross_entropy", *_ELEMENTWISE)
_SQUASHES = {"cross_entropy": "Softmax", "binary_cross_entropy": "Sigmoid"}


def with_loss(
    model: onnx.ModelProto | PathLike,
    loss: str | Head,
    *,
    output: str | None = None,
    labels: str = LABELS,
    axis: int = -1,
    ignore_index: int = -100,
) -> onnx.ModelProto:
    """The model with an input for labels and the output "loss". `Session.export` takes them off again.

    `loss` is "cross_entropy", "binary_cross_entropy", "mse" or "l1", of the tensor `output`. Or it is a function of a
    builder and the model's tensors by name, which returns the loss, or a dict of new outputs with "loss" among them.
    """
    if not callable(loss) and loss not in KINDS:
        raise unknown("loss", loss, KINDS)
    for name, number in (("axis", axis), ("ignore_index", ignore_index)):
        if not isinstance(number, numbers.Integral):
            raise Error(f"{name} must be an integer, not {number!r}.")
    if callable(loss) and (output, labels, axis, ignore_index) != (None, LABELS, -1, -100):
        raise Error("output, labels, axis and ignore_index are for the built-in losses. A function chooses its own.")
    draft = Draft(model)
    if LOSS in draft.source.names:
        raise Error(f"The model already has a tensor named {LOSS!r}. To train on it, give the session loss={LOSS!r}.")
    if isinstance(loss, str):
        if labels in draft.source.names:
            raise Error(f"The model already has a tensor named {labels!r}. Give the labels another name.")
        scored = _only_output(draft) if output is None else output
        loss = partial(_built_in, loss, draft.attached.original, scored, labels, int(axis), int(ignore_index))

    b = Builder(draft.source.opset)
    b.graph.names.update(dict.fromkeys(draft.names, 0))
    results = loss(b, _Tensors(b, draft))
    outputs = dict(results) if isinstance(results, Mapping) else {LOSS: results}
    value = outputs.get(LOSS)
    if not isinstance(value, Tensor) or not is_float(value.dtype) or any(size != 1 for size in value.value.shape):
        raise Error(f"The loss must be a tensor of one float, not {value!r}. Take its mean or its sum.")
    _append(draft, b.model(outputs))
    return draft.finish()


class _Tensors(Mapping[str, Tensor]):
    """The model's tensors, as tensors of the builder."""

    def __init__(self, b: Builder, draft: Draft) -> None:
        self.b, self.types = b, inferred_types(draft.model, draft.arrays)

    def __getitem__(self, name: str) -> Tensor:
        if name not in self:
            raise unknown("tensor of known type", name, self.types)
        return self.b.tensor(protos.typed_value(name, self.types[name]))

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self.types

    def __iter__(self) -> Iterator[str]:
        return iter(self.types)

    def __len__(self) -> int:
        return len(self.types)


def _only_output(draft: Draft) -> str:
    source = draft.source
    floats = [name for name in source.outputs if is_float(source.declared_types[name])]
    if len(floats) != 1:
        raise Error(f"Say which output the loss is of. The model's outputs are {listed(source.outputs)}.")
    return floats[0]


def _built_in(
    kind: str,
    original: onnx.ModelProto,
    output: str,
    labels: str,
    axis: int,
    ignore_index: int,
    b: Builder,
    tensors: Mapping[str, Tensor],
) -> Tensor:
    x = tensors[output]
    if not is_float(x.dtype):
        raise Error(f"{x.value} cannot have a loss, since only floats have gradients. Choose an earlier tensor.")
    if kind == "cross_entropy" and not -x.ndim <= axis < x.ndim:
        raise Error(f"{x.value} has no axis {axis} for the classes.")
    shape = x.shape
    # Both cross-entropies take logits, and a model that gives probabilities would be squashed twice.
    if (squash := _maker(original.graph, output)) and squash.op_type == _SQUASHES.get(kind):
        if kind == "cross_entropy" and (own := _softmax_axis(original, squash) % x.ndim) != axis % x.ndim:
            raise Error(f"{output!r} is a softmax over axis {own}, so say that the classes are on that axis.")
        x = tensors[squash.input[0]]
    x = x.astype(widened(x.dtype))
    if kind in _ELEMENTWISE:
        y = b.input(labels, x.dtype, _label_shape(shape))
        return _ELEMENTWISE[kind](x, b.op.Reshape(y, b.op.Shape(x))).mean()  # so that labels never broadcast
    axis %= len(shape)
    if shape[axis] == 1:
        raise Error(f"{output!r} has one class on axis {axis}. Choose another axis, or binary_cross_entropy.")
    others = [each for each in range(len(shape)) if each != axis]
    y = b.input(labels, "int64", _label_shape(tuple(shape[each] for each in others)))
    rows = b.op.Flatten(b.op.Transpose(x, perm=[*others, axis]), axis=len(others))
    return b.op.SoftmaxCrossEntropyLoss(rows, y.reshape(-1), ignore_index=ignore_index, name=LOSS)


def _label_shape(shape: Shape) -> Shape:
    """Only the batch keeps its name: exporters give an output's "height" the input's name even where they differ."""
    return (*shape[:1], *(size if isinstance(size, int) else None for size in shape[1:]))


def _maker(graph: onnx.GraphProto, name: str) -> onnx.NodeProto | None:
    node = next((node for node in graph.node if name in node.output), None)
    return _maker(graph, node.input[0]) if node and node.op_type == "Identity" else node


def _softmax_axis(model: onnx.ModelProto, node: onnx.NodeProto) -> int:
    opset = next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    return next((x.i for x in node.attribute if x.name == "axis"), 1 if opset < 13 else -1)


def _append(draft: Draft, head: onnx.ModelProto) -> None:
    model, graph = draft.model, draft.graph
    graph.node.extend(head.graph.node)
    graph.input.extend(head.graph.input)
    graph.output.extend(value for value in head.graph.output if value.name not in draft.source.outputs)
    for tensor in head.graph.initializer:
        draft.add_weight(tensor.name, numpy_helper.to_array(tensor))
    model.functions.extend([function for function in head.functions if function not in model.functions])
    domains = {"", *(entry.domain for entry in model.opset_import)}
    model.opset_import.extend(entry for entry in head.opset_import if entry.domain not in domains)
