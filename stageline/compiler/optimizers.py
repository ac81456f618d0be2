"""Optimizers. The host works out each update's coefficients; `update` is the formula that they go into."""

import fnmatch
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from stageline.builder.tensor import Tensor
from stageline.ir.errors import Error, unknown

# A hyperparameter is a number, or a function from the number of updates so far to one.
Setting = float | Callable[[int], float]
Groups = Mapping[str, Mapping[str, Any]]

_GLOBAL = ("max_grad_norm", "loss_scale", "amsgrad", "groups")
_FLAGS = ("nesterov", "maximize", "amsgrad", "bias_correction", "trust_ratio")


def matching(names: Sequence[str], pattern: str) -> list[str]:
    """`pattern` itself if it is a name, and otherwise the names that it matches as a glob."""
    return [pattern] if pattern in names else [name for name in names if fnmatch.fnmatchcase(name, pattern)]


class Optimizer:
    """Hyperparameters are attributes. Set them between runs; it never causes a recompile.

    `groups` maps globs over weight names to hyperparameters that differ for those weights. Where several match,
    later ones win. `max_grad_norm` clips the norm of all gradients together. `loss_scale` multiplies the loss for
    the backward pass, and is divided out again before clipping.
    """

    lr: Setting
    max_grad_norm: Setting | None
    loss_scale: Setting
    groups: Groups

    def __init__(self, common: Mapping[str, Any], **own: Any) -> None:
        given = {**own, "max_grad_norm": None, "loss_scale": 1.0, "groups": None}
        self.__dict__.update(given)
        for name, value in {**given, **common}.items():
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.__dict__:
            raise unknown(f"{type(self).__name__} hyperparameter", name, self.__dict__)
        self.__dict__[name] = self._checked_groups(value or {}) if name == "groups" else _checked(name, value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self.__dict__.items())})"

    def _checked_groups(self, groups: Any) -> Groups:
        if not isinstance(groups, Mapping) or not all(
            isinstance(k, str) and isinstance(x, Mapping) for k, x in groups.items()
        ):
            raise Error(f"groups must look like {{'*/bias': {{'weight_decay': 0}}}}, not {groups!r}.")
        local = [name for name in self.__dict__ if name not in _GLOBAL]
        for name in (name for group in groups.values() for name in group if name not in local):
            raise unknown("hyperparameter that a group can set", name, local)
        return {glob: {name: _checked(name, value) for name, value in group.items()} for glob, group in groups.items()}

    def groups_of(self, weights: Sequence[str]) -> dict[str, tuple[str, ...]]:
        """The globs that apply to each weight."""
        matches = {glob: set(matching(weights, glob)) for glob in self.groups}
        return {name: tuple(glob for glob in self.groups if name in matches[glob]) for name in weights}

    def settings(self, step: int, globs: Sequence[str] = ()) -> SimpleNamespace:
        """The hyperparameters of an update, for a weight to which `globs` apply."""
        values = {name: value for name, value in self.__dict__.items() if name != "groups"}
        for glob in globs:
            values.update(self.groups[glob])
        return SimpleNamespace(**{name: _checked(name, x(step) if callable(x) else x) for name, x in values.items()})

    @property
    def slots(self) -> tuple[str, ...]:
        """The names of the state kept for each weight. It starts as zeros."""
        raise NotImplementedError

    def coefficients(self, h: SimpleNamespace, t: int) -> dict[str, float]:
        """The numbers that `update` needs for the t-th update, counting from 1."""
        raise NotImplementedError

    def update(self, c: SimpleNamespace, w: Tensor, g: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        """The new weight, and the new state."""
        raise NotImplementedError


def _checked(name: str, value: Any) -> Any:
    if callable(value) and name not in ("beta", *_FLAGS):
        try:
            _checked(name, value(0))
        except TypeError as error:
            raise Error(f"A function for {name} must take the number of updates so far: {error}") from error
        return value
    if value is None and name in ("max_grad_norm", "max_weight_norm"):
        return value
    if name in _FLAGS:
        if value not in (True, False):
            raise Error(f"{name} must be True or False, not {value!r}.")
        return bool(value)
    if name == "betas":
        if not (isinstance(value, Sequence) and len(value) == 2 and all(_checked("beta", x) < 1 for x in value)):
            raise Error(f"betas must be two numbers, each at least 0 and below 1, not {value!r}.")
        return tuple(map(float, value))
    positive, endless = name in ("loss_scale", "max_grad_norm"), name.startswith("max_")
    if not isinstance(value, numbers.Real) or not (float(value) > 0 or (value == 0 and not positive)):
        raise Error(f"{name} must be a number {'above' if positive else 'no less than'} 0, not {value!r}.")
    if math.isinf(value) and not endless:
        raise Error(f"{name} must be finite.")
    return float(value)


class SGD(Optimizer):
    """As torch.optim.SGD."""

    slots = ("velocity",)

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

    @property
    def slots(self) -> tuple[str, ...]:
        return ("mean", "square", "largest_square") if getattr(self, "amsgrad", False) else ("mean", "square")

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
