"""The operators of `ai.graphcore` that look elements up, or send them somewhere."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from stageline.ir.dtypes import INT64
from stageline.ir.errors import Error, unknown, whole_number
from stageline.ir.operators import DETACH
from stageline.ops.helpers import expand
from stageline.ops.rules import Rules
from stageline.ops.tensor import Tensor

rule = INDEXING = Rules()


@rule("GroupedGather")
def grouped_gather(x: Tensor, indices: Tensor, *, axis: int = 0, group_size: int = 1) -> Tensor:
    """With several groups, each item along the first axis has indices of its own."""
    places = indices.astype(INT64)
    if group_size == 1:
        return x.op.Gather(x, places, axis=axis)
    if not 0 < abs(axis) < x.ndim or x.shape[:1] + places.shape[:1] != (group_size, group_size):
        raise Error(
            f"{x.value} and {indices.value} must start with {group_size} groups, and not be gathered along them."
        )
    parts = (x.op.Gather(x[n : n + 1], places[n], axis=axis) for n in range(group_size))
    return x.op.Concat(*parts, axis=0)


@rule("SequenceSlice")
def sequence_slice(source: Tensor, target: Tensor, *runs: Tensor, zeroUnused: int = 0) -> Tensor:
    """Copies runs of rows. Each has a length, a start in the source and a start in the target."""
    op, (lengths, starts, places) = source.op, (x.astype(INT64).reshape(-1, 1) for x in runs)
    along = np.arange(target.shape[0]) - places
    origins = op.Where((along >= 0) & (along < lengths), starts + along, -1).max(0)
    copied = (origins >= 0).reshape(-1, *[1] * (target.ndim - 1))
    return op.Where(copied, op.Gather(source, op.Max(origins, 0)), 0 if zeroUnused else target)


@rule("Bucketize")
def bucketize(x: Tensor, boundaries: Tensor, *, right: int = 0) -> Tensor:
    if boundaries.ndim != 1:
        raise Error(f"The boundaries must have one axis, unlike {boundaries.value}.")
    column = x.reshape(*x.shape, 1)
    return (boundaries <= column if right else boundaries < column).astype(INT64).sum(-1).astype("int32")


@rule("ReduceMedian")
def median(x: Tensor, *, axes: Sequence[int] | None = None, keepdims: int = 1) -> tuple[Tensor, Tensor]:
    """Of two middle elements it is the lower. Its index counts through all of the reduced axes."""
    reduced = sorted(axis % x.ndim for axis in axes or range(x.ndim))
    kept = [axis for axis in range(x.ndim) if axis not in reduced]
    count = math.prod(x.shape[axis] for axis in reduced)
    rows = x.transpose(*kept, *reduced).reshape(-1, count)
    values, places = x.op.TopK(rows, [(count + 1) // 2], axis=1, largest=0)
    shape = [size if axis in kept else 1 for axis, size in enumerate(x.shape) if keepdims or axis in kept]
    return values[:, -1].reshape(shape), places[:, -1].reshape(shape).astype("int32")


@rule("Spread")
def spread(x: Tensor, *, steps: Sequence[int] = (), pads: Sequence[int] = ()) -> Tensor:
    """Puts zeros between an image's elements and around them. Our builder writes it for a MultiConv."""
    for axis, step in enumerate(steps, start=2):
        places = np.arange((x.shape[axis] - 1) * step + 1)
        real = (places % step == 0).reshape(-1, *[1] * (x.ndim - 1 - axis))
        x = x.op.Where(real, x.op.Gather(x, places // step, axis=axis), 0)
    return x.op.Pad(x, pads, 0, list(range(2, x.ndim))) if pads else x


def _basis_functions(v: Tensor, degree: int) -> list[Tensor]:
    """The pieces of a uniform B-spline that are not zero at `v`, which lies from 0 to 1."""
    if degree == 1:
        return [1 - v, v]
    if degree == 2:
        return [(1 - v) * (1 - v) / 2, v * (1 - v) + 0.5, v * v / 2]
    if degree == 3:
        u = 1 - v
        return [u * u * u / 6, (v * v * (3 * v - 6) + 4) / 6, (u * u * (3 * u - 6) + 4) / 6, v * v * v / 6]
    raise Error(f"A spline's degree must be 1, 2 or 3, not {degree}.")


@rule("SplineBasis")
def spline_basis(points: Tensor, sizes: Tensor, is_open: Tensor, *, degree: int) -> tuple[Tensor, Tensor]:
    """For each point, the products of one piece along each axis, and the kernel's element that each belongs to."""
    op, count, knots = points.op, points.shape[0], sizes.astype(INT64)
    scaled = points * (knots - degree * is_open.astype(INT64)).astype(points.dtype)
    whole = points.builder.call(DETACH, op.Floor(scaled))
    pieces = op.Concat(*(x[..., None] for x in _basis_functions(scaled - whole, degree)), axis=2)
    places = (whole.astype(INT64)[..., None] + np.arange(degree + 1)) % knots.reshape(-1, 1)
    basis, index, stride = pieces[:, 0], places[:, 0], knots[0]
    for axis in range(1, points.shape[1]):
        basis = (pieces[:, axis, :, None] * basis[:, None]).reshape(count, -1)
        index = (places[:, axis, :, None] * stride + index[:, None]).reshape(count, -1)
        stride = stride * knots[axis]
    return basis, index.astype(sizes.dtype)


@rule("SplineWeighting")
def spline_weighting(x: Tensor, weights: Tensor, basis: Tensor, index: Tensor) -> Tensor:
    mixed = (x.op.Gather(weights, index.astype(INT64)) * basis[..., None, None]).sum(1)
    return (x[..., None] * mixed).sum(1)


@rule("ScatterReduce")
def scatter_reduce(
    x: Tensor,
    indices: Tensor,
    start: Any = None,
    *,
    axis_size: int,
    axis: int = -1,
    reduction: str = "sum",
    group_size: int = 1,
    enable_index_broadcast: int = 1,
    **_: Any,
) -> Tensor:
    """Without a `start`, a place that nothing is sent to is 0, or for a product 1."""
    kinds = {
        "sum": ("add", 0),
        "mul": ("mul", 1),
        "max": ("max", -math.inf),
        "min": ("min", math.inf),
        "none": ("none", 0),
    }
    if reduction not in kinds:
        raise unknown("reduction", reduction, kinds)
    whole_number("axis_size", axis_size)
    op, axis, (how, neutral) = x.op, axis % x.ndim, kinds[reduction]
    places = indices.astype(INT64)
    sizes, grouped = places.shape, int(group_size > 1)
    if places.ndim == 1 + grouped:  # they lie along the axis
        sizes = *sizes[:grouped], *[1] * (axis - grouped), *sizes[grouped:]
    places = places.reshape(*sizes, *[1] * (x.ndim - len(sizes)))
    if enable_index_broadcast:
        places = expand(places, x.shape)
    else:
        x = x[tuple(slice(size) for size in places.shape)]
    shape = *x.shape[:axis], axis_size, *x.shape[axis + 1 :]
    if start is None and how in ("max", "min"):  # each place starts as one of the numbers that it is sent
        own = x.builder.call(DETACH, x)
        reached = op.ScatterElements(
            expand(x.builder.constant(0), shape), places, places * 0 + 1, axis=axis, reduction="max"
        )
        worst = (own.min() - abs(own.min()) - 1) if how == "max" else (own.max() + abs(own.max()) + 1)
        return op.Where(reached > 0, op.ScatterElements(expand(worst, shape), places, x, axis=axis, reduction=how), 0)
    start = expand(x.builder.constant(neutral, x.dtype), shape) if start is None else start
    return op.ScatterElements(start, places, x, axis=axis, reduction=how)
