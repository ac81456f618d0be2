"""Hyperparameters that change: each function here gives one from the number of updates so far to a value.

They use NumPy's functions and not math's, which an exported training step could not follow.
"""

import bisect
from collections.abc import Callable, Mapping

import numpy as np

from stageline.ir.errors import Error, whole_number

Rate = Callable[[int], float]


def linear_decay(peak: float, steps: int, *, warmup: int = 0, start: float = 0.0, end: float = 0.0) -> Rate:
    """Rises in a line from `start` to `peak` at update `warmup`, then falls in a line to `end` at update `steps`."""
    return _warm_then(lambda done: 1 - done, peak, steps, warmup, start, end)


def cosine_decay(peak: float, steps: int, *, warmup: int = 0, start: float = 0.0, end: float = 0.0) -> Rate:
    """As `linear_decay`, but it falls along half a period of a cosine."""
    return _warm_then(lambda done: (1 + np.cos(np.pi * done)) / 2, peak, steps, warmup, start, end)


def stable_decay(
    peak: float, steps: int, *, warmup: int = 0, decay: int | None = None, start: float = 0.0, end: float = 0.0
) -> Rate:
    """Warm-up, stable, decay: it stays at `peak` until the last `decay` updates, by default a third, and then falls."""
    falling = whole_number("steps", steps) // 3 if decay is None else whole_number("decay", decay, least=0)
    share = min(max(falling, 1) / max(steps - whole_number("warmup", warmup, least=0), 1), 1)
    return _warm_then(lambda done: min(1, (1 - done) / share), peak, steps, warmup, start, end)


def piecewise(values: Mapping[int, float]) -> Rate:
    """Holds each value from its update until the next one's. The first must be for update 0."""
    starts = sorted(whole_number("A schedule's update number", start, least=0) for start in values)
    if starts[:1] != [0]:
        raise Error(f"A piecewise schedule needs a value for update 0, and {dict(values)} has none.")
    held = [values[start] for start in starts]
    return lambda step: held[bisect.bisect_right(starts, step) - 1]


def _warm_then(left: Callable[[float], float], peak: float, steps: int, warmup: int, start: float, end: float) -> Rate:
    steps, warmup = whole_number("steps", steps), whole_number("warmup", warmup, least=0)

    def rate(step: int) -> float:
        if step < warmup:
            return start + (peak - start) * step / warmup
        return end + (peak - end) * left(min(1, (step - warmup) / max(1, steps - warmup)))

    return rate
