"""Running a model for one purpose: to train it, or to fetch some of its tensors."""

import functools
import time
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from stageline.backends.base import Backend
from stageline.compiler import updates
from stageline.compiler.hyperparameters import Optimizer
from stageline.compiler.plan import KEY, NORM, Layout, Plan, Request
from stageline.compiler.reading.importer import NeedsValues
from stageline.compiler.reading.scores import Scores
from stageline.compiler.sparse import rows_name
from stageline.ir import protos
from stageline.ir.errors import Error, printable
from stageline.ir.graph import Shape
from stageline.runtime import feeds as checks
from stageline.runtime import loss_scaling
from stageline.runtime.checkpoint import Progress
from stageline.runtime.outputs import Mode, Outputs
from stageline.runtime.pipeline import Pipeline
from stageline.runtime.plans import Plans
from stageline.runtime.transport import Address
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

    def _load(self, plan: Plan) -> None:
        boxed = [name for name, value in plan.graph.outputs.items() if value.dtype.hasobject]
        if boxed and self.shared.pipeline.ranks.world.size > 1:
            raise Error(f"{boxed[0]!r} holds strings or has a shape that the data decides, so it cannot leave a rank.")
        self.shared.pipeline.load(plan)
        self.shared.compiles += 1
        self.shared.layout = self.shared.layout or plan.layout

    def ask(self, shapes: Mapping[str, Shape], micro_batches: int) -> Request:
        """For so many micro-batches of all replicas together."""
        optimizer = self.shared.optimizer if self.request.loss else None
        each = -(-micro_batches // self.request.target.replicas)
        return replace(self.request, shapes=shapes, micro_batches=each, optimizer=optimizer, earlier=self.shared.layout)

    def plan(
        self, shapes: Mapping[str, Shape], micro_batches: int, arrays: Mapping[str, np.ndarray] | None = None
    ) -> Plan:
        optimizer = self.shared.optimizer if self.request.loss else None
        key = tuple(shapes.values()), micro_batches, optimizer and optimizer.structure
        try:
            plan = self.plans.again(key) or self.plans.find(self.ask(shapes, micro_batches), arrays, key)
        except NeedsValues:
            raise
        except Error:  # sizes of one name that differ are the likeliest cause, and the plainest
            checks.check_shapes(shapes, self.feeds, strict=True)
            raise
        if self.request.loss or not self.shared.optimizer:
            self.shared.latest = plan
        return plan

    def run(
        self, feeds: Mapping[str, np.ndarray], steps: int, accumulation: int, stopwatch: Stopwatch | None = None
    ) -> tuple[Plan, dict[str, np.ndarray]]:
        """Takes checked feeds, each shaped [steps * accumulation, *micro-batch]."""
        count, progress = steps * accumulation, self.shared.progress
        shapes, world = {name: array.shape[1:] for name, array in feeds.items()}, self.shared.pipeline.ranks.world
        with world.working():
            plan = self.plan(shapes, accumulation if self.request.loss else count, feeds)
            world.agree(
                "a run", lambda: {"feeds' shapes": (shapes, count), "step": progress.step, **self._outline(plan)}
            )
            if self._doubtful:
                self._warn_of_probabilities(feeds)
            arrays = dict(feeds)
            if plan.draws:
                arrays[KEY] = checks.random_keys(progress.seed, progress.step, steps, accumulation)
            modes = {name: 1 for name in plan.graph.outputs if name != NORM} if self.modes is None else self.modes
            outputs = Outputs(modes, plan.graph.outputs, count, plan.replicas)
            with self.shared.backend.running():
                self._replay(plan, Streams(arrays, outputs.deliver, {}, range(count), stopwatch), accumulation)
            if world.size > 1:
                period = accumulation if self.request.loss else count
                outputs.exchange(world, functools.partial(self._rank_of, plan), lambda n: n % period % plan.replicas)
        if self._doubtful:  # only now, since feeds that were refused have shown nothing
            self.shared.doubtful = [scores for scores in self.shared.doubtful if scores not in self._doubtful]
            self._doubtful = []
        return plan, outputs.results()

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
            warnings.warn(printable(message), stacklevel=5)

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
        found = self._screen(plan, streams.feeds, count, accumulation if self.request.loss else count)
        if streams.stopwatch:
            streams.stopwatch.prelude = (time.perf_counter() - began) * (
                accumulation / count if self.request.loss else 1
            )
        if not self.request.loss:
            self.shared.pipeline.replay(plan, streams)
        for first in range(0, count, accumulation) if self.request.loss else ():
            known = {name: array[first : first + accumulation] for name, array in found.items()}
            self._update(plan, replace(streams, batches=range(first, first + accumulation)), known, accumulation)

    def _screen(self, plan: Plan, arrays: Mapping[str, np.ndarray], count: int, period: int) -> dict[str, np.ndarray]:
        """Runs the prelude on the whole run, so that a bad index is refused before any weight changes."""
        if not plan.prelude:
            return {}
        values = plan.prelude.graph.outputs
        found = Outputs(dict.fromkeys(values, 1), values, count)
        ranks, failure = self.shared.pipeline.ranks, None
        own = ranks.micro_batches(count, period)
        try:
            for micro in own:
                streams = Streams(arrays, found.deliver, batches=range(micro, micro + 1))
                self.shared.pipeline.run_prelude(plan, streams)
        except Error as error:
            failure = str(error)
        if not ranks.all_read_everything:
            mine = {name: array[own].tolist() for name, array in found.arrays.items()}
            for batches, rows, reason in ranks.world.gather([own, mine, failure]):
                failure = failure or reason
                for name, array in found.arrays.items() if batches else ():
                    array[batches] = rows[name]
        if failure:
            raise Error(failure)
        for bounds in plan.bounds:
            checks.check_bounds(bounds, found.arrays[f"{bounds.name}/min"], found.arrays[f"{bounds.name}/max"])
        return {
            name: found.arrays[name] for name in (*(each.name for each in plan.counts), *map(rows_name, plan.sparse))
        }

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
            warnings.warn("A gradient was not finite, so an update was skipped. See `Session.skipped`.", stacklevel=6)
