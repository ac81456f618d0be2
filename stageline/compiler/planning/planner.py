"""The search. Estimates propose layouts, and the plans that are built from them decide, by their real sizes."""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from stageline.compiler.lowering.simulation import simulate
from stageline.compiler.passes import Dump, build, no_collection, read
from stageline.compiler.placement import named_in_full, read_annotations, stages_on
from stageline.compiler.plan import AUTO, Layout, Plan, Request
from stageline.compiler.planning.arranging import arrangements
from stageline.compiler.planning.chain import make_chain
from stageline.compiler.planning.proposals import Option, Proposal, Proposer, Singles
from stageline.compiler.planning.shortfall import Shortfall, fits, fullness, refusal
from stageline.compiler.planning.skipping import build_skipping
from stageline.compiler.training.pieces import heads
from stageline.ir.errors import Error

_LINKS, _LINKS_A_DEVICE = 256, 6
_CORRECTIONS = 4  # times that a plan may turn out too large, before the leanest is tried
_EFFORT = 400  # forward nodes that may be compiled in all, only to find a faster plan
_MOST_TRIALS = 24
_POLISHING = 80_000  # the effort of estimates that only move cuts
_DOUBT = 1.15  # how far an estimate may be off
_WORTHWHILE = 1.02  # what more devices must gain
_COUNTS = sorted({size * 2**power for size in (1, 3) for power in range(11)})


def compile_plan(request: Request, dump: Dump | None = None) -> Plan:
    with no_collection():
        start, singles = read(request, dump), Singles()
        *hopeful, last = arrangements(request, lambda each: _Search(start, each, singles).estimate())
        for request in hopeful:
            with suppress(Shortfall):
                plan = _Search(start, request, singles).plan()
                break
        else:
            plan = _Search(start, request := last, singles).plan()
        plan = build_skipping(start, request, plan.layout, dump) if dump else plan
        plan.layout = named_in_full(start.graph, plan.layout)
        if plan.open:
            plan.open.settled = True
        return plan


def estimated_layout(request: Request) -> Layout:
    """The first that the search would build. Its cuts name each node, and each node's results."""
    search = _Search(read(request), request)
    found = [] if search.settled else search.proposals({}) or [search.leanest()[0]]
    return named_in_full(search.start.graph, search.settled or search.proposer.layout(found[0]))


class _Search:
    def __init__(self, start: Plan, request: Request, singles: Singles | None = None) -> None:
        self.singles = Singles() if singles is None else singles
        earlier, annotations = request.earlier, read_annotations(start.graph, request)
        if earlier:
            request = replace(request, offload=earlier.offloaded)
        if request.schedule == AUTO and (earlier or not request.optimizer):
            request = replace(request, schedule=earlier.schedule if earlier else Layout.schedule)
        self.start, self.request, self.annotations = start, request, annotations
        self.settled: Layout | None = None  # one whose cuts are not to be chosen
        open_to_choice = request.devices is not None or request.target.is_limited
        if earlier and not earlier.annotated:
            self.settled = Layout(earlier.cuts, earlier.devices)
        elif annotations and (earlier or not (annotations.partial and open_to_choice)):
            self.settled = annotations.layout(start.graph)
        elif not annotations and self.counts() == [1]:
            self.settled = Layout()
        self.built: set[Proposal] = set()
        self.rank = functools.cache(lambda proposal: self.proposer.seconds(proposal) * _handicap(proposal))

    def counts(self) -> list[int]:
        """The numbers of devices to try."""
        wanted, target = self.request.devices, self.request.target
        if given := self.settled or self.annotations:
            return [max(given.devices) + 1]
        if wanted == AUTO:
            listed = target.listed if target.listed > 1 else None
            present = target.most and max(target.most // target.copies, 1)
            most = min(filter(None, (listed, present)), default=max(target.usual // target.copies, 1))
            return [count for count in _COUNTS if count < most] + [most]
        return [int(wanted or target.listed)]

    @functools.cached_property
    def proposer(self) -> Proposer:
        graph, annotations = self.start.graph, self.annotations
        if self.settled:
            chain = make_chain(graph, stages_on(graph, self.settled), _LINKS)
            return Proposer(self.start, self.request, chain, self.settled.devices, self.singles)
        pinned = annotations.stages if annotations else {}
        # A cut between a wide product and its loss would send the very logits that pieces are meant to avoid.
        whole = [head.nodes for head in heads(graph)] if self.request.recompute and not pinned else []
        chain = make_chain(graph, pinned, max(_LINKS, _LINKS_A_DEVICE * max(self.counts())), whole)
        if len(chain) < (count := min(self.counts())):
            raise Error(f"The model cannot be split over {count} devices: it has work for {len(chain)} at most.")
        return Proposer(self.start, self.request, chain, annotations.devices if annotations else None, self.singles)

    def estimate(self) -> float:
        """Of the best layout's step, with a handicap for its number of devices. Infinite if none fits."""
        target = self.request.target
        if target.most and min(self.counts()) * target.copies > target.most:
            return math.inf
        return min(map(self.rank, self.proposals({})), default=math.inf) * _WORTHWHILE ** math.log2(target.copies)

    def plan(self) -> Plan:
        request = self.request
        if self.settled and (request.schedule != AUTO or len(self.settled.devices) == 1):
            again = frozenset(range(len(self.settled.devices)) if request.recompute and request.optimizer else ())
            schedule = "1f1b" if request.schedule == AUTO else request.schedule
            layout = replace(self.settled, schedule=schedule, recomputed=again, pieces=bool(again))
            plan = build_skipping(self.start, request, replace(layout, offloaded=request.offload or frozenset()))
            if fits(plan):
                return plan
        padded = self.improved(*self.fitting())
        return build_skipping(self.start, request, padded.layout, padded=padded)

    def build(self, proposal: Proposal) -> Plan:
        self.built.add(proposal)
        layout = replace(self.proposer.layout(proposal), annotated=bool(self.settled and self.settled.annotated))
        return build(self.start, self.request, layout)

    def options(self, counts: list[int], saving: tuple[bool, frozenset[str]]) -> Iterator[Option]:
        return (option for count in counts for option in self.proposer.options(count, saving))

    def proposals(self, errors: dict[int, np.ndarray], counts: list[int] | None = None) -> list[Proposal]:
        """The fastest first. `errors` has, for a number of devices, how many more bytes each took than estimated."""
        proposer, found = self.proposer, list[Proposal]()
        for saving in proposer.savings():
            for option in self.options(counts or self.counts(), saving):
                if found and proposer.least_seconds(option) > min(map(self.rank, found)):
                    continue
                budgets = proposer.budgets(option)
                found += filter(None, [proposer.propose(option, budgets - errors.get(len(budgets), 0))])
            found.sort(key=self.rank)
            if not self.request.target.is_limited or (found and not found[0].recomputed and self.is_free(found[0])):
                break
        return found

    def is_free(self, proposal: Proposal) -> bool:
        """Whether memory did not constrain it, so that saving some could gain nothing."""
        unlimited = self.proposer.propose(proposal.option, np.full(max(proposal.option.devices) + 1, np.inf))
        return unlimited is not None and self.rank(proposal) <= self.rank(unlimited) * _WORTHWHILE

    def fitting(self) -> tuple[Proposal, Plan, list[Proposal]]:
        """The first plan that fits, and the proposals that were next in line."""
        errors: dict[int, np.ndarray] = {}
        for _ in range(_CORRECTIONS):
            found = self.proposals(errors) or self.on_more_devices(errors)
            if not (found := [proposal for proposal in found if proposal not in self.built]):
                break
            if fits(plan := self.build(first := self.polished(found, errors))):
                return first, plan, found
            error = self.error(first, plan)
            errors[len(error)] = np.maximum(errors.get(len(error), 0), error + error.max() / 4)
        proposal, plan = self.with_fewer_savings(*self.leanest())
        if not fits(plan):
            raise refusal(plan, self.fewest_devices(max(self.error(proposal, plan).max(), 0)))
        return proposal, plan, []

    def polished(self, found: list[Proposal], errors: dict[int, np.ndarray]) -> Proposal:
        """The dynamic programme knows nothing of stalls. So cuts are moved for as long as the estimate falls."""
        proposer, effort, results = self.proposer, 0, []

        def is_open(x: Proposal) -> bool:
            budgets = proposer.budgets(x.option)
            return x not in self.built and bool((proposer.memory(x) <= budgets - errors.get(len(budgets), 0)).all())

        for best in (x for x in found if self.rank(x) <= self.rank(found[0]) * _DOUBT):
            improving = proposer.effort(best.option) < _POLISHING / 20
            while improving and effort < _POLISHING:
                improving = False
                for other in proposer.neighbours(best):
                    effort += proposer.effort(other.option)
                    if effort < _POLISHING and self.rank(other) < self.rank(best) * (1 - 1e-6) and is_open(other):
                        best, improving = other, True
            results.append(best)
        return min(results, key=self.rank)

    def on_more_devices(self, errors: dict[int, np.ndarray]) -> list[Proposal]:
        """Where nothing but habit limits the number."""
        if self.request.devices != AUTO or (count := self.fewest_devices(0)) is None:
            return []
        return self.proposals(errors, [count])

    def error(self, proposal: Proposal, plan: Plan) -> np.ndarray:
        estimate = self.proposer.memory(proposal)
        return np.array([device.memory.total for device in plan.devices[: len(estimate)]]) - estimate

    def lean_proposals(self, count: int, saving: tuple[bool, frozenset[str]] | None = None) -> list[Proposal]:
        """The emptiest first, by default with every way to save memory."""
        proposer = self.proposer
        found = filter(None, map(proposer.leanest, self.options([count], saving or proposer.savings()[-1])))
        return sorted(found, key=self.fullness)

    def fullness(self, proposal: Proposal) -> float:
        return (self.proposer.memory(proposal) / self.proposer.budgets(proposal.option)).max()

    def leanest(self) -> tuple[Proposal, Plan]:
        proposer = self.proposer
        counts = [count for count in self.counts() if count <= len(proposer.chain)] or self.counts()[:1]
        if not (found := sorted((x for count in counts for x in self.lean_proposals(count)), key=self.fullness)):
            raise Error(f"The model's annotations leave no work for some of {counts[0]} devices. Ask for fewer.")
        neighbours = functools.partial(self.proposer.neighbours, lean=True)
        start = found[0], self.build(found[0])

        def others() -> Iterator[Proposal]:
            """Estimates of small tensors are rough, and the fastest cuts are narrow ones too."""
            yield from found
            unlimited = np.full(max(found[0].option.devices) + 1, np.inf)
            if fastest := proposer.propose(found[0].option, unlimited):
                yield from (fastest, proposer.recomputing(fastest, np.zeros(len(unlimited))))

        return self.best_of(start, others(), neighbours, self.fullness, lambda _, plan: fullness(plan), enough=1)

    def with_fewer_savings(self, best: Proposal, plan: Plan) -> tuple[Proposal, Plan]:
        """A way to save memory may cost more than it saves, as pieces do where the matrix's gradient outweighs them.

        So before a budget is refused, the layout is built without pieces, and so is any other that promises less.
        """
        if fits(plan):
            return best, plan
        count, whole = max(best.option.devices) + 1, replace(best, option=replace(best.option, pieces=False))
        others = [x for saving in self.proposer.savings() for x in self.lean_proposals(count, saving)[:1]]
        tried = {best}
        for other in (whole, *sorted(others, key=self.fullness)):
            if other not in tried and not fits(plan) and (other is whole or self.fullness(other) < fullness(plan)):
                tried.add(other)
                if fullness(built := self.build(other)) < fullness(plan):
                    best, plan = other, built
        return best, plan

    def fewest_devices(self, error: float) -> int | None:
        """An estimate of how many devices would do, if the number is open."""
        if self.annotations or self.request.earlier or self.request.target.listed > 1:
            return None
        if self.settled:
            return _Search(self.start, replace(self.request, devices=2)).fewest_from(2, error)
        return self.fewest_from(max(self.counts()) + 1, error)

    def fewest_from(self, least: int, error: float) -> int | None:
        def enough(count: int) -> bool:
            lean = self.lean_proposals(count)[:1]
            return any((self.proposer.memory(x) + error <= self.proposer.budgets(x.option)).all() for x in lean)

        try:
            most = min((self.request.target.most or math.inf) / self.request.target.copies, len(self.proposer.chain))
        except Error:  # it cannot be cut at all
            return None
        # More devices hold more micro-batches in flight, so the very most may be too many.
        steps = [least - 1, *(count for count in _COUNTS if least <= count < most), int(most)]
        for low, high in itertools.pairwise(steps) if least <= most else ():
            if enough(high):
                return low + 1 + bisect.bisect_left(range(low + 1, high), True, key=enough)
        return None

    def improved(self, best: Proposal, plan: Plan, others: list[Proposal]) -> Plan:
        proposer, error = self.proposer, self.error(best, plan)

        def hopeful() -> Iterator[Proposal]:
            yield from others
            yield from self.proposals({len(error): error}) if self.request.target.is_limited else ()

        def estimate(x: Proposal) -> float:
            return self.rank(x) if x is best or self.fullness(x) <= _DOUBT**2 else math.inf

        def seconds(x: Proposal, plan: Plan) -> float:
            return simulate(plan).seconds * _handicap(x) if fits(plan) else math.inf

        return self.best_of((best, plan), hopeful(), proposer.neighbours, estimate, seconds)[1]

    def best_of(
        self,
        best: tuple[Proposal, Plan],
        others: Iterable[Proposal],
        neighbours: Callable[[Proposal], Iterable[Proposal]],
        estimate: Callable[[Proposal], float],
        score: Callable[[Proposal, Plan], float],
        enough: float = 0,
    ) -> tuple[Proposal, Plan]:
        """A small model is built on more layouts, as long as their estimates leave them a chance of a lower score."""
        if not (trials := min(_MOST_TRIALS, _EFFORT // max(len(self.start.graph.nodes), 1))):
            return best
        lowest, tried = score(*best), {best[0]}
        estimates = {x: estimate(x) for x in (best[0], *others, *neighbours(best[0]))}
        while len(tried) <= trials and lowest > enough:
            hope = estimates[best[0]] * _DOUBT
            if not (chances := [x for x in estimates if x not in tried and estimates[x] <= hope]):
                break
            tried.add(proposal := min(chances, key=estimates.__getitem__))
            if (found := score(proposal, plan := self.build(proposal))) < lowest:
                best, lowest = (proposal, plan), found
            estimates |= {x: estimate(x) for x in neighbours(proposal) if x not in estimates}
        return best


def _handicap(proposal: Proposal) -> float:
    """Twice the devices, or the host's help, is taken only for a clear gain."""
    return _WORTHWHILE ** (math.log2(max(proposal.option.devices) + 1) + 5 * len(proposal.option.offloaded))
