"""The settings of `stageline train`, and the optimizer and the batches that follow from them."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from stageline.compiler.training.optimizers import SGD, Adafactor, Adagrad, Adam, AdamW, Lamb, Optimizer, RMSprop
from stageline.compiler.training.rates import Rate, cosine_decay, linear_decay
from stageline.frontend.attaching.losses import LABELS
from stageline.ir.errors import Error, unknown, whole_number

OPTIMIZERS = {kind.__name__.lower(): kind for kind in (AdamW, Adam, Lamb, SGD, Adafactor, RMSprop, Adagrad)}
RATES = ("linear", "cosine", "constant")
_INCIDENTAL = (
    *("devices", "replicas", "target", "backend", "layout"),
    *("checkpoint_dir", "resume", "steps_per_save", "tensorboard", "wandb", "wandb_project"),
)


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
    replicas: int = 1
    optimizer: str = "adamw"
    lr: float = 1e-4
    learning_rate_function: str = "linear"
    warmup_steps: int | None = None
    weight_decay: float = 0.0
    momentum: float = 0.9
    max_grad_norm: float = 1.0
    devices: int | None = None
    target: str = "cpu"
    backend: str | None = None
    precision: str = "float32"
    loss_scaling: float | None = None
    seed: int = 0
    padding: str | None = None
    layout: Mapping[str, Any] = field(default_factory=dict)  # further arguments of the session
    patience: int | None = None
    keep_best: bool = False
    monitor: str | None = None
    checkpoint_dir: str | None = None
    resume: bool = False
    steps_per_save: int = 500
    tensorboard: bool = False
    wandb: bool = False
    wandb_project: str = "stageline"

    def deciding(self) -> dict[str, Any]:
        """The settings on which the result depends, as JSON data."""
        return json.loads(json.dumps({name: x for name, x in vars(self).items() if name not in _INCIDENTAL}))


def optimizer(recipe: Recipe, steps: int) -> Optimizer:
    if recipe.optimizer not in OPTIMIZERS:
        raise unknown("optimizer", recipe.optimizer, OPTIMIZERS)
    kind, rate = OPTIMIZERS[recipe.optimizer], _rate(recipe, steps)
    settings: dict[str, Any] = {"weight_decay": recipe.weight_decay}
    if kind is SGD:
        settings["momentum"] = recipe.momentum
    if kind is Adafactor:  # it does not multiply the decay by the rate, as the others do
        settings["weight_decay"] = lambda step: recipe.weight_decay * rate(step)
    return kind(rate, max_grad_norm=recipe.max_grad_norm or None, loss_scale=recipe.loss_scaling, **settings)


def _rate(recipe: Recipe, steps: int) -> Rate:
    if not 0 < recipe.lr < math.inf:
        raise Error(f"The learning rate must be a positive number, not {recipe.lr}.")
    if recipe.learning_rate_function not in RATES:
        raise unknown("learning rate function", recipe.learning_rate_function, RATES)
    decay = cosine_decay if recipe.learning_rate_function == "cosine" else linear_decay
    warmup = steps // 10 if recipe.warmup_steps is None else recipe.warmup_steps
    return decay(recipe.lr, steps, warmup=warmup, end=recipe.lr if recipe.learning_rate_function == "constant" else 0)


def batch_layout(examples: int, fixed: int | None, recipe: Recipe) -> tuple[int, int]:
    """The examples in an update, and the micro-batches that each replica cuts its share into."""
    size, replicas = whole_number("The batch size", recipe.batch_size), whole_number("replicas", recipe.replicas)
    if fixed:
        count = math.ceil(min(size, examples) / (fixed * replicas))
        if recipe.accumulation not in (None, count):
            raise Error(f"The model takes {fixed} examples at a time, so an update has {count} micro-batches.")
        return count * fixed * replicas, count
    if recipe.accumulation is None:  # a pipeline needs several micro-batches to keep its devices busy
        share, devices = math.ceil(min(size, examples) / replicas), 1 if recipe.devices is None else recipe.devices
        most = 1 if whole_number("devices", devices) == 1 else 4 * devices
        return min(size, share * replicas), max(count for count in range(1, min(most, share) + 1) if share % count == 0)
    return size, whole_number("accumulation", recipe.accumulation)
