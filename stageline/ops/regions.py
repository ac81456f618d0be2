"""Pooling over regions of interest, and convolution at learnt offsets."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from stageline.ir.dtypes import INT64
from stageline.ir.operators import PUT
from stageline.ops.helpers import expand, nonzero, per_channel
from stageline.ops.resampling import grid_sample
from stageline.ops.tables import Unsupported, decomposition, gradient
from stageline.ops.tensor import Tensor
from stageline.ops.windows import Windows


def _to_images(by_region: Tensor, images: Tensor, x: Tensor) -> Tensor:
    """Adds up the gradients of each image's regions."""
    rows = by_region.reshape(1, by_region.shape[0], -1)
    return x.builder.call(PUT, rows, images.astype(INT64).reshape(1, -1), size=x.shape[0]).reshape(x.shape)


@gradient("RoiAlign")
def roi_align(dy: Tensor, y: Tensor, x: Tensor, regions: Tensor, images: Tensor, **attrs: Any) -> Tensor:
    """A pixel's weight in a bin is its row's times its column's, which pooling each row and column alone reveals."""
    if attrs.get("mode", "avg") != "avg":
        raise Unsupported("it takes the largest sample")
    op, count, (height, width) = x.op, regions.shape[0], x.shape[2:]

    def weights(size: int, shape: Sequence[int]) -> Tensor:
        probe = expand(x.builder.constant(np.eye(size).reshape(1, size, *shape), x.dtype), (1, size, height, width))
        return op.RoiAlign(probe, regions, images * 0, **attrs).reshape(count, size, -1)

    rows, columns = weights(height, (height, 1)), weights(width, (1, width))
    shares = rows[:, :, None] * (columns / nonzero(rows.sum(1, keepdims=True)))[:, None]
    by_region = dy.reshape(*dy.shape[:2], -1) @ shares.reshape(count, height * width, -1).swapaxes(1, 2)
    return _to_images(by_region, images, x)


@gradient("MaxRoiPool")
def max_roi_pool(dy: Tensor, y: Tensor, x: Tensor, regions: Tensor, **attrs: Any) -> Tensor:
    """Pooling the pixels' own coordinates reveals where each bin lies. Equal pixels share its gradient."""
    op, images = x.op, regions[:, 0].astype(INT64)
    at = np.indices(x.shape[2:]) + 1
    probe = expand(x.builder.constant(np.concatenate([at, -at])[None], x.dtype), (x.shape[0], 4, *x.shape[2:]))
    ends = op.MaxRoiPool(probe, regions, **attrs).reshape(y.shape[0], 4, -1, 1)
    within = (ends[:, :2] >= at.reshape(2, 1, -1)) & (-ends[:, 2:] <= at.reshape(2, 1, -1))
    pixels, best = x.reshape(*x.shape[:2], 1, -1)[images], y.reshape(*y.shape[:2], -1, 1)
    won = ((pixels == best) & within[:, :1] & within[:, 1:]).astype(x.dtype)
    return _to_images((won * (dy.reshape(best.shape) / nonzero(won.sum(-1, keepdims=True)))).sum(2), images, x)


@decomposition("DeformConv")
def deformable_conv(
    y: Tensor,
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    **attrs: Any,
) -> Tensor:
    attrs["kernel_shape"] = w.shape[2:]
    image, taps, places = x.shape[2:], math.prod(w.shape[2:]), math.prod(y.shape[2:])
    points = Windows(image, y.shape[2:], **attrs).points.swapaxes(0, 1)
    moved = offsets.reshape(-1, taps, len(image), places).swapaxes(2, 3) + points
    grid = ((2 * moved + 1) / np.array(image) - 1)[..., ::-1]
    parts = x.reshape(grid.shape[0], -1, *image)
    samples = grid_sample(expand(parts.reshape(-1)[0], (*parts.shape[:2], taps, places)), parts, grid)
    samples = samples if mask is None else samples * mask.reshape(-1, 1, taps, places)
    result = w.reshape(group, w.shape[0] // group, -1) @ samples.reshape(x.shape[0], group, -1, places)
    return result.reshape(y.shape) if bias is None else result.reshape(y.shape) + per_channel(bias, y)
