"""Lowering the graph for its backend, and cutting it into one program for each stage and phase."""

from collections import defaultdict
from collections.abc import Mapping

from stageline.builder.emitter import Emitter
from stageline.compiler.graph.rewriting import clone, drop_dead_nodes, rewrite
from stageline.compiler.plan import Plan, Program, Request
from stageline.compiler.training.deferring import bring_forward
from stageline.ir.graph import Graph, Node, Place, Value, viewed_through
from stageline.ir.operators import MOVE, VIEWS


def lower(plan: Plan, request: Request) -> None:
    """The backend can run every node, and a node computes whatever leaves a device."""
    graph = plan.graph
    places = {name: value.producer.place if value.producer else Place(0) for name, value in graph.outputs.items()}
    request.lowering.prepare(graph)
    bring_forward(graph)
    rewrite(graph, *request.lowering.rules)
    _compute_what_leaves(graph, places)


def partition(plan: Plan, request: Request) -> None:
    """Every node is in the program of its stage and phase, and programs know what they take and give."""
    graph = plan.graph
    repeat_views(graph)
    groups: dict[Place, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.op != MOVE:
            groups[node.place].append(node)
    plan.programs = [
        Program(nodes[0].stage, at.phase, graph.devices[nodes[0].stage], nodes, at.replica)
        for at, nodes in groups.items()
    ]
    plan.programs.sort(key=lambda program: (program.phase, program.replica is not None, program.stage))

    leaving = {*graph.outputs.values(), *(node.operands[0] for node in graph.nodes if node.op == MOVE)}
    for program in plan.programs:
        made = {value for node in program.nodes for value in node.outputs}
        read = dict.fromkeys(value for node in program.nodes for value in node.operands)
        program.inputs = [value for value in read if value not in made and value.const is None]
        leaving.update(program.inputs)
    for program in plan.programs:
        program.outputs = [value for node in program.nodes for value in node.outputs if value in leaving]


def _compute_what_leaves(graph: Graph, places: Mapping[str, Place]) -> None:
    """Only a program has results to fetch or to move. `places` are where the outputs were made."""
    b, nodes, graph.nodes = Emitter(graph), graph.nodes, []

    def computed(value: Value, place: Place, name: str) -> Value:
        if value.producer and value.producer.op != MOVE:
            return value
        with b.at(place, name):
            return b.op.Identity(b.tensor(value)).value

    for node in nodes:
        if node.op == MOVE:
            node.inputs = (computed(node.operands[0], node.place, node.name),)
        graph.nodes.append(node)
    graph.outputs = {name: computed(value, places[name], name) for name, value in graph.outputs.items()}


def repeat_views(graph: Graph) -> None:
    """A program takes a view again, rather than having it stashed or sent, if what it views is at hand anyway."""
    nodes, graph.nodes = graph.nodes, []
    clones: dict[Place, dict[Value, Value]] = defaultdict(dict)

    def local(value: Value, place: Place) -> Value:
        view = value.producer
        if view and view.op in VIEWS and view.place != place and value not in clones[place] and _at_hand(value, place):
            local(view.operands[0], place)
            graph.nodes.append(clone(graph, view, clones[place], place=place))
        return clones[place].get(value, value)

    for node in nodes:
        node.inputs = tuple(value and local(value, node.place) for value in node.inputs)
        graph.nodes.append(node)
    drop_dead_nodes(graph)


def _at_hand(value: Value, place: Place) -> bool:
    same_stage = value.producer is not None and value.producer.stage == place.stage
    return same_stage or viewed_through(value, VIEWS).producer is None
