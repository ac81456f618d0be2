"""Operators that move, repeat or leave out elements in a fixed pattern."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from stageline.ir.graph import Node, Value
from stageline.ir.operators import PUT
from stageline.ir.sizes import is_open
from stageline.ir.slices import slice_ranges
from stageline.ops.axes import Axis, all_but, mapped, settled
from stageline.ops.elementwise import flat
from stageline.ops.helpers import counting, expand, full, known, made_by
from stageline.ops.tables import axes_of, decomposition, gradient, simplification
from stageline.ops.tensor import Tensor


@simplification("Squeeze", "Unsqueeze", "Flatten")
def as_reshape(y: Tensor, x: Tensor, *_: Any, **__: Any) -> Tensor:
    return x.reshape(y.shape)


@simplification("Reshape")
def reshape(y: Tensor, x: Tensor, *_: Any, **__: Any) -> Tensor | None:
    if inner := made_by(x, "Reshape"):
        return x.builder.tensor(inner.operands[0]).reshape(y.shape)
    # Exporters swap the last two axes between joining the others and parting them again.
    swap = made_by(x, "Transpose")
    if swap and swap.attrs["perm"] == (0, 2, 1) and (joined := made_by(x.builder.tensor(swap.operands[0]), "Reshape")):
        source = x.builder.tensor(joined.operands[0])
        if source.shape[-2:] == joined.output.shape[1:] and y.shape == (*source.shape[:-2], *x.shape[1:]):
            return source.swapaxes(-1, -2)
    return x if x.shape == y.shape else None


@gradient("Reshape")
def reshape_gradient(dy: Tensor, y: Tensor, x: Tensor, *_: Any, **__: Any) -> Tensor:
    return dy.reshape(x.shape)


@axes_of("Reshape", "Squeeze", "Unsqueeze", "Flatten")
def reshape_axes(node: Node, x: Value, *_: Any, **__: Any) -> Iterator[Axis]:
    """Two dimensions go together if as many elements come before each."""
    old, new = (
        {math.prod(shape[:dim]): dim for dim in range(len(shape)) if shape[dim] not in (0, 1)}
        for shape in (x.shape, node.output.shape)
    )
    for before in (each for each in old if each in new):
        sizes = x.shape[old[before]], node.output.shape[new[before]]
        if not is_open(sizes):
            yield Axis(math.gcd(*sizes), [old[before]], [new[before]])


@simplification("Transpose")
def transpose(y: Tensor, x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor | None:
    if perm is None:
        return x.T
    if inner := made_by(x, "Transpose"):
        return x.builder.tensor(inner.operands[0]).transpose([inner.attrs["perm"][axis] for axis in perm])
    return x if list(perm) == sorted(perm) else None


@gradient("Transpose")
def transpose_gradient(dy: Tensor, y: Tensor, x: Tensor, *, perm: Sequence[int]) -> Tensor:
    return dy.transpose(np.argsort(perm).tolist())


@axes_of("Transpose")
def transpose_axes(node: Node, x: Value, *, perm: Sequence[int] | None = None) -> Iterable[Axis]:
    order = all_but(x)[::-1] if perm is None else perm
    return (Axis(x.shape[dim], [dim], [position]) for position, dim in enumerate(order))


@simplification("Expand")
def expand_to_own_shape(y: Tensor, x: Tensor, _: Tensor) -> Tensor | None:
    return x if x.shape == y.shape else None


@gradient("Expand")
def expand_gradient(dy: Tensor, *_: Any) -> Tensor:
    return dy


@axes_of("Expand")
def expand_axes(node: Node, *_: Any) -> Iterable[Axis]:
    return mapped(node, all_but(node.output), inputs=1)


@simplification("ConstantOfShape")
def constant_of_shape(y: Tensor, _: Tensor, *, value: Any = 0) -> Tensor:
    return full(y, np.reshape(value, ()))


@axes_of("ConstantOfShape")
def constant_of_shape_axes(node: Node, *_: Any, **__: Any) -> Iterable[Axis]:
    return mapped(node, all_but(node.output), inputs=0)


@gradient("Slice")
def slice_gradient(dy: Tensor, y: Tensor, x: Tensor, *bounds: Tensor | None) -> Tensor:
    for axis, taken in slice_ranges(x.shape, [None if each is None else each.value for each in bounds]).items():
        before, after = dy.shape[:axis], dy.shape[axis + 1 :]
        rows = dy.reshape(math.prod(before), taken.count, math.prod(after))
        indices = expand(counting(y, taken.count) * taken.step + taken.start, rows.shape[:2])
        dy = y.builder.call(PUT, rows, indices, size=x.shape[axis]).reshape(*before, x.shape[axis], *after)
    return dy


@axes_of("Slice")
def slice_axes(node: Node, x: Value, *bounds: Value | None) -> Iterable[Axis]:
    settled(*bounds)
    taken = slice_ranges(x.shape, bounds)
    return mapped(node, all_but(x, *(dim for dim in taken if taken[dim] != (0, x.shape[dim], 1))), inputs=1)


@gradient("Concat")
def concat_gradient(dy: Tensor, y: Tensor, *parts: Tensor, axis: int) -> Any:
    return y.op.Split(dy, [part.shape[axis] for part in parts], axis=axis)


@axes_of("Concat")
def concat_axes(node: Node, x: Value, *_: Any, axis: int) -> Iterable[Axis]:
    return mapped(node, all_but(x, axis))


@simplification("Split")
def split(y: Tensor, x: Tensor, *_: Any, axis: int = 0, **__: Any) -> list[Tensor]:
    assert y.value.producer
    ends = itertools.accumulate((part.shape[axis] for part in y.value.producer.outputs), initial=0)
    return [x.op.Slice(x, [start], [end], [axis]) for start, end in itertools.pairwise(ends)]


@gradient("Split")
def split_gradient(
    dys: Sequence[Tensor | None], ys: Sequence[Tensor], x: Tensor, *_: Any, axis: int = 0, **__: Any
) -> Tensor:
    return x.op.Concat(*(full(y, 0) if dy is None else dy for dy, y in zip(dys, ys, strict=True)), axis=axis)


@axes_of("Split")
def split_axes(node: Node, x: Value, *_: Any, axis: int = 0, **__: Any) -> Iterable[Axis]:
    return mapped(node, all_but(x, axis), inputs=1)


@gradient("Tile")
def tile_gradient(dy: Tensor, y: Tensor, x: Tensor, repeats: Tensor) -> Tensor:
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
def depth_to_space_gradient(dy: Tensor, y: Tensor, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    blocks = dy.reshape(*y.shape[:2], x.shape[2], blocksize, x.shape[3], blocksize)
    return blocks.transpose(_DEPTH_ORDERS[mode]).reshape(x.shape)


@decomposition("SpaceToDepth")
def space_to_depth(y: Tensor, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    return depth_to_space_gradient(x, x, y, blocksize=blocksize, mode=mode)


# From [batch, channel, row, row in block, column, column in block].
_DEPTH_ORDERS = {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}


@gradient("Trilu")
def triangle_gradient(dy: Tensor, y: Tensor, x: Tensor, diagonal: Tensor | None = None, *, upper: int = 1) -> Tensor:
    return y.op.Trilu(dy, diagonal, upper=upper)


@gradient("ReverseSequence")
def reverse_sequence_gradient(dy: Tensor, y: Tensor, x: Tensor, lengths: Tensor, **axes: int) -> Tensor:
    return y.op.ReverseSequence(dy, lengths, **axes)


gradient("EyeLike")(flat)
