"""Functions of each element that the exporter gets wrong at a bound, at zero or far from it."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from stageline.compat.pytorch.translations.table import power, translates


@translates(torch.clamp, torch.clip, Tensor.clamp, Tensor.clip, Tensor.clamp_, Tensor.clip_)
def clamp(input: Tensor, min: Any = None, max: Any = None) -> Tensor | None:
    """At a bound, the input gets the whole gradient. The exporter's would give it half."""
    if not any(isinstance(x, Tensor) and x.requires_grad for x in (input, min, max)):
        return None
    if min is not None:
        input = torch.where(input < min, min, input) if isinstance(min, Tensor) else input.clamp_min(min)
    if max is not None:
        input = torch.where(input > max, max, input) if isinstance(max, Tensor) else input.clamp_max(max)
    return input


@translates(torch.clamp_min, Tensor.clamp_min, Tensor.clamp_min_)
def clamp_min(input: Tensor, min: Any) -> Tensor | None:
    return clamp(input, min=min)


@translates(torch.clamp_max, Tensor.clamp_max, Tensor.clamp_max_)
def clamp_max(input: Tensor, max: Any) -> Tensor | None:
    return clamp(input, max=max)


@translates(functional.hardtanh)
def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0) -> Tensor | None:
    """Unlike `clamp`, it passes no gradient at a bound."""
    if not input.requires_grad:
        return None
    raised = input.relu() if min_val == 0 else torch.where(input <= min_val, min_val, input)
    return torch.where(input >= max_val, max_val, raised)


@translates(functional.relu6)
def relu6(input: Tensor) -> Tensor | None:
    return hardtanh(input, 0.0, 6.0)


@translates(functional.logsigmoid)
def log_sigmoid(input: Tensor) -> Tensor:
    return -functional.softplus(-input)


@translates(torch.logaddexp, Tensor.logaddexp)
def log_add_exp(input: Tensor, other: Tensor) -> Tensor:
    return torch.stack(torch.broadcast_tensors(input, other), -1).logsumexp(-1)


def _by_series(x: Tensor, elsewhere: Tensor, second: float, third: float) -> Tensor | None:
    """Near 0 it is x + second x^2 + third x^3, because the exporter's 1 + x loses the digits of x."""
    if not x.is_floating_point():
        return None
    near = x.abs() < min(torch.finfo(x.dtype).eps, torch.finfo(torch.float32).eps) ** 0.25
    small = torch.where(near, x, 0)
    return torch.where(near, small * (1 + small * (second + small * third)), elsewhere)


@translates(torch.log1p, Tensor.log1p, torch.special.log1p)
def log1p(input: Tensor) -> Tensor | None:
    return _by_series(input, input.log1p(), -1 / 2, 1 / 3)


@translates(torch.expm1, Tensor.expm1, torch.special.expm1)
def expm1(input: Tensor) -> Tensor | None:
    return _by_series(input, input.expm1(), 1 / 2, 1 / 6)


@translates(torch.xlogy, Tensor.xlogy, torch.special.xlogy)
def xlogy(input: Any, other: Any) -> Tensor | None:
    """A factor of 0 gives 0 whatever the logarithm is, and still gets its gradient where that is finite."""
    if not isinstance(input, Tensor) or not isinstance(other, Tensor):
        return None
    return input * torch.where((input == 0) & (other <= 0), 1, other).log()


@translates(torch.sinc, Tensor.sinc, torch.special.sinc)
def sinc(input: Tensor) -> Tensor:
    angle = math.pi * torch.where(input == 0, 1, input)
    return torch.where(input == 0, 1, angle.sin() / angle)


@translates(torch.hypot, Tensor.hypot)
def hypot(input: Tensor, other: Tensor) -> Tensor:
    return power(input * input + other * other, 0.5)


@translates(torch.atan2, torch.arctan2, Tensor.atan2, Tensor.arctan2)
def atan2(input: Tensor, other: Tensor) -> Tensor:
    """It divides by the larger of the two, so that nothing is infinite on an axis."""
    steep = input.abs() > other.abs()
    smaller, larger = torch.where(steep, other, input), torch.where(steep, input, other)
    angle = torch.where(larger == 0, 0, smaller / torch.where(larger == 0, 1, larger)).atan()
    half_turn = torch.where(input < 0, -1, 1).to(angle.dtype) * math.pi
    return torch.where(steep, half_turn / 2 - angle, torch.where(other < 0, angle + half_turn, angle))


@translates(functional.rrelu)
def rrelu(input: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False) -> Tensor | None:
    return None if training else functional.leaky_relu(input, (lower + upper) / 2)


@translates(Tensor.uniform_)
def uniform(input: Tensor, low: float = 0, high: float = 1, /, **named: float) -> Tensor | None:
    """One of its keywords is `from`, which no parameter can be called."""
    if named.keys() - {"from", "to"}:
        return None
    low, high = named.get("from", low), named.get("to", high)
    return low + (high - low) * torch.rand_like(input)


@translates(torch.index_fill, Tensor.index_fill, Tensor.index_fill_)
def index_fill(input: Tensor, dim: int, index: Tensor, value: Any) -> Tensor | None:
    """The exporter does not convert the value."""
    if not isinstance(value, Tensor) or value.dtype == input.dtype:
        return None
    return input.index_fill(dim, index, value.to(input.dtype))


@translates(torch.add, Tensor.add, Tensor.add_)
def add(input: Any, other: Any) -> Tensor | None:
    """ONNX cannot add truths."""
    truths = all(isinstance(x, Tensor) and x.dtype is torch.bool for x in (input, other))
    return input | other if truths else None


@translates(torch.arange)
def arange(*bounds: Any, dtype: torch.dtype | None = None, **options: Any) -> Tensor | None:
    """The exporter does not convert the integers among floats."""
    if {type(x) for x in bounds} != {int, float} or (dtype and not dtype.is_floating_point):
        return None
    return torch.arange(*map(float, bounds), dtype=dtype, **options)


@translates(torch.bucketize)
def bucketize(input: Any, boundaries: Tensor, **options: Any) -> Tensor | None:
    """The exporter needs an axis."""
    if not isinstance(input, Tensor) or input.ndim:
        return None
    return torch.bucketize(input[None], boundaries, **options)[0]
