"""Taking a wide product and its loss a few rows at a time, so that all of its logits never exist at once."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from stageline.builder.emitter import Emitter
from stageline.compiler.graph.rewriting import Rewriter, drop_dead_nodes
from stageline.compiler.plan import Plan, Request
from stageline.ir.graph import Graph, Node, Value, readers, viewed_through
from stageline.ir.operators import CROSS_ENTROPY, VIEWS
from stageline.ir.sizes import capacity, example
from stageline.ops.tables import SIMPLIFY
from stageline.ops.tensor import Tensor

_ELEMENTWISE = ("Add", "Sub", "Mul", "Div", "Tanh", "Cast")
_MOST_PIECES, _LEAST_ROWS = 16, 16


@dataclass(frozen=True)
class Head:
    """A product by a matrix, and all that reads its result, down to a few numbers for each row."""

    nodes: list[Node]  # the product comes first
    rows: int
    pieces: int


def heads(graph: Graph) -> Iterator[Head]:
    reading, fetched = readers(graph.nodes), set(graph.outputs.values())
    order = {node: number for number, node in enumerate(graph.nodes)}
    for product in graph.nodes:
        if product.op == "MatMul" and not product.is_dynamic and len(product.operands[1].shape) == 2:
            inner, width = product.operands[1].shape
            rows = product.output.size // (width or 1)
            pieces = min(_MOST_PIECES, capacity(width // (inner or 1)), capacity(rows) // _LEAST_ROWS, example(rows))
            nodes = _region(product, reading, fetched) if pieces > 1 else set()
            if any(node.op == CROSS_ENTROPY for node in nodes):
                yield Head(sorted(nodes, key=order.__getitem__), rows, pieces)


def _region(product: Node, reading: Mapping[Value, list[Node]], fetched: set[Value]) -> set[Node]:
    """Empty, unless every reader of the logits works row by row."""
    found, pending, width = {product}, [product.output], product.output.shape[-1]
    while pending:
        wide = pending.pop()
        if wide in fetched:
            return set()
        for node in reading[wide]:
            others = [x for x in node.operands if x is not wide]
            by_column = all(x.size == 1 or x.size == x.shape[-1] == width for x in others)
            if node.is_dynamic or node.place != product.place:
                return set()
            if (node.op in _ELEMENTWISE and by_column) or (node.op == "Reshape" and node.output.shape[-1:] == (width,)):
                pending.append(node.output)
            elif node.op != CROSS_ENTROPY and not (node.op == "ArgMax" and _is_last(node.attrs.get("axis", 0), wide)):
                return set()
            found.add(node)
    return found


def _is_last(axis: int, x: Value) -> bool:
    return axis % len(x.shape) == len(x.shape) - 1


def cut_into_pieces(plan: Plan, request: Request) -> None:
    """With `pieces`, each head is a row of smaller ones, whose results are joined."""
    graph = plan.graph
    for head in list(heads(graph)) if plan.layout.pieces else ():
        own, before = set(head.nodes), graph.nodes
        graph.nodes = []
        replaced = _in_pieces(plan, head)
        for node in before:
            node.redirect(replaced)
        graph.outputs = {name: replaced.get(value, value) for name, value in graph.outputs.items()}
        graph.nodes = _in_running_order([node for node in before if node not in own], graph.nodes)
        drop_dead_nodes(graph)


def _in_pieces(plan: Plan, head: Head) -> dict[Value, Value]:
    """What stands for each of the head's narrow results."""
    b, product = Rewriter(plan.graph, SIMPLIFY), head.nodes[0]
    parts: dict[Value, list[Tensor]] = {}
    borders, plain = [head.rows * i // head.pieces for i in range(head.pieces + 1)], Emitter(plan.graph)
    with b.at(product.place, product.name), plain.at(product.place, product.name):
        # One Split, whose gradient is one Concat. The gradient of each Slice would be as large as the whole.
        x = b.tensor(product.operands[0]).reshape(head.rows, -1)
        blocks = plain.emit("Split", [x, np.diff(borders)], {}, count=head.pieces)
    for block, (start, end) in zip(blocks, itertools.pairwise(borders), strict=True):
        wide: dict[Value, Tensor] = {}
        for node in head.nodes:
            with b.at(node.place, node.name):
                inputs = [wide[value] if value in wide else b.tensor(value) for value in node.operands]
                if node is product:
                    result = b.tensor(block.value) @ _viewed_anew(b, product.operands[1])
                elif node.op == "Reshape":
                    result = inputs[0]
                elif node.op in _ELEMENTWISE:
                    rows = [
                        each if v in wide else each.reshape(-1) for v, each in zip(node.operands, inputs, strict=True)
                    ]
                    result = b.call(node.op, *rows, **node.attrs)
                else:
                    labels = [each.reshape(head.rows)[start:end] for each in inputs[1:]]
                    attrs = node.attrs | ({"axis": 1} if node.op == "ArgMax" else {})
                    for value, part in zip(node.outputs, b.emit(node.op, [inputs[0], *labels], attrs), strict=True):
                        parts.setdefault(value, []).append(part)
                    continue
            wide[node.output] = result
            plan.pieces.update(filter(None, [result.value.producer]))
    replaced = {}
    for value, each in parts.items():
        assert value.producer
        with b.at(value.producer.place, value.producer.name):
            replaced[value] = b.op.Concat(*each, axis=0).reshape(value.shape).value
    return replaced


def _viewed_anew(b: Rewriter, value: Value) -> Tensor:
    """With a view of its own, each piece adds its gradient straight to the weight's.

    The pieces share one view of a matrix that is computed, so that each product adds to the sum of those before it.
    """
    view = value.producer
    if not view or view.op not in VIEWS or viewed_through(value, VIEWS).producer:
        return b.tensor(value)
    return b.call(
        view.op, _viewed_anew(b, view.operands[0]), *(x and b.tensor(x) for x in view.inputs[1:]), **view.attrs
    )


def _in_running_order(old: list[Node], new: list[Node]) -> list[Node]:
    """The new nodes come together, as soon as all that they read is there. Old ones that read them wait."""
    made = {value for node in new for value in node.outputs}
    early, late = list[Node](), list[Node]()
    for node in old:
        waits = not made.isdisjoint(node.inputs) or node.stage > new[0].stage
        (late if waits else early).append(node)
        made.update(node.outputs if waits else ())
    return [*early, *new, *late]
