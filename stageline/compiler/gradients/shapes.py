"""Operators that move, repeat or leave out elements in a fixed pattern."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from stageline.builder.definitions import counting
from stageline.builder.tensor import Tensor
from stageline.compiler.gradients.tables import GRADIENTS, decomposition, gradient, known
from stageline.compiler.simplify import expand, full
from stageline.ir.operators import PUT, TAP
from stageline.ir.slices import slice_ranges

GRADIENTS.update(
    {
        "Reshape": lambda dy, y, x, shape, **_: dy.reshape(x.shape),
        "Transpose": lambda dy, y, x, perm: dy.transpose(np.argsort(perm).tolist()),
        "Trilu": lambda dy, y, x, k=None, upper=1: y.op.Trilu(dy, k, upper=upper),
        "ReverseSequence": lambda dy, y, x, lengths, **axes: y.op.ReverseSequence(dy, lengths, **axes),
    }
)


@gradient("Expand", "ReduceSum", TAP)
def passed_on(dy: Tensor, *_: Any, **__: Any) -> Tensor:
    return dy


@gradient("Slice")
def slice_(dy: Tensor, y: Tensor, x: Tensor, *bounds: Tensor | None) -> Tensor:
    for axis, taken in slice_ranges(x.shape, [None if each is None else each.value for each in bounds]).items():
        before, after = dy.shape[:axis], dy.shape[axis + 1 :]
        rows = dy.reshape(math.prod(before), taken.count, math.prod(after))
        indices = expand(counting(y, taken.count) * taken.step + taken.start, rows.shape[:2])
        dy = y.builder.call(PUT, rows, indices, size=x.shape[axis]).reshape(*before, x.shape[axis], *after)
    return dy


@gradient("Concat")
def concat(dy: Tensor, y: Tensor, *parts: Tensor, axis: int) -> Any:
    return y.op.Split(dy, [part.shape[axis] for part in parts], axis=axis)


@gradient("Tile")
def tile(dy: Tensor, y: Tensor, x: Tensor, repeats: Tensor) -> Tensor:
    copies = dy.reshape([size for pair in zip(known(repeats), x.shape, strict=True) for size in pair])
    return copies.sum(range(0, copies.ndim, 2))


@decomposition("Pad")
def pad(
    y: Tensor,
    x: Tensor,
    pads: Tensor,
    fill: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    widths = np.reshape(known(pads), (2, -1)).T.tolist()
    for axis, (before, after) in zip(range(x.ndim) if axes is None else known(axes), widths, strict=True):
        if before < 0 or after < 0:
            x = x.op.Slice(x, [max(-before, 0)], [x.shape[axis] + min(after, 0)], [axis])
        added = max(before, 0), max(after, 0)
        if any(added) and mode == "constant":
            value = x.builder.constant(0, x.dtype) if fill is None else fill.reshape([])
            first, last = (expand(value, _with_size(x, axis, size)) for size in added)
            x = x.op.Concat(*(part for part in (first, x, last) if part.shape[axis]), axis=axis)
        elif any(added):
            x = x.op.Gather(x, np.pad(np.arange(x.shape[axis]), added, mode), axis=axis)  # type: ignore[call-overload]
    return x


def _with_size(x: Tensor, axis: int, size: int) -> list[int]:
    return [size if each == axis % x.ndim else old for each, old in enumerate(x.shape)]


@gradient("DepthToSpace")
def depth_to_space(dy: Tensor, y: Tensor, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    blocks = dy.reshape(*y.shape[:2], x.shape[2], blocksize, x.shape[3], blocksize)
    return blocks.transpose(_DEPTH_ORDERS[mode]).reshape(x.shape)


@decomposition("SpaceToDepth")
def space_to_depth(y: Tensor, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    return depth_to_space(x, x, y, blocksize=blocksize, mode=mode)


# From [batch, channel, row, row in block, column, column in block].
_DEPTH_ORDERS = {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}


@gradient("Split")
def split(dys: Sequence[Tensor | None], ys: Sequence[Tensor], x: Tensor, *_: Any, axis: int = 0, **__: Any) -> Tensor:
    return x.op.Concat(*(full(y, 0) if dy is None else dy for dy, y in zip(dys, ys, strict=True)), axis=axis)
