"""Trading time for memory: running a stage's forward pass again, instead of stashing its results."""

from stageline.compiler.plan import Plan, Request
from stageline.compiler.rewriting import clone, drop_dead_nodes, is_pure
from stageline.ir.graph import Phase, Place, Value


def recompute(plan: Plan, request: Request) -> None:
    """With `recompute`, a stage's backward pass reads only the stage's inputs from its forward pass."""
    if not request.recompute:
        return
    graph = plan.graph
    clones: list[dict[Value, Value]] = [{} for _ in graph.devices]
    forward = [node for node in graph.nodes if node.place.phase is Phase.FORWARD]
    backward = [node for node in graph.nodes if node.place.phase is Phase.BACKWARD]
    again = [
        clone(graph, node, clones[node.stage], place=Place(node.stage, phase=Phase.BACKWARD))
        for node in forward
        if is_pure(node)
    ]
    for node in backward:
        node.inputs = tuple(value and clones[node.stage].get(value, value) for value in node.inputs)
    graph.nodes = forward + again + backward
    drop_dead_nodes(graph)
