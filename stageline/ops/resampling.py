"""Resizing images, and sampling them at given points."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stageline.ir.dtypes import FLOAT32, INT64
from stageline.ir.operators import TAKE
from stageline.ops.helpers import counting, expand, full, known
from stageline.ops.tables import Unsupported, decomposition, gradient
from stageline.ops.tensor import Tensor

_CUBIC = -0.75  # the coefficient of GridSample's cubic kernel


@gradient("Resize")
def resize(
    dy: Tensor,
    y: Tensor,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    axes: Sequence[int] | None = None,
    extrapolation_value: float = 0.0,
    **attrs: Any,
) -> Tensor:
    """Each axis is multiplied by a matrix, which resizing the identity reveals, whatever the mode and the rounding."""
    if attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise Unsupported("it keeps the aspect ratio")
    axes = axes or range(x.ndim)
    cropped = roi is not None and attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    bounds = known(roi) if roi is not None and cropped else [0] * len(axes) + [1] * len(axes)
    factors = known(scales) if scales is not None and scales.value.size else None
    for number, axis in enumerate(axes):
        old, new, (start, end) = x.shape[axis], y.shape[axis], bounds[number :: len(axes)]
        if old == new:
            # Runtimes skip a Resize that changes no size, so the matrix would not show.
            if (start, end) != (0, 1) or (factors and factors[number] != 1):
                raise Unsupported("it stretches an axis and leaves its size as it was")
            continue
        # Unlike a constant, this is never folded, so the kernel that ran forward is the one that resizes it.
        identity = x.op.EyeLike(expand(dy.reshape(-1)[:1], (old, old)))
        target = ([1.0, factors[number]], None) if factors else (None, [old, new])
        matrix = x.op.Resize(identity, np.array([0, start, 1, end], np.float32) if cropped else None, *target, **attrs)
        dy = (dy.swapaxes(axis, -1) @ matrix.T).swapaxes(axis, -1)
    return dy


@decomposition("AffineGrid")
def affine_grid(y: Tensor, theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    lines = [np.linspace(-1, 1, count) * (1 if align_corners else 1 - 1 / count) for count in y.shape[1:-1]]
    points = np.stack([*np.meshgrid(*lines, indexing="ij")[::-1], np.ones(y.shape[1:-1])], -1)
    return (points.reshape(-1, theta.shape[2]) @ theta.swapaxes(1, 2)).reshape(y.shape)


@decomposition("GridSample")
def grid_sample(
    y: Tensor, x: Tensor, grid: Tensor, *, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Tensor:
    sizes, op = x.shape[2:], x.op
    if len(sizes) > 3:
        raise Unsupported("its image has more than three axes")
    pixels = x.reshape(*x.shape[:2], -1).swapaxes(1, 2)
    points = grid.astype(x.dtype).reshape(x.shape[0], -1, len(sizes))
    along = [
        _taps(points[..., -1 - axis], size, mode, padding_mode, bool(align_corners)) for axis, size in enumerate(sizes)
    ]
    terms = []
    for corner in itertools.product(*along):
        steps = [index * math.prod(sizes[axis + 1 :]) for axis, (index, _) in enumerate(corner)]
        weight = functools.reduce(operator.mul, [weight for _, weight in corner])
        terms.append(x.builder.call(TAKE, pixels, functools.reduce(operator.add, steps), wrap=0) * weight[..., None])
    return op.Sum(*terms).swapaxes(1, 2).reshape(y.shape)


def _taps(at: Tensor, size: int, mode: str, padding: str, aligned: bool) -> list[tuple[Tensor, Tensor]]:
    """The index and the weight of each pixel that is read along one axis, for coordinates from -1 to 1."""
    op = at.op
    low, span = (0.0, size - 1) if aligned else (-0.5, size)

    def padded(place: Tensor) -> Tensor:
        if padding == "reflection" and span:
            place = low + abs(place - low - op.Round((place - low) / (2 * span)) * (2 * span))
        return place if padding == "zeros" else op.Clip(place, 0, size - 1)

    def tap(place: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        inside = (place >= 0) & (place < size)
        return op.Where(inside, place, 0).astype(INT64), op.Where(inside, weight, 0)

    at = low + (at + 1) * (span / 2)
    if mode == "nearest":
        return [tap(op.Round(padded(at)), full(at, 1))]
    if mode == "linear":
        at = padded(at)
    left = op.Floor(at)
    part = at - left
    if mode == "linear":
        return [tap(left, 1 - part), tap(left + 1, part)]
    weights = _far(1 + part), _near(part), _near(1 - part), _far(2 - part)
    return [tap(padded(left + step), weight) for step, weight in enumerate(weights, -1)]


def _near(distance: Tensor) -> Tensor:
    return ((_CUBIC + 2) * distance - (_CUBIC + 3)) * distance * distance + 1


def _far(distance: Tensor) -> Tensor:
    return _CUBIC * (((distance - 5) * distance + 8) * distance - 4)


def resized(
    y: Tensor,
    x: Tensor,
    places: Sequence[int],
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    axes: Sequence[int] | None = None,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    **attrs: Any,
) -> Tensor | None:
    """The usual forms of Resize, as lookups along one axis after another. y's axis n is x's axis `places[n]`."""
    by_scales = scales is not None and bool(scales.value.size)
    unusual = any(attrs.get(name) for name in ("antialias", "exclude_outside"))
    unusual |= attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch" or mode not in ("nearest", "linear")
    if unusual or x.dtype != FLOAT32 or coordinate_transformation_mode not in _COORDINATES or 0 in (*x.shape, *y.shape):
        return None
    if by_scales and (scales is None or scales.value.const is None):
        return None
    axes = [axis % x.ndim for axis in axes or range(x.ndim)]
    factors = known(scales) if scales is not None and by_scales else [None] * len(axes)
    if any(
        y.shape[axis] == x.shape[places[axis]] and f not in (1, None) for axis, f in zip(axes, factors, strict=True)
    ):
        return None  # runtimes disagree on whether that axis is stretched
    for axis, factor in zip(axes, factors, strict=True):
        if x.shape[place := places[axis]] == y.shape[axis]:
            continue
        old, new = (x.builder.constant(size).astype(FLOAT32) for size in (x.shape[place], y.shape[axis]))
        scale = new / old if factor is None else x.builder.constant(factor, FLOAT32)
        at = _COORDINATES[coordinate_transformation_mode](counting(x, y.shape[axis], FLOAT32), scale, old, new)
        at = x.op.Min(x.op.Max(at, np.float32(0)), old - 1)
        if mode == "nearest":
            x = x.op.Gather(x, _ROUNDINGS[nearest_mode](at).astype(INT64), axis=place)
            continue
        left = x.op.Floor(at)
        part = (at - left).reshape(-1, *[1] * (x.ndim - 1 - place))
        first, second = (x.op.Gather(x, each.astype(INT64), axis=place) for each in (left, x.op.Ceil(at)))
        x = first * (1 - part) + second * part
    return x


# Where the results numbered `at` lie among the inputs.
_COORDINATES: dict[str, Callable[..., Tensor]] = {
    "half_pixel": lambda at, scale, old, new: (at + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda at, scale, old, new: at.op.Where(new > 1, (at + 0.5) / scale - 0.5, 0),
    "align_corners": lambda at, scale, old, new: at.op.Where(new > 1, at * (old - 1) / (new - 1), 0),
    "asymmetric": lambda at, scale, old, new: at / scale,
}
_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "floor": lambda at: at.op.Floor(at),
    "ceil": lambda at: at.op.Ceil(at),
    "round_prefer_floor": lambda at: at.op.Ceil(at - 0.5),
    "round_prefer_ceil": lambda at: at.op.Floor(at + 0.5),
}
