"""Optimizers. The host works out each update's coefficients; `update` is the formula that they go into."""

import math
from types import SimpleNamespace
from typing import Any

import numpy as np

from stageline.compiler.hyperparameters import Optimizer, Setting
from stageline.ir.errors import Error
from stageline.ir.graph import Shape
from stageline.ops.tensor import Tensor


class SGD(Optimizer):
    """As torch.optim.SGD."""

    def __init__(
        self,
        lr: Setting = 1e-3,
        momentum: Setting = 0.0,
        dampening: Setting = 0.0,
        weight_decay: Setting = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        **common: Any,
    ) -> None:
        own = {"momentum": momentum, "dampening": dampening, "weight_decay": weight_decay, "nesterov": nesterov}
        super().__init__(common, lr=lr, maximize=maximize, **own)
        if nesterov and (not momentum or dampening):
            raise Error("Nesterov's method needs momentum, and no dampening.")

    def slots(self, shape: Shape) -> dict[str, Shape]:
        return {"velocity": shape}

    def coefficients(self, h: SimpleNamespace, t: int) -> dict[str, float]:
        # Without momentum the velocity stays zero, so that momentum can be switched on later.
        intake = 0.0 if not h.momentum else 1.0 if t == 1 else 1 - h.dampening
        return {
            "sign": -1.0 if h.maximize else 1.0,
            "decay": h.weight_decay,
            "momentum": h.momentum,
            "intake": intake,
            "along_gradient": h.lr if h.nesterov or not h.momentum else 0.0,
            "along_velocity": h.lr * h.momentum if h.nesterov else h.lr,
        }

    def update(self, c: SimpleNamespace, w: Tensor, g: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        g = c.sign * g + c.decay * w
        velocity = c.momentum * state[0] + c.intake * g
        return w - (c.along_gradient * g + c.along_velocity * velocity), velocity


class _Moments(Optimizer):
    """What Adam and LAMB share: running means of the gradient and of its square."""

    def slots(self, shape: Shape) -> dict[str, Shape]:
        return dict.fromkeys(["mean", "square", "largest_square"][: 2 + getattr(self, "amsgrad", False)], shape)

    def coefficients(self, h: SimpleNamespace, t: int) -> dict[str, float]:
        (beta1, beta2), corrected = h.betas, getattr(h, "bias_correction", True)
        return {
            "lr": h.lr,
            "eps": h.eps,
            "decay": h.weight_decay,
            "sign": -1.0 if getattr(h, "maximize", False) else 1.0,
            "beta1": beta1,
            "beta2": beta2,
            "intake1": 1 - beta1,
            "intake2": 1 - beta2,
            "unbias1": 1 / (1 - beta1**t) if corrected else 1.0,
            "unbias2": (1 - beta2**t) ** -0.5 if corrected else 1.0,
        }

    def direction(self, c: SimpleNamespace, g: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        mean = c.beta1 * state[0] + c.intake1 * g
        squares = [c.beta2 * state[1] + c.intake2 * g * g]
        squares += [g.op.Max(largest, squares[0]) for largest in state[2:]]
        return c.unbias1 * mean / (c.unbias2 * g.op.Sqrt(squares[-1]) + c.eps), mean, *squares


class Adam(_Moments):
    """As torch.optim.Adam: weight decay is added to the gradient."""

    def __init__(
        self,
        lr: Setting = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: Setting = 1e-8,
        weight_decay: Setting = 0.0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        bias_correction: bool = True,
        **common: Any,
    ) -> None:
        own = {"amsgrad": amsgrad, "maximize": maximize, "bias_correction": bias_correction}
        super().__init__(common, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, **own)

    def update(self, c: SimpleNamespace, w: Tensor, g: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        step, *moments = self.direction(c, c.sign * g + c.decay * w, *state)
        return w - c.lr * step, *moments


class AdamW(Adam):
    """As torch.optim.AdamW: weight decay is apart from the gradient."""

    def __init__(
        self,
        lr: Setting = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: Setting = 1e-8,
        weight_decay: Setting = 1e-2,
        amsgrad: bool = False,
        **rest: Any,
    ) -> None:
        super().__init__(lr, betas, eps, weight_decay, amsgrad, **rest)

    def update(self, c: SimpleNamespace, w: Tensor, g: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        step, *moments = self.direction(c, c.sign * g, *state)
        return w - c.lr * (step + c.decay * w), *moments


class Lamb(_Moments):
    """AdamW's step, scaled for each weight by the trust ratio min(|w|, max_weight_norm) / |step|.

    The ratio is 1 where either norm is 0, and for weights in a group with `trust_ratio=False`.
    """

    by_rows = False

    def __init__(
        self,
        lr: Setting = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: Setting = 1e-6,
        weight_decay: Setting = 1e-2,
        *,
        bias_correction: bool = True,
        max_weight_norm: Setting | None = None,
        trust_ratio: bool = True,
        **common: Any,
    ) -> None:
        own = {"bias_correction": bias_correction, "max_weight_norm": max_weight_norm, "trust_ratio": trust_ratio}
        super().__init__(common, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, **own)

    def coefficients(self, h: SimpleNamespace, t: int) -> dict[str, float]:
        limit = math.inf if h.max_weight_norm is None else h.max_weight_norm
        return {**super().coefficients(h, t), "max_weight_norm": limit if h.trust_ratio else 0.0}

    def update(self, c: SimpleNamespace, w: Tensor, g: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        op = w.op
        step, *moments = self.direction(c, g, *state)
        step = step + c.decay * w
        size, length = op.Min(op.Sqrt((w * w).sum()), c.max_weight_norm), op.Sqrt((step * step).sum())
        return w - c.lr * op.Where((size > 0) & (length > 0), size / length, 1) * step, *moments


class RMSprop(Optimizer):
    """As torch.optim.RMSprop."""

    centered: bool

    def __init__(
        self,
        lr: Setting = 1e-2,
        alpha: Setting = 0.99,
        eps: Setting = 1e-8,
        weight_decay: Setting = 0.0,
        momentum: Setting = 0.0,
        centered: bool = False,
        *,
        maximize: bool = False,
        **common: Any,
    ) -> None:
        own = {"weight_decay": weight_decay, "momentum": momentum, "centered": centered, "maximize": maximize}
        super().__init__(common, lr=lr, alpha=alpha, eps=eps, **own)

    def slots(self, shape: Shape) -> dict[str, Shape]:
        return dict.fromkeys(["velocity", "square", "mean"][: 2 + self.centered], shape)

    def coefficients(self, h: SimpleNamespace, t: int) -> dict[str, float]:
        plain = {name: getattr(h, name) for name in ("lr", "alpha", "eps", "weight_decay", "momentum")}
        return plain | {"intake": 1 - h.alpha, "sign": -1.0 if h.maximize else 1.0}

    def update(self, c: SimpleNamespace, w: Tensor, g: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        g = c.sign * g + c.weight_decay * w
        square, means = c.alpha * state[1] + c.intake * g * g, [c.alpha * old + c.intake * g for old in state[2:]]
        spread = g.op.Max(square - means[0] * means[0], 0) if means else square
        velocity = c.momentum * state[0] + g / (g.op.Sqrt(spread) + c.eps)
        return w - c.lr * velocity, velocity, square, *means


class Adagrad(Optimizer):
    """As torch.optim.Adagrad."""

    def __init__(
        self,
        lr: Setting = 1e-2,
        lr_decay: Setting = 0.0,
        weight_decay: Setting = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: Setting = 1e-10,
        *,
        maximize: bool = False,
        **common: Any,
    ) -> None:
        own = {"initial_accumulator_value": initial_accumulator_value, "eps": eps, "maximize": maximize}
        super().__init__(common, lr=lr, lr_decay=lr_decay, weight_decay=weight_decay, **own)

    def slots(self, shape: Shape) -> dict[str, Shape]:
        return {"square": shape}

    def coefficients(self, h: SimpleNamespace, t: int) -> dict[str, float]:
        lr, sign = h.lr / (1 + (t - 1) * h.lr_decay), -1.0 if h.maximize else 1.0
        return {"lr": lr, "sign": sign, "decay": h.weight_decay, "start": h.initial_accumulator_value, "eps": h.eps}

    def update(self, c: SimpleNamespace, w: Tensor, g: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        g = c.sign * g + c.decay * w
        square = state[0] + g * g
        return w - c.lr * g / (g.op.Sqrt(c.start + square) + c.eps), square


class Adafactor(Optimizer):
    """As optax.adafactor. Of a large matrix's squared gradients it keeps only the means of the rows and the columns.

    `weight_decay` is not multiplied by the rate. A velocity is kept only while there is `momentum`.
    """

    by_rows = False
    factored: bool
    min_dim_size_to_factor: int

    def __init__(
        self,
        lr: Setting = 1e-2,
        min_dim_size_to_factor: int = 128,
        decay_rate: Setting = 0.8,
        decay_offset: int = 0,
        multiply_by_parameter_scale: bool = True,
        clipping_threshold: Setting | None = 1.0,
        momentum: Setting | None = None,
        weight_decay: Setting | None = None,
        eps: Setting = 1e-30,
        factored: bool = True,
        **common: Any,
    ) -> None:
        shape = {"factored": factored, "min_dim_size_to_factor": min_dim_size_to_factor}
        decays = {"decay_rate": decay_rate, "decay_offset": decay_offset, "weight_decay": weight_decay or 0.0}
        scale = {"multiply_by_parameter_scale": multiply_by_parameter_scale, "clipping_threshold": clipping_threshold}
        super().__init__(common, lr=lr, momentum=momentum or 0.0, eps=eps, **shape, **decays, **scale)

    @property
    def _has_velocity(self) -> bool:
        return any(group.get("momentum") for group in (self.__dict__, *self.groups.values()))

    @property
    def structure(self) -> Any:
        return super().structure, self._has_velocity

    def _axes(self, shape: Shape) -> list[int]:
        """The two largest axes, if both are large."""
        axes = np.argsort(shape, kind="stable")[-2:].tolist()
        return axes if self.factored and len(axes) == 2 and shape[axes[0]] >= self.min_dim_size_to_factor else []

    def slots(self, shape: Shape) -> dict[str, Shape]:
        pairs = zip(("columns", "rows"), self._axes(shape), strict=False)
        means = {name: (*shape[:axis], 1, *shape[axis + 1 :]) for name, axis in pairs}
        return (means or {"square": shape}) | ({"velocity": shape} if self._has_velocity else {})

    def coefficients(self, h: SimpleNamespace, t: int) -> dict[str, float]:
        intake = max(t - h.decay_offset, 1) ** -h.decay_rate
        plain = {name: getattr(h, name) for name in ("lr", "eps", "weight_decay", "momentum")}
        limits = {"threshold": h.clipping_threshold or math.inf, "relative": float(h.multiply_by_parameter_scale)}
        return plain | limits | {"kept": 1 - intake, "intake": intake}

    def update(self, c: SimpleNamespace, w: Tensor, g: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        op, axes, square = w.op, self._axes(w.shape), g * g + c.eps
        seen = [square.mean(axis, keepdims=True) for axis in axes] or [square]
        means = [c.kept * old + c.intake * new for old, new in zip(state, seen, strict=False)]
        step = g * (1 / op.Sqrt(means[0]))
        if axes:
            step = step * op.Sqrt(means[1].mean(axes[0], keepdims=True) / means[1])
        scale = op.Where(c.relative > 0, op.Max(op.Sqrt((w * w).mean()), 1e-3), 1)
        step = step * (c.lr * scale / op.Max(op.Sqrt((step * step).mean()) / c.threshold, 1))
        velocity = [c.momentum * old + (1 - c.momentum) * step for old in state[len(means) :]]
        return w - (velocity[0] if velocity else step) - c.weight_decay * w, *means, *velocity
