"""PopART's update equations, as optimizers of ours. Each slot is named after the prefix that it is saved under.

The gradient that they get is a sum over the micro-batches, without the loss scale. `share` makes it a mean.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from stageline.compiler.hyperparameters import Optimizer
from stageline.ir.graph import Shape
from stageline.ops.elementwise import expm1
from stageline.ops.tensor import Tensor


@dataclass(frozen=True)
class Form:
    """What no replacement of an optimizer may change."""

    mode: str
    slots: tuple[str, ...]
    l2: bool = False  # whether weight decay is added to the gradient
    tensorflow: bool = False
    clipped: tuple[tuple[str, ...] | None, ...] = ()  # sets of weights. None is all.


class Equations(Optimizer):
    __slots__ = ("form",)  # apart from the hyperparameters
    form: Form

    def __init__(self, form: Form, values: dict[str, float], **common: Any) -> None:
        super().__init__(common, **values)
        object.__setattr__(self, "form", form)

    @property
    def structure(self) -> Any:
        return super().structure, self.form

    def slots(self, shape: Shape) -> dict[str, Shape]:
        return {slot: () if slot == "Step" else shape for slot in self.form.slots}

    def start(self, h: SimpleNamespace, weight: np.ndarray) -> dict[str, np.ndarray]:
        """The state that does not start as zeros."""
        return {}

    def joint_sets(self, weights: Sequence[str]) -> list[list[str]]:
        sets = ([name for name in weights if each is None or name in each] for each in self.form.clipped)
        return list(filter(None, sets))

    def coefficients(self, h: SimpleNamespace, t: int) -> dict[str, float]:
        return {"share": h.share, "lr": h.learningRate, "decay": h.weightDecay, "max_norm": h.max_norm}

    def measured(self, c: SimpleNamespace, w: Tensor, g: Tensor, *state: Tensor) -> Tensor:
        """What enters the moments."""
        return c.share * g + c.decay * w if self.form.l2 else c.share * g

    def clipped(self, c: SimpleNamespace, w: Tensor, g: Tensor, *state: Tensor) -> Tensor:
        x, norm = self.measured(c, w, g, *state), c.joint_norm
        return x if norm is None else x * w.op.Where(norm > c.max_norm, c.max_norm / norm, 1)


class Sgd(Equations):
    """A combined velocity has the next step's momentum and decay applied already. Both kinds are stored scaled."""

    def start(self, h: SimpleNamespace, weight: np.ndarray) -> dict[str, np.ndarray]:
        return {"Accl": self.coefficients(h, 1)["later_decay"] * weight} if "Accl" in self.form.slots else {}

    def coefficients(self, h: SimpleNamespace, t: int) -> dict[str, float]:
        moving, scale, intake = bool(h.moves), h.velocityScaling, 1 - h.dampening
        ahead, decay = moving and "Accl" in self.form.slots, intake * h.weightDecay * scale
        own = {
            "kept": 1.0 if ahead else h.momentum,
            "intake": intake * scale * h.share,
            "early_decay": 0.0 if ahead else decay,
            "later_kept": h.momentum if ahead else 1.0,
            "later_decay": decay if ahead else 0.0,
        }
        # What enters the weight's update, by its parts, and how far the weight moves along that and along itself.
        parts = 0.0, 0.0, 1.0, h.learningRate / scale, 0.0
        if h.looks_ahead:
            parts = scale * h.share, scale * h.weightDecay, h.momentum, h.learningRate / scale, 0.0
        elif not moving:
            rate = h.learningRate * intake
            parts = h.loss_scale * h.share, 0.0, 0.0, rate / h.loss_scale, rate * h.weightDecay
        names = "of_gradient", "of_weight", "of_velocity", "along", "shrink"
        return own | dict(zip(names, parts, strict=True)) | {"max_norm": h.max_norm}

    def velocity(self, c: SimpleNamespace, w: Tensor, g: Tensor, *state: Tensor) -> Tensor:
        fresh = c.intake * g + c.early_decay * w
        return c.kept * state[0] + fresh if state else fresh

    def measured(self, c: SimpleNamespace, w: Tensor, g: Tensor, *state: Tensor) -> Tensor:
        return c.of_gradient * g + c.of_weight * w + c.of_velocity * self.velocity(c, w, g, *state)

    def update(self, c: SimpleNamespace, w: Tensor, g: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        new = w - (c.along * self.clipped(c, w, g, *state) + c.shrink * w)
        return (new, c.later_kept * self.velocity(c, w, g, *state) + c.later_decay * new) if state else (new,)


class Adam(Equations):
    def coefficients(self, h: SimpleNamespace, t: int) -> dict[str, float]:
        own = {"eps": h.eps, "max_weight_norm": h.max_weight_norm}
        for number, beta in enumerate((h.beta1, h.beta2), start=1):
            own |= {f"beta{number}": beta, f"intake{number}": 1 - beta, f"log{number}": math.log(beta or 1e-300)}
        return super().coefficients(h, t) | own

    def update(self, c: SimpleNamespace, w: Tensor, g: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        op, mode, g, steps = w.op, self.form.mode, self.clipped(c, w, g), [step + 1 for step in state[2:]]
        bias1, bias2 = (-expm1(steps[0] * log) if steps else 1 for log in (c.log1, c.log2))
        mean = c.beta1 * state[0] + c.intake1 * g
        square = op.Max(c.beta2 * state[1], abs(g)) if mode == "AdaMax" else c.beta2 * state[1] + c.intake2 * g * g
        x = mean / bias1 / ((square if mode == "AdaMax" else op.Sqrt(square / bias2)) + c.eps)
        x, rate = x if self.form.l2 else x + c.decay * w, c.lr
        if mode.startswith("Lamb"):
            size, length = op.Min(op.Sqrt((w * w).sum()), c.max_weight_norm), op.Sqrt((x * x).sum())
            rate = rate * op.Where((size > 0) & (length > 0), size / length, 1)
        return w - rate * x, mean, square, *steps


class Adaptive(Equations):
    def start(self, h: SimpleNamespace, weight: np.ndarray) -> dict[str, np.ndarray]:
        return {"Accl1": np.ones_like(weight)} if self.form.tensorflow else {}

    def coefficients(self, h: SimpleNamespace, t: int) -> dict[str, float]:
        own = {"eps": h.eps, "momentum": h.momentum, "alpha": h.alpha, "intake": 1 - h.alpha, "moves": h.moves}
        return super().coefficients(h, t) | own | ({"alpha": 1.0, "intake": 1.0} if self.form.mode == "AdaGrad" else {})

    def update(self, c: SimpleNamespace, w: Tensor, g: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        op, form, g = w.op, self.form, self.clipped(c, w, g)
        new = dict(zip(form.slots, state, strict=True))
        spread = new["Accl1"] = c.alpha * new["Accl1"] + c.intake * g * g
        if form.mode == "CenteredRMSProp":
            new["Accl2"] = c.alpha * new["Accl2"] + c.intake * g
            spread = op.Max(spread - new["Accl2"] * new["Accl2"], 0)
        if form.mode == "AdaDelta":
            x = g * op.Sqrt(new["Accl2"] + c.eps) / op.Sqrt(spread + c.eps)
            new["Accl2"] = c.alpha * new["Accl2"] + c.intake * x * x
        else:
            x = g / (op.Sqrt(spread + c.eps) if form.tensorflow else op.Sqrt(spread) + c.eps)
        # With momentum, TensorFlow's variant applies the rate before it instead of after.
        before, after = (
            (op.Where(c.moves > 0, c.lr, 1), op.Where(c.moves > 0, 1, c.lr)) if form.tensorflow else (1, c.lr)
        )
        if "Accl3" in new:
            x = new["Accl3"] = c.momentum * new["Accl3"] + before * x
        return w - after * (x if form.l2 else x + c.decay * w), *new.values()
