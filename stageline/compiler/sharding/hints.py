"""Where splitting starts: annotated tensors, and axes that have a logical name.

Some axes are named by what they do, so that any model has them, with or without annotations.
"""

from collections.abc import Iterator, Mapping

from stageline.compiler.plan import KEY
from stageline.ir.graph import Graph, Node, Phase, Role, Value, readers, viewed_through
from stageline.ir.meshes import BATCH, FEATURES, HEADS, VOCABULARY, Constraints
from stageline.ir.operators import ATTENTION, DROP, TAKE, TAP
from stageline.ir.parts import Constraint
from stageline.ops.elementwise import ELEMENTWISE

_MUCH_WIDER = 2  # times as many entries as each is wide make a vocabulary


def feed_constraints(feed: Value, constraints: Constraints) -> dict[str, Constraint]:
    """By the mesh's axis."""
    by_role = BATCH in constraints.rules and feed.name != KEY and feed.shape
    return {**({constraints.rules[BATCH]: 0} if by_role else {}), **constraints.tensors.get(feed.name, {})}


def hints(graph: Graph, constraints: Constraints, axis: str) -> dict[Node, tuple[Value, Constraint]]:
    found = {node: (x, dim) for node, role, x, dim in _roles(graph) if constraints.rules.get(role) == axis}
    for node in graph.nodes:
        if node.op == TAP:
            name = node.attrs["of"]
            feed = graph.inputs.get(name)
            if feed and feed.role is Role.FEED:
                given = feed_constraints(feed, constraints)
            else:
                given = constraints.tensors.get(name, {})
            found |= {node: (node.output, given[axis])} if axis in given else {}
    return found


def _roles(graph: Graph) -> Iterator[tuple[Node, str, Value, Constraint]]:
    nodes = [node for node in graph.nodes if node.place.phase is Phase.FORWARD and not node.is_dynamic]
    reading, closing = readers(nodes), set[Node]()
    for node in nodes:
        if node.op == ATTENTION:
            yield node, HEADS, node.output, 2
        elif node.op == TAKE and _is_weight(table := node.operands[0]):
            if table.shape[1] >= _MUCH_WIDER * table.shape[2] and table.size > node.operands[1].size:
                yield node, VOCABULARY, table, 1
        elif _is_dense(node) and node not in closing:
            ends, (inner, width) = _ends(node.output, reading), node.operands[1].shape
            if ends and all(map(_is_dense, ends)):
                closing.update(ends)
                yield node, FEATURES, node.output, -1
            elif width >= _MUCH_WIDER * inner and not any(end.op == ATTENTION for end in ends):
                yield node, VOCABULARY, node.output, -1


def _is_weight(x: Value) -> bool:
    return viewed_through(x, ("Reshape", "Transpose")).role is Role.WEIGHT


def _is_dense(node: Node) -> bool:
    return node.op == "MatMul" and len(node.operands[1].shape) == 2 and _is_weight(node.operands[1])


def _ends(x: Value, reading: Mapping[Value, list[Node]]) -> set[Node]:
    """The first readers of x that do not work element by element."""
    seen, pending, ends = set[Node](), [x], set()
    while pending:
        for node in set(reading.get(pending.pop(), ())) - seen:
            seen.add(node)
            keeps_rows = node.op == "Reshape" and node.output.shape[-1:] == x.shape[-1:]
            if node.op in (*ELEMENTWISE, DROP) or keeps_rows:
                pending.append(node.output)
            else:
                ends.add(node)
    return ends
