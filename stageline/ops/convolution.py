"""Convolution and pooling with the channels last, for a backend that has kernels for them.

Along each axis, result i has its tap t at `i * stride + t * dilation - before`, and what lies outside is left out.
If it is `transposed`, input i goes to that place of the result. `size` is that of the result's image.
"""

import math
from collections.abc import Sequence
from typing import Any

from stageline.ir.graph import Node, Shape, Value
from stageline.ir.operators import CONVOLVE, CORRELATE, MAX_POOL, MAX_POOL_GRAD, SUM_POOL
from stageline.ir.sizes import capacity
from stageline.ops.tables import Types, gradient, multiply_adds_of, signature
from stageline.ops.tensor import Tensor

_PARTIAL_SUMS, _MOST_PARTS = 2**18, 16  # elements in all parts of a filters' gradient, and parts


@signature(CONVOLVE)
def convolve_signature(x: Value, w: Value, *, size: Shape, **_: Any) -> Types:
    """w is [*taps, channels of a group, filters]."""
    return [(x.dtype, (x.shape[0], *size, w.shape[-1]))]


@gradient(CONVOLVE)
def convolve_gradient(
    dy: Tensor, y: Tensor, x: Tensor, w: Tensor, *, size: Shape, groups: int, transposed: int, **window: Any
) -> tuple[Tensor, Tensor]:
    b, adjoint = x.builder, swapped(w, groups)
    dx = b.call(CONVOLVE, dy, adjoint, size=x.shape[1:-1], groups=groups, transposed=1 - transposed, **window)
    # Small filters have long sums, which are cut up for the threads' sake. The cuts do not depend on the threads.
    parts = min(2 ** (max(_PARTIAL_SUMS // w.value.size, 1).bit_length() - 1), _MOST_PARTS)
    sums = b.call(CORRELATE, *((dy, x) if transposed else (x, dy)), groups=groups, parts=parts, **window)
    return dx, swapped(sums.sum(0), groups) if transposed else sums.sum(0)


def swapped(w: Tensor, groups: int) -> Tensor:
    """The filters that lead from the results' channels back to the inputs'."""
    *taps, channels, filters = w.shape
    if groups == 1:
        return w.swapaxes(-1, -2)
    by_group = w.reshape(*taps, channels, groups, filters // groups)
    return by_group.swapaxes(-1, -3).reshape(*taps, filters // groups, groups * channels)


@signature(CORRELATE)
def correlate_signature(x: Value, dy: Value, *, taps: Sequence[int], groups: int, parts: int, **_: Any) -> Types:
    """The filters' gradient, in `parts` that are still to be added up."""
    return [(x.dtype, (parts, *taps, x.shape[-1] // groups, dy.shape[-1]))]


@multiply_adds_of(CONVOLVE, CORRELATE)
def convolution_multiply_adds(node: Node) -> float:
    x, other = node.operands
    grid = other if node.op == CORRELATE else x if node.attrs["transposed"] else node.output
    each = math.prod(node.attrs["taps"]) * x.shape[-1] * other.shape[-1] // node.attrs["groups"]
    return capacity(math.prod(grid.shape[:-1])) * each


def is_channelwise(node: Node) -> bool:
    """Whether each channel of the result has one channel of the input."""
    return "groups" not in node.attrs or node.attrs["groups"] == node.operands[0].shape[-1] == node.output.shape[-1]


@signature(SUM_POOL, MAX_POOL)
def pool_signature(x: Value, *, size: Shape, **_: Any) -> Types:
    return [(x.dtype, (x.shape[0], *size, x.shape[-1]))]


@gradient(SUM_POOL)
def sum_pool_gradient(dy: Tensor, y: Tensor, x: Tensor, *, size: Shape, transposed: int = 0, **window: Any) -> Tensor:
    return x.builder.call(SUM_POOL, dy, size=x.shape[1:-1], transposed=1 - transposed, **window)


@gradient(MAX_POOL)
def max_pool_gradient(dy: Tensor, y: Tensor, x: Tensor, *, size: Shape, **window: Any) -> Tensor:
    return x.builder.call(MAX_POOL_GRAD, x, dy, y, **window)


@signature(MAX_POOL_GRAD)
def max_pool_gradient_signature(x: Value, dy: Value, y: Value, **_: Any) -> Types:
    """Of equal elements the first takes all, as in PyTorch."""
    return [(x.dtype, x.shape)]
