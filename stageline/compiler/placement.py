"""Giving every node a stage, and every stage a device."""

import itertools
from collections.abc import Mapping

import numpy as np

from stageline.compiler.cost import PER_ELEMENT, cost
from stageline.compiler.plan import Plan, Request
from stageline.ir.errors import Error
from stageline.ir.graph import Graph, Node, Place, Role, descendants, readers

_MOST_CANDIDATES = 600


def place(plan: Plan, request: Request) -> None:
    """Nodes are in stage order and read nothing from a later stage. Stages and devices count from 0 without gaps."""
    graph = plan.graph
    devices = _annotated_devices(request)
    if devices is None:
        count = request.devices or 1
        plan.cuts = dict(request.cuts) if request.cuts else balanced_cuts(graph, count)
        devices = {stage: stage for stage in range(count)}
        stages = _complete(graph, {node: plan.cuts[node.name] for node in graph.nodes if node.name in plan.cuts})
    else:
        given = {node: stage for node in graph.nodes if (stage := _stage(node.place)) is not None}
        stages = _complete(graph, given, first=min(devices))
        for node, stage in given.items():
            if stages[node] != stage:
                raise _backwards(node, stage, stages, given)

    numbers = {stage: number for number, stage in enumerate(sorted(set(stages.values()) or {min(devices)}))}
    used = sorted({devices[stage] for stage in numbers})
    graph.devices = [used.index(devices[stage]) for stage in numbers]
    for node in graph.nodes:
        node.place = Place(numbers[stages[node]])
    graph.nodes.sort(key=lambda node: node.stage)


def _stage(place: Place) -> int | None:
    """With no stage of its own, a node's stage is its device."""
    return place.device if place.stage is None else place.stage


def _annotated_devices(request: Request) -> dict[int, int] | None:
    """The device of each annotated stage, or None if there are none or the request asks for another layout."""
    places = set(request.source.places.values())
    stages = sorted({stage for place in places if (stage := _stage(place)) is not None})
    named: dict[int, int] = {}
    for place in places:
        stage = _stage(place)
        if stage is not None and place.device is not None and named.setdefault(stage, place.device) != place.device:
            first, second = sorted((named[stage], place.device))
            raise Error(f"Stage {stage} is placed on both device {first} and device {second}. A stage has one device.")
    count = request.devices
    if count and not named and 1 < count <= len(stages):
        return {stage: number * count // len(stages) for number, stage in enumerate(stages)}
    devices = {stage: named.get(stage, stage) for stage in stages}
    return devices if devices and count in (None, len(set(devices.values()))) else None


def _complete(graph: Graph, given: Mapping[Node, int], first: int = 0) -> dict[Node, int]:
    """A node goes to its given stage or its latest input's, whichever is later. With neither, it joins its readers."""
    stages: dict[Node, int] = {}
    for node in graph.nodes:
        known = [stages[value.producer] for value in node.operands if value.producer in stages]
        if known or node in given:
            stages[node] = max([*known, given.get(node, 0)])
    reading = readers(graph.nodes)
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


def balanced_cuts(graph: Graph, count: int) -> dict[str, int]:
    """The stage of each of the user's nodes: `count` runs of about equal work, cut where little has to cross."""
    fed = descendants(graph.nodes, graph.inputs_with(Role.FEED))
    nodes = [node for node in graph.nodes if node.output in fed]
    if count == 1:
        return {node.name: 0 for node in nodes}

    # A cut at i comes before nodes[i]. The nodes that stand for one of the user's stay together.
    last = {node.name: i for i, node in enumerate(nodes)}
    reach = list(itertools.accumulate((last[node.name] for node in nodes), max))
    cuts = np.array([i + 1 for i in range(len(nodes) - 1) if reach[i] == i], int)
    if len(cuts) + 1 < count:
        raise Error(f"The model has work for at most {len(cuts) + 1} devices, so it cannot be split over {count}.")
    work = np.cumsum([0, *(cost(node) + 1 for node in nodes)], dtype=float)
    traffic = _traffic(nodes) * PER_ELEMENT
    if len(cuts) > (most := max(_MOST_CANDIDATES, 4 * count)):
        cuts = np.array([run[traffic[run].argmin()] for run in np.array_split(cuts, most)])
    points = np.array([0, *cuts, len(nodes)])

    # A high power of each stage's time stands for the slowest stage, and still evens out the others.
    time = work[points] - work[points, None] + traffic[points] + traffic[points, None]
    penalty = np.where(points > points[:, None], (time / work[-1]) ** 8, np.inf)
    best, choices = penalty[0], []
    for _ in range(count - 1):
        totals = best[:, None] + penalty
        best = totals.min(0)
        choices.append(totals.argmin(0))
    chosen = list(itertools.accumulate(reversed(choices), lambda end, starts: starts[end], initial=len(points) - 1))
    borders = np.sort(points[chosen])
    return {node.name: int(np.searchsorted(borders, i, side="right")) for i, node in enumerate(nodes)}


def _traffic(nodes: list[Node]) -> np.ndarray:
    """How many elements cross each cut."""
    last_read = {value: i for i, node in enumerate(nodes) for value in node.operands}
    change = np.zeros(len(nodes) + 2)
    for i, node in enumerate(nodes):
        for value in node.outputs:
            change[i + 1] += value.size
            change[last_read.get(value, i) + 1] -= value.size
    return np.cumsum(change)[:-1]
