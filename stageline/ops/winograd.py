"""Convolutions of 3 by 3 with a quarter of the multiplications, by Winograd's F(4, 3) along both axes.

A tile of 4 by 4 results needs 6 by 6 inputs. In another basis, each of those 36 meets one matrix of filters, so the
convolution is 36 products between two changes of basis. Lavin and Gray describe the method (2016).
"""

import math
import operator
from typing import Any

import numpy as np

from stageline.ir.graph import Shape, Value
from stageline.ir.operators import CONVOLVE, CORRELATE, FROM_TILES, TO_TILES
from stageline.ir.sizes import capacity, computed
from stageline.ops.helpers import made_by
from stageline.ops.rules import Rules
from stageline.ops.tables import Types, signature
from stageline.ops.tensor import Tensor

rule = BY_TILES = Rules()

# Polynomials are evaluated at these, and at infinity. They round several times less than 0, 1 and 2 would.
_POINTS = np.array([0, 0.625, -0.625, 1.5, -1.5])
_OTHERS = [np.delete(_POINTS, number) for number in range(5)]
_FEWEST_CHANNELS = 64  # with fewer, changing the basis takes more than it saves


def _evaluating(terms: int) -> np.ndarray:
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


# Each has a row for each point, and a column for each input, result or tap.
OF_INPUTS = np.array([*(np.append(np.poly(others)[::-1], 0) for others in _OTHERS), np.poly(_POINTS)[::-1]])
OF_RESULTS = _evaluating(4)
_OF_TAPS = (
    _evaluating(3) / np.append([np.prod(x - others) for x, others in zip(_POINTS, _OTHERS, strict=True)], 1)[:, None]
)
_OF_FILTERS = np.kron(_OF_TAPS, _OF_TAPS).astype(np.float32)


def _tiles(images: int, size: Shape) -> int:
    """An odd number, so that the 36 matrices do not all start in the same set of the cache."""
    return computed(operator.or_, images * math.prod((side + 3) // 4 for side in size), 1)


@signature(TO_TILES)
def to_tiles_signature(x: Value, *, size: Shape, before: Shape, of_results: int) -> Types:
    """The inputs of results of this size, or the results' gradients, as [point, tile, channel]."""
    return [(x.dtype, (36, _tiles(x.shape[0], size), x.shape[-1]))]


@signature(FROM_TILES)
def from_tiles_signature(x: Value, *, shape: Shape) -> Types:
    return [(x.dtype, shape)]


def _gains(x: Tensor, y: Tensor, *, taps: Shape, strides: Shape, dilations: Shape, groups: int, **_: Any) -> bool:
    """The filters grow fourfold, which only enough tiles make up for."""
    channels, (images, *size, filters) = x.shape[-1], map(capacity, y.shape)
    plain = (taps, strides, dilations, groups) == ((3, 3), (1, 1), (1, 1), 1) and min(size) > 5
    return plain and _FEWEST_CHANNELS <= min(channels, filters) <= 4 * _tiles(images, tuple(size))


@rule(CONVOLVE)
def convolve(y: Tensor, x: Tensor, w: Tensor, *, size: Shape, before: Shape, transposed: int, **attrs: Any) -> Any:
    if not _gains(x, y, **attrs):
        return None
    b, before = x.builder, tuple(2 - each for each in before) if transposed else before
    basis = np.ascontiguousarray(_OF_FILTERS[:, ::-1]) if transposed else _OF_FILTERS
    # The filters are read in the order in which they are stored.
    turn = made_by(w, "Transpose")
    swap = -2 if turn and turn.attrs["perm"][-1] < turn.attrs["perm"][-2] else -1
    stored = w.swapaxes(-1, swap)
    filters = (basis @ stored.reshape(9, -1)).reshape(36, *stored.shape[2:]).swapaxes(-1, swap)
    return b.call(FROM_TILES, b.call(TO_TILES, x, size=size, before=before, of_results=0) @ filters, shape=y.shape)


@rule(CORRELATE)
def correlate(y: Tensor, x: Tensor, dy: Tensor, *, before: Shape, parts: int, **attrs: Any) -> Tensor | None:
    if not _gains(x, dy, **attrs):
        return None
    inputs = x.builder.call(TO_TILES, x, size=dy.shape[1:-1], before=before, of_results=0)
    results = x.builder.call(TO_TILES, dy, size=dy.shape[1:-1], before=(0, 0), of_results=1)
    total = (_OF_FILTERS.T.copy() @ (inputs.swapaxes(1, 2) @ results).reshape(36, -1)).reshape(1, *y.shape[1:])
    return total if parts == 1 else x.op.Pad(total, [0, parts - 1], None, [0])
