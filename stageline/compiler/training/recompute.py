"""Trading time for memory: running forward nodes again in the backward pass, instead of stashing their results."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator

import numpy as np

from stageline.compiler.graph.rewriting import clone, drop_dead_nodes, is_pure
from stageline.compiler.importing.importer import KEPT
from stageline.compiler.plan import Plan, Request
from stageline.compiler.schedules import in_flight, lanes_of
from stageline.ir.graph import Node, Phase, Place, Value, viewed_through
from stageline.ir.operators import TAP, VIEWS


def recompute(plan: Plan, request: Request) -> None:
    """A recomputing stage stashes only its inputs and its checkpoints, and no stage stashes the pieces of a product.

    The rest is made again just before it is needed, so only what lies between two checkpoints is held at once.
    """
    if not request.optimizer or not (plan.recomputed or plan.pieces):
        return
    graph, again = plan.graph, set(plan.pieces)
    forward: dict[int, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.place.phase is Phase.FORWARD and node.stage in plan.recomputed:
            forward[node.stage].append(node)
    backward = [node for node in graph.nodes if node.place.phase is Phase.BACKWARD]
    saved = {viewed_through(value, VIEWS) for node in backward for value in node.operands}
    slots = in_flight(lanes_of(plan.layout.schedule, plan.passing, request.micro_batches, training=True))
    for stage, nodes in forward.items():
        kept = {node.output for node in nodes if node.op == TAP and node.attrs["of"] == KEPT}
        kept = kept or _checkpoints(nodes, saved, slots[stage])
        again.update(node for node in nodes if is_pure(node) and not kept.issuperset(node.outputs))

    clones: dict[int, dict[Value, Value]] = defaultdict(dict)
    order = {node: number for number, node in enumerate(graph.nodes)}
    graph.nodes = [node for node in graph.nodes if node.place.phase is not Phase.BACKWARD]
    for node in backward:
        made, place = clones[node.stage], Place(node.stage, phase=Phase.BACKWARD)
        for missing in sorted(_missing(node, again, made), key=order.__getitem__):
            graph.nodes.append(clone(graph, missing, made, place=place))
        node.redirect(made)
        graph.nodes.append(node)
    drop_dead_nodes(graph)


def _missing(reader: Node, again: Collection[Node], made: Collection[Value]) -> set[Node]:
    """The nodes of the reader's stage that must run again before it can."""
    found, pending = set(), [reader]
    while pending:
        for value in pending.pop().operands:
            node = value.producer
            if node and node in again and node not in found and node.stage == reader.stage and value not in made:
                found.add(node)
                pending.append(node)
    return found


def _checkpoints(nodes: list[Node], saved: Collection[Value], slots: int) -> set[Value]:
    """What crosses the borders of the runs of nodes for which checkpoints and the longest run together take least."""
    last_read = {viewed_through(value, VIEWS): step for step, node in enumerate(nodes) for value in node.operands}
    lives = [(x, step, last_read.get(x, step)) for step, node in enumerate(nodes) for x in node.outputs]
    change, held = np.zeros(len(nodes) + 2), np.zeros(len(nodes) + 1)
    for value, born, dies in lives:
        change[born + 1] += value.nbytes
        change[dies + 1] -= value.nbytes
        held[born + 1] += value.nbytes * (value in saved)
    crossing, held = np.cumsum(change), np.cumsum(held)  # both before each node

    def borders(runs: int) -> Iterator[int]:
        """The narrowest place near each even share of what is saved."""
        for middle in held[-1] * np.arange(1, runs) / runs:
            low, high = np.searchsorted(held, middle + np.array([-0.5, 0.5]) * held[-1] / runs)
            near = range(max(low, 1), min(max(high, low + 1), len(nodes)))
            yield from sorted(near, key=lambda step: (crossing[step], abs(held[step] - middle)))[:1]

    def memory(steps: list[int]) -> float:
        return slots * crossing[steps].sum() + np.diff(held[[0, *steps, len(nodes)]]).max()

    counts = itertools.takewhile(lambda runs: runs <= len(nodes), (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64))
    best = min((sorted(set(borders(runs))) for runs in counts), key=memory)
    return {value for value, born, dies in lives if any(born < step <= dies for step in best)}
