"""Attaching a loss to a model that has none."""

import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import onnx
from onnx import numpy_helper

from stageline.builder import losses
from stageline.builder.builder import Builder
from stageline.builder.tensor import Tensor
from stageline.ir import protos
from stageline.ir.dtypes import is_float, widened
from stageline.ir.errors import Error, as_names, listed, unknown
from stageline.ir.files import PathLike
from stageline.ir.graph import Shape
from stageline.ir.shapes import inferred_types
from stageline.tuning.draft import Draft

LOSS, LABELS = "loss", "labels"

Head = Callable[[Builder, Mapping[str, Tensor]], Tensor | Mapping[str, Tensor]]

KINDS = ("cross_entropy", "dense_cross_entropy", "binary_cross_entropy", "mse", "rmse", "l1", "mae")
_SQUASHES = {"cross_entropy": "Softmax", "dense_cross_entropy": "Softmax", "binary_cross_entropy": "Sigmoid"}
_MOVES = ("Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
_BY_CLASS = (losses.cross_entropy, losses.accuracy)


def with_loss(
    model: onnx.ModelProto | PathLike,
    loss: str | Head,
    *,
    metrics: str | Iterable[str] = (),
    output: str | None = None,
    labels: str = LABELS,
    axis: int = -1,
    ignore_index: int = -100,
) -> onnx.ModelProto:
    """The model with an input for labels and the output "loss". `Session.export` takes them off again.

    `loss` and each of the `metrics` names one of `sl.losses`, of the tensor `output`. Or `loss` is a function of a
    builder and the model's tensors by name, which returns the loss, or a dict of new outputs that has "loss".
    """
    if not callable(loss) and loss not in KINDS:
        raise unknown("loss", loss, KINDS)
    metrics = as_names("metrics", metrics)
    for name in set(metrics) - losses.BY_NAME.keys():
        raise unknown("metric", name, losses.BY_NAME)
    for name, number in (("axis", axis), ("ignore_index", ignore_index)):
        if not isinstance(number, numbers.Integral):
            raise Error(f"{name} must be an integer, not {number!r}.")
    if callable(loss) and (metrics, output, labels, axis, ignore_index) != ([], None, LABELS, -1, -100):
        raise Error("metrics, output, labels, axis and ignore_index are for built-in losses. A function has its own.")
    draft = Draft(model)
    if LOSS in draft.source.names:
        raise Error(f"The model already has a tensor named {LOSS!r}. To train on it, give the session loss={LOSS!r}.")
    if isinstance(loss, str):
        if labels in draft.source.names:
            raise Error(f"The model already has a tensor named {labels!r}. Give the labels another name.")
        scored = _only_output(draft) if output is None else output
        loss = partial(_built_in, loss, metrics, draft.attached.original, scored, labels, int(axis), int(ignore_index))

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
    metrics: list[str],
    original: onnx.ModelProto,
    output: str,
    labels: str,
    axis: int,
    ignore_index: int,
    b: Builder,
    tensors: Mapping[str, Tensor],
) -> dict[str, Tensor]:
    x = logits = tensors[output]
    if not is_float(x.dtype):
        raise Error(f"{x.value} cannot have a loss, since only floats have gradients. Choose an earlier tensor.")
    if losses.BY_NAME[kind] in _BY_CLASS:
        _check_classes(x, axis)
    # The cross-entropies take logits, and a model that gives probabilities would be squashed twice.
    squash, moves = _maker(original.graph, output)
    if squash and squash.op_type == _SQUASHES.get(kind):
        logits = _moved(tensors[squash.input[0]], moves, tensors)
        own = _softmax_axis(original, squash, moves, x.ndim) if squash.op_type == "Softmax" else None
        if own is not None and own != axis % x.ndim:
            raise Error(f"{output!r} is a softmax over axis {own}, so say that the classes are on that axis.")
        logits = b.tensor(replace(logits.value, shape=x.shape, opaque=None))
    if kind == "cross_entropy":
        y = b.input(labels, "int64", _label_shape(tuple(x.shape[i] for i in range(x.ndim) if i != axis % x.ndim)))
    else:
        y = b.input(labels, widened(x.dtype), _label_shape(x.shape))

    def score(name: str) -> Tensor:
        function = losses.BY_NAME["binary_accuracy" if (name, kind) == ("accuracy", "binary_cross_entropy") else name]
        scores = x if function in (losses.mse, losses.rmse, losses.mae) else logits
        options = {"axis": axis, "ignore_index": ignore_index} if function in _BY_CLASS else {}
        return function(scores.astype(widened(x.dtype)), y, **options)

    with b.scope(LOSS):
        return {LOSS: score(kind), **{name: score(name) for name in metrics}}


def _check_classes(x: Tensor, axis: int) -> None:
    if not -x.ndim <= axis < x.ndim:
        raise Error(f"{x.value} has no axis {axis} for the classes.")
    counts_examples = axis % x.ndim == 0 and not isinstance(x.shape[0], int)
    if x.shape[axis] == 1 or (counts_examples and x.ndim == 1):
        raise Error(f"{x.value} has one score for each example, so its loss may be binary_cross_entropy or mse.")
    if counts_examples:
        raise Error(f"The first axis of {x.value} counts examples, so the classes must be on another.")


def _label_shape(shape: Shape) -> Shape:
    """Only the batch keeps its name: exporters give an output's "height" the input's name even where they differ."""
    return (*shape[:1], *(size if isinstance(size, int) else None for size in shape[1:]))


def _maker(graph: onnx.GraphProto, name: str) -> tuple[onnx.NodeProto | None, list[onnx.NodeProto]]:
    """The node that computes the tensor's numbers, and those that then rearrange them."""
    node = next((node for node in graph.node if name in node.output), None)
    if not node or node.op_type not in ("Identity", "Cast", *_MOVES):
        return node, []
    maker, moves = _maker(graph, node.input[0])
    return maker, [*moves, node] if node.op_type in _MOVES else moves


def _moved(x: Tensor, moves: list[onnx.NodeProto], tensors: Mapping[str, Tensor]) -> Tensor:
    for node in moves:
        if node.op_type == "Transpose":
            x = x.op.Transpose(x, perm=_order(node) or None)
        else:
            x = x.op.Reshape(x, x.op.Shape(tensors[node.output[0]]))
    return x


def _order(transpose: onnx.NodeProto) -> list[int]:
    return [axis for attribute in transpose.attribute for axis in attribute.ints]


def _softmax_axis(model: onnx.ModelProto, node: onnx.NodeProto, moves: list[onnx.NodeProto], rank: int) -> int | None:
    """After the moves, unless one reshapes."""
    if any(move.op_type != "Transpose" for move in moves):
        return None
    opset = next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    axis = next((x.i for x in node.attribute if x.name == "axis"), 1 if opset < 13 else -1) % rank
    for move in moves:
        axis = (_order(move) or list(reversed(range(rank)))).index(axis)
    return axis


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
