"""Attaching a loss to a model that has none."""

import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import onnx
from onnx import numpy_helper

from stageline.builder import losses
from stageline.builder.builder import Builder
from stageline.frontend.attaching.draft import Draft
from stageline.frontend.attaching.logits import Logits
from stageline.frontend.shapes import inferred_types
from stageline.frontend.source import Model, Source
from stageline.ir import protos
from stageline.ir.dtypes import is_float, widened
from stageline.ir.errors import Error, as_names, listed, unknown
from stageline.ir.graph import Shape
from stageline.ir.operators import ML
from stageline.ops.tensor import Tensor

LOSS, LABELS = "loss", "labels"

Head = Callable[[Builder, Mapping[str, Tensor]], Tensor | Mapping[str, Tensor]]

KINDS = ("cross_entropy", "dense_cross_entropy", "binary_cross_entropy", "mse", "rmse", "l1", "mae")
_BY_CLASS = (losses.cross_entropy, losses.accuracy)


def with_loss(
    model: Model,
    loss: str | Head,
    *,
    metrics: str | Iterable[str] = (),
    output: str | None = None,
    labels: str = LABELS,
    axis: int = -1,
    ignore_index: int = -100,
    probabilities: bool = False,
) -> onnx.ModelProto:
    """The model with an input for labels and the output "loss". `Session.export` takes them off again.

    `loss` and each of the `metrics` names one of `sl.losses`, of the tensor `output`. Or `loss` is a function of a
    builder and the model's tensors by name, which returns the loss, or a dict of new outputs that has "loss".

    `probabilities` says that `output` holds probabilities, for a model whose structure does not show it.
    """
    if not callable(loss) and loss not in KINDS:
        raise unknown("loss", loss, KINDS)
    metrics = as_names("metrics", metrics)
    for name in set(metrics) - losses.BY_NAME.keys():
        raise unknown("metric", name, losses.BY_NAME)
    for name, number in (("axis", axis), ("ignore_index", ignore_index)):
        if not isinstance(number, numbers.Integral):
            raise Error(f"{name} must be an integer, not {number!r}.")
    if not isinstance(probabilities, bool):
        raise Error(f"probabilities must be True or False, not {probabilities!r}.")
    usual = (metrics, output, labels, axis, ignore_index, probabilities) == ([], None, LABELS, -1, -100, False)
    if callable(loss) and not usual:
        given = "probabilities, metrics, output, labels, axis and ignore_index"
        raise Error(f"{given} are for built-in losses. A function has its own.")
    draft = Draft(model)
    if LOSS in draft.source.names:
        raise Error(f"The model already has a tensor named {LOSS!r}. To train on it, give the session loss={LOSS!r}.")
    if isinstance(loss, str):
        if labels in draft.source.names:
            raise Error(f"The model already has a tensor named {labels!r}. Give the labels another name.")
        scored = _only_output(draft) if output is None else output
        loss = _BuiltIn(draft, loss, metrics, scored, labels, int(axis), int(ignore_index), probabilities)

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
        self.b, self.nodes, self.types = b, draft.graph.node, inferred_types(draft.model, draft.arrays)

    def __getitem__(self, name: str) -> Tensor:
        if name not in self and (maker := next((x for x in self.nodes if name in x.output), None)):
            raise Error(f"ONNX cannot tell the type of {name!r}, which a {protos.full_name(maker)} makes.")
        if name not in self:
            raise unknown("tensor of known type", name, self.types)
        return self.b.tensor(protos.typed_value(name, self.types[name]))

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self.types

    def __iter__(self) -> Iterator[str]:
        return iter(self.types)

    def __len__(self) -> int:
        return len(self.types)


def float_outputs(source: Source) -> list[str]:
    """An output that maps each class to its score stands for the tensor of those scores."""
    zipped = {node.output[0]: node.input[0] for node in source.nodes if protos.full_name(node) == f"{ML}.ZipMap"}
    names = (zipped.get(x, x) for x in source.outputs if x in zipped or is_float(source.declared_types[x]))
    return list(dict.fromkeys(names))


def _only_output(draft: Draft) -> str:
    if len(floats := float_outputs(draft.source)) != 1:
        raise Error(f"Say which output the loss is of. The model's outputs are {listed(draft.source.outputs)}.")
    return floats[0]


@dataclass(frozen=True)
class _BuiltIn:
    """The head for a loss that is given by name. Its fields are the arguments of `with_loss`."""

    draft: Draft
    kind: str
    metrics: list[str]
    output: str
    labels: str
    axis: int
    ignore_index: int
    probabilities: bool

    def __call__(self, b: Builder, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        x = tensors[self.output]
        if not is_float(x.dtype):
            raise Error(f"{x.value} cannot have a loss, since only floats have gradients. Choose an earlier tensor.")
        if losses.BY_NAME[self.kind] in _BY_CLASS:
            _check_classes(x, self.axis)
        if self.kind == "cross_entropy":
            others = tuple(size for axis, size in enumerate(x.shape) if axis != self.axis % x.ndim)
            y = b.input(self.labels, "int64", _label_shape(others))
        else:
            y = b.input(self.labels, widened(x.dtype), _label_shape(x.shape))
        logits = Logits(self.draft, b, tensors, self.output, self.probabilities)
        with b.scope(LOSS):
            x = x.astype(widened(x.dtype))
            names = {LOSS: self.kind} | {name: name for name in self.metrics}
            return {output: self._score(name, x, logits, y) for output, name in names.items()}

    def _score(self, name: str, x: Tensor, logits: Logits, y: Tensor) -> Tensor:
        binary = (name, self.kind) == ("accuracy", "binary_cross_entropy")
        function = losses.BY_NAME["binary_accuracy" if binary else name]
        if function in (losses.binary_cross_entropy, losses.binary_accuracy):
            return function(logits.of_each(), y)
        if function is losses.cross_entropy:
            x, normalised = logits.of_classes(self.axis)
            function = losses.negative_log_likelihood if normalised else function
        elif function is not losses.accuracy:
            return function(x, y)
        return function(x, y, axis=self.axis, ignore_index=self.ignore_index)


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
