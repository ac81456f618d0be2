"""The model as a row of links, between which it may be cut."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from stageline.compiler.placement import complete
from stageline.compiler.plan import KEY
from stageline.ir.graph import Graph, Node, Role, Value, descendants


@dataclass(frozen=True)
class Chain:
    links: dict[str, int]  # of each of the user's nodes, by name
    pins: np.ndarray  # the stage that each link must be in, or -1

    def __len__(self) -> int:
        return len(self.pins)

    def link(self, node: Node) -> int:
        """What the compiler adds under no node's name, such as the loss's seed, comes last."""
        return self.links.get(node.name, len(self) - 1)

    def cuts(self, borders: Sequence[int]) -> dict[str, int]:
        """The stage of each node, when stage s has the links from borders[s] up to borders[s + 1]."""
        stages = np.repeat(np.arange(len(borders) - 1), np.diff(borders)).tolist()
        return {name: stages[link] for name, link in self.links.items()}


def make_chain(graph: Graph, pinned: Mapping[Node, int], most: int, whole: Sequence[Sequence[Node]] = ()) -> Chain:
    """The nodes that depend on the feeds, in about `most` links at most. The others join their first reader.

    No cut falls within one of the `whole` runs of nodes.
    """
    fed, earliest = descendants(graph.nodes, _data(graph)), complete(graph, pinned)
    nodes = sorted((node for node in graph.nodes if node.output in fed or node in pinned), key=earliest.__getitem__)

    # A cut at i comes before nodes[i]. The nodes that stand for one of the user's stay together.
    last = {node.name: i for i, node in enumerate(nodes)}
    for run in whole:
        last[run[0].name] = max(last.get(node.name, 0) for node in run)
    reach = list(itertools.accumulate((last[node.name] for node in nodes), max))
    cuts = np.array([i + 1 for i in range(len(nodes) - 1) if reach[i] == i], int)
    pins = np.array([pinned.get(node, -1) for node in nodes] or [-1])
    if len(cuts) > most:
        traffic = _traffic(nodes)
        narrow = [run[traffic[run].argmin()] for run in np.array_split(cuts, most)]
        cuts = np.union1d(narrow, cuts[pins[cuts] != pins[cuts - 1]])
    links = np.searchsorted(cuts, np.arange(len(nodes)), side="right").tolist()
    placed = complete(graph, dict(zip(nodes, links, strict=True)))
    named = {node.name: link for node, link in placed.items()} | {x.name: placed[x] for x in nodes}
    return Chain(named, np.maximum.reduceat(pins, [0, *cuts]))


def _data(graph: Graph) -> list[Value]:
    """The feeds. One whose values decide a shape has become constants, and a model with none has only those."""
    feeds, read = graph.inputs_with(Role.FEED), {value for node in graph.nodes for value in node.operands}
    own = [feed for feed in feeds if feed.name != KEY]
    if own and all(feed in read or feed.size <= 1 for feed in own):
        return feeds
    return feeds + [value for value in read if value.const is not None and value.size > 1]


def _traffic(nodes: list[Node]) -> np.ndarray:
    """How many bytes cross each cut."""
    last_read = {value: i for i, node in enumerate(nodes) for value in node.operands}
    change = np.zeros(len(nodes) + 2)
    for i, node in enumerate(nodes):
        for value in node.outputs:
            change[i + 1] += value.nbytes
            change[last_read.get(value, i) + 1] -= value.nbytes
    return np.cumsum(change)[:-1]
