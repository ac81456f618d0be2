"""Convolution and pooling, in any number of dimensions, as a Take of each window and a product or a sum over it."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from stageline.ir.graph import Node, Value
from stageline.ir.limits import check_memory
from stageline.ir.operators import PUT
from stageline.ir.parts import BROADCAST, PARTIAL
from stageline.ir.sizes import capacity, fix, is_open
from stageline.ops.axes import Axis, mapped
from stageline.ops.helpers import counting, known, mean_from, per_channel
from stageline.ops.indexing import add_at
from stageline.ops.reductions import p_norm
from stageline.ops.tables import Unsupported, axes_of, decomposition, gradient, multiply_adds_of
from stageline.ops.tensor import Tensor

POOLS = ("MaxPool", "AveragePool", "LpPool", "GlobalMaxPool", "GlobalAveragePool")


class Windows:
    """Where a kernel lies on an image, at each point of a grid. The keywords are ONNX's attributes."""

    # Each is [window, tap]. With `ceil_mode` a window may reach beyond the padding, and that part is not `counted`.
    positions: Any
    inside: Any
    counted: Any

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
        self.counted, self.is_padded = (self.points < self.image + self.after).all(-1), not self.inside.all()
        # All padding is one more pixel, after the last.
        flat = np.ravel_multi_index(tuple(self.points.T), image, mode="clip").T
        self.positions = np.where(self.inside, flat, self.pixels)

    def read(self, x: Tensor) -> Tensor:
        """From an image to [batch, window, tap, channel]."""
        rows = _channels_last(x)
        return (x.op.Pad(rows, [0, 1], None, [1]) if self.is_padded else rows)[:, self.positions]

    def add_up(self, taps: Tensor, like: Tensor) -> Tensor:
        """The adjoint of `read`."""
        rows = taps.reshape(like.shape[0], math.prod(self.positions.shape), like.shape[1])
        positions = like.op.Expand(self.positions.reshape(-1), list(rows.shape[:2]))
        return _channels_first(like.builder.call(PUT, rows, positions, size=self.pixels + 1)[:, :-1], like)


class OpenWindows(Windows):
    """The same for an image whose sizes are open, where the device works out the table of positions."""

    def __init__(
        self,
        beside: Tensor,
        image: Sequence[int],
        grid: Sequence[int],
        *,
        kernel_shape: Sequence[int],
        strides: Sequence[int] | None = None,
        dilations: Sequence[int] | None = None,
        pads: Sequence[int] | None = None,
        auto_pad: str = "NOTSET",
        output_padding: Sequence[int] | None = None,
        ceil_mode: int = 0,
    ) -> None:
        rank, self.pixels = len(image), math.prod(image)
        strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
        self.is_padded = bool(any(pads) or ceil_mode or auto_pad.startswith("SAME"))
        flat, inside, counted = (beside.builder.constant(x) for x in (0, True, True))
        for axis, size in enumerate(image):
            before, after = pads[axis], pads[axis + rank]
            if auto_pad.startswith("SAME"):
                reach = (kernel_shape[axis] - 1) * dilations[axis] + 1 + (output_padding or [0] * rank)[axis]
                if (total := (grid[axis] - 1) * strides[axis] + reach - size) < 0:
                    fix([size])
                before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
                after = total - before
            starts = counting(beside, grid[axis]).reshape(-1, *[1] * (2 * rank - axis - 1)) * strides[axis]
            points = starts + (np.arange(kernel_shape[axis]) * dilations[axis]).reshape(-1, *[1] * (rank - axis - 1))
            points = points - before
            flat, inside = flat * size + points, inside & (points >= 0) & (points < size)
            counted = counted & (points < size + after)
        table = math.prod(grid), math.prod(kernel_shape)
        self.inside, self.counted = inside.reshape(table), counted.reshape(table)
        self.positions = beside.op.Where(inside, flat, self.pixels).reshape(table)


def windows_on(beside: Tensor, image: Sequence[int], grid: Sequence[int], **attrs: Any) -> Windows:
    return OpenWindows(beside, image, grid, **attrs) if is_open((*image, *grid)) else Windows(image, grid, **attrs)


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
    taps = windows_on(x, x.shape[2:], y.shape[2:], **attrs).read(x)
    filters = _filters(w, group)
    rows = taps.reshape(-1, taps.shape[2], group, w.shape[1]).transpose(2, 0, 1, 3).reshape(group, -1, filters.shape[2])
    result = _channels_first((rows @ filters.swapaxes(1, 2)).swapaxes(0, 1), y)
    return result if bias is None else result + per_channel(bias, y)


@axes_of("Conv")
def conv_axes(node: Node, x: Value, kernel: Value, *bias: Any, group: int = 1, **_: Any) -> Iterator[Axis]:
    yield Axis(x.shape[0], [0], [0])
    if group == 1:
        yield Axis(kernel.shape[0], [BROADCAST, 0, 0], [1])
        yield from [] if bias else [Axis(x.shape[1], [1, 1], [PARTIAL])]


@multiply_adds_of("Conv", "ConvTranspose")
def conv_multiply_adds(node: Node) -> float:
    kernel = node.operands[1]
    image = node.output if node.op == "Conv" else node.operands[0]
    return capacity(image.size * kernel.size) / max(capacity(kernel.shape[0]), 1)


@axes_of("ConvTranspose")
def conv_transpose_axes(node: Node, x: Value, *_: Any, **__: Any) -> Iterable[Axis]:
    return mapped(node, [0], inputs=1)


@decomposition("ConvTranspose")
def conv_transpose(
    y: Tensor, x: Tensor, w: Tensor, bias: Tensor | None = None, *, group: int = 1, **attrs: Any
) -> Tensor:
    if y.ndim != x.ndim:  # ONNX's inference gives up halfway
        raise Unsupported("its output is smaller than its input")
    if attrs.pop("output_shape", None) and attrs.get("auto_pad") != "SAME_UPPER":
        attrs["auto_pad"] = "SAME_LOWER"
    attrs["kernel_shape"] = w.shape[2:]
    windows = windows_on(x, y.shape[2:], x.shape[2:], **attrs)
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


@axes_of(*POOLS)
def pooling_axes(node: Node, x: Value, **_: Any) -> Iterable[Axis]:
    """MaxPool's indices count through all images and channels, so they are left out."""
    return (Axis(x.shape[dim], [dim], [dim]) for dim in (0, 1))


@gradient("MaxPool")
def max_pool(dy: Any, y: Any, x: Tensor, *, storage_order: int = 0, **attrs: Any) -> Tensor:
    """Of equal elements the first takes all, as in PyTorch."""
    _, positions = x.op.MaxPool(x, outputs=2, **attrs)
    return add_at(dy if isinstance(dy, Tensor) else dy[0], positions, x)


@decomposition("AveragePool")
def average_pool(y: Tensor, x: Tensor, *, count_include_pad: int = 0, **attrs: Any) -> Tensor:
    windows = windows_on(x, x.shape[2:], y.shape[2:], **attrs)
    counts = (windows.counted if count_include_pad else windows.inside).astype(x.dtype).sum(1, keepdims=True)
    return _channels_first(windows.read(x).sum(2) / x.op.Max(counts, x.builder.constant(1, x.dtype)), y)


@decomposition("LpPool")
def lp_pool(y: Tensor, x: Tensor, *, p: int = 2, **attrs: Any) -> Tensor:
    return _channels_first(p_norm(windows_on(x, x.shape[2:], y.shape[2:], **attrs).read(x), p, [2]), y)


@decomposition("GlobalAveragePool")
def global_average_pool(y: Tensor, x: Tensor) -> Tensor:
    return mean_from(x, 2)


@decomposition("GlobalMaxPool")
def global_max_pool(y: Tensor, x: Tensor) -> Tensor:
    return x.max(range(2, x.ndim), keepdims=True)


@decomposition("GlobalLpPool")
def global_lp_pool(y: Tensor, x: Tensor, *, p: int = 2) -> Tensor:
    return p_norm(x, p, range(2, x.ndim))
