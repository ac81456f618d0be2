"""Training over a whole data set, an epoch at a time."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from stageline.ir.errors import Error
from stageline.ir.files import PathLike
from stageline.runtime import loop
from stageline.runtime.batches import Data, fixed_size, in_parts, rows_of, size_of
from stageline.runtime.callbacks import Callback, ProgressBar
from stageline.runtime.run_folder import RunFolder
from stageline.runtime.runner import Runner
from stageline.runtime.scoring import Totals
from stageline.runtime.world import world

if TYPE_CHECKING:
    from stageline.runtime.session import Session

_KEPT_CHECKPOINTS = 3


@dataclass
class Fit:
    session: Session
    runner: Runner
    data: Data
    size: int  # of a whole batch
    accumulation: int
    shuffle: bool
    drop_last: bool
    callbacks: Sequence[Callback | Callable[..., Any]]
    validate: Callable[[], dict[str, float]] | None

    def __post_init__(self) -> None:
        self.fixed = fixed_size(self.runner.feeds)
        self.rigid = False  # whether the model turned out to need its declared size
        self.refused: set[tuple[int, int]] = set()  # the examples and parts for which no plan could be made
        if self.data.whole and self.size % (self.fixed or self.accumulation):
            whole = f"micro-batches of {self.fixed}" if self.fixed else f"{self.accumulation} equal micro-batches"
            raise Error(f"A batch of {self.size} cannot be divided into {whole}.")

    def run(
        self, epochs: int | None, steps: int | None, folder: PathLike | None, resume: bool, progress: bool
    ) -> list[dict[str, Any]]:
        length = self.data.length(self.runner.feeds, self.size, self.drop_last)
        history: list[dict[str, Any]] = []
        with ExitStack() as stack:
            store = None if folder is None else stack.enter_context(closing(RunFolder(folder)))
            start = self.session.step
            if store and (latest := store.latest()):
                if not resume:
                    raise Error(
                        f"{folder} already holds a run. Continue it with resume=True, or choose another folder."
                    )
                saved = self.session.restore(latest)
                history, start = saved.get("history", []), saved.get("start", 0)
            if progress and world().rank == 0:
                self.callbacks = [stack.enter_context(closing(ProgressBar(epochs, length))), *self.callbacks]
            end, stopped = math.inf if steps is None else start + steps, False
            while len(history) < (epochs or math.inf) and self.session.step < end and not stopped:
                logs, stopped = self.epoch(
                    len(history) + 1, None if steps is None else start + steps - self.session.step
                )
                history.append(logs)
                if store:
                    store.save(self.session, {"history": history, "start": start}, _KEPT_CHECKPOINTS)
                stopped |= self.tell("on_epoch", logs)
        return history

    def epoch(self, number: int, most: int | None) -> tuple[dict[str, Any], bool]:
        """Its logs, and whether a callback stopped it."""
        # Seeded by the step, so that a second call shuffles anew and a resumed run as the first would have.
        random = np.random.default_rng([self.runner.shared.progress.seed, self.session.step]) if self.shuffle else None
        batches = self.data.batches(self.runner.feeds, self.size, random, self.drop_last)
        totals, examples, seconds, stopped = Totals(), 0, 0.0, False
        for update in loop.updates(self.update, itertools.islice(batches, most)):
            totals.add(*update.outputs)
            examples, seconds = examples + size_of(update.feeds), seconds + update.seconds
            logs = self.logs(number, Totals().add(*update.outputs), size_of(update.feeds), update.seconds)
            if stopped := self.tell("on_update", logs):
                break
        if not examples:
            raise Error("The data has no whole batch to train on. An iterator can be read only once.")
        scores = {f"validation_{name}": score for name, score in self.validate().items()} if self.validate else {}
        return self.logs(number, totals, examples, seconds) | scores, stopped

    def logs(self, epoch: int, totals: Totals, examples: int, seconds: float) -> dict[str, Any]:
        speed = {"seconds": seconds, "samples_per_second": examples / seconds}
        return totals.results() | {"epoch": epoch, "step": self.session.step} | speed

    def tell(self, event: str, logs: dict[str, Any]) -> bool:
        """Whether any callback asks to stop. All are told first."""
        listeners: Any = (getattr(each, event, each if event == "on_epoch" else None) for each in self.callbacks)
        answers = [listener(self.session, dict(logs)) for listener in listeners if listener]
        return any(isinstance(answer, bool | np.bool_) and answer for answer in answers)

    def update(self, batch: loop.Arrays) -> tuple[Any, ...]:
        count = size_of(batch)
        parts = self.parts(batch)
        if parts is None:
            assert self.fixed
            parts = math.ceil(count / self.fixed)
            batch = rows_of(batch, np.arange(parts * self.fixed) % count)
        sizes = np.array([len(rows) for rows in np.array_split(np.arange(size_of(batch)), parts)])
        return *self.runner.run(in_parts(batch, parts), 1, parts), sizes, np.ones(parts)

    def parts(self, batch: loop.Arrays) -> int | None:
        """Into how many micro-batches to cut it. None if the model takes only its declared size, which does not fit."""
        count = size_of(batch)
        usual = self.fixed or math.ceil((self.size if self.data.whole else count) / self.accumulation)
        parts = math.ceil(count / usual)
        if count == parts * usual:
            return parts
        statistics = self.runner.request.source.statistics
        if statistics and usual > 1:  # one example has no variance
            parts = max(min(parts, count // 2), 1)
        if self.rigid:
            return None
        if self.takes(batch, parts):
            return parts
        # The parts must be equal. Many small ones take no more memory than usual, but change a result that
        # depends on the micro-batch. For that, few large ones come first.
        equal = [number for number in range(1, count + 1) if count % number == 0]
        few, many = max(x for x in equal if x <= parts), min(x for x in equal if x >= parts)
        latest = self.runner.shared.latest
        exact = not statistics and latest and latest.reduction == "weighted"
        for parts in (many,) if exact else (few, many):
            if self.takes(batch, parts):
                return parts
        if not self.fixed:
            return many  # whose run says what is wrong
        self.runner.plan({name: (self.fixed, *x.shape[1:])[: x.ndim] for name, x in batch.items()}, 1)
        self.rigid = True
        warnings.warn(
            f"The model is built for {self.fixed} examples at a time, so a short batch is filled up with "
            "repeats. To avoid that, make its batch size dynamic or pass drop_last=True.",
            stacklevel=2,
        )
        return None

    def takes(self, batch: loop.Arrays, parts: int) -> bool:
        """Most models that declare a batch size compile for another. Some backends need micro-batches to be equal."""
        if (key := (size_of(batch), parts)) not in self.refused:
            try:
                self.runner.prepare(in_parts(batch, parts), parts)
            except Error:
                self.refused.add(key)
        return key not in self.refused
