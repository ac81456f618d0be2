"""Reading the loss as a sum of means, so that micro-batches can be weighted as if they were one big batch."""

from dataclasses import dataclass, replace

from stageline.compiler.plan import Count
from stageline.compiler.rewriting import is_pure
from stageline.ir.graph import Graph, Node, Role, Value, descendants
from stageline.ir.operators import TAP

_TRANSPARENT = ("Reshape", "Cast", TAP)


@dataclass(frozen=True)
class Mean:
    """A division of a sum by a count that differs between micro-batches."""

    division: Node
    counted: Value
    count: Count


def beyond_feeds(graph: Graph) -> set[Value]:
    """The values that cannot be known from the feeds alone."""
    drawn = [value for node in graph.nodes if not is_pure(node) for value in node.outputs]
    return descendants(graph.nodes, [*graph.inputs_with(Role.WEIGHT), *drawn])


def find_means(graph: Graph, loss: Value) -> list[Mean] | None:
    """The counted means in the loss, or None if it is not a sum of multiples of means.

    Means of fixed size and terms that read no feed weigh the same in each micro-batch, so they are not listed.
    """
    fed, unknown = descendants(graph.nodes, graph.inputs_with(Role.FEED)), beyond_feeds(graph)
    means: dict[Node, Mean] = {}
    seen, pending = set(), [(loss, False)]
    while pending:
        value, scaled = term = pending.pop()
        node = value.producer
        if value not in fed or term in seen:
            continue
        seen.add(term)
        if node is None:
            return None
        varying = [operand for operand in node.operands if operand in fed]
        by_constant = len(varying) == 1 and (node.op == "Mul" or (node.op == "Div" and node.operands[0] in fed))
        if node.op in ("Add", "Sub", "Neg", *_TRANSPARENT) or by_constant:
            pending += [(operand, scaled or by_constant) for operand in varying]
        elif node.op == "Div" and node.operands[1] not in unknown and _is_sum(node.operands[0]):
            mean = means.get(node) or _counted(node, Count(f"stageline/count{len(means)}"))
            if mean is None:
                return None
            means[node] = mean
        elif not (node.op == "ReduceSum" and scaled):
            return None
    return list(means.values())


def _is_sum(value: Value) -> bool:
    node = value.producer
    if node and node.op in ("Neg", *_TRANSPARENT):
        return _is_sum(node.operands[0])
    if node and node.op in ("Add", "Sub"):
        return all(map(_is_sum, node.operands))
    if node and node.op == "Mul" and len(varying := [x for x in node.operands if x.const is None]) == 1:
        return _is_sum(varying[0])
    return node is not None and node.op == "ReduceSum"


def _counted(division: Node, count: Count) -> Mean | None:
    """Looks through the guards that keep a divisor from being zero, to the count itself."""
    value = division.operands[1]
    while (node := value.producer) is not None:
        fixed = [float(x.const.item()) for x in node.operands if x.const is not None and x.size == 1]
        varying = [x for x in node.operands if x.const is None]
        guard = len(fixed) == len(varying) == 1 and len(node.inputs) == 2 and count.floor == -float("inf")
        if guard and node.op == "Add":
            count = replace(count, offset=count.offset + fixed[0])
        elif guard and node.op in ("Max", "Clip"):
            count = replace(count, floor=fixed[0])
        elif node.op not in ("Reshape", TAP) and not (node.op == "Cast" and value.dtype.kind == "f"):
            break
        value = varying[0]
    return Mean(division, value, count) if _is_sum(value) else None
