"""Layouts worth building, by their estimates."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from stageline.compiler.lowering.fusion import fuse
from stageline.compiler.lowering.partition import lower, partition
from stageline.compiler.passes import build
from stageline.compiler.placement import place, table_lookups
from stageline.compiler.plan import AUTO, EMBEDDINGS, OPTIMIZER, Layout, Plan, Request
from stageline.compiler.planning import cutting
from stageline.compiler.planning.chain import Chain
from stageline.compiler.planning.cutting import Borders
from stageline.compiler.planning.estimates import Baseline, Estimates, Load, StageContext
from stageline.compiler.prelude import add_prelude
from stageline.compiler.schedules import (
    BACKWARD,
    FORWARD,
    SCHEDULES,
    WEIGHTS,
    Pass,
    in_flight,
    lanes_of,
    sets_weights_apart,
    take_turns,
)
from stageline.compiler.sharding.shard import shard
from stageline.compiler.training.autodiff import differentiate
from stageline.compiler.training.pieces import heads

_TABLE_ENTRIES = 400_000  # for all stages together: beyond it, no stage may be many times as long as the mean
_MOST_PLAYED = 20_000  # beyond this effort, a formula takes the place of playing the schedule
_LINKS_FOR_FOUR_ROUNDS = 32  # on each device


@dataclass(frozen=True)
class Option:
    """What is settled before the cuts are."""

    devices: tuple[int, ...]
    schedule: str
    pieces: bool = False
    offloaded: frozenset[str] = frozenset()
    tail: int | None = None  # where a last stage starts that returns to the first device, for a tied weight


@dataclass(frozen=True)
class Proposal:
    option: Option
    borders: Borders
    recomputed: frozenset[int] = frozenset()


class Singles(dict[int, Plan]):
    """The plans for a single device that estimates start from, by its number of shards."""

    def of(self, start: Plan, request: Request) -> Plan:
        if (shards := request.target.shards()) not in self:
            passes = [place, add_prelude, differentiate, shard, lower, partition, fuse]
            self[shards] = build(start, replace(request, micro_batches=1), Layout(), passes=passes)
        return self[shards]


class Proposer:
    """`devices` is the device of each stage, if that is not to be chosen."""

    def __init__(
        self, start: Plan, request: Request, chain: Chain, devices: tuple[int, ...] | None, singles: Singles
    ) -> None:
        self.start, self.request, self.chain, self.devices = start, request, chain, devices
        single = singles.of(start, request)
        self.training, self.baseline = bool(request.optimizer), Baseline(chain, start.graph, single)
        self.forced = bool(self.training and request.recompute)
        self.may_recompute = self.training and request.recompute is not False
        self.chips, self.lanes = functools.cache(request.target.devices), functools.lru_cache(8)(lanes_of)
        self.contexts, self.bubble = functools.cache(self._contexts), functools.cache(self._bubble)
        self._estimates = functools.cache(functools.partial(Estimates, self.baseline, request))

    def estimates(self, option: Option) -> Estimates:
        return self._estimates(option.pieces, option.offloaded)

    def layout(self, proposal: Proposal) -> Layout:
        x = proposal.option
        cuts = self.chain.cuts(proposal.borders)
        return Layout(cuts, x.devices, x.schedule, proposal.recomputed, x.pieces, x.offloaded)

    def savings(self) -> list[tuple[bool, frozenset[str]]]:
        """The ways to save memory beside recomputing that the request allows, starting with none."""
        request, graph = self.request, self.start.graph
        cuttable = next(heads(graph), None) is not None and not (self.training and request.recompute is False)
        movable = [OPTIMIZER] * self.training + [EMBEDDINGS] * bool(table_lookups(graph))
        subsets = [frozenset(x) for count in range(3) for x in itertools.combinations(movable, count)]
        pieces = [False, True] if cuttable and not self.forced else [cuttable]
        return [(x, kept) for kept in (subsets if request.offload is None else [request.offload]) for x in pieces]

    def options(self, count: int, saving: tuple[bool, frozenset[str]]) -> Iterator[Option]:
        """For `count` devices."""
        request, line, links = self.request, tuple(range(count)), len(self.chain)
        schedules = [request.schedule] if request.schedule != AUTO else ["1f1b"]
        if request.schedule == AUTO and self.training and count > 1 and request.micro_batches > 1:
            schedules += [name for name in SCHEDULES if name not in ("1f1b", "gpipe")]  # which is never leaner
        for schedule in schedules:
            option = Option(self.devices or line, schedule, *saving)
            if schedule == "interleaved" != request.schedule and request.micro_batches < count:
                continue  # the first round would leave the ring empty
            if schedule == "interleaved" and not self.devices and self.training and 1 < count <= links // 2:
                rounds = [2, 4][: 1 + (links >= count * _LINKS_FOR_FOUR_ROUNDS)]
                yield from (replace(option, devices=line * each) for each in rounds)
                continue
            if schedule != "interleaved" or schedules == [schedule] or len(option.devices) > count:
                yield option
            ties = self.estimates(option).tie_links
            if ties and not self.devices and count > 1 and (self.training or request.target.is_limited):
                crossing, near = self.estimates(option).crossing, range(ties[-1], max(ties[-1] - 8, count - 1), -1)
                for tail in {*near[:1], *sorted(near, key=crossing.__getitem__)[:1]}:
                    yield replace(option, devices=(*line, 0), tail=tail)

    def _contexts(self, devices: tuple[int, ...], schedule: str, returning: bool) -> list[StageContext]:
        lanes = lanes_of(schedule, devices, self.request.micro_batches, self.training)
        apart = self.training and sets_weights_apart(schedule)
        slots = in_flight(lanes, last=WEIGHTS if apart else BACKWARD) if self.training else Counter()
        deferred = in_flight(lanes, BACKWARD, WEIGHTS) if apart else Counter()
        chips, ends = self.chips(max(devices) + 1), (0, len(devices) - 1)
        return [StageContext(chips[x], slots[s], deferred[s], returning and s in ends) for s, x in enumerate(devices)]

    def contexts_of(self, option: Option) -> list[StageContext]:
        devices = option.devices
        return self.contexts(devices, option.schedule, len(devices) > 1 and devices[-1] == devices[0])

    def _bubble(self, devices: tuple[int, ...], schedule: str) -> float:
        """The share of the other devices' work that a device waits for in a step, if all stages are alike."""
        count = max(devices) + 1
        if count == 1 or not self.training or (len(devices) <= count + 1 and not sets_weights_apart(schedule)):
            return 1.0
        batches, crowd = min(self.request.micro_batches, 2 * count), Counter(devices)
        loads = [Load(1 / crowd[device], 1 / 3 / crowd[device], 0, 0, 0) for device in devices]
        return (self.played(devices, schedule, batches, loads) - batches) / (count - 1)

    def played(self, devices: tuple[int, ...], schedule: str, batches: int, loads: Sequence[Load]) -> float:
        """How long the passes take, if each stage waits for its neighbours alone."""
        needs: dict[Pass, list[Pass]] = {}
        duration: dict[Pass, float] = {}
        apart = sets_weights_apart(schedule)
        for stage, load in enumerate(loads):
            back = float(load.seconds - load.forward)
            weights = min(float(load.forward), back / 2) * apart
            needs[stage, FORWARD] = [(stage - 1, FORWARD)] * (stage > 0)
            needs[stage, BACKWARD] = [(stage + 1, BACKWARD)] * (stage + 1 < len(loads))
            needs[stage, WEIGHTS] = []
            parts = {FORWARD: float(load.forward), BACKWARD: back - weights, WEIGHTS: weights}
            duration |= {(stage, phase): part for phase, part in parts.items()}
        return max(take_turns(self.lanes(schedule, devices, batches, self.training), devices, needs, duration).values())

    def loads(self, proposal: Proposal) -> list[Load]:
        estimates, spans = self.estimates(proposal.option), itertools.pairwise(proposal.borders)
        pairs = enumerate(zip(spans, self.contexts_of(proposal.option), strict=True))
        return [estimates.stage(*span, context, stage in proposal.recomputed) for stage, (span, context) in pairs]

    def seconds(self, proposal: Proposal) -> float:
        option, loads = proposal.option, self.loads(proposal)
        busy = np.bincount(option.devices, [load.seconds for load in loads])
        update = np.bincount(option.devices, [load.update for load in loads]).max()
        batches = min(self.request.micro_batches, 3 * len(loads))  # each further one adds the busiest device's time
        if self.effort(option) <= _MOST_PLAYED:
            passes = self.played(option.devices, option.schedule, batches, loads)
        else:
            passes = batches * busy.max() + self.bubble(option.devices, option.schedule) * (busy.sum() - busy.max())
        rest = (self.request.micro_batches - batches) * busy.max()
        return passes + rest + update + self.estimates(option).host_seconds()

    def effort(self, option: Option) -> int:
        """How much it takes to estimate a step, in stages times micro-batches."""
        return len(option.devices) * (10 + min(self.request.micro_batches, 3 * len(option.devices)))

    def least_seconds(self, option: Option) -> float:
        """What no cuts could beat."""
        rate = sum(
            1 / (self.baseline.seconds(chip)[:, -1].sum() + 1e-12) for chip in self.chips(max(option.devices) + 1)
        )
        return self.request.micro_batches / rate + self.estimates(option).host_seconds()

    def memory(self, proposal: Proposal) -> np.ndarray:
        """Of each device."""
        return _by_device(proposal.option.devices, self.loads(proposal))

    def budgets(self, option: Option) -> np.ndarray:
        return np.array([chip.memory for chip in self.chips(max(option.devices) + 1)], float)

    def fastest(self, option: Option, budgets: np.ndarray) -> Proposal | None:
        """The cuts that make a step shortest within these budgets."""
        bubble, crowd = self.bubble(option.devices, option.schedule), self.crowd(option)
        weight = max(self.request.micro_batches - bubble, 1)  # even one micro-batch gets even stages
        typical = self.baseline.seconds(self.chips(1)[0])[:, -1].sum() + 1e-12
        loads, fills = [], []
        for stage, (device, forms, beside) in enumerate(self.tables(option)):
            seconds = np.full(forms[0].seconds.shape, np.inf)
            for form in reversed(forms):
                fits = form.held * crowd[device] + form.scratch + beside.held <= budgets[device]
                seconds = np.where(fits, form.seconds, seconds)
            seconds[~self.allowed(stage, seconds.shape)] = np.inf
            if seconds.min() == np.inf:
                return None
            loads.append(crowd[device] * (weight * seconds + forms[0].update) + weight * beside.seconds + beside.update)
            fills.append(bubble * seconds * (1 + 1e-3 * seconds / typical))  # of equal sums, the most even
        borders = cutting.fastest(loads, fills)
        return self.fitted(self.ended(option, borders), budgets) if borders else None

    def leanest(self, option: Option) -> Proposal | None:
        """The cuts that leave the fullest device emptiest."""
        budgets, crowd, costs = self.budgets(option), self.crowd(option), []
        if fixed := self.fixed(option):
            return self.recomputing(fixed, np.zeros(len(budgets)))
        scale = np.where(budgets < math.inf, budgets / min(budgets.min(), 1e30), 1e9)
        for stage, (device, forms, beside) in enumerate(self.tables(option)):
            held = np.minimum.reduce([form.held * crowd[device] + form.scratch for form in forms]) + beside.held
            costs.append(np.where(self.allowed(stage, held.shape), held / scale[device], np.inf))
        borders = cutting.cheapest(costs, np.maximum)
        return self.recomputing(self.ended(option, borders), 0 * scale) if borders else None

    def crowd(self, option: Option) -> Counter[int]:
        """How many stages share each device, of those whose cuts are sought."""
        return Counter(option.devices[: None if option.tail is None else -1])

    def ended(self, option: Option, borders: Borders) -> Proposal:
        return Proposal(option, borders if option.tail is None else (*borders, len(self.chain)))

    def tables(self, option: Option) -> Iterator[tuple[int, list[Load], Load]]:
        """Each stage's device, its loads without and with recomputing, and that of a last stage beside it."""
        estimates, contexts, links = self.estimates(option), self.contexts_of(option), option.tail or len(self.chain)
        stages = sum(self.crowd(option).values())
        width = links if (self.chain.pins >= 0).any() else max(_TABLE_ENTRIES // (stages * links), 3 * links // stages)
        first = np.maximum(cutting.starts(links, min(width + 1, max(links - stages + 1, 1))), 0)
        ends = np.broadcast_to(np.arange(links + 1)[:, None], first.shape)
        worth_recomputing = self.may_recompute and self.request.target.is_limited
        forms = [False, True] if worth_recomputing and not self.forced else [self.forced]
        known: dict[tuple[int, bool], Callable[[StageContext, bool], Load]] = {}
        for stage, (device, context) in enumerate(zip(option.devices[:stages], contexts, strict=False)):
            if (key := (id(context.chip), context.tied)) not in known:
                known[key] = estimates.stages(first, ends, context.chip, context.tied)
            loads = [known[key](context, form) for form in forms]
            beside = Load(0, 0, 0, 0, 0)
            if option.tail and stage == 0:
                beside = estimates.stage(option.tail, len(self.chain), contexts[-1], self.forced)
            yield device, loads, beside

    def allowed(self, stage: int, shape: tuple[int, ...]) -> np.ndarray:
        """Which entries have links enough, and none that is pinned to another stage."""
        first = cutting.starts(shape[0] - 1, shape[1])
        if self.chain.pins.max() < 0:
            return first >= 0
        foreign = np.append(0, (self.chain.pins >= 0) & (self.chain.pins != stage)).cumsum()[: shape[0]]
        return (first >= 0) & (foreign[:, None] == foreign[np.maximum(first, 0)])

    def fitted(self, proposal: Proposal, budgets: np.ndarray) -> Proposal | None:
        proposal = self.recomputing(proposal, budgets)
        return proposal if (self.memory(proposal) <= budgets).all() else None

    def recomputing(self, proposal: Proposal, budgets: np.ndarray) -> Proposal:
        """On each device that is over its budget, stages recompute: first those that save most by it."""
        devices, stages = proposal.option.devices, range(len(proposal.option.devices))
        if self.forced or not self.may_recompute:
            return replace(proposal, recomputed=frozenset(stages if self.forced else ()))
        loads, lean = (self.loads(replace(proposal, recomputed=frozenset(x))) for x in ((), stages))
        sharing, chosen = {device: [s for s in stages if devices[s] == device] for device in set(devices)}, set()
        for stage in sorted(stages, key=lambda s: lean[s].held - loads[s].held):
            peers = sharing[devices[stage]]
            before = _by_device([0] * len(peers), [loads[s] for s in peers])
            after = _by_device([0] * len(peers), [(lean if s == stage else loads)[s] for s in peers])
            if before > max(after, budgets[devices[stage]]):
                loads[stage] = lean[stage]
                chosen.add(stage)
        return replace(proposal, recomputed=frozenset(chosen))

    def propose(self, option: Option, budgets: np.ndarray) -> Proposal | None:
        if self.is_hopeless(option, budgets):
            return None
        return self.fitted(fixed, budgets) if (fixed := self.fixed(option)) else self.fastest(option, budgets)

    def fixed(self, option: Option) -> Proposal | None:
        """If there are no cuts to choose."""
        pins = self.chain.pins if len(option.devices) > 1 else np.zeros(len(self.chain))
        borders = np.searchsorted(pins, range(len(option.devices) + 1))
        return Proposal(option, tuple(borders.tolist())) if pins.min() >= 0 else None

    def is_hopeless(self, option: Option, budgets: np.ndarray) -> bool:
        """Whether some link is too large for any device, even alone and with nothing to stash."""
        links, context = np.arange(len(self.chain)), StageContext(self.chips(1)[0], 0, 0, tied=True)
        alone = self.estimates(option).stages(links, links + 1, context.chip, tied=True)(context, False)
        return bool(alone.held.max() > budgets.max())

    def neighbours(self, proposal: Proposal, lean: bool = False) -> Iterator[Proposal]:
        """With a cut or a whole stage moved, with one stage's recomputing switched, or on another schedule."""
        option, borders, pins = proposal.option, proposal.borders, self.chain.pins
        budgets = np.zeros(max(option.devices) + 1) if lean else self.budgets(option)
        moves = [(cut, count, by) for cut in range(1, len(borders) - 1) for count in (1, 2) for by in (-2, -1, 1, 2)]
        for cut, count, by in moves if lean or self.request.micro_batches > 1 else ():  # or stages would grow uneven
            moved = np.array(borders)
            moved[cut : min(cut + count, len(borders) - 1)] += by
            if (np.diff(moved) > 0).all():
                stages = np.repeat(np.arange(len(moved) - 1), np.diff(moved))
                if ((pins < 0) | (pins == stages)).all():
                    found = replace(proposal, borders=tuple(moved.tolist()))
                    yield from (found, self.recomputing(found, budgets))
        if self.may_recompute and not self.forced and self.request.target.is_limited:
            yield from (replace(proposal, recomputed=proposal.recomputed ^ {s}) for s in range(len(option.devices)))
        if self.request.schedule == AUTO and self.training and len(option.devices) > 1:
            yield from (replace(proposal, option=replace(option, schedule=name)) for name in SCHEDULES)


def _by_device(devices: Sequence[int], loads: Sequence[Load]) -> np.ndarray:
    scratch = np.zeros(max(devices) + 1)
    np.maximum.at(scratch, list(devices), [load.scratch for load in loads])
    return np.bincount(devices, [load.held for load in loads]) + scratch
