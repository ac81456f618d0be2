"""Finding a model's features, behind any head that it has, and pooling them for a new one."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from stageline.backends import find_backend
from stageline.builder.builder import Builder
from stageline.compiler.importing.importer import import_model
from stageline.compiler.plan import Plan, Request
from stageline.compiler.samples import sample_shapes
from stageline.frontend.attaching.losses import float_outputs
from stageline.frontend.source import Source
from stageline.ir import protos
from stageline.ir.errors import Error, listed
from stageline.ir.graph import Graph, Value
from stageline.ops.tensor import Tensor

OF_TOKENS = ("last_hidden_state", "token_embeddings", "hidden_states", "sequence_output")
OF_EXAMPLES = ("sentence_embedding", "embeddings", "embedding", "image_embeds", "features", "pooler_output")

_SQUASHING = ("Softmax", "LogSoftmax", "Sigmoid")
_AFTER_A_PRODUCT = (*_SQUASHING, "Identity", "Cast", "Reshape", "Squeeze", "Flatten", "Add", "Mul", "GlobalAveragePool")
_FORMER = "former_{}"


class Ends(NamedTuple):
    features: str
    logits: str | None = None  # of the head that reads them


def making_room(source: Source, names: Collection[str]) -> Source:
    """The source with other names for those of these tensors that it computes, so that a new head can have them."""
    taken = {x for node in protos.all_nodes(source.skeleton.graph.node) for x in node.output}
    renames = {}
    for name in taken.intersection(names):
        renames[name] = _FORMER.format(name)
        while renames[name] in taken:
            renames[name] = _FORMER.format(renames[name])
    if not renames:
        return source
    changed = source.copy()
    changed.skeleton, changed.nodes = protos.copied(source.skeleton), [protos.renamed(x, renames) for x in source.nodes]
    source.initial.clear()
    graph = changed.skeleton.graph
    for node in graph.node:
        node.CopyFrom(protos.renamed(node, renames))
    for node in (*graph.node, *changed.nodes):
        node.name = renames.get(node.name, node.name)
    for value in (*graph.output, *graph.value_info):
        value.name = renames.get(value.name, value.name)
    changed.outputs = [value.name for value in graph.output]
    changed.names = {renames.get(name, name) for name in source.names}
    for table in ("declared_shapes", "declared_types", "places"):
        setattr(changed, table, {renames.get(name, name): x for name, x in getattr(source, table).items()})
    return changed


def main_output(source: Source) -> str:
    outputs = [name for name in float_outputs(source) if not name.startswith("present")]
    if not outputs:
        raise Error(f"None of the model's outputs {listed(source.outputs)} holds floats.")
    return next((name for name in outputs if name.endswith("logits")), outputs[0])


def find_ends(source: Source, preferred: Collection[str] = (*OF_TOKENS, *OF_EXAMPLES)) -> Ends:
    """An output that is named as features are, or else what the last product before the main output reads."""
    by_name = {name.removeprefix(_FORMER.format("")): name for name in source.outputs}
    if named := next((by_name[name] for name in preferred if name in by_name), None):
        return Ends(named)
    makers = {name: node for node in source.nodes for name in node.output}
    fed = protos.fed_names(source.nodes, source.feeds)
    name = logits = output = main_output(source)
    while (node := makers.get(name)) and len(read := [x for x in node.input[:2] if x in fed]) == 1:
        if node.op_type in ("MatMul", "Gemm", "Conv") and read[0] == node.input[0]:
            before = makers.get(read[0])
            is_flattened = node.op_type == "Gemm" and len(source.declared_shapes.get(output, ())) == 3
            return Ends(before.input[0] if is_flattened and before and before.op_type == "Reshape" else read[0], logits)
        if node.op_type not in _AFTER_A_PRODUCT:
            break
        name = read[0]
        logits = name if node.op_type in _SQUASHING else logits
    return Ends(output)


class Tensors:
    """The model's tensors for a head to read. Each has a known rank and width, even where ONNX cannot tell them."""

    def __init__(self, b: Builder, source: Source, declared: Mapping[str, Tensor]) -> None:
        self.b, self._source, self._declared = b, source, declared
        self._typed = set(declared)

    def __getitem__(self, name: str) -> Tensor:
        x = self._declared[name] if name in self._typed else None
        if x is not None and name in self._source.feeds:
            return x
        if x is None or x.value.opaque or not x.shape or not isinstance(x.shape[1 if x.ndim == 4 else -1], int):
            value = self._on_a_sample(name)
            wide = 1 if len(value.shape) == 4 else len(value.shape) - 1
            shape = tuple(size if axis == wide else None for axis, size in enumerate(value.shape))
            x = self.b.tensor(Value(name, self._source.declared_types.get(name, value.dtype), shape))
        return x.astype("float32")

    def _on_a_sample(self, name: str) -> Value:
        source, plan = self._source, Plan(Graph(self._source.opset))
        guesses = {x: (1, 3, 224, 224) for x, feed in source.feeds.items() if _is_any_image(feed)}
        import_model(plan, Request(source, sample_shapes(source, guesses), [name], [], find_backend(None).lowering))
        return plan.graph.outputs[name]


def _is_any_image(feed: Value) -> bool:
    return (
        len(feed.shape) == 4
        and feed.name == "pixel_values"
        and not isinstance(feed.shape[2], int)
        and feed.shape[1] != 1
    )


def pooled(x: Tensor, mask: Tensor | None, pooling: str) -> Tensor:
    """One row for each example, from its tokens or its map of features. Padding may be on either side."""
    if x.ndim == 2:
        return x
    if x.ndim == 4:
        return x.mean([2, 3])
    if pooling == "first":
        return x[:, 0]
    if mask is None:
        return x[:, -1] if pooling == "last" else x.max(1) if pooling == "max" else x.mean(1)
    real = mask.astype("float32")
    if pooling == "max":
        return x.op.Where(real[..., None] > 0, x, np.finfo(np.float32).min).max(1)
    if pooling == "last":
        real *= (x.op.CumSum(real, 1, reverse=1) < 1.5).astype("float32")
    return (x * real[..., None]).sum(1) / x.op.Max(real.sum(1, keepdims=True), 1)
