"""From an ONNX file and arrays to the tuned file."""

import functools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from stageline.export.model import head_weights
from stageline.frontend.attaching.lora import with_lora
from stageline.frontend.attaching.losses import KINDS, LOSS, with_loss
from stageline.frontend.source import Source
from stageline.ir.errors import Error, unknown, whole_number
from stageline.ir.files import PathLike
from stageline.runtime.reports.text import one_line
from stageline.train.batches import Data, fixed_size, rows_of
from stageline.train.callbacks import Callback, Logs
from stageline.train.fine_tuning.recipe import Recipe, batch_layout, optimizer
from stageline.train.fine_tuning.resuming import Clearing, Diverged, origin_of, run_folder, to_go_on_from
from stageline.train.fitting import Watching, last_step, run_fit
from stageline.train.predicting import paired
from stageline.train.session import Session
from stageline.train.trainer import Periods

Arrays = Mapping[str, np.ndarray]

_PATIENCE = 50  # updates in a row whose loss may be NaN or infinite
_TRIALS = 8  # batches, on one of which the tuned model must have a finite loss
_PASSED_ON = ("freeze", "devices", "replicas", "target", "backend", "precision", "seed", "padding")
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
    path: PathLike,
    arrays: Arrays,
    output: PathLike,
    recipe: Recipe,
    validation: Arrays,
    say: Callable[[str], object],
    files: Sequence[Path],
) -> list[float]:
    """Trains, writes `output`, and returns the loss of each update. `files` are all that the model is stored in."""
    model, loss = _prepared(path, recipe)
    source = Source(model)
    feeds, trainable, outputs = source.feeds_for([loss]), _trainable(source, recipe), _with_head(source)
    recorder = _Recorder(loss, {name: weight.size for name, weight in source.weights.items()}, say)
    del source
    arrays, validation = paired(arrays, feeds), paired(validation, feeds)
    columns, count = Data(arrays, feeds).columns(arrays, feeds)
    size, accumulation = batch_layout(count, fixed_size(feeds), recipe)
    epochs = whole_number("epochs", recipe.epochs) if recipe.steps is None else None
    periods = Periods(
        [whole_number("steps_per_save", recipe.steps_per_save)], save_each_epoch=bool(recipe.checkpoint_dir)
    )
    origin = functools.cache(lambda: {"origin": origin_of(files, columns, validation, recipe)})
    with ExitStack() as stack:
        folder = stack.enter_context(run_folder(output, recipe))
        checkpoint = to_go_on_from(folder, origin, recipe, say)
        steps = last_step(checkpoint, epochs, count, size) if epochs else whole_number("steps", recipe.steps)
        session = Session(
            model,
            loss=loss,
            optimizer=optimizer(recipe, steps),
            outputs=[loss, *recipe.metric],
            trainable=trainable,
            accumulation=accumulation,
            **{name: getattr(recipe, name) for name in _PASSED_ON},
            **recipe.layout,
        )
        stack.enter_context(session)
        del model  # the session has its own copy of the weights
        micro_batch = -(-size // (accumulation * recipe.replicas))
        if validation and not checkpoint:  # a mistake in it must not wait for the end of an epoch
            scores = session.evaluate(validation, batch_size=micro_batch)
            say("Held-out, before training: " + ", ".join(f"{one_line(x)} {y:.4g}" for x, y in scores.items()))
        task = session._fit_task(arrays, epochs, recipe.steps, size, validation=validation or None)
        task.origin = origin
        project = recipe.wandb_project if recipe.wandb else None
        monitor = recipe.monitor or f"min:{loss}"
        watching = Watching(True, recipe.patience, recipe.keep_best, monitor, recipe.tensorboard, project)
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


def _prepared(path: PathLike, recipe: Recipe) -> tuple[onnx.ModelProto | PathLike, str]:
    """The model with all that the recipe attaches, and the name of its loss."""
    names = Source(path).names
    loss = recipe.loss or (LOSS if LOSS in names else KINDS[0])
    model: onnx.ModelProto | PathLike = path
    if recipe.lora:
        model = with_lora(model, recipe.lora, rank=recipe.lora_rank, alpha=recipe.lora_alpha, seed=recipe.seed)
    if loss in KINDS:
        options: Any = {"output": recipe.scores, "labels": recipe.labels, "axis": recipe.class_axis}
        metrics = [name for name in recipe.metric if name not in names]
        return with_loss(model, loss, metrics=metrics, probabilities=recipe.probabilities, **options), LOSS
    if loss not in names:
        raise unknown("loss or tensor", loss, [*KINDS, *names])
    if (recipe.scores, recipe.labels, recipe.class_axis) != (Recipe.scores, Recipe.labels, Recipe.class_axis):
        raise Error(f"--scores, --labels and --class-axis are for built-in losses, and {loss!r} is the model's own.")
    if recipe.probabilities:
        raise Error(f"--probabilities is for built-in losses, and {loss!r} is the model's own.")
    return model, loss


def _trainable(source: Source, recipe: Recipe) -> list[str] | None:
    """With adapters, what is named trains as well as they do."""
    usual = source.chosen(None, "trainable") if recipe.lora or not recipe.trainable else []
    chosen = [*usual, *source.chosen(recipe.trainable, "trainable")]
    if chosen and set(source.chosen(recipe.freeze, "freeze")).issuperset(chosen):
        raise Error("Every weight is frozen, so there is nothing to train.")
    return chosen if recipe.trainable else None
