"""Running a model for one purpose: to train it, or to fetch some of its tensors."""

import functools
import time
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from stageline.backends.base import Backend
from stageline.compiler.batching.whole import cut_before_mixing
from stageline.compiler.feed_values import NoFeeds
from stageline.compiler.hyperparameters import Optimizer
from stageline.compiler.importing.importer import LOSS
from stageline.compiler.plan import KEY, NORM, Layout, Plan, Request
from stageline.compiler.planning.open_sizes import Shapes
from stageline.compiler.training import updates
from stageline.compiler.training.sparse import rows_name
from stageline.frontend.scores import Scores
from stageline.ir import protos
from stageline.ir.errors import Error, printable
from stageline.ir.graph import Shape
from stageline.runtime import feeds as checks
from stageline.runtime import loss_scaling
from stageline.runtime.checkpoint import Progress
from stageline.runtime.distributed.transport import Address
from stageline.runtime.live_rows import with_live_rows
from stageline.runtime.outputs import Mode, Outputs
from stageline.runtime.pipeline import Pipeline
from stageline.runtime.plan_cache import Plans
from stageline.runtime.whole_batch import WholeBatch
from stageline.runtime.worker import Stopwatch, Streams


@dataclass
class Shared:
    """What all of a session's runners have in common."""

    backend: type[Backend]
    pipeline: Pipeline
    progress: Progress
    optimizer: Optimizer | None
    doubtful: Sequence[Scores] = ()  # until data has shown whether they are probabilities
    gradient_norm: float = float("nan")
    compiles: int = 0
    warned: set[str] = field(default_factory=set)
    layout: Layout | None = None  # of the first plan, so that weights stay where they are
    latest: Plan | None = None  # the one that was last used to train, or in an inference session to infer


class Runner:
    """`request` lacks the shapes, the micro-batches and the optimizer. With a loss, it trains."""

    def __init__(self, shared: Shared, request: Request, modes: Mapping[str, Mode] | None = None) -> None:
        self.shared, self.request, self.modes, self.plans = shared, request, modes, Plans(self._load)
        wanted = [*request.outputs, *request.gradients, *filter(None, [request.loss])]
        self.feeds = request.source.feeds_for(wanted)
        needed = protos.nodes_needed(request.source.nodes, wanted) if shared.doubtful else []
        made = {node.output[0] for _, node in needed}
        self._doubtful = [scores for scores in shared.doubtful if scores.reader in made]
        self._whole_batch: WholeBatch | None = None
        self.saw_whole_batch = False  # whether in the latest run each micro-batch's scalars were its update's

    @property
    def mixes_batches(self) -> bool:
        """Whether its loss has turned out to need all of an update's micro-batches at once."""
        return self._whole_batch is not None

    def _load(self, plan: Plan) -> None:
        objects = [name for name, value in plan.graph.outputs.items() if value.dtype.hasobject]
        if objects and self.shared.pipeline.ranks.world.size > 1:
            raise Error(
                f"{objects[0]!r} holds strings or has a shape that the data decides, so it cannot leave a rank."
            )
        self.shared.pipeline.load(plan)
        self.shared.compiles += 1
        self.shared.layout = self.shared.layout or plan.layout

    def ask(self, shapes: Mapping[str, Shape], micro_batches: int) -> Request:
        """For so many micro-batches of all replicas together."""
        optimizer = self.shared.optimizer if self.request.loss else None
        each = -(-micro_batches // self.request.target.replicas)
        return replace(self.request, shapes=shapes, micro_batches=each, optimizer=optimizer, earlier=self.shared.layout)

    def plan(self, shapes: Mapping[str, Shape], micro_batches: int, arrays: Mapping[str, Any] | None = None) -> Plan:
        return self._plan([tuple(shapes.items())], micro_batches, arrays)

    def _plan(
        self, shapes: Sequence[Shapes], micro_batches: int, arrays: Mapping[str, Any] | None, exact: bool = False
    ) -> Plan:
        optimizer = self.shared.optimizer if self.request.loss else None
        shapes = tuple(dict.fromkeys(shapes))
        key = shapes, micro_batches, optimizer and optimizer.structure, exact
        try:
            plan = self.plans.again(key) or self.plans.find(self.ask({}, micro_batches), shapes, arrays, key, exact)
        except NoFeeds:
            raise
        except Error:  # sizes of one name that differ are the likeliest cause, and the plainest
            for each in shapes:
                checks.check_shapes(dict(each), self.feeds, strict=True)
            raise
        if self.request.loss or not self.shared.optimizer:
            self.shared.latest = plan
        return plan

    def run(
        self, feeds: Mapping[str, Any], steps: int, accumulation: int, stopwatch: Stopwatch | None = None
    ) -> tuple[Plan, dict[str, Any]]:
        """Takes checked feeds, each shaped [steps * accumulation, *micro-batch] or else a list of micro-batches."""
        in_two_passes = self._in_two_passes(feeds, steps, accumulation)
        results = in_two_passes and in_two_passes.run(feeds, steps, accumulation, stopwatch)
        self.saw_whole_batch = bool(results)
        return results or self._run(feeds, steps, accumulation, stopwatch)

    def _in_two_passes(self, feeds: Mapping[str, Any], steps: int, accumulation: int) -> WholeBatch | None:
        """For a loss that mixes the examples of several micro-batches."""
        if accumulation == 1 or not self.request.loss or self.request.reduction:
            return None
        if not self._whole_batch:
            shapes = checks.shapes_of(feeds, steps * accumulation)
            with self.shared.pipeline.ranks.world.working():
                warning = self._plan(shapes, accumulation, feeds).mixing.get(LOSS)
            is_new = warning and warning not in self.shared.warned
            if is_new and (cut := cut_before_mixing(self.ask(dict(shapes[0]), accumulation))):
                self._whole_batch = WholeBatch(functools.partial(Runner, self.shared), self.request, self.modes, cut)
        return self._whole_batch

    def _run(
        self, feeds: Mapping[str, Any], steps: int, accumulation: int, stopwatch: Stopwatch | None
    ) -> tuple[Plan, dict[str, Any]]:
        count, progress = steps * accumulation, self.shared.progress
        shapes, world = checks.shapes_of(feeds, count), self.shared.pipeline.ranks.world
        with world.working():
            exact = bool(stopwatch) and len(shapes) == 1  # a profile stands beside a prediction for these very sizes
            plan = self._plan(shapes, accumulation if self.request.loss else count, feeds, exact)
            shown = [*map(dict, shapes)] if len(shapes) > 1 else dict(shapes[0])
            world.agree(
                "a run", lambda: {"feeds' shapes": (shown, count), "step": progress.step, **self._outline(plan)}
            )
            if accumulation > 1 and LOSS in plan.mixing:
                self.warn_once(plan.mixing[LOSS])
            if self._doubtful:
                self._warn_of_probabilities(feeds)
            arrays, sizes = dict(feeds), self._sizes(plan, shapes) * (count // len(shapes))
            if plan.draws:
                arrays[KEY] = checks.random_keys(progress.seed, progress.step, steps, accumulation)
            modes = {name: 1 for name in plan.graph.outputs if name != NORM} if self.modes is None else self.modes
            outputs = Outputs(modes, plan.graph.outputs, count, plan.replicas, sizes)
            with self.shared.backend.running():
                streams = Streams(arrays, outputs.deliver, {}, range(count), stopwatch, sizes, outputs.resident)
                self._replay(plan, streams, accumulation)
            if world.size > 1:
                period = accumulation if self.request.loss else count
                outputs.exchange(world, functools.partial(self._rank_of, plan), lambda n: n % period % plan.replicas)
        if self._doubtful:  # only now, since feeds that were refused have shown nothing
            self.shared.doubtful = [scores for scores in self.shared.doubtful if scores not in self._doubtful]
            self._doubtful = []
        return plan, outputs.results()

    def prepare(self, feeds: Mapping[str, Any], accumulation: int) -> Plan:
        """The plan with which `run` would make one update from these feeds."""
        return self._plan(checks.shapes_of(feeds, accumulation), accumulation, feeds)

    def warn_once(self, message: str) -> None:
        if message not in self.shared.warned:
            self.shared.warned.add(message)
            warnings.warn(printable(message), stacklevel=6)

    def _sizes(self, plan: Plan, shapes: Sequence[Shapes]) -> list[Any]:
        return [self.plans.sizes(plan.open, tuple(plan.shapes.items()), each) for each in shapes] if plan.open else []

    def _warn_of_probabilities(self, feeds: Mapping[str, np.ndarray]) -> None:
        """Runs the first micro-batch as far as the scores that a loss takes for logits, and looks at them."""
        doubtful = [scores for scores in self._doubtful if scores in self.shared.doubtful]
        names = list(dict.fromkeys(scores.name for scores in doubtful))
        request = replace(self.request, outputs=names, gradients=[], loss=None, totals=False)
        probe, found = Runner(replace(self.shared, doubtful=()), request), dict[str, np.ndarray]()
        with suppress(Error):  # the run itself says what is wrong with the feeds, and need not leave room for this
            found = probe.run({name: feeds[name][:1] for name in probe.feeds}, 1, 1)[1] if names else {}
        messages = (scores.warning(np.asarray(found[scores.name][0])) for scores in doubtful if found)
        for message in dict.fromkeys(filter(None, messages)):
            warnings.warn(printable(message), stacklevel=6)

    def _outline(self, plan: Plan) -> dict[str, object]:
        optimizer = self.shared.optimizer if self.request.loss else None
        settings = optimizer and vars(optimizer.settings(self.shared.progress.step))
        return {"plan": [(len(x.instructions), x.memory.arena) for x in plan.devices], "hyperparameters": settings}

    def _rank_of(self, plan: Plan, output: str, replica: int) -> int:
        maker = plan.graph.outputs[output].producer
        assert maker
        return self.shared.pipeline.ranks.of(Address(replica, plan.graph.devices[maker.stage]))

    def _replay(self, plan: Plan, streams: Streams, accumulation: int) -> None:
        began, count = time.perf_counter(), len(streams.batches)
        own = self.shared.pipeline.ranks.micro_batches(count, accumulation if self.request.loss else count)
        found = self._screen(plan, streams, own)
        if plan.packings:
            streams = with_live_rows(plan, streams, found, own)
        found = {name: found[name] for name in (*plan.counts, *map(rows_name, plan.sparse))}
        if streams.stopwatch:
            streams.stopwatch.prelude = (time.perf_counter() - began) * (
                accumulation / count if self.request.loss else 1
            )
        if not self.request.loss:
            self.shared.pipeline.replay(plan, streams)
        for first in range(0, count, accumulation) if self.request.loss else ():
            known = {name: array[first : first + accumulation] for name, array in found.items()}
            self._update(plan, replace(streams, batches=range(first, first + accumulation)), known, accumulation)

    def _screen(self, plan: Plan, given: Streams, own: Sequence[int]) -> dict[str, Any]:
        """Runs the prelude on the whole run, so that a bad index is refused before any weight changes."""
        if not plan.prelude:
            return {}
        values = plan.prelude.graph.outputs
        found = Outputs(dict.fromkeys(values, 1), values, len(given.batches), sizes=given.sizes)
        ranks, failure = self.shared.pipeline.ranks, None
        try:
            for micro in own:
                streams = Streams(given.feeds, found.deliver, batches=range(micro, micro + 1), sizes=given.sizes)
                self.shared.pipeline.run_prelude(plan, streams)
        except Error as error:
            failure = str(error)
        if not ranks.all_read_everything:
            shared = found.arrays.keys() - {name for each in plan.packings for name in (each.live, each.among)}
            mine = {name: [found.arrays[name][micro].tolist() for micro in own] for name in shared}
            for batches, rows, reason in ranks.world.gather([own, mine, failure]):
                failure = failure or reason
                for name in rows:
                    for micro, row in zip(batches, rows[name], strict=True):
                        found.deliver(name, micro, 0, row)
        if failure:
            raise Error(failure)
        for bounds in plan.bounds:
            checks.check_bounds(bounds, found.arrays[f"{bounds.name}/min"], found.arrays[f"{bounds.name}/max"])
        return found.arrays

    def _update(self, plan: Plan, streams: Streams, known: Mapping[str, np.ndarray], accumulation: int) -> None:
        shared, progress, norm = self.shared, self.shared.progress, np.zeros(())
        assert shared.optimizer
        applied = progress.step - progress.skipped
        fixed = loss_scaling.fixed_scale(shared.optimizer, progress.step, self.request.precision)
        scale = fixed or progress.loss_scale
        settings = updates.settings(plan, shared.optimizer, accumulation, known, progress.step, applied, scale)

        def deliver(name: str, micro: int, replica: int, array: np.ndarray) -> None:
            if name == NORM:
                norm[...] = array
            else:
                streams.deliver(name, micro, replica, array)

        def updated() -> None:
            if plan.trained:
                shared.pipeline.ranks.world.broadcast(norm, self._rank_of(plan, NORM, 0))
            shared.gradient_norm = float(norm)
            progress.step += 1
            progress.skipped += not np.isfinite(norm)
            if not fixed:
                loss_scaling.adjust(progress, overflowed=not np.isfinite(norm))

        shared.pipeline.replay(plan, replace(streams, deliver=deliver, settings=settings), updated)
        if not np.isfinite(norm) and (fixed or scale <= 1):  # a dynamic scale finds its level by overflowing
            warnings.warn("A gradient was not finite, so an update was skipped. See `Session.skipped`.", stacklevel=7)
