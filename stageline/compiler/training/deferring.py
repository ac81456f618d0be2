"""Setting the weights' gradients apart from the rest of the backward pass, for a schedule that puts them off."""

from dataclasses import replace

from stageline.compiler.plan import Plan, Request
from stageline.compiler.schedules import sets_weights_apart
from stageline.ir.graph import Graph, Node, Phase, readers
from stageline.ir.operators import PUT


def defer_weights(plan: Plan, request: Request) -> None:
    """The products that no other stage waits for have a phase of their own, with what only they need and lead to.

    Cheap sums, such as a bias's gradient, stay: putting them off would stash more than it saves.
    """
    if not request.optimizer or not sets_weights_apart(plan.layout.schedule):
        return
    backward = [node for node in plan.graph.nodes if node.place.phase is Phase.BACKWARD]
    reading, fetched = readers(backward), set(plan.graph.outputs.values())
    urgent: set[Node] = set()
    for node in reversed(backward):
        after = [reader for value in node.outputs for reader in reading[value]]
        if not fetched.isdisjoint(node.outputs) or any(x in urgent or x.stage != node.stage for x in after):
            urgent.add(node)
    later: set[Node] = set()
    for node in backward:
        if node not in urgent and (node.op in ("MatMul", PUT) or any(x.producer in later for x in node.operands)):
            later.add(node)
    for node in reversed(backward):
        after = [reader for value in node.outputs for reader in reading[value]]
        if node not in urgent and after and later.issuperset(after):
            later.add(node)
    for node in later:
        node.place = replace(node.place, phase=Phase.WEIGHTS)


def bring_forward(graph: Graph) -> None:
    """Whatever the backward pass reads is no longer put off.

    A backend may give a node a new reader: a fused attention's gradient reads what the recomputed attention saves.
    """
    for node in reversed(graph.nodes):
        for maker in (value.producer for value in node.operands if node.place.phase is Phase.BACKWARD):
            if maker and maker.place.phase is Phase.WEIGHTS:
                maker.place = replace(maker.place, phase=Phase.BACKWARD)
