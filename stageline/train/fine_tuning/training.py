"""A run of `stageline train`, from a model that has a loss to what is written."""

import functools
import glob
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from stageline.data.datasets import Arrays, Dataset
from stageline.frontend.source import Source
from stageline.ir.errors import Error
from stageline.ir.files import PathLike
from stageline.runtime.checkpoint import read_progress
from stageline.runtime.reports.text import one_line
from stageline.train.batches import Data, fixed_size
from stageline.train.callbacks import Callback, Logs
from stageline.train.fine_tuning.curves import Curves
from stageline.train.fine_tuning.resuming import Clearing, Diverged, run_folder, to_go_on_from
from stageline.train.fine_tuning.settings import FineTuningSettings, batch_layout
from stageline.train.fitting import Watching, last_step, run_fit
from stageline.train.options.optimizer import Schedules, make_optimizer
from stageline.train.session import Session
from stageline.train.trainer import Periods

_PATIENCE = 50  # updates in a row whose loss may be NaN or infinite
_TRIALS = 8  # batches, on one of which the tuned model must have a finite loss
_ADVICE = "so nothing was written. Look for NaN in the data, or lower --lr"


@dataclass
class Tuning:
    source: Source
    scalars: Sequence[str]  # the loss, and then the metrics
    data: Arrays | Dataset
    validation: Arrays | Dataset | None
    origin: Callable[[], Mapping[str, Any]]  # what tells this run from another
    write: Callable[[Session, Curves], None]
    # Scores the held-out data, so many examples at a time. By default the model's own scalars do.
    score: Callable[[Session, int], Logs] | None = None
    faster: Mapping[str, float] = field(default_factory=dict)  # factors on the rate of the weights that globs match


class _Recorder(Callback):
    """Keeps each update's loss, and describes the plan once there is one."""

    def __init__(self, loss: str, sizes: Mapping[str, int], say: Callable[[str], object]) -> None:
        self.loss, self.sizes, self.say = loss, sizes, say
        self.losses: list[float] = []

    def on_update(self, session: Any, logs: Logs) -> None:
        if not self.losses:
            trained = sum(self.sizes[name] for name in session.report().trainable)
            self.say(f"{session.report()}\n\nTraining {trained:,} of {sum(self.sizes.values()):,} parameters.")
        self.losses.append(logs[self.loss])
        if len(self.losses) >= _PATIENCE and not any(map(math.isfinite, self.losses[-_PATIENCE:])):
            raise Diverged(f"The loss has been {self.losses[-1]} for {_PATIENCE} updates, {_ADVICE}.")


def tune(job: Tuning, output: PathLike, s: FineTuningSettings, say: Callable[[str], object]) -> list[float]:
    """Returns the loss of each update. It takes the weights out of the source."""
    source, loss = job.source, job.scalars[0]
    feeds = source.feeds_for([loss])
    rows = Data(job.data, feeds).dataset(feeds)
    recorder = _Recorder(loss, {name: weight.size for name, weight in source.weights.items()}, say)
    size, accumulation = batch_layout(rows.rows_per_epoch, fixed_size(feeds), s)
    epochs, steps_per_epoch = None if s.training_steps else s.epochs, math.ceil(rows.rows_per_epoch / size)
    periods = replace(Periods.of(s, steps_per_epoch), save_each_epoch=bool(s.checkpoint_dir))
    origin = functools.cache(lambda: {"origin": job.origin()})
    with ExitStack() as stack:
        folder = stack.enter_context(run_folder(output, s))
        checkpoint = to_go_on_from(folder, origin, s, say)
        steps = s.training_steps or last_step(checkpoint, s.epochs, rows.rows_per_epoch, size)
        schedules = Schedules(s, s.learning_rate, steps, steps_per_epoch)
        session = Session(
            source,
            loss=loss,
            optimizer=make_optimizer(schedules, tables=tables(source), faster=job.faster),
            outputs=job.scalars,
            trainable=trainable(source, s),
            freeze=s.freeze,
            accumulation=accumulation,
            seed=s.seed,
            **s.session_arguments(),
        )
        stack.enter_context(session)
        micro_batch = -(-size // (accumulation * s.replicas))
        task = session._fit_task(job.data, epochs, s.training_steps, size, s.shuffle, validation=job.validation)
        curves = Curves(loss, read_progress(checkpoint).extra if checkpoint else {})
        if job.score:
            task.validate = functools.partial(job.score, session, micro_batch)
        if task.validate and not checkpoint:  # a mistake in it must not wait for the end of an epoch
            curves.on_validation(session, scores := task.validate())
            say("Held-out, before training: " + ", ".join(f"{one_line(x)} {y:.4g}" for x, y in scores.items()))
        task.origin, task.scored = lambda: origin() | curves.state(), list(curves.before)
        project = s.wandb_project if s.wandb else None
        monitor = s.monitor or f"min:{loss}"
        watching = Watching(True, s.patience, bool(s.keep_best), monitor, s.tensorboard, project)
        clearing = [Clearing(folder)] if folder.latest() and not checkpoint else []
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "A gradient was not finite")  # they are counted below
            run_fit(task, folder, periods, [*clearing, recorder, curves], watching, checkpoint, note=say)
        if session.skipped == session.step:
            scaled = f", or give --loss-scaling a number below {session.loss_scale:g}" * (session.loss_scale > 1)
            raise Diverged(
                f"No update had a finite gradient, so nothing was written. Look for NaN in the data{scaled}."
            )
        if job.score and (s.keep_best or not task.history or not recorder.losses):  # the latest scores may be others'
            curves.after = job.score(session, micro_batch)
        if not math.isfinite(curves.after.get(loss, math.nan)) and _has_diverged(session, loss, rows, micro_batch):
            raise Diverged(f"The tuned model's loss is not finite, {_ADVICE}.")
        if session.skipped:
            say(f"{session.skipped} of {session.step} updates were skipped, because their gradients were not finite.")
        job.write(session, curves)
    return recorder.losses


def _has_diverged(session: Session, loss: str, rows: Dataset, size: int) -> bool:
    """One batch with a finite loss is enough, since the others may have a bad example."""
    with suppress(Error, MemoryError):  # a model that can train but not be evaluated is still worth writing
        count = rows.rows_per_epoch
        starts = np.unique(np.linspace(0, max(count - size, 0), _TRIALS, dtype=int)).tolist()
        batches = (rows.rows(start, min(size, count - start)) for start in starts)
        return not any(math.isfinite(session.evaluate(batch, batch_size=size)[loss]) for batch in batches)
    return False


def tables(source: Source) -> list[str]:
    """Globs of the weights whose rows are looked up."""
    read = {node.input[0] for node in source.nodes if node.op_type == "Gather"}
    return [glob.escape(name) for name in source.weights if name in read]


def trainable(source: Source, s: FineTuningSettings) -> list[str] | None:
    """With adapters, what is named trains as well as they do."""
    usual = source.chosen(None, "trainable") if s.lora or not s.trainable else []
    chosen = [*usual, *source.chosen(s.trainable, "trainable")]
    if chosen and set(source.chosen(s.freeze, "freeze")).issuperset(chosen):
        raise Error("Every weight is frozen, so there is nothing to train.")
    return chosen if s.trainable else None
