"""What a tensor's numbers say about where they came from."""

import math

import numpy as np

_SAMPLE = 4096  # numbers that are looked at


def is_uniform(array: np.ndarray) -> bool:
    return bool(array.ndim and array.size and array.flat[0] == array.flat[-1] and (array == array.flat[0]).all())


def is_zeros_and_ones(array: np.ndarray) -> bool:
    return bool(array.size and array.flat[0] in (0, 1) and ((array == 0) | (array == 1)).all())


def is_round(array: np.ndarray) -> bool:
    """Whether a person or a simple formula gave these numbers. Training and random draws leave no round ones."""
    step = max(array.size // _SAMPLE, 1) | 1
    numbers = np.abs(array.flat[::step].astype(np.float64))
    numbers = numbers[np.isfinite(numbers) & (numbers > 0)]
    with np.errstate(all="ignore"):
        if (_has_digits(numbers, 4) | (numbers * 64 % 1 == 0)).all():
            return True
        if len(np.unique(numbers)) > 1:
            return False
        x = numbers[0]  # such as 1/255, 1/sqrt(head size) or pi/180
        return bool(_has_digits(np.array([1 / x, x**2, x**-2, x**-4, x / math.pi, math.pi / x]), 3, 5e-7).any())


def is_formula(array: np.ndarray) -> bool:
    """Whether a matrix is a bank of filters that were computed: mirrored, as Fourier's are, or narrow bands."""
    rows = array.squeeze()
    if rows.ndim < 2 or not rows.size or is_uniform(rows):
        return False
    if rows.flat[:_SAMPLE].min() >= 0 and rows.min() >= 0 and np.count_nonzero(rows) < rows.size / 5:
        return True
    return any(map(_is_mirrored, (rows, rows.T) if rows.ndim == 2 else (rows,)))


def _is_mirrored(filters: np.ndarray) -> bool:
    """Along the last axis, and up to signs. A periodic window's mirror image starts at its second place."""
    sizes = np.abs(filters[:8].astype(np.float64))
    return bool(sizes.any()) and any(
        part.shape[-1] > 2 and np.allclose(part, part[..., ::-1], rtol=1e-4, atol=1e-5 * sizes.max())
        for part in (sizes, sizes[..., 1:])
    )


def _has_digits(numbers: np.ndarray, digits: int, tolerance: float = 1e-7) -> np.ndarray:
    scaled = numbers / 10 ** (np.floor(np.log10(numbers)) - digits + 1)
    return np.abs(scaled - np.round(scaled)) <= tolerance * scaled


def is_table(array: np.ndarray) -> bool:
    return _is_mask(array) or is_sinusoid(array) or _is_geometric(array)


def _is_geometric(array: np.ndarray) -> bool:
    """Whether a vector starts by falling from at most 1 at a fixed ratio, as rotary frequencies do."""
    start = array.reshape(-1)[:4].astype(np.float64)
    if len(start) < 4 or array.size != max(array.shape) or not 0 < start.min() <= start.max() <= 1:
        return False
    ratios = start[1:] / start[:-1]
    return bool(ratios[0] < 0.99 and np.allclose(ratios, ratios[0], rtol=1e-5, atol=0))


def is_sinusoid(array: np.ndarray) -> bool:
    """Whether each column is a wave over the positions, as in rotary and fixed position tables.

    In a wave, the two neighbours of any value add up to the same multiple of it.
    """
    sizes = [size for size in array.shape if size != 1]
    if len(sizes) < 2 or sizes[-2] < 4:
        return False
    rows = array.reshape(-1, *sizes[-2:])[0, :32].astype(np.float64)
    inner, neighbours = rows[1:-1], rows[:-2] + rows[2:]
    with np.errstate(all="ignore"):
        multiples = (inner * neighbours).sum(0) / np.maximum((inner * inner).sum(0), 1e-30)
        return bool(np.ptp(rows, axis=0).max(initial=0) > 0.5 and abs(neighbours - multiples * inner).max() < 5e-3)


def _is_mask(array: np.ndarray) -> bool:
    """Whether the array holds only zeros and a number low enough to hide a score from a softmax."""
    lowest = array.min(initial=0)
    return bool(lowest <= -1e4 and ((array == lowest) | (array == 0)).all())
