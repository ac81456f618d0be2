"""From an ONNX file and arrays to the tuned file."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import onnx

from stageline.compiler.optimizers import AdamW
from stageline.compiler.rates import linear_decay
from stageline.compiler.source import Source
from stageline.ir import attachments, protos
from stageline.ir.errors import Error, unknown, whole_number
from stageline.ir.files import PathLike
from stageline.runtime import loop
from stageline.runtime.session import Session
from stageline.tuning.examples import Examples
from stageline.tuning.globs import chosen_weights
from stageline.tuning.lora import with_lora
from stageline.tuning.losses import KINDS, LABELS, LOSS, with_loss


class Listener(Protocol):
    def note(self, text: str) -> None: ...
    def started(self, step: int, steps: int) -> None: ...
    def updated(self, step: int, numbers: Mapping[str, float]) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """`stageline train --help` describes each field."""

    loss: str | None = None
    scores: str | None = None
    labels: str = LABELS
    class_axis: int = -1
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
    seed: int = 0


def fine_tune(
    path: PathLike, arrays: Mapping[str, np.ndarray], output: PathLike, recipe: Recipe, listener: Listener
) -> list[float]:
    """Trains with AdamW, writes `output`, and returns the loss of each update."""
    model, loss = _prepared(path, recipe)
    examples, trainable, sizes = _survey(Source(model), loss, arrays, recipe)
    accumulation, micro = _batch_layout(examples, recipe)
    size = accumulation * micro
    per_epoch = math.ceil(examples.count / size)
    steps = whole_number("epochs", recipe.epochs) * per_epoch if recipe.steps is None else recipe.steps
    if not 0 < recipe.lr < math.inf:
        raise Error(f"The learning rate must be a positive number, not {recipe.lr}.")
    rate = linear_decay(recipe.lr, steps, warmup=steps // 10)

    @functools.lru_cache(1)
    def order(epoch: int) -> np.ndarray:
        """The last batch is filled from the first, since another shape would be another compile."""
        shuffled = np.random.default_rng([recipe.seed, epoch]).permutation(examples.count)
        return np.resize(shuffled, (per_epoch, accumulation, micro))

    def batch(step: int) -> dict[str, np.ndarray]:
        return examples.take(order(step // per_epoch)[step % per_epoch])

    with Session(
        model,
        loss=loss,
        optimizer=AdamW(rate, weight_decay=recipe.weight_decay, max_grad_norm=1.0),
        outputs=[loss],
        trainable=trainable,
        devices=recipe.devices,
        accumulation=accumulation,
        seed=recipe.seed,
    ) as session:
        del model  # the session has its own copy of the weights
        session.compile({name: array.shape[1:] for name, array in batch(0).items()})
        trained = sum(sizes[name] for name in session.report().trainable)
        listener.note(f"{session.report()}\n")
        share = f"{trained:,} of {sum(sizes.values()):,} parameters"
        listener.note(f"Training {share} on {examples.count:,} examples, {size} in each update.")
        listener.started(0, steps)
        losses = []
        for update in loop.train(session, batch, steps):
            losses.append(float(update.outputs[loss].mean()))
            numbers = {"loss": losses[-1], "learning_rate": rate(session.step - 1), "seconds": update.seconds}
            listener.updated(session.step, numbers | {"examples": size})
        if session.skipped == steps:
            raise Error("No update had a finite gradient, so nothing was written. Look for NaN in the data.")
        session.export(output)
    return losses


def _prepared(path: PathLike, recipe: Recipe) -> tuple[onnx.ModelProto | PathLike, str]:
    """The model with all that the recipe attaches, and the name of its loss."""
    names = Source(path).names
    loss = recipe.loss or (LOSS if LOSS in names else KINDS[0])
    model: onnx.ModelProto | PathLike = path
    if recipe.lora:
        model = with_lora(model, recipe.lora, rank=recipe.lora_rank, alpha=recipe.lora_alpha, seed=recipe.seed)
    if loss in KINDS:
        return with_loss(model, loss, output=recipe.scores, labels=recipe.labels, axis=recipe.class_axis), LOSS
    if loss not in names:
        raise unknown("loss or tensor", loss, [*KINDS, *names])
    return model, loss


def _survey(
    source: Source, loss: str, arrays: Mapping[str, np.ndarray], recipe: Recipe
) -> tuple[Examples, list[str], dict[str, int]]:
    """The data that the loss needs, the weights to train, and the size of every weight."""
    read = {name for _, node in protos.nodes_needed(source.nodes, [loss]) for name in protos.names_read(node)}
    examples = Examples(arrays, {name: feed for name, feed in source.feeds.items() if name in read})
    names = list(source.weights)
    usual = attachments.trained_by_default(source.skeleton, names)
    chosen = chosen_weights(source, recipe.trainable, names, "weights")
    trainable = {*usual, *chosen} if recipe.lora else set(chosen or usual)
    trainable.difference_update(chosen_weights(source, recipe.freeze, names, "weights"))
    if not trainable:
        raise Error("Every weight is frozen, so there is nothing to train." if names else "The model has no weights.")
    return examples, sorted(trainable), {name: weight.size for name, weight in source.weights.items()}


def _batch_layout(examples: Examples, recipe: Recipe) -> tuple[int, int]:
    """The micro-batches in an update, and the examples in each."""
    size = whole_number("The batch size", recipe.batch_size)
    if fixed := examples.fixed_batch:
        count = math.ceil(min(size, examples.count) / fixed)
        if recipe.accumulation not in (None, count):
            raise Error(f"The model takes {fixed} examples at a time, so an update has {count} micro-batches.")
        return count, fixed
    if recipe.accumulation is None:  # a pipeline needs several micro-batches to keep its devices busy
        size, devices = min(size, examples.count), 1 if recipe.devices is None else recipe.devices
        most = 1 if whole_number("devices", devices) == 1 else 4 * devices
        count = max(count for count in range(1, most + 1) if size % count == 0)
        return count, size // count
    if size % whole_number("accumulation", recipe.accumulation):
        raise Error(f"A batch of {size} cannot be divided into {recipe.accumulation} equal micro-batches.")
    return recipe.accumulation, size // recipe.accumulation
