"""Leaving out the clearing of accumulators that get one gradient in each update."""

from collections import defaultdict

from stageline.compiler.graph.rewriting import drop_dead_nodes
from stageline.compiler.plan import Plan, Request
from stageline.ir.graph import Node, Phase, Value, viewed_through
from stageline.ir.operators import ACCUMULATE, ASSIGN, PUT, VIEWS


def skip_clearing(plan: Plan, request: Request) -> None:
    """With one micro-batch, an accumulator's only gradient overwrites it, which saves two passes over its memory."""
    if not request.lowering.overwrites or plan.micro_batches > 1 or plan.replicas > 1:  # a replica may get none
        return
    graph, adding = plan.graph, defaultdict[Value, list[Node]](list)
    for node in (node for node in graph.nodes if node.op == ACCUMULATE):
        adding[viewed_through(node.operands[0], VIEWS)].append(node)
    clearing = [node for node in graph.nodes if node.op == ASSIGN and node.place.phase is Phase.BEGIN]
    needless = set()
    for node in clearing:
        accumulator = node.operands[0]
        if len(adding[accumulator]) == 1 and _writes_all(adding[accumulator][0], accumulator):
            adding[accumulator][0].attrs = {"overwrites": 1}
            needless.add(node)
    if needless:
        graph.nodes = [node for node in graph.nodes if node not in needless]
        drop_dead_nodes(graph)


def _writes_all(accumulate: Node, accumulator: Value) -> bool:
    """A lookup's gradient goes only to the rows that were looked up."""
    gradient = accumulate.operands[1]
    return gradient.size == accumulator.size and not (gradient.producer and gradient.producer.op == PUT)
