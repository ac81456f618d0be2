"""What any run of links would cost as a stage, estimated from one plan for a single device.

A table is indexed by a stage's first link and by the link after its last.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from stageline.compiler.lowering.cost import kernel_work, priced, shares
from stageline.compiler.lowering.memory import constants, foreign_bytes, stashes
from stageline.compiler.placement import table_lookups
from stageline.compiler.plan import EMBEDDINGS, OPTIMIZER, Plan, Program, Request
from stageline.compiler.planning.chain import Chain
from stageline.compiler.targets import Chip
from stageline.compiler.training.pieces import heads
from stageline.ir.graph import Graph, Phase, Role, Value
from stageline.ir.operators import VIEWS

_UPDATE_OPERATIONS = 25  # for each parameter
_NEARBY = 8  # links within which a recomputing stage looks for a narrow checkpoint


@dataclass(frozen=True)
class StageContext:
    """What a stage's load depends on, besides its nodes."""

    chip: Chip
    slots: int  # micro-batches between its forward pass and the last that reads its stash
    deferred: int  # and between its backward pass and its weights' gradients
    tied: bool  # whether the weights that it shares with other stages stay on its device


class Load(NamedTuple):
    """Numbers, or arrays of them."""

    seconds: Any  # for each micro-batch
    forward: Any  # the forward pass's part of them
    update: Any  # seconds for each update
    held: Any  # bytes that are the stage's own
    scratch: Any  # bytes that it can share with other stages of its device


class Baseline:
    """What all estimates start from: the forward graph, and the plan that was built from it for a single device."""

    def __init__(self, chain: Chain, graph: Graph, single: Plan) -> None:
        self.chain, self.graph, self.single = chain, graph, single
        self._tables: dict[bytes, np.ndarray] = {}
        self._parts = [
            (program.phase is not Phase.FORWARD, kernel_work(kernel, program), shares(kernel, single.chips[0]))
            for program in single.programs
            for kernel in program.kernels
        ]
        self._known: dict[int, tuple[Chip, np.ndarray]] = {}

    def seconds(self, chip: Chip) -> np.ndarray:
        """Up to each link, of the forward and of the backward pass."""
        if id(chip) not in self._known:
            seconds, last = np.zeros((2, len(self.chain) + 1)), len(self.chain) - 1
            for backward, work, parts in self._parts:
                total = priced(work, chip)
                for name, share in parts.items():
                    seconds[int(backward), self.chain.links.get(name, last) + 1] += total * share
            self._known[id(chip)] = chip, seconds.cumsum(1)
        return self._known[id(chip)][1]

    def table(self, blocks: Iterable[tuple[int, int, int, int, float]]) -> np.ndarray:
        """Each block (a, b, c, d, amount) counts for the stages [i, j) with a < i <= b and c < j <= d."""
        rows = np.array(list(blocks), float).reshape(-1, 5)
        if (key := rows.tobytes()) not in self._tables:
            corners = np.zeros((len(self.chain) + 2,) * 2)
            (a, b, c, d), amounts = rows[:, :4].T.astype(int) + 1, rows[:, 4]
            for first, second, sign in ((a, c, 1), (b, c, -1), (a, d, -1), (b, d, 1)):
                np.add.at(corners, (first, second), sign * amounts)
            for above, row in itertools.pairwise(corners):  # far faster than a cumulative sum down the columns
                row += above
            self._tables[key] = corners.cumsum(1, out=corners)[:-1, :-1]
        return self._tables[key]


class Estimates:
    def __init__(self, baseline: Baseline, request: Request, pieces: bool, offloaded: frozenset[str]) -> None:
        self.baseline, self.request, self.offloaded, self.table = baseline, request, offloaded, baseline.table
        chain, graph, single = baseline.chain, baseline.graph, baseline.single
        self.chain = chain
        self.hosted = table_lookups(graph) if EMBEDDINGS in offloaded else {}
        self.size = len(chain) + 1
        self.pieces = {node.name: head.pieces for head in (heads(graph) if pieces else ()) for node in head.nodes}
        self.again = sorted({chain.links[name] for name in self.pieces}) if single.trained else []
        self._known: dict[tuple[int, int, int, bool], Callable[[StageContext, bool], Load]] = {}
        self._weigh(graph, single)
        self._trace(graph)
        self._measure(single)

    def _weigh(self, graph: Graph, single: Plan) -> None:
        hosted = self.hosted
        skipped = {*hosted, *(node.operands[0].producer for node in hosted)}
        uses = _uses(self.chain, (node for node in graph.nodes if node not in skipped))
        uses = {value: links for value, links in uses.items() if value.role is Role.WEIGHT}
        optimizer, trained = self.request.optimizer, set(single.trained)
        parts = {x.name: x for program in single.programs for x in program.inputs if x.role is Role.WEIGHT}
        own = {x: parts.get(x.name, x) for x in {*uses, *hosted.values()}}  # as a shard has it
        gradient = {x: own[x].nbytes * (x.name in trained) for x in own}
        state = {
            x: x.dtype.itemsize * sum(map(math.prod, optimizer.rule_for(own[x].name).slots(own[x].shape).values()))
            if optimizer and size
            else 0
            for x, size in gradient.items()
        }
        if self.request.shard_optimizer:
            state = {x: size // self.request.target.replicas for x, size in state.items()}
        away = set(gradient) if OPTIMIZER in self.offloaded else set(hosted.values())
        streamed = {x: 5 * gradient[x] + 2 * state[x] for x in gradient}  # to clear, to square, and to update
        self.on_host = sum(streamed[x] for x in away), sum(gradient[x] for x in away)

        def owned(amounts: Mapping[Value, int]) -> np.ndarray:
            return self.table((-1, x[0], x[0], self.size - 1, amounts[v]) for v, x in uses.items() if v not in away)

        self.weights = self.touched(uses, {x: own[x].nbytes + gradient[x] for x in uses})
        self.borrowed = self.touched(uses, {x: own[x].nbytes + gradient[x] for x in uses}, first=False)
        self.state, self.streamed, self.trained = owned(state), owned(streamed), owned(gradient)
        self.lent = self.leaving({x: links for x, links in uses.items() if x not in away}, gradient)
        self.exchanged = self.touched(uses, gradient) - self.trained + self.lent
        self.tie = max((x for x in uses if len(uses[x]) > 1), key=lambda x: x.nbytes, default=None)
        self.tie_links = uses[self.tie] if self.tie else []

    def _trace(self, graph: Graph) -> None:
        uses = _uses(self.chain, graph.nodes)
        for node in graph.nodes:  # the host does not take a view of what it has looked up
            if node.op in VIEWS and node.operands[0].producer in self.hosted:
                uses[node.operands[0]] = uses.pop(node.output, uses[node.operands[0]])
        born = {x: -1 if x.producer in self.hosted else self.chain.link(x.producer) for x in uses if x.producer}
        lives = {x: sorted({link, *uses[x]}) for x, link in born.items() if uses[x][-1] > link}
        sizes, ones = {x: x.nbytes for x in lives}, dict.fromkeys(lives, 1)
        self.received, self.sent = self.touched(lives, sizes, first=False), self.leaving(lives, sizes)
        self.messages = self.touched(lives, ones, first=False) + self.leaving(lives, ones)
        self.crossing = self.sent[0]
        windows = np.lib.stride_tricks.sliding_window_view(
            np.pad(self.crossing[1:-1] if self.size > 2 else np.zeros(1), _NEARBY + 1, "edge"), 2 * _NEARBY + 1
        )
        self.narrow = np.cumsum(windows.min(1))  # up to each link

    def _measure(self, single: Plan) -> None:
        stashed = {x for values in stashes(single.programs).values() for x in values}
        saved, fixed = defaultdict(set), defaultdict(set)
        working = np.zeros(self.size)
        for program in single.programs:
            for kernel, live in zip(program.kernels, self._live(program, stashed), strict=True):
                links = [self.chain.link(node) for node in kernel.nodes]
                np.maximum.at(working, links, live + foreign_bytes(kernel))
                for value in constants(kernel, program):
                    fixed[value].add(links[0])
                for node, link in zip(kernel.nodes, links, strict=True) if program.phase is not Phase.FORWARD else ():
                    for value in stashed.intersection(map(program.base, node.operands)):
                        saved[value].add(link)
        in_pieces = {x for x in saved if x.producer and x.producer.name in self.pieces}
        for value in in_pieces:
            working[list(saved[value])] += self._bytes(value)
        self.saved = self.touched({x: sorted(links) for x, links in saved.items() if x not in in_pieces})
        self.constants = self.touched({x: sorted(links) for x, links in fixed.items()})
        self.working = _greatest(working)
        self.widest = _greatest(np.append(np.diagonal(self.saved, 1), 0))

    def _bytes(self, value: Value) -> float:
        return value.nbytes / (self.pieces.get(value.producer.name, 1) if value.producer else 1)

    def _live(self, program: Program, stashed: set[Value]) -> Iterable[float]:
        """The bytes of scratch space in use at each kernel."""
        last = {program.base(x): step for step, kernel in enumerate(program.kernels) for x in kernel.inputs}
        change = np.zeros(len(program.kernels) + 1)
        for step, kernel in enumerate(program.kernels):
            for value in (x for x in kernel.outputs if x not in stashed):
                change[step] += self._bytes(value)
                change[last.get(value, step) + 1] -= self._bytes(value)
        return change.cumsum()[:-1]

    def touched(
        self, uses: Mapping[Value, list[int]], amounts: Mapping[Value, int] | None = None, first: bool = True
    ) -> np.ndarray:
        """The total of the values that a stage uses. Without `first`, of those that an earlier stage uses too."""
        return self.table(
            (before, link, link, self.size - 1, amounts[value] if amounts else value.nbytes)
            for value, links in uses.items()
            for before, link in itertools.pairwise([-1] * first + links)
        )

    def leaving(self, uses: Mapping[Value, list[int]], amounts: Mapping[Value, int]) -> np.ndarray:
        """The total of the values that a stage is the first to use, and not the last."""
        return self.table((-1, links[0], links[0], links[-1], amounts[value]) for value, links in uses.items())

    def stages(self, i: Any, j: Any, chip: Chip, tied: bool) -> Callable[[StageContext, bool], Load]:
        """The loads of the stages from links i to j, as a function of their context and of whether they recompute."""
        at, training = (i, j), bool(self.request.optimizer)
        forward, backward = self.baseline.seconds(chip)
        received, sent, saved = self.received[at], self.sent[at], self.saved[at]
        moving = (received + sent) * (1 / chip.link + 2 / chip.bandwidth) / 2 + self.messages[at] * chip.dispatch
        once = forward[j] - forward[i] + backward[j] - backward[i] + moving * (1 + training)
        twice, first = once + forward[j] - forward[i], forward[j] - forward[i] + moving
        for link in self.again:
            once = once + ((i <= link) & (link < j)) * (forward[link + 1] - forward[link])

        lent, borrowed = self.lent[at], self.borrowed[at]
        update = self.streamed[at] * chip.prices["far bytes"]
        update = update + self.trained[at] / 4 * _UPDATE_OPERATIONS * chip.prices["operations"]
        update = update + 2 * np.maximum(self.exchanged[at] - tied * (lent + borrowed / 2), 0) / chip.link
        replicas = self.request.target.replicas
        update = update + 2 * (1 - 1 / replicas) * self.trained[at] * (1 / chip.link + 1 / chip.bandwidth)
        held = self.weights[at] + self.state[at] + self.constants[at] + 2 * (received + sent * training)
        held, scratch = held + (-borrowed if tied else lent), self.working[at] + received + sent
        checkpoint = np.maximum((self.narrow[j] - self.narrow[i]) / np.maximum(j - i, 1), 1)
        most = np.maximum(saved / (self.widest[at] + 1), 1)

        def load(context: StageContext, recomputing: bool) -> Load:
            if not recomputing:
                return Load(once, first, update, held + (context.slots + context.deferred / 2) * saved, scratch)
            # As many runs as make the checkpoints and one run least.
            runs = np.minimum(np.maximum(np.sqrt(saved / (context.slots * checkpoint)), 1), most)
            kept = context.slots * (received + (runs - 1) * checkpoint) + context.deferred * saved
            return Load(twice, first, update, held + kept, scratch + saved / runs)

        return load

    def stage(self, i: int, j: int, context: StageContext, recomputing: bool) -> Load:
        if (key := (i, j, id(context.chip), context.tied)) not in self._known:
            self._known[key] = self.stages(i, j, context.chip, context.tied)
        return self._known[key](context, recomputing)

    def host_seconds(self) -> float:
        """That the host adds to an update."""
        host, (streamed, exchanged) = self.request.target.host, self.on_host
        return streamed * host.prices["far bytes"] + exchanged / host.link


def _uses(chain: Chain, nodes: Iterable[Any]) -> dict[Value, list[int]]:
    found = defaultdict(set)
    for node in nodes:
        for value in node.operands:
            found[value].add(chain.link(node))
    return {value: sorted(links) for value, links in found.items()}


def _greatest(amounts: np.ndarray) -> np.ndarray:
    """The table of the greatest of each link's amount."""
    return np.maximum.accumulate(np.triu(np.broadcast_to(np.roll(amounts, 1), (len(amounts),) * 2), 1), axis=1)
