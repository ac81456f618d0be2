"""The table of translations, and the means by which they shape a gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stageline.ir.operators import DETACH, VERSION
from stageline.ops.rules import Rule

TRANSLATIONS: dict[Any, Callable[..., Any]] = {}


def translates(*functions: Any) -> Callable[[Rule], Rule]:
    def register(translation: Rule) -> Rule:
        TRANSLATIONS.update(dict.fromkeys(functions, translation))
        return translation

    return register


def without_gradient(x: Tensor) -> Tensor:
    """The exporter writes `detach` as an identity, which would let the gradient through."""
    name = DETACH.replace(".", "::")
    return torch.onnx.ops.symbolic(name, [x.detach()], dtype=x.dtype, shape=x.shape, version=VERSION)


def with_slope(value: Tensor, x: Tensor, slope: Tensor | float) -> Tensor:
    """`value`, whose derivative by x is `slope` more than it was."""
    return value + (x - without_gradient(x)) * (without_gradient(slope) if isinstance(slope, Tensor) else slope)


def power(x: Tensor, exponent: float) -> Tensor:
    """For an x that is not negative. At 0 the gradient is 0, where that of a root would be infinite."""
    nonzero = torch.where(x == 0, 1, x)
    return torch.where(x == 0, 0, nonzero.sqrt() if exponent == 0.5 else nonzero**exponent)
