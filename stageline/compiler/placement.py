"""Giving every node a stage, and every stage a device."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from stageline.compiler.plan import AUTO, EMBEDDINGS, OPTIMIZER, Layout, Plan, Request
from stageline.compiler.training.means import beyond_feeds
from stageline.ir.errors import Error
from stageline.ir.graph import Graph, Node, Place, Role, Value, ancestors, readers
from stageline.ir.operators import TAKE


def place(plan: Plan, request: Request) -> None:
    """Nodes are in stage order and read nothing from a later stage. Stages count from 0 without gaps."""
    graph, layout = plan.graph, plan.layout
    stages = stages_on(graph, layout)
    devices = dict(enumerate(layout.devices)) | {-1: max(layout.devices) + 1}  # the host comes before every stage
    if EMBEDDINGS in layout.offloaded:
        hosted = ancestors(node.output for node in table_lookups(graph))
        stages |= {value.producer: -1 for value in hosted if value.producer}
    numbers = {stage: number for number, stage in enumerate(sorted(set(stages.values()) or {0}))}
    graph.devices = [devices[stage] for stage in numbers]
    if OPTIMIZER in layout.offloaded and request.optimizer and -1 not in numbers:
        graph.devices.append(devices[-1])
    plan.host = devices[-1] if devices[-1] in graph.devices else None
    plan.chips = plan.chips_of(request.target)
    meshes = [{} if device == plan.host else request.target.mesh(device) for device in range(len(plan.chips))]
    plan.axes = list(dict.fromkeys(axis for mesh in meshes for axis, size in mesh.items() if size > 1))
    plan.meshes = [tuple(mesh.get(axis, 1) for axis in plan.axes) for mesh in meshes]
    plan.recomputed = {numbers[stage] for stage in layout.recomputed if stage in numbers}
    for node in graph.nodes:
        node.place = Place(numbers[stages[node]])
    graph.nodes.sort(key=lambda node: node.stage)


def stages_on(graph: Graph, layout: Layout) -> dict[Node, int]:
    return complete(graph, {node: layout.cuts[node.name] for node in graph.nodes if node.name in layout.cuts})


def named_in_full(graph: Graph, layout: Layout) -> Layout:
    """A node of the user's that was inlined has left no name of its own, but its results have."""
    stages = stages_on(graph, layout)
    results = {value.name: stage for node, stage in stages.items() for value in node.outputs}
    return replace(layout, cuts=results | {node.name: stage for node, stage in stages.items()} | dict(layout.cuts))


def table_lookups(graph: Graph) -> dict[Node, Value]:
    """The nodes that pick a weight's rows by the feeds alone, which the host can do. Each with its table."""
    unknown, found = beyond_feeds(graph), {}
    for node in graph.nodes:
        if node.op == TAKE and node.operands[1] not in unknown:
            table = node.operands[0]
            table = table.producer.operands[0] if table.producer and table.producer.op == "Reshape" else table
            if table.role is Role.WEIGHT:
                found[node] = table
    return found


@dataclass(frozen=True)
class Annotations:
    """What the model says of its own placement."""

    stages: dict[Node, int]  # of the nodes that have one
    devices: tuple[int, ...]  # of each stage
    partial: bool  # whether some weight is read by a node that has none

    def layout(self, graph: Graph) -> Layout:
        """Other nodes follow their inputs."""
        cuts = {node.name: stage for node, stage in complete(graph, self.stages).items()}
        return Layout(cuts, self.devices, annotated=True)


def read_annotations(graph: Graph, request: Request) -> Annotations | None:
    """None if there are none, or if the request asks for a number of devices that they do not allow."""
    devices = _annotated_devices(request)
    given = {node: stage for node in graph.nodes if (stage := _stage(node.place)) is not None}
    if not given:
        return None
    completed = complete(graph, given)
    for node, stage in given.items():
        if completed[node] != stage:
            raise _backwards(node, stage, completed, given)
    partial = any(value.role is Role.WEIGHT for node in graph.nodes if node not in given for value in node.operands)
    count, wanted = len(set(devices.values())), request.devices
    if partial and wanted is None and request.target.listed > count:
        wanted = request.target.listed
    if wanted in (None, AUTO, count):
        used = sorted(set(given.values()))
        numbers = sorted({devices[stage] for stage in used})
        stages = {node: used.index(stage) for node, stage in given.items()}
        return Annotations(stages, tuple(numbers.index(devices[stage]) for stage in used), partial)
    ascending = list(devices.values()) == sorted(devices.values())
    if partial and ascending and isinstance(wanted, int) and max(devices.values()) < wanted:
        return Annotations({node: devices[stage] for node, stage in given.items()}, tuple(range(wanted)), partial)
    return None


def _stage(place: Place) -> int | None:
    """With no stage of its own, a node's stage is its device."""
    return place.device if place.stage is None else place.stage


def _annotated_devices(request: Request) -> dict[int, int]:
    """The device of each annotated stage. Stages that name none are shared out, if there are fewer devices."""
    places = set(request.source.places.values())
    stages = sorted({stage for place in places if (stage := _stage(place)) is not None})
    named: dict[int, int] = {}
    for place in places:
        stage = _stage(place)
        if stage is not None and place.device is not None and named.setdefault(stage, place.device) != place.device:
            first, second = sorted((named[stage], place.device))
            raise Error(f"Stage {stage} is placed on both device {first} and device {second}. A stage has one device.")
    count = request.devices
    if isinstance(count, int) and not named and 1 < count <= len(stages):
        in_turn = request.schedule == "interleaved"
        return {stage: n % count if in_turn else n * count // len(stages) for n, stage in enumerate(stages)}
    return {stage: named.get(stage, stage) for stage in stages}


def complete(graph: Graph, given: Mapping[Node, int]) -> dict[Node, int]:
    """A node goes to its given stage or its latest input's, whichever is later. With neither, it joins its readers."""
    stages: dict[Node, int] = {}
    for node in graph.nodes:
        known = [stages[value.producer] for value in node.operands if value.producer in stages]
        if known or node in given:
            stages[node] = max([*known, given.get(node, 0)])
    reading, first = readers(graph.nodes), min(given.values(), default=0)
    for node in reversed(graph.nodes):
        if node not in stages:
            stages[node] = min((stages[reader] for x in node.outputs for reader in reading[x]), default=first)
    return stages


def _backwards(node: Node, stage: int, stages: Mapping[Node, int], given: Mapping[Node, int]) -> Error:
    later = node
    while later is node or later not in given:
        later = next(x.producer for x in later.operands if x.producer and stages[x.producer] > stage)
    return Error(
        f"{node.name} ({node.op}, stage {stage}) depends on {later.name} ({later.op}, stage {given[later]}). "
        "A stage cannot read from a later one. To return to an earlier device, open a new stage on it."
    )
