"""How weights start. An initialiser takes a shape and a NumPy generator, and gives an array."""

import math
from collections.abc import Callable

import numpy as np

from stageline.ir.graph import Shape

Initializer = Callable[[Shape, np.random.Generator], np.ndarray]


def constant(value: float) -> Initializer:
    return lambda shape, random: np.full(shape, value, np.float32)


def uniform(low: float = -0.05, high: float = 0.05) -> Initializer:
    return lambda shape, random: low + (high - low) * random.random(shape, np.float32)


def normal(std: float = 0.02, mean: float = 0.0) -> Initializer:
    return lambda shape, random: mean + std * random.standard_normal(shape, np.float32)


def truncated_normal(std: float = 0.02, mean: float = 0.0) -> Initializer:
    """What falls more than two deviations from the mean is drawn again."""

    def draw(shape: Shape, random: np.random.Generator) -> np.ndarray:
        values = random.standard_normal(math.prod(shape), np.float32)
        outliers = np.flatnonzero(abs(values) > 2)
        while outliers.size:
            values[outliers] = random.standard_normal(outliers.size, np.float32)
            outliers = outliers[abs(values[outliers]) > 2]
        return mean + std * values.reshape(shape)

    return draw


def glorot(gain: float = 1.0) -> Initializer:
    """Uniform, with a variance of 2 / (fan in + fan out). The first two axes count channels, and any others taps."""

    def draw(shape: Shape, random: np.random.Generator) -> np.ndarray:
        limit = gain * math.sqrt(6 / max(sum(shape[:2]) * math.prod(shape[2:]), 1))
        return uniform(-limit, limit)(shape, random)

    return draw


zeros, ones = constant(0), constant(1)
