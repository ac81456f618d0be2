"""The factor on the loss that keeps small gradients from rounding to zero in float16."""

import numpy as np

from stageline.compiler.hyperparameters import DYNAMIC, Optimizer
from stageline.runtime.checkpoint import Progress

_PATIENCE = 2000  # updates without an overflow, after which a dynamic scale doubles
_LEAST, _MOST = 2.0**-14, 2.0**24


def fixed_scale(optimizer: Optimizer, step: int, precision: np.dtype) -> float | None:
    """None if it is dynamic."""
    given = optimizer.loss_scale
    if given is None:
        return None if precision == np.float16 else 1.0
    return None if given == DYNAMIC else optimizer.settings(step).loss_scale


def adjust(progress: Progress, overflowed: bool) -> None:
    """Moves a dynamic scale, after an update."""
    progress.steady += 1
    if overflowed or progress.steady >= _PATIENCE:
        progress.loss_scale = min(max(progress.loss_scale * (0.5 if overflowed else 2), _LEAST), _MOST)
        progress.steady = 0
