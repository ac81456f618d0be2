"""Reductions and running sums."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from stageline.ir.dtypes import INT32, INT64, is_float
from stageline.ir.graph import Node, Value
from stageline.ir.parts import BROADCAST, PARTIAL
from stageline.ops.axes import Axis, all_but, mapped, settled
from stageline.ops.helpers import counting, known, nonzero, numbers
from stageline.ops.tables import Unsupported, axes_of, decomposition, definition, gradient, simplification
from stageline.ops.tensor import Tensor


def reduced_axes(x: Tensor, axes: Tensor | None, noop: int) -> list[int] | None:
    if axes is not None and axes.value.const is None and axes.value.size:
        return None
    given = numbers(axes) if axes is not None and axes.value.size else []
    return sorted({axis % x.ndim for axis in given}) if given or noop else list(range(x.ndim))


def _axes(x: Tensor, axes: Tensor | None = None, *, noop_with_empty_axes: int = 0, keepdims: int = 1) -> list[int]:
    chosen = reduced_axes(x, axes, noop_with_empty_axes)
    if chosen is None:
        raise Unsupported("its axes are computed as the model runs")
    return chosen


def _kept(y: Tensor, x: Tensor, axes: Sequence[int]) -> Tensor:
    """A reduction's result, shaped to broadcast against its input."""
    return y.reshape([1 if axis in axes else size for axis, size in enumerate(x.shape)])


@axes_of(*(f"Reduce{name}" for name in ("Sum", "Max", "Min", "Mean", "Prod", "L1", "L2", "SumSquare")))
@axes_of("ReduceLogSum", "ReduceLogSumExp")
def reduction_axes(
    node: Node, x: Value, axes: Value | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Iterator[Axis]:
    settled(axes)
    given = {axis % len(x.shape) for axis in axes.const.flat} if axes and axes.const is not None else set()
    reduced = given if given or noop_with_empty_axes else set(all_but(x))
    for dim, size in enumerate(x.shape):
        if dim not in reduced:
            yield Axis(size, [dim], [dim if keepdims else dim - sum(int(axis) < dim for axis in reduced)])
        elif node.op == "ReduceSum":
            yield Axis(size, [dim], [PARTIAL])
        elif node.op in ("ReduceMax", "ReduceMin") and keepdims and x.dtype.kind in "iuf":
            yield Axis(size, [dim], [BROADCAST])


@simplification("ReduceSum", "ReduceMax", "ReduceMin")
def reduce(
    y: Tensor,
    x: Tensor,
    axes: Tensor | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
    keep: bool = False,
) -> Tensor | None:
    chosen = reduced_axes(x, axes, noop_with_empty_axes)
    if chosen is None:
        return None
    if not chosen or (not keep and x.value.size != 1 and all(x.shape[axis] == 1 for axis in chosen)):
        return x.reshape(y.shape)
    if keepdims and axes is not None and numbers(axes) == chosen:
        return None
    assert y.value.producer
    return x.builder.call(y.value.producer.op, x, chosen, keepdims=1).reshape(y.shape)


@gradient("ReduceSum")
def reduce_sum_gradient(dy: Tensor, *_: Any, **__: Any) -> Tensor:
    return dy


@gradient("ReduceMax", "ReduceMin")
def reduce_extreme_gradient(dy: Tensor, y: Tensor, x: Tensor, axes: Tensor, **_: Any) -> Tensor:
    chosen = (x == y).astype(x.dtype)
    return chosen * (dy / chosen.sum(numbers(axes), keepdims=True))


@simplification("ReduceMean")
def reduce_mean(y: Tensor, x: Tensor, axes: Tensor | None = None, **attrs: Any) -> Tensor | None:
    if not is_float(x.dtype) or not x.value.size:
        return None
    return x.op.ReduceSum(x, axes, **attrs) / (x.value.size // y.value.size)


@simplification("ReduceSumSquare")
def reduce_sum_square(y: Tensor, x: Tensor, axes: Tensor | None = None, **attrs: Any) -> Tensor:
    return x.op.ReduceSum(x * x, axes, **attrs)


@simplification("ReduceL1")
def reduce_l1(y: Tensor, x: Tensor, axes: Tensor | None = None, **attrs: Any) -> Tensor:
    return x.op.ReduceSum(abs(x), axes, **attrs)


def without_factor(x: Tensor, product: Tensor, zeros: Tensor) -> Tensor:
    """The product of every factor but x, from the product of the nonzero factors and the number of the others."""
    return x.op.Where(zeros == (x == 0).astype(x.dtype), product / nonzero(x), 0)


@gradient("ReduceProd")
def reduce_product_gradient(dy: Tensor, y: Tensor, x: Tensor, *given: Tensor, **attrs: Any) -> Tensor:
    axes = _axes(x, *given, **attrs)
    product = x.op.ReduceProd(nonzero(x), axes) if axes else nonzero(x)
    return _kept(dy, x, axes) * without_factor(x, product, (x == 0).astype(x.dtype).sum(axes, keepdims=True))


@gradient("ReduceL2")
def reduce_l2_gradient(dy: Tensor, y: Tensor, x: Tensor, *given: Tensor, **attrs: Any) -> Tensor:
    return x * _kept(dy / nonzero(y), x, _axes(x, *given, **attrs))


@gradient("ReduceLogSum")
def reduce_log_sum_gradient(dy: Tensor, y: Tensor, x: Tensor, *given: Tensor, **attrs: Any) -> Tensor:
    axes = _axes(x, *given, **attrs)
    return _kept(dy, x, axes) / x.sum(axes, keepdims=True)


@gradient("ReduceLogSumExp")
def reduce_log_sum_exp_gradient(dy: Tensor, y: Tensor, x: Tensor, *given: Tensor, **attrs: Any) -> Tensor:
    axes = _axes(x, *given, **attrs)
    return _kept(dy, x, axes) * x.op.Exp(x - _kept(y, x, axes))


def p_norm(x: Tensor, p: int, axes: Sequence[int]) -> Tensor:
    """Keeps the axes. Its gradient at zero is zero, not NaN."""
    total = (abs(x) ** p).sum(axes, keepdims=True)
    return x.op.Where(total == 0, 0, nonzero(total) ** (1 / p))


@definition("ArgMax")
def arg_max(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    size = x.shape[axis]
    numbers = counting(x, size, INT32).reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
    candidates = x.op.Where(x < x.max(axis, keepdims=True), -1 if select_last_index else size, numbers)
    return (candidates.max if select_last_index else candidates.min)(axis, keepdims=bool(keepdims)).astype(INT64)


@axes_of("ArgMax", "ArgMin")
def arg_max_axes(node: Node, x: Value, *, axis: int = 0, keepdims: int = 1, **_: Any) -> Iterable[Axis]:
    return (Axis(x.shape[d], [d], [d - (not keepdims and d > axis % len(x.shape))]) for d in all_but(x, axis))


@gradient("CumSum")
def running_sum_gradient(
    dy: Tensor, y: Tensor, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0
) -> Tensor:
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


@axes_of("CumSum", "CumProd")
def running_axes(node: Node, x: Value, along: Value, **_: Any) -> Iterable[Axis]:
    settled(along)
    return mapped(node, all_but(x, along.number), inputs=1)
