"""Reductions and running sums."""

from collections.abc import Sequence
from typing import Any

from stageline.builder.tensor import Tensor
from stageline.compiler.gradients.tables import Unsupported, decomposition, gradient, known
from stageline.compiler.simplify import numbers, reduced_axes


@gradient("ReduceMax", "ReduceMin")
def reduce_extreme(dy: Tensor, y: Tensor, x: Tensor, axes: Tensor, **_: Any) -> Tensor:
    chosen = (x == y).astype(x.dtype)
    return chosen * (dy / chosen.sum(numbers(axes), keepdims=True))


def _axes(x: Tensor, axes: Tensor | None = None, *, noop_with_empty_axes: int = 0, keepdims: int = 1) -> list[int]:
    chosen = reduced_axes(x, axes, noop_with_empty_axes)
    if chosen is None:
        raise Unsupported("its axes are computed as the model runs")
    return chosen


def _kept(y: Tensor, x: Tensor, axes: Sequence[int]) -> Tensor:
    """A reduction's result, shaped to broadcast against its input."""
    return y.reshape([1 if axis in axes else size for axis, size in enumerate(x.shape)])


def nonzero(x: Tensor) -> Tensor:
    return x.op.Where(x == 0, 1, x)


def without_factor(x: Tensor, product: Tensor, zeros: Tensor) -> Tensor:
    """The product of every factor but x, from the product of the nonzero factors and the number of the others."""
    return x.op.Where(zeros == (x == 0).astype(x.dtype), product / nonzero(x), 0)


@gradient("ReduceProd")
def reduce_product(dy: Tensor, y: Tensor, x: Tensor, *given: Tensor, **attrs: Any) -> Tensor:
    axes = _axes(x, *given, **attrs)
    product = x.op.ReduceProd(nonzero(x), axes) if axes else nonzero(x)
    return _kept(dy, x, axes) * without_factor(x, product, (x == 0).astype(x.dtype).sum(axes, keepdims=True))


@gradient("ReduceL2")
def reduce_l2(dy: Tensor, y: Tensor, x: Tensor, *given: Tensor, **attrs: Any) -> Tensor:
    return x * _kept(dy / nonzero(y), x, _axes(x, *given, **attrs))


@gradient("ReduceLogSum")
def reduce_log_sum(dy: Tensor, y: Tensor, x: Tensor, *given: Tensor, **attrs: Any) -> Tensor:
    axes = _axes(x, *given, **attrs)
    return _kept(dy, x, axes) / x.sum(axes, keepdims=True)


@gradient("ReduceLogSumExp")
def reduce_log_sum_exp(dy: Tensor, y: Tensor, x: Tensor, *given: Tensor, **attrs: Any) -> Tensor:
    axes = _axes(x, *given, **attrs)
    return _kept(dy, x, axes) * x.op.Exp(x - _kept(y, x, axes))


def p_norm(x: Tensor, p: int, axes: Sequence[int]) -> Tensor:
    """Keeps the axes. Its gradient at zero is zero, not NaN."""
    total = (abs(x) ** p).sum(axes, keepdims=True)
    return x.op.Where(total == 0, 0, nonzero(total) ** (1 / p))


@gradient("CumSum")
def running_sum(dy: Tensor, y: Tensor, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return y.op.CumSum(dy, axis, exclusive=exclusive, reverse=1 - reverse)


@decomposition("CumProd")
def running_product(y: Tensor, x: Tensor, along: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    """By doubling strides, which needs no division and so is right at zeros too."""
    axis = known(along)[0]

    def shifted(z: Tensor, by: int) -> Tensor:
        return z.op.Pad(z, [-by, by] if reverse else [by, -by], 1, [axis])

    x = shifted(x, 1) if exclusive else x
    for power in range((x.shape[axis] - 1).bit_length()):
        x = x * shifted(x, 2**power)
    return x
