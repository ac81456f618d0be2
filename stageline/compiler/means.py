"""Reading the loss as a sum of means, so that micro-batches can be weighted as if they were one big batch."""

import itertools
import math
import operator
from dataclasses import dataclass, replace

import numpy as np

from stageline.compiler.plan import KEY, Count
from stageline.compiler.rewriting import is_pure
from stageline.ir.graph import Graph, Node, Role, Value, ancestors, descendants, viewed_through
from stageline.ir.operators import TAP
from stageline.ir.protos import all_nodes

TRANSPARENT = ("Reshape", "Cast", TAP)


@dataclass(frozen=True)
class Mean:
    """A division of a sum by a count that differs between micro-batches."""

    division: Node
    counted: Value
    count: Count


def beyond_feeds(graph: Graph) -> set[Value]:
    """The values that cannot be known from the caller's feeds alone, or only by a loop that might not end."""
    drawn = [value for node in graph.nodes if not is_pure(node) or _loops(node) for value in node.outputs]
    return descendants(graph.nodes, [*graph.inputs_with(Role.WEIGHT), graph.inputs[KEY], *drawn])


def _loops(node: Node) -> bool:
    return "Loop" in (node.op, *(inner.op_type for body in node.bodies for inner in all_nodes(body.node)))


def find_means(graph: Graph, loss: Value) -> list[Mean] | None:
    """The counted means in the loss, or None if it is not a sum of multiples of means.

    Means of fixed size and terms that read no feed weigh the same in each micro-batch, so they are not listed.
    """
    terms = Terms(graph)
    means: dict[Node, Mean] = {}
    seen, pending = set(), [(loss, False)]
    while pending:
        value, learnt = term = pending.pop()  # `learnt` says that a weight multiplies the term
        node = value.producer
        if value not in terms.fed or term in seen or (node and terms.is_fixed_mean(node)):
            continue
        seen.add(term)
        if node is None:
            return None
        if node.op in ("Add", "Sub", "Neg", *TRANSPARENT):
            pending += [(operand, learnt) for operand in node.operands]
        elif (scaled := terms.scaled(node)) and not terms.is_open_mean(node):
            pending.append((scaled[0], learnt or scaled[1] in terms.unknown))
        # A learnt factor's own gradient would need the mean over the whole update, which no micro-batch has.
        elif not learnt and (mean := means.get(node) or terms.counted_mean(node, f"stageline/count{len(means)}")):
            means[node] = mean
        else:
            return None
    return list(means.values())


class Terms:
    """Tells how a scalar is made of sums over the examples."""

    def __init__(self, graph: Graph) -> None:
        self.fed, self.unknown = descendants(graph.nodes, graph.inputs_with(Role.FEED)), beyond_feeds(graph)

    def scaled(self, node: Node) -> tuple[Value, Value] | None:
        """The term and the factor or divisor, if the node scales by what is the same in each micro-batch."""
        pairs = {"Mul": [node.operands, node.operands[::-1]], "Div": [node.operands]}.get(node.op, [])
        return next(((term, by) for term, by in pairs if term in self.fed and by not in self.fed), None)

    def summed(self, value: Value) -> Value | None:
        """What `value` is the sum of, if each sample's part of that is its own."""
        node = viewed_through(value, TRANSPARENT).producer
        if not node or node.op != "ReduceSum" or value not in self.fed:
            return None
        for inner in ancestors(node.operands[:1]) & self.fed - self.unknown:
            maker = inner.producer
            if maker and maker.op.startswith("Reduce") and maker.operands[-1].size == len(inner.shape):
                return None  # it depends on a statistic of the whole micro-batch
        return node.operands[0]

    def is_fixed_mean(self, node: Node) -> bool:
        """Whether the node divides a sum by the number of its elements, or of its rows."""
        term, by = self.scaled(node) or (None, None)
        if term is None or by is None or not by.number or (summand := self.summed(term)) is None:
            return False
        divisor = by.number if node.op == "Div" else 1 / by.number
        counts = (*summand.shape, *itertools.accumulate(summand.shape, operator.mul))
        return any(isinstance(count, int) and math.isclose(abs(divisor), count, rel_tol=1e-6) for count in counts)

    def is_open_mean(self, node: Node) -> bool:
        """Likewise, where that number is an open size, and so may differ between micro-batches."""
        term, by = self.scaled(node) or (None, None)
        if (
            term is None
            or by is None
            or node.op != "Div"
            or not by.holds_sizes
            or (summand := self.summed(term)) is None
        ):
            return False
        return np.asarray(by.const).item() in (*summand.shape, *itertools.accumulate(summand.shape, operator.mul))

    def adds_up(self, value: Value) -> bool:
        """Whether the value for a big batch is a fixed multiple of the sum of its values for the micro-batches."""
        seen, pending = {value}, [value]
        while pending:
            node, parts = viewed_through(term := pending.pop(), TRANSPARENT).producer, []
            if node and node.op in ("Add", "Sub", "Neg"):
                parts = node.operands
            elif node and (scaled := self.scaled(node)):
                parts = [scaled[0]]
            elif self.summed(term) is None:
                return False
            pending += set(parts) - seen
            seen.update(parts)
        return True

    def counted_mean(self, division: Node, name: str) -> Mean | None:
        """Looks through the guards that keep a divisor from being zero, to the count itself."""
        if division.op != "Div" or division.operands[1] in self.unknown or not self.adds_up(division.operands[0]):
            return None
        value, count = division.operands[1], Count(name)
        while (node := value.producer) is not None:
            fixed = [float(x.number) for x in node.operands if x.number is not None]
            varying = [x for x in node.operands if x.const is None]
            guard = len(fixed) == len(varying) == 1 and len(node.inputs) == 2 and count.floor == -math.inf
            if guard and node.op == "Add":
                count = replace(count, offset=count.offset + fixed[0])
            elif guard and node.op in ("Max", "Clip"):
                count = replace(count, floor=fixed[0])
            elif node.op not in TRANSPARENT:
                break
            value = varying[0]
        return Mean(division, value, count) if self.is_open_mean(division) or self.adds_up(value) else None
