"""Convolution and pooling, in any number of dimensions, as a Take of each window and a product or a sum over it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from stageline.builder.definitions import mean_from
from stageline.builder.tensor import Tensor
from stageline.compiler.gradients.indexing import add_at
from stageline.compiler.gradients.reductions import p_norm
from stageline.compiler.gradients.tables import Unsupported, decomposition, gradient, known
from stageline.compiler.simplify import expand, per_channel
from stageline.ir.limits import check_memory
from stageline.ir.operators import PUT


class Windows:
    """Where a kernel lies on an image, at each point of a grid. The keywords are ONNX's attributes."""

    def __init__(
        self,
        image: Sequence[int],
        grid: Sequence[int],
        *,
        kernel_shape: Sequence[int],
        strides: Sequence[int] | int = 1,
        dilations: Sequence[int] | int = 1,
        pads: Sequence[int] | None = None,
        auto_pad: str = "NOTSET",
        output_padding: Sequence[int] | int = 0,
        ceil_mode: int = 0,  # shows in the size of the grid
    ) -> None:
        rank = len(image)
        check_memory("The table of a kernel's windows", 8 * (rank + 2) * math.prod(map(int, (*grid, *kernel_shape))))
        self.image, self.pixels = np.array(image), math.prod(image)
        starts = np.indices(grid).reshape(rank, -1).T * strides
        offsets = np.indices(kernel_shape).reshape(rank, -1).T * dilations
        self.before, self.after = np.reshape(pads or [0] * 2 * rank, (2, rank))
        if auto_pad.startswith("SAME"):
            total = starts[-1] + offsets[-1] + 1 + output_padding - self.image
            if (total < -1).any():  # ONNX then pads by nothing, and ONNX Runtime crops both ends
                raise Unsupported("its automatic padding is negative")
            total = np.maximum(total, 0)
            self.before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            self.after = total - self.before
        self.points = starts[:, None] + offsets - self.before  # [window, tap, axis]
        self.inside = ((self.points >= 0) & (self.points < self.image)).all(-1)
        # All padding is one more pixel, after the last.
        flat = np.ravel_multi_index(tuple(self.points.T), image, mode="clip").T
        self.positions = np.where(self.inside, flat, self.pixels)

    def read(self, x: Tensor) -> Tensor:
        """From an image to [batch, window, tap, channel]."""
        rows = _channels_last(x)
        return (rows if self.inside.all() else x.op.Pad(rows, [0, 1], None, [1]))[:, self.positions]

    def add_up(self, taps: Tensor, like: Tensor) -> Tensor:
        """The adjoint of `read`."""
        rows = taps.reshape(like.shape[0], self.positions.size, like.shape[1])
        positions = expand(like.builder.constant(self.positions.reshape(-1)), rows.shape[:2])
        return _channels_first(like.builder.call(PUT, rows, positions, size=self.pixels + 1)[:, :-1], like)


def _channels_last(x: Tensor) -> Tensor:
    return x.reshape(*x.shape[:2], math.prod(x.shape[2:])).swapaxes(1, 2)


def _channels_first(x: Tensor, like: Tensor) -> Tensor:
    return x.reshape(like.shape[0], math.prod(like.shape[2:]), like.shape[1]).swapaxes(1, 2).reshape(like.shape)


def _filters(w: Tensor, group: int) -> Tensor:
    """[group, filter, tap and channel]"""
    return _channels_last(w).reshape(group, w.shape[0] // group, -1)


@decomposition("Conv")
def conv(y: Tensor, x: Tensor, w: Tensor, bias: Tensor | None = None, *, group: int = 1, **attrs: Any) -> Tensor:
    attrs["kernel_shape"] = w.shape[2:]
    taps = Windows(x.shape[2:], y.shape[2:], **attrs).read(x)
    filters = _filters(w, group)
    rows = taps.reshape(-1, taps.shape[2], group, w.shape[1]).transpose(2, 0, 1, 3).reshape(group, -1, filters.shape[2])
    result = _channels_first((rows @ filters.swapaxes(1, 2)).swapaxes(0, 1), y)
    return result if bias is None else result + per_channel(bias, y)


@decomposition("ConvTranspose")
def conv_transpose(
    y: Tensor, x: Tensor, w: Tensor, bias: Tensor | None = None, *, group: int = 1, **attrs: Any
) -> Tensor:
    if y.ndim != x.ndim:  # ONNX's inference gives up halfway
        raise Unsupported("its output is smaller than its input")
    if attrs.pop("output_shape", None) and attrs.get("auto_pad") != "SAME_UPPER":
        attrs["auto_pad"] = "SAME_LOWER"
    attrs["kernel_shape"] = w.shape[2:]
    windows = Windows(y.shape[2:], x.shape[2:], **attrs)
    rows = _channels_last(x).reshape(-1, group, x.shape[1] // group).swapaxes(0, 1)
    taps = (rows @ _filters(w, group)).reshape(group, rows.shape[1], -1, w.shape[1]).transpose(1, 2, 0, 3)
    result = windows.add_up(taps, y)
    return result if bias is None else result + per_channel(bias, y)


@decomposition("Col2Im")
def columns_to_image(y: Tensor, x: Tensor, image: Tensor, block: Tensor, **attrs: Any) -> Tensor:
    kernel = np.array(known(block))
    padded = np.reshape(attrs.get("pads", [0] * 2 * len(kernel)), (2, -1)).sum(0) + y.shape[2:]
    grid = (padded - (kernel - 1) * attrs.get("dilations", 1) - 1) // attrs.get("strides", 1) + 1
    windows = Windows(y.shape[2:], grid, kernel_shape=known(block), **attrs)
    return windows.add_up(x.reshape(*y.shape[:2], -1, x.shape[2]).transpose(0, 3, 2, 1), y)


@gradient("MaxPool")
def max_pool(dy: Any, y: Any, x: Tensor, *, storage_order: int = 0, **attrs: Any) -> Tensor:
    """Of equal elements the first takes all, as in PyTorch."""
    _, positions = x.op.MaxPool(x, outputs=2, **attrs)
    return add_at(dy if isinstance(dy, Tensor) else dy[0], positions, x)


@decomposition("AveragePool")
def average_pool(y: Tensor, x: Tensor, *, count_include_pad: int = 0, **attrs: Any) -> Tensor:
    windows = Windows(x.shape[2:], y.shape[2:], **attrs)
    # With `ceil_mode` a window may reach beyond the padding, and that part never counts.
    counted = (windows.points < windows.image + windows.after).all(-1) if count_include_pad else windows.inside
    return _channels_first(windows.read(x).sum(2) / np.maximum(counted.sum(1, keepdims=True), 1), y)


@decomposition("LpPool")
def lp_pool(y: Tensor, x: Tensor, *, p: int = 2, **attrs: Any) -> Tensor:
    return _channels_first(p_norm(Windows(x.shape[2:], y.shape[2:], **attrs).read(x), p, [2]), y)


@decomposition("GlobalAveragePool")
def global_average_pool(y: Tensor, x: Tensor) -> Tensor:
    return mean_from(x, 2)


@decomposition("GlobalMaxPool")
def global_max_pool(y: Tensor, x: Tensor) -> Tensor:
    return x.max(range(2, x.ndim), keepdims=True)


@decomposition("GlobalLpPool")
def global_lp_pool(y: Tensor, x: Tensor, *, p: int = 2) -> Tensor:
    return p_norm(x, p, range(2, x.ndim))
