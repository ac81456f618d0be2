"""The training loop, with what every run needs around it: callbacks, logs, validation and checkpoints."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from stageline.data.datasets import Arrays
from stageline.ir.errors import Error
from stageline.runtime.distributed.world import world
from stageline.runtime.interrupts import interrupts_deferred, one_interrupt
from stageline.runtime.session import BareSession
from stageline.train.best import Best
from stageline.train.callbacks import Callback, Logs
from stageline.train.loader import Update, updates
from stageline.train.loggers import Log
from stageline.train.options.training import TrainingSettings
from stageline.train.run_folder import RunFolder


class Task(Protocol):
    """What is trained on, and how it is scored."""

    def extent(self) -> Logs:
        """How far the run is to go, as `Callback.on_start` is told."""

    def batches(self) -> Iterable[Arrays] | None:
        """Those of the next epoch, or of what is left of this one. None ends the run."""

    def update(self, batch: Arrays) -> Any:
        """Makes one update, and returns its outputs."""

    def logs(self, update: Update) -> Logs:
        """The numbers of an update that was just made."""

    def end_epoch(self, trainer: "Trainer") -> Logs | None:
        """The epoch's numbers, if the task counts epochs."""

    def scores(self) -> Logs | None:
        """On the held-out data, if there is any."""

    def position(self) -> Mapping[str, Any] | None:
        """What a checkpoint needs to go on from here, as JSON data. None if no checkpoint is to be written now."""


@dataclass(frozen=True)
class Periods:
    """In updates. One that is not above 0 never comes."""

    save: Sequence[float] = ()
    validate: float = 0
    log: int = 10
    save_each_epoch: bool = False

    @classmethod
    def of(cls, s: TrainingSettings, steps_per_epoch: float) -> "Periods":
        saves = [s.steps_per_save, s.epochs_per_save * steps_per_epoch]
        return cls(saves, s.steps_per_validation or 0, s.steps_per_log)


@dataclass
class Trainer:
    session: BareSession
    task: Task
    periods: Periods
    callbacks: Sequence[Callback | Callable[..., Any]] = ()
    loggers: Sequence[Log] = ()
    folder: RunFolder | None = None
    best: Best | None = None
    steps: int | None = None  # at which the run ends, if that is known
    note: Callable[[str], object] = lambda text: None
    signals: Callable[[], AbstractContextManager[None]] = one_interrupt  # what turns them into exceptions
    stopped: bool = field(default=False, init=False)  # by a callback, or for lack of progress

    def run(self) -> None:
        """Trains until the task or a callback ends it. A signal or an error saves a checkpoint on its way out."""
        with self._saving_when_stopped():
            self._tell("on_start", self.task.extent())
            if self.best and self._is_due(self.periods.validate):  # an earlier run may have stopped just before this
                self.validate()
            self.stopped |= bool(self.best and self.best.gives_up)
            while not self.stopped and (batches := self.task.batches()) is not None:
                self._epoch(batches)

    def _epoch(self, batches: Iterable[Arrays]) -> None:
        with updates(self.task.update, batches) as made:
            for update in made:
                self._after(update)
                if self.stopped:
                    break
        logs = self.task.end_epoch(self)
        if self.periods.save_each_epoch:
            self.save()
        if logs is not None:
            self._tell("on_epoch", logs)

    def _after(self, update: Update) -> None:
        logs = self.task.logs(update)
        if self._is_due(self.periods.log) or self.session.step == self.steps:
            self.log("train", logs)
        self._tell("on_update", logs)
        if self._is_due(self.periods.validate):
            self.validate()
        if any(map(self._is_due, self.periods.save)):
            self.save()

    def _is_due(self, period: float) -> bool:
        step = self.session.step
        return period > 0 and step > 0 and step // period > (step - 1) // period

    def _tell(self, event: str, logs: Logs) -> None:
        """All callbacks are told, also after one has asked to stop. A plain function stands for `on_epoch`."""
        for callback in self.callbacks:
            method: Any = getattr(callback, event, callback if event == "on_epoch" else None)
            answer = method and method(self.session, dict(logs))
            self.stopped |= isinstance(answer, bool | np.bool_) and bool(answer)

    def log(self, prefix: str, numbers: Logs) -> None:
        for log in self.loggers:
            log(self.session.step, {f"{prefix}/{name}": number for name, number in numbers.items()})

    def score(self) -> Logs:
        if (scores := self.task.scores()) is None:
            return {}
        self.log("validation", scores)
        self._tell("on_validation", scores)
        return scores

    def validate(self, scheduled: bool = True) -> Logs:
        """One that is made only because the run ends here must not sway a run that goes on later."""
        scores = self.score()
        if self.best:
            self.best.see(scores, scheduled)
            self.stopped |= self.best.gives_up
        return scores

    def save(self) -> Path | None:
        if not self.folder or (position := self.task.position()) is None:
            return None
        return self.folder.save(self.session, {**position, **(self.best.state() if self.best else {})})

    def finish(self) -> None:
        """After the last validation: says why the run ended early, and goes back to the best weights if it is to."""
        for line in self.best.finish() if self.best else ():
            self.note(line)

    @contextmanager
    def _saving_when_stopped(self) -> Iterator[None]:
        if not self.folder:
            yield
            return
        # Ranks would not stop at the same step, so they cannot save as they stop.
        alone, first = world().size == 1, self.session.step
        with self.signals():
            try:
                yield
            except (KeyboardInterrupt, BrokenPipeError):
                with interrupts_deferred():
                    if alone and (path := self.save()):
                        self.note(f"Stopped, and saved {path}. Continue with --resume.")
                raise
            except Exception:  # such as damage far into the data, which is no fault of the updates so far
                if alone and self.session.step > first:
                    with interrupts_deferred(), suppress(Error, OSError):
                        self.save()
                raise
