"""From a run's settings to its optimizer, with the schedules of its rate and its loss scale."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from stageline.compiler.hyperparameters import DYNAMIC
from stageline.compiler.training import rates
from stageline.compiler.training.muon import Muon
from stageline.compiler.training.optimizers import SGD, Adafactor, Adagrad, AdamW, Lamb, Optimizer, RMSprop
from stageline.ir.errors import Error
from stageline.train.options.training import TrainingSettings

NEVER = 2**40  # more updates than any run makes
_LAST_RATE = 1e-7

_Pairs = Mapping[float, float] | None


@dataclass(frozen=True)
class Schedules:
    """Those of a run of so many `steps`."""

    settings: TrainingSettings
    peak: float
    steps: int
    steps_per_epoch: float

    def rate(self) -> rates.Rate:
        s = self.settings
        if s.learning_rate_function == "scheduled" or s.lr_schedule_by_step or s.lr_schedule_by_epoch:
            return rates.piecewise(self._changes(self.peak, s.lr_schedule_by_step, s.lr_schedule_by_epoch))
        warmup = self.steps // 10 if s.lr_warmup_steps is None else s.lr_warmup_steps
        start = min(s.lr_warmup_start, self.peak)
        end = self.peak if s.learning_rate_function == "constant" else min(_LAST_RATE, start)
        shapes: dict[str, Any] = {
            "cosine": rates.cosine_decay,
            "wsd": partial(rates.stable_decay, decay=s.lr_decay_steps),
        }
        shape = shapes.get(s.learning_rate_function, rates.linear_decay)
        smooth = shape(self.peak, max(self.steps, 1), warmup=warmup, start=start, end=end)

        def held(step: int) -> float:
            if step < warmup:
                return smooth(step - step % s.lr_steps_per_warmup_update)
            return smooth(step - (step - warmup) % s.lr_steps_per_decay_update)

        return held

    def loss_scale(self) -> Any:
        s = self.settings
        if not s.ls_schedule_by_step and not s.ls_schedule_by_epoch:
            return s.loss_scaling
        if s.loss_scaling == DYNAMIC:
            raise Error(
                "A dynamic loss scale follows no schedule. Give loss_scaling a number, or leave the schedule out."
            )
        first = 1.0 if s.loss_scaling is None else float(s.loss_scaling)
        return rates.piecewise(self._changes(first, s.ls_schedule_by_step, s.ls_schedule_by_epoch))

    def describe_rate(self) -> str:
        """The peak, or the first and last of the rates that a schedule has the run use."""
        changes = self._changes(self.peak, self.settings.lr_schedule_by_step, self.settings.lr_schedule_by_epoch)
        used = [f"{changes[start]:.3g}" for start in sorted(changes) if start < max(self.steps, 1)]
        return used[0] if len(set(used)) == 1 else f"{used[0]}, scheduled to end at {used[-1]}"

    def _changes(self, first: float, by_step: _Pairs, by_epoch: _Pairs) -> dict[int, float]:
        pairs = by_step or {epoch * self.steps_per_epoch: held for epoch, held in (by_epoch or {}).items()}
        return {0: first} | {math.ceil(min(start, NEVER)): held for start, held in pairs.items()}


def make_optimizer(
    schedules: Schedules,
    offsets: Sequence[str] = (),
    gains: Sequence[str] = (),
    tables: Sequence[str] = (),
    faster: Mapping[str, float] | None = None,
) -> Optimizer:
    """`offsets` and `gains` are globs of the weights that do not decay: those that are added, and norms' factors.

    Muon leaves the `tables`, which are embeddings and heads, to AdamW. `faster` has factors on some weights' rate.
    """
    s, rate = schedules.settings, schedules.rate()
    common: dict[str, Any] = {
        "lr": rate,
        "loss_scale": schedules.loss_scale(),
        "max_grad_norm": s.max_grad_norm or None,
        "weight_decay": s.weight_decay,
        "groups": {glob: {"weight_decay": 0} for glob in (*offsets, *gains)},
    }
    for glob, factor in (faster or {}).items():
        common["groups"][glob] = {"lr": lambda step, factor=factor: factor * rate(step)}
    if s.optimizer == "sgd":
        return SGD(momentum=s.momentum, dampening=s.momentum if s.dampening is None else s.dampening, **common)
    if s.optimizer == "adafactor":  # it does not multiply the decay by the rate, as the others do
        common["weight_decay"] = lambda step: s.weight_decay * rate(step)
        return Adafactor(**common)
    if s.optimizer == "muon":
        others: dict[str, Any] = {"adamw": tables, "betas": (s.beta1, s.beta2), "adamw_eps": s.epsilon or 1e-8}
        return Muon(momentum=s.momentum, adjust_lr_fn="match_rms_adamw", **others, **common)
    if s.epsilon is not None:
        common["eps"] = s.epsilon
    if s.optimizer in ("rmsprop", "adagrad"):
        return (RMSprop if s.optimizer == "rmsprop" else Adagrad)(**common)
    common |= {"betas": (s.beta1, s.beta2), "bias_correction": not s.optimizer.endswith("no_bias")}
    if s.optimizer.startswith("adam"):
        return AdamW(**common)
    for glob in offsets:  # they start at zero, where the ratio would hold them
        common["groups"][glob]["trust_ratio"] = False
    return Lamb(max_weight_norm=s.max_weight_norm, **common)
