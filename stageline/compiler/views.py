"""Views: Reshape, Transpose, Slice and Expand as strides over another value's bytes."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from stageline.ir.graph import Node, Shape, Value
from stageline.ir.sizes import Sizes
from stageline.ir.slices import slice_ranges


@dataclass(frozen=True)
class View:
    """Element [i, j, ...] is element offset + i * strides[0] + j * strides[1] + ... of `base`."""

    base: Value
    shape: Shape
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def of(value: Value) -> View:
        return View(value, value.shape, dense_strides(value.shape))

    @property
    def is_dense(self) -> bool:
        axes = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return 0 in self.shape or all(size == 1 or stride == dense for size, stride, dense in axes)

    def at(self, sizes: Sizes) -> View:
        """With numbers for all that is open."""
        return View(self.base, sizes.shape(self.shape), sizes.shape(self.strides), sizes(self.offset))

    def is_inside(self, count: int) -> bool:
        """Whether all that it addresses is among the first `count` elements of its base."""
        reach = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        first, last = (self.offset + sum(pick(step, 0) for step in reach) for pick in (min, max))
        return 0 in self.shape or (first >= 0 and last < count)

    def through(self, node: Node) -> View | None:
        """What a view operator makes of this view, or None if no strides can say it."""
        match node.op:
            case "Reshape":
                return self.reshaped(node.output.shape)
            case "Expand":
                return self.broadcast(node.output.shape)
            case "Transpose":
                return self.transposed(node.attrs["perm"])
        shape, strides, offset = list(self.shape), list(self.strides), self.offset
        for axis, taken in slice_ranges(self.shape, node.inputs[1:]).items():
            offset += 0 if taken.count == 0 else taken.start * strides[axis]
            shape[axis], strides[axis] = taken.count, 0 if taken.count in (0, 1) else strides[axis] * taken.step
        assert tuple(shape) == node.output.shape, f"{node} gives {node.output}, and its view {shape}"
        return View(self.base, tuple(shape), tuple(strides), offset)

    def transposed(self, order: Sequence[int]) -> View:
        return replace(self, shape=tuple(self.shape[i] for i in order), strides=tuple(self.strides[i] for i in order))

    def broadcast(self, shape: Shape) -> View:
        own = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return replace(self, shape=shape, strides=(0,) * (len(shape) - len(own)) + tuple(own))

    def reshaped(self, shape: Shape) -> View | None:
        assert math.prod(shape) == math.prod(self.shape)
        if self.is_dense:
            return replace(self, shape=shape, strides=dense_strides(shape))
        sizes, (steps,) = coalesce(self.shape, [self.strides])
        strides: list[int] = []
        left, step = 1, 0
        for size in reversed(shape):  # each new axis must lie within one evenly spaced run
            if left == 1 and size != 1:
                left, step = sizes.pop(), steps.pop()
            if left % size != 0:  # of open sizes: unless it always divides
                return None
            strides.insert(0, step)
            left, step = left // size, step * size
        return replace(self, shape=shape, strides=tuple(strides))


@functools.lru_cache(4096)
def dense_strides(shape: Shape) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def coalesce(shape: Shape, operands: Sequence[Sequence[int]]) -> tuple[list[int], list[list[int]]]:
    """The fewest axes that walk `shape` in the same order, and each operand's strides along them."""
    sizes: list[int] = []
    merged: list[list[int]] = [[] for _ in operands]
    for axis, size in enumerate(shape):
        if size == 1:
            continue
        pairs = list(zip(merged, operands, strict=True))
        if sizes and all(steps[-1] == strides[axis] * size for steps, strides in pairs):
            size *= sizes.pop()
            for steps in merged:
                steps.pop()
        sizes.append(size)
        for steps, strides in pairs:
            steps.append(strides[axis])
    return sizes, merged
