"""From an ONNX file and arrays to the tuned file."""

import functools
import glob
import math
import warnings
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from stageline.data.datasets import Arrays, rows_of
from stageline.export.model import head_weights
from stageline.frontend.attaching.lora import with_lora
from stageline.frontend.attaching.losses import KINDS, LOSS, with_loss
from stageline.frontend.source import Source
from stageline.ir.errors import Error, unknown
from stageline.ir.files import PathLike
from stageline.runtime.reports.text import one_line
from stageline.train.batches import Data, fixed_size
from stageline.train.callbacks import Callback, Logs
from stageline.train.fine_tuning.resuming import Clearing, Diverged, origin_of, run_folder, to_go_on_from
from stageline.train.fine_tuning.settings import FineTuningSettings, batch_layout
from stageline.train.fitting import Watching, last_step, run_fit
from stageline.train.options.optimizer import Schedules, make_optimizer
from stageline.train.predicting import paired
from stageline.train.session import Session
from stageline.train.trainer import Periods

_PATIENCE = 50  # updates in a row whose loss may be NaN or infinite
_TRIALS = 8  # batches, on one of which the tuned model must have a finite loss
_ADVICE = "so nothing was written. Look for NaN in the data, or lower --lr"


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


def fine_tune(
    source: Source,
    arrays: Arrays,
    output: PathLike,
    s: FineTuningSettings,
    validation: Arrays,
    say: Callable[[str], object],
) -> list[float]:
    """Trains, writes `output`, and returns the loss of each update. It takes the weights out of the source."""
    files = source.files
    source, loss = _prepared(source, s)
    feeds, outputs = source.feeds_for([loss]), _with_head(source)
    recorder = _Recorder(loss, {name: weight.size for name, weight in source.weights.items()}, say)
    arrays, validation = paired(arrays, feeds), paired(validation, feeds)
    columns, count = Data(arrays, feeds).columns(arrays, feeds)
    size, accumulation = batch_layout(count, fixed_size(feeds), s)
    epochs, steps_per_epoch = None if s.training_steps else s.epochs, math.ceil(count / size)
    periods = replace(Periods.of(s, steps_per_epoch), save_each_epoch=bool(s.checkpoint_dir))
    origin = functools.cache(lambda: {"origin": origin_of(files, columns, validation, s)})
    with ExitStack() as stack:
        folder = stack.enter_context(run_folder(output, s))
        checkpoint = to_go_on_from(folder, origin, s, say)
        steps = s.training_steps or last_step(checkpoint, s.epochs, count, size)
        session = Session(
            source,
            loss=loss,
            optimizer=make_optimizer(Schedules(s, s.learning_rate, steps, steps_per_epoch), tables=_tables(source)),
            outputs=[loss, *s.metric],
            trainable=_trainable(source, s),
            freeze=s.freeze,
            accumulation=accumulation,
            seed=s.seed,
            **s.session_arguments(),
        )
        stack.enter_context(session)
        micro_batch = -(-size // (accumulation * s.replicas))
        if validation and not checkpoint:  # a mistake in it must not wait for the end of an epoch
            scores = session.evaluate(validation, batch_size=micro_batch)
            say("Held-out, before training: " + ", ".join(f"{one_line(x)} {y:.4g}" for x, y in scores.items()))
        task = session._fit_task(arrays, epochs, s.training_steps, size, s.shuffle, validation=validation or None)
        task.origin = origin
        project = s.wandb_project if s.wandb else None
        monitor = s.monitor or f"min:{loss}"
        watching = Watching(True, s.patience, bool(s.keep_best), monitor, s.tensorboard, project)
        callbacks: list[Callback] = [Clearing(folder), recorder] if folder.latest() and not checkpoint else [recorder]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "A gradient was not finite")  # they are counted below
            run_fit(task, folder, periods, callbacks, watching, checkpoint, note=say)
        if session.skipped == session.step:
            scaled = f", or give --loss-scaling a number below {session.loss_scale:g}" * (session.loss_scale > 1)
            raise Diverged(
                f"No update had a finite gradient, so nothing was written. Look for NaN in the data{scaled}."
            )
        if _has_diverged(session, loss, columns, count, micro_batch):
            raise Diverged(f"The tuned model's loss is not finite, {_ADVICE}.")
        if session.skipped:
            say(f"{session.skipped} of {session.step} updates were skipped, because their gradients were not finite.")
        session.export(output, outputs)
    return recorder.losses


def _with_head(source: Source) -> list[str] | None:
    """The outputs to write, if a head with weights of its own has some that need no labels."""
    if not source.attached or not head_weights(source):
        return None
    graph = source.attached.original.graph
    inputs, outputs = {x.name for x in graph.input}, [x.name for x in graph.output]
    added = [name for name in source.outputs if name not in outputs and inputs.issuperset(source.feeds_for([name]))]
    added = [name for name in added if source.declared_shapes.get(name) != ()]
    return [*outputs, *added] if added else None


def _has_diverged(session: Session, loss: str, columns: Arrays, count: int, size: int) -> bool:
    """One batch with a finite loss is enough, since the others may have a bad example."""
    with suppress(Error, MemoryError):  # a model that can train but not be evaluated is still worth writing
        starts = np.unique(np.linspace(0, max(count - size, 0), _TRIALS, dtype=int))
        batches = (rows_of(columns, np.arange(start, min(start + size, count))) for start in starts)
        return not any(math.isfinite(session.evaluate(batch, batch_size=size)[loss]) for batch in batches)
    return False


def _prepared(source: Source, s: FineTuningSettings) -> tuple[Source, str]:
    """The model with all that the settings attach, and the name of its loss."""
    names = source.names
    loss = s.loss or (LOSS if LOSS in names else KINDS[0])
    if loss not in KINDS:
        _check_own_loss(loss, names, s)
    if s.lora:
        source = _after(source, with_lora(source, s.lora, rank=s.lora_rank, alpha=s.lora_alpha, seed=s.seed))
    if loss not in KINDS:
        return source, loss
    options: Any = {"output": s.scores, "labels": s.labels, "axis": s.class_axis, "probabilities": s.probabilities}
    metrics = [name for name in s.metric if name not in names]
    return _after(source, with_loss(source, loss, metrics=metrics, **options)), LOSS


def _after(before: Source, changed: onnx.ModelProto) -> Source:
    """The changed model has its own copy of the weights, so the earlier one is let go."""
    before.initial.clear()
    return Source(changed)


def _check_own_loss(loss: str, names: Collection[str], s: FineTuningSettings) -> None:
    if loss not in names:
        raise unknown("loss or tensor", loss, [*KINDS, *names])
    usual = FineTuningSettings()
    if (s.scores, s.labels, s.class_axis) != (usual.scores, usual.labels, usual.class_axis):
        raise Error(f"--scores, --labels and --class-axis are for built-in losses, and {loss!r} is the model's own.")
    if s.probabilities:
        raise Error(f"--probabilities is for built-in losses, and {loss!r} is the model's own.")


def _tables(source: Source) -> list[str]:
    """Globs of the weights whose rows are looked up."""
    read = {node.input[0] for node in source.nodes if node.op_type == "Gather"}
    return [glob.escape(name) for name in source.weights if name in read]


def _trainable(source: Source, s: FineTuningSettings) -> list[str] | None:
    """With adapters, what is named trains as well as they do."""
    usual = source.chosen(None, "trainable") if s.lora or not s.trainable else []
    chosen = [*usual, *source.chosen(s.trainable, "trainable")]
    if chosen and set(source.chosen(s.freeze, "freeze")).issuperset(chosen):
        raise Error("Every weight is frozen, so there is nothing to train.")
    return chosen if s.trainable else None
