"""A loss that mixes examples, computed on an update's whole batch although the model sees a micro-batch at a time.

The model is cut where it last has one row for each example, such as at the embeddings before a contrastive loss.
A first pass computes those rows for every micro-batch. In the second, each micro-batch computes the loss on all the
rows, and passes the gradient back through its own. The method is Gao et al.'s gradient cache (2021).
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import onnx

from stageline.compiler.batching.sums import find_sums
from stageline.compiler.graph.simplify import simplify
from stageline.compiler.importing.importer import import_model
from stageline.compiler.plan import Plan, Request
from stageline.frontend.attaching.feeding import builder_for, with_nodes
from stageline.frontend.source import Source
from stageline.ir import protos
from stageline.ir.errors import Error
from stageline.ir.graph import Graph, Shape, Value

ROWS = "stageline/own_rows"  # a feed: for each row of the batch, its number in this micro-batch
SHARES = "stageline/own_shares"  # and the factor on its gradient, which is 0 in other micro-batches' rows
_BATCH, _LARGER = 3, 7  # sizes at which the model is read, to see which axes follow the batch


def cached_name(tensor: str) -> str:
    """The feed that has the tensor's rows for the whole batch."""
    return f"{tensor}/stageline/cached"


@dataclass(frozen=True)
class Cut:
    tensors: list[str]  # that the first pass computes
    source: Source  # for the second pass. Its loss and its other scalars are those of the whole batch.


def cut_before_mixing(request: Request) -> Cut | None:
    """None if the model fixes its batch size, or has layers after the examples mix, which would need all their room."""
    source, axes = request.source, [request.source.feeds[name].shape for name in request.shapes]
    if any((shape and isinstance(shape[0], int)) or "batch" in str(shape[1:2]).lower() for shape in axes):
        return None
    assert request.loss
    results = [*request.outputs, request.loss]
    nodes = [node for _, node in protos.nodes_needed(source.nodes, results)]
    names = list(dict.fromkeys([*results, *(name for node in nodes for name in protos.names_read(node))]))
    try:
        values, by_row = _read(request, names)
    except Error:
        return None
    scalars = [name for name in dict.fromkeys(results) if not values[name].shape or name == request.loss]
    fed = _descendants(nodes, [name for name, shape in request.shapes.items() if shape])
    after_cut = [node for node in nodes if not fed.isdisjoint(node.output) and by_row.isdisjoint(node.output)]
    tail = [node for _, node in protos.nodes_needed(after_cut, scalars)]
    read = list(dict.fromkeys(name for node in tail for name in protos.names_read(node)))
    made, learnt = {name for node in tail for name in node.output}, _descendants(nodes, source.weights)
    outside = [name for name in read if name not in made and name not in by_row]
    if any(name in fed or (name in learnt and len(values[name].shape) > 1) for name in outside):
        return None
    if request.loss not in made or any(any(protos.subgraphs(node)) for node in tail):
        return None
    tensors = {name: values[name] for name in read if name in by_row}
    moving = _descendants(nodes, [*source.weights, *request.gradients])
    return Cut(list(tensors), _with_whole_tail(source, tensors, moving, tail, made.intersection(scalars)))


def _read(request: Request, names: list[str]) -> tuple[dict[str, Value], set[str]]:
    """The named tensors, and those of them that have a row for each example which no other example affects."""

    def at(batch: int) -> tuple[Plan, Request]:
        shapes: dict[str, Shape] = {name: shape and (batch, *shape[1:]) for name, shape in request.shapes.items()}
        asked = replace(request, shapes=shapes, outputs=names, gradients=[], totals=False, held_here=False)
        plan = Plan(Graph(request.source.opset))
        import_model(plan, asked)
        simplify(plan, asked)
        return plan, asked

    (plan, asked), larger = at(_BATCH), at(_LARGER)[0].graph.outputs
    values, sums = plan.graph.outputs, next(find_sums(plan.graph, asked))
    unmixed = (name for name in names if values[name] in sums.rows and values[name] not in sums.mixed)
    by_row = {x for x in unmixed if values[x].shape[:1] == (_BATCH,) and larger[x].shape[:1] == (_LARGER,)}
    return values, {name for name in by_row if values[name].shape[1:] == larger[name].shape[1:]}


def _descendants(nodes: list[onnx.NodeProto], names: Collection[str]) -> set[str]:
    found = set(names)
    for node in nodes:
        if not found.isdisjoint(protos.names_read(node)):
            found.update(node.output)
    return found


def _with_whole_tail(
    source: Source, tensors: Mapping[str, Value], moving: Collection[str], tail: list[onnx.NodeProto], scalars: set[str]
) -> Source:
    """A copy of the `tail` reads all rows, and its scalars take over the names of the micro-batch's own."""
    b, batch = builder_for(source), "stageline/batch"
    rows, shares, whole = b.input(ROWS, "int64", [batch]), b.input(SHARES, "float32", [batch]), {}
    for name, value in tensors.items():
        others = [None] * (len(value.shape) - 1)
        whole[_whole(name)] = b.input(cached_name(name), value.dtype, [batch, *others])
        if name in moving and value.dtype.kind == "f":
            own = b.tensor(Value(name, value.dtype, (None, *others)))
            factors = shares.astype(value.dtype).reshape(-1, *[1] * len(others))
            whole[_whole(name)] += (own - b.detach(own))[rows] * factors  # it adds zero, which has a gradient
    changed = with_nodes(source, b, whole)
    inner = {*tensors, *(name for node in tail for name in node.output if name)} - scalars
    copies = [protos.renamed(node, {name: _whole(name) for name in inner}) for node in tail]
    for node in copies:
        node.name = ""
    own_names = {name: f"{name}/stageline/own" for name in scalars}
    changed.nodes = [*(protos.renamed(node, own_names) for node in changed.nodes), *copies]
    changed.places = source.places | {_whole(name): source.places[name] for name in inner & source.places.keys()}
    return changed


def _whole(name: str) -> str:
    return f"{name}/stageline/whole"
