"""From an ONNX file and arrays to the tuned file."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from stageline.compiler.optimizers import AdamW
from stageline.compiler.rates import linear_decay
from stageline.compiler.reading.source import Source
from stageline.ir.errors import Error, unknown, whole_number
from stageline.ir.files import PathLike
from stageline.runtime.batches import Data, fixed_size, rows_of
from stageline.runtime.callbacks import Callback, Logs
from stageline.runtime.reports.text import one_line
from stageline.runtime.session import Session
from stageline.tuning.lora import with_lora
from stageline.tuning.losses import KINDS, LABELS, LOSS, with_loss
from stageline.tuning.predicting import paired

Arrays = Mapping[str, np.ndarray]

_PATIENCE = 50  # updates in a row whose loss may be NaN or infinite
_TRIALS = 8  # batches, on one of which the tuned model must have a finite loss
_ADVICE = "so nothing was written. Look for NaN in the data, or lower --lr"


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """`stageline train --help` describes each field."""

    loss: str | None = None
    metric: Sequence[str] = ()
    scores: str | None = None
    labels: str = LABELS
    class_axis: int = -1
    probabilities: bool = False
    trainable: Sequence[str] = ()
    freeze: Sequence[str] = ()
    lora: Sequence[str] = ()
    lora_rank: int = 8
    lora_alpha: float | None = None
    epochs: int = 3
    steps: int | None = None
    batch_size: int = 32
    accumulation: int | None = None
    lr: float = 1e-4
    weight_decay: float = 0.0
    devices: int | None = None
    target: str = "cpu"
    backend: str | None = None
    precision: str = "float32"
    loss_scaling: float | None = None
    seed: int = 0
    padding: str | None = None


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
            raise Error(f"The loss has been {self.losses[-1]} for {_PATIENCE} updates, {_ADVICE}.")


def fine_tune(
    path: PathLike,
    arrays: Arrays,
    output: PathLike,
    recipe: Recipe,
    validation: Arrays,
    say: Callable[[str], object],
) -> list[float]:
    """Trains with AdamW, writes `output`, and returns the loss of each update."""
    model, loss = _prepared(path, recipe)
    source = Source(model)
    feeds, trainable = source.feeds_for([loss]), _trainable(source, recipe)
    recorder = _Recorder(loss, {name: weight.size for name, weight in source.weights.items()}, say)
    del source
    arrays, validation = paired(arrays, feeds), paired(validation, feeds)
    columns, count = Data(arrays, feeds).columns(arrays, feeds)
    size, accumulation = _batch_layout(count, fixed_size(feeds), recipe)
    epochs = whole_number("epochs", recipe.epochs) if recipe.steps is None else None
    steps = epochs * -(-count // size) if epochs else whole_number("steps", recipe.steps)
    if not 0 < recipe.lr < math.inf:
        raise Error(f"The learning rate must be a positive number, not {recipe.lr}.")
    rate = linear_decay(recipe.lr, steps, warmup=steps // 10)
    with Session(
        model,
        loss=loss,
        optimizer=AdamW(rate, weight_decay=recipe.weight_decay, max_grad_norm=1.0, loss_scale=recipe.loss_scaling),
        outputs=[loss, *recipe.metric],
        trainable=trainable,
        freeze=recipe.freeze,
        devices=recipe.devices,
        accumulation=accumulation,
        target=recipe.target,
        backend=recipe.backend,
        precision=recipe.precision,
        seed=recipe.seed,
        padding=recipe.padding,
    ) as session:
        del model  # the session has its own copy of the weights
        micro_batch = -(-size // accumulation)
        if validation:  # a mistake in it must not wait for the end of an epoch
            scores = session.evaluate(validation, batch_size=micro_batch)
            say("Held-out, before training: " + ", ".join(f"{one_line(x)} {y:.4g}" for x, y in scores.items()))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "A gradient was not finite")  # they are counted below
            session.fit(
                arrays, epochs=epochs, steps=steps, batch_size=size, validation=validation or None, callbacks=[recorder]
            )
        if session.skipped == steps:
            scaled = f", or give --loss-scaling a number below {session.loss_scale:g}" * (session.loss_scale > 1)
            raise Error(f"No update had a finite gradient, so nothing was written. Look for NaN in the data{scaled}.")
        if _has_diverged(session, loss, columns, count, micro_batch):
            raise Error(f"The tuned model's loss is not finite, {_ADVICE}.")
        if session.skipped:
            say(f"{session.skipped} of {steps} updates were skipped, because their gradients were not finite.")
        session.export(output)
    return recorder.losses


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


def _batch_layout(examples: int, fixed: int | None, recipe: Recipe) -> tuple[int, int]:
    """The examples in an update, and the micro-batches that they are cut into."""
    size = whole_number("The batch size", recipe.batch_size)
    if fixed:
        count = math.ceil(min(size, examples) / fixed)
        if recipe.accumulation not in (None, count):
            raise Error(f"The model takes {fixed} examples at a time, so an update has {count} micro-batches.")
        return count * fixed, count
    if recipe.accumulation is None:  # a pipeline needs several micro-batches to keep its devices busy
        size, devices = min(size, examples), 1 if recipe.devices is None else recipe.devices
        most = 1 if whole_number("devices", devices) == 1 else 4 * devices
        return size, max(count for count in range(1, min(most, size) + 1) if size % count == 0)
    return size, whole_number("accumulation", recipe.accumulation)
