"""The task of `fit`: a model with its own loss, and a data set that is gone through an epoch at a time."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from stageline.data.datasets import Arrays, is_dataset
from stageline.ir.errors import Error, unknown
from stageline.runtime.checkpoint import Progress, read_progress
from stageline.runtime.interrupts import interrupts_deferred
from stageline.runtime.session import BareSession
from stageline.train.batches import Data, size_of
from stageline.train.best import Best
from stageline.train.callbacks import Callback, Logs
from stageline.train.display import Display
from stageline.train.loader import Update
from stageline.train.loggers import new_run_id, open_loggers
from stageline.train.micro_batches import Updater
from stageline.train.run_folder import RunFolder
from stageline.train.scoring import Totals
from stageline.train.trainer import Periods, Trainer

_FORMAT = 2  # of what `position` gives. The first had no number, and held the whole history.


@dataclass(frozen=True)
class _Epoch:
    """How far an epoch had come when this call took it up."""

    began: int  # the step before its first update
    step: int
    rows: int = 0  # of the shuffled arrays
    examples: int = 0
    seconds: float = 0.0
    results: Mapping[str, float] = field(default_factory=dict)


@dataclass
class Fit:
    session: BareSession
    updater: Updater
    data: Data
    shuffle: bool
    drop_last: bool
    epochs: int | None
    steps: int | None
    validate: Callable[[], Logs] | None
    folder: RunFolder | None = None
    origin: Callable[[], Mapping[str, Any]] = dict  # what else its client wants in a checkpoint
    scored: Collection[str] = ()  # what `validate` gives besides the model's scalars

    def __post_init__(self) -> None:
        self.length = self.data.length(self.updater.runner.feeds, self.updater.size, self.drop_last)
        self.history: list[dict[str, Any]] = []
        self.start, self.finished = self.session.step, 0  # the run's first step, and its whole epochs
        self.is_over, self.run_id = False, new_run_id()
        self._begin(_Epoch(self.start, self.start))

    def _begin(self, epoch: _Epoch) -> None:
        self.epoch, self.examples, self.seconds = epoch, epoch.examples, epoch.seconds
        self.totals = Totals(epoch.results, epoch.examples)

    def resume(self, saved: Mapping[str, Any]) -> None:
        """From the extras of the checkpoint that the session has just restored."""
        assert self.folder
        if saved.get("format", 1) > _FORMAT:
            raise Error(f"{self.folder.path} was written by a later release, in format {saved['format']}. Upgrade.")
        self.start, self.finished = saved.get("start", 0), saved.get("epochs", len(saved.get("history", [])))
        self.run_id = saved.get("run", self.run_id)
        self.history = saved["history"] if "history" in saved else self.folder.read_history(self.finished)
        self.folder.write_history(self.history)
        self._begin(_Epoch(**saved.get("epoch", {"began": self.session.step, "step": self.session.step})))

    def position(self) -> Mapping[str, Any]:
        epoch = _Epoch(
            self.epoch.began, self.session.step, self.rows, self.examples, self.seconds, self.totals.results()
        )
        return {
            "format": _FORMAT,
            "run": self.run_id,
            "start": self.start,
            "epochs": self.finished,
            "epoch": asdict(epoch),
            **self.origin(),
        }

    @property
    def made(self) -> int:
        """The updates of this epoch so far."""
        return self.session.step - self.epoch.began

    @property
    def rows(self) -> int:
        """Of the shuffled arrays, that this epoch has used. The batch size may have changed on the way."""
        return self.epoch.rows + (self.session.step - self.epoch.step) * self.updater.size

    @property
    def steps_left(self) -> int | None:
        return None if self.steps is None else max(self.start + self.steps - self.session.step, 0)

    def extent(self) -> Logs:
        return {"epochs": self.epochs, "length": self.length, "done": self.made}

    def batches(self) -> Iterable[Arrays] | None:
        if self.is_over or self.finished >= (self.epochs or math.inf) or (self.steps_left == 0 and not self.made):
            return None
        # A second call shuffles anew, and a resumed run as the first would have.
        epoch = self.start + self.finished if is_dataset(self.data.given) else self.epoch.began
        seed = self.session.seed if self.shuffle else None
        skip = self.epoch.rows if self.data.whole else self.made
        batches = self.data.batches(self.updater.runner.feeds, self.updater.size, seed, epoch, self.drop_last, skip)
        return itertools.islice(batches, self.steps_left)

    def update(self, batch: Arrays) -> Any:
        with self.session._in_use():
            return self.updater.update(batch)

    def logs(self, update: Update) -> Logs:
        self.totals.add(*update.outputs)
        self.examples += size_of(update.feeds)
        self.seconds += update.seconds
        return self._logs(Totals().add(*update.outputs), size_of(update.feeds), update.seconds)

    def _logs(self, totals: Totals, examples: int, seconds: float) -> dict[str, Any]:
        speed = {"seconds": seconds, "samples_per_second": examples / seconds if seconds else 0.0}
        return totals.results() | {"epoch": self.finished + 1, "step": self.session.step} | speed

    def scores(self) -> Logs | None:
        return self.validate() if self.validate else None

    def end_epoch(self, trainer: Trainer) -> Logs:
        if not self.made:
            raise Error("The data has no whole batch to train on. An iterator can be read only once.")
        # An iterator that `steps` has ended cannot be taken up again, so its epoch counts as whole.
        cut_short = (trainer.stopped or (self.steps_left == 0 and self.data.repeats)) and not self._has_seen_all()
        scores = {f"validation_{name}": score for name, score in trainer.validate(not cut_short).items()}
        logs = self._logs(self.totals, self.examples, self.seconds) | scores
        with interrupts_deferred():
            self.history.append(logs)
            self.is_over = cut_short
            if not cut_short:
                if self.folder and self.finished:
                    self.folder.add_to_history(logs)
                elif self.folder:  # in place of what a run left that never reached a checkpoint
                    self.folder.write_history([logs])
                self.finished += 1
                self._begin(_Epoch(self.session.step, self.session.step))
        return logs

    def _has_seen_all(self) -> bool:
        if self.data.whole and self.length is not None:
            return self.rows >= self.length * self.updater.size
        return self.made == self.length


def last_step(checkpoint: Path | None, epochs: int, examples: int, size: int) -> int:
    """Of a run over whole arrays that goes on from the checkpoint, perhaps with another batch size."""
    saved = read_progress(checkpoint) if checkpoint else Progress()
    left, used = epochs - saved.extra.get("epochs", 0), saved.extra.get("epoch", {}).get("rows", 0)
    if left < 1:
        return saved.step
    return saved.step + math.ceil(max(examples - used, 0) / size) + (left - 1) * math.ceil(examples / size)


@dataclass(frozen=True)
class Watching:
    """How a run is shown, logged and judged. These are arguments of `fit`."""

    progress: bool
    patience: int | None
    keep_best: bool
    monitor: str
    tensorboard: bool
    wandb: str | None  # the project


def run_fit(
    task: Fit,
    folder: RunFolder | None,
    periods: Periods,
    callbacks: Sequence[Callback | Callable[..., Any]],
    watching: Watching,
    checkpoint: Path | None,
    **options: Any,
) -> None:
    """Goes on from the `checkpoint`, if there is one. `options` are the trainer's."""
    session, best, task.folder = task.session, None, folder
    if watching.patience is not None or watching.keep_best:
        if not task.validate:
            raise Error("To stop early or to keep the best weights, give held-out data as the validation.")
        best = Best(session, watching.monitor, watching.patience, watching.keep_best, folder)
        if best.name not in (scalars := task.scored or task.updater.runner.request.outputs):
            raise unknown("score to monitor", best.name, scalars)
    if checkpoint:
        task.resume(saved := session.restore(checkpoint))
        if best:
            best.resume(saved)
    with ExitStack() as stack:
        if watching.progress:
            callbacks = [stack.enter_context(Display()), *callbacks]
        logs = []
        if folder:
            logs = open_loggers(stack, folder.path, session.step, watching.tensorboard, watching.wandb, task.run_id, {})
        trainer = Trainer(session, task, periods, callbacks, logs, folder, best, **options)
        trainer.run()
        trainer.finish()
