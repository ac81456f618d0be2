"""The pass. It comes after the gradients and the updates are made, so those need no rules of their own."""

from dataclasses import replace

from stageline.builder.emitter import Emitter
from stageline.compiler.graph.rewriting import draws, drop_dead_nodes
from stageline.compiler.lowering.partition import repeat_views
from stageline.compiler.plan import Plan, Request
from stageline.compiler.sharding.hints import feed_constraints, hints
from stageline.compiler.sharding.localising import Shard
from stageline.compiler.sharding.propagation import Propagation, sharing_for
from stageline.ir.dtypes import BOOL
from stageline.ir.errors import Error
from stageline.ir.graph import Node, Place, Role, Value
from stageline.ir.meshes import Constraints
from stageline.ir.operators import MOVE, TAP
from stageline.ir.parts import PARTIAL, Parts
from stageline.ir.sizes import fix, is_open

Mesh = tuple[int, ...]


def shard(plan: Plan, request: Request) -> None:
    """The graph is that of one shard of each device. Its exchanges take tensors from one sharing to another."""
    if not plan.axes:
        return
    _check(plan, request.constraints)
    repeat_views(plan.graph)
    _set_meshes_apart(plan, request.constraints)
    for axis in range(len(plan.axes)):
        _divide(plan, request.constraints, axis)


def _check(plan: Plan, constraints: Constraints) -> None:
    graph = plan.graph
    for node in graph.nodes:
        for op in (op for op, seeded in draws(node) if not seeded):
            culprit = "it" if op == node.op else f"its {op}"
            raise Error(f"{node} would draw other numbers in each shard. Give {culprit} a seed.")
    tapped = {node.attrs["of"]: node.output for node in graph.nodes if node.op == TAP}
    for feed in graph.inputs_with(Role.FEED):  # an axis that is to be split cannot stay open
        given = feed_constraints(feed, constraints).values()
        dims = [dim for dim in given if isinstance(dim, int) and dim < len(feed.shape)]
        if is_open(sizes := [feed.shape[dim] for dim in dims if dim >= -len(feed.shape)]):
            fix(sizes)
    for name, x in ((name, x) for name, x in (tapped | graph.inputs).items() if name in constraints.tensors):
        for axis, constraint in constraints.tensors[name].items():
            if isinstance(constraint, int) and not -len(x.shape) <= constraint < len(x.shape):
                raise Error(f"{name!r} is {x.type}, so it has no dimension {constraint} to split over {axis!r}.")
            if constraint == PARTIAL and (x.is_variable or x.dtype == BOOL or x.dtype.hasobject):
                raise Error(f"{name!r} cannot be a partial sum: it is {'a weight' if x.is_variable else x.type}.")


def _mesh_at(plan: Plan, place: Place) -> Mesh:
    return plan.meshes[plan.graph.devices[place.stage or 0]]


def _set_meshes_apart(plan: Plan, constraints: Constraints) -> None:
    """Each mesh has variables of its own, and reads other meshes' results through moves. A split feed has a tap."""
    graph, b = plan.graph, Emitter(plan.graph)
    for name, x in graph.outputs.items():
        if not x.producer:
            with b.at(Place(0), name):
                graph.outputs[name] = b.op.Identity(b.tensor(x)).value
    made: dict[tuple[Value, object], Value] = {}

    def seen_from(x: Value, node: Node) -> Value:
        mesh = _mesh_at(plan, node.place)
        if x.is_variable:
            return made.setdefault((x, mesh), replace(x, parts=Parts(x.shape)))
        if x.role is Role.FEED and not x.opaque and feed_constraints(x, constraints):
            if (x, node.place) not in made:
                with b.at(node.place, node.name):
                    made[x, node.place] = b.call(TAP, b.tensor(x), of=x.name).value
            return made[x, node.place]
        if x.producer and _mesh_at(plan, x.producer.place) != mesh:
            if (x, mesh) not in made:
                with b.at(x.producer.place, x.producer.name):
                    made[x, mesh] = b.call(
                        MOVE, b.tensor(x), to=mesh, source=Parts(x.shape), target=Parts(x.shape)
                    ).value
                made[x, mesh].opaque = x.opaque
            return made[x, mesh]
        return x

    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        node.inputs = tuple(x and seen_from(x, node) for x in node.inputs)
        graph.nodes.append(node)
    plan.keepers = {twin: plan.keepers[x] for (x, _), twin in made.items() if x in plan.keepers}


def _divide(plan: Plan, constraints: Constraints, axis: int) -> None:
    graph, label = plan.graph, plan.axes[axis]
    meshes = {x: _mesh_at(plan, node.place) for node in graph.nodes for x in node.operands if x.is_variable}
    weights = {(x.name, mesh): x for x, mesh in meshes.items() if x.role is Role.WEIGHT}
    owners = {x: x.owner or x.name for x in meshes}
    whole = {x for x in meshes if owners[x] in plan.sparse}  # whose rows the host picks
    decided = Propagation(
        graph, axis, lambda node: _mesh_at(plan, node.place)[axis], hints(graph, constraints, label), whole
    )
    for (name, mesh), x in weights.items():
        if label in constraints.tensors.get(name, ()) and mesh[axis] > 1 and x not in whole:
            decided.variables[x] = sharing_for(constraints.tensors[name][label], x, mesh[axis])
    decided.forward()
    weight_of = {x: weights[key] for x in meshes if x.role is Role.STATE and (key := (owners[x], meshes[x])) in weights}
    decided.rest(weight_of, may_be_partial=len(set(plan.meshes)) == 1)
    local = Shard(decided)
    local.localise()
    plan.keepers = {local.values[x]: replica for x, replica in plan.keepers.items()}
    drop_dead_nodes(graph)
