"""Random bits that any backend and any layout can draw again, and dropout by them."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from stageline.ir.dtypes import INT64, UINT32
from stageline.ir.graph import Node, Shape, Value
from stageline.ir.operators import DROP, RANDOM_BITS
from stageline.ir.parts import BROADCAST
from stageline.ops.axes import Axis, all_but, mapped
from stageline.ops.elementwise import flat
from stageline.ops.tables import OPERATIONS, Types, axes_of, definition, gradient, signature
from stageline.ops.tensor import Tensor


@signature(RANDOM_BITS)
def random_bits_signature(key: Value, numbers: Value | None = None, *, shape: Shape, stream: int) -> Types:
    """A hash of (key, stream, element number): the same bits on any backend, layout or second evaluation.

    A shard is given its elements' `numbers` in the whole tensor.
    """
    return [(UINT32, shape)]


def scramble(bits: Tensor, salt: Tensor) -> Tensor:
    """Two rounds of xor-shift and multiply. `scramble` in the native backend's prelude.h is the same hash."""
    bits = (bits ^ bits.op.BitShift(bits, 16, direction="RIGHT")) * 0x21F0AAAD ^ salt
    bits = (bits ^ bits.op.BitShift(bits, 15, direction="RIGHT")) * 0x735A2D97
    return bits ^ bits.op.BitShift(bits, 15, direction="RIGHT")


@definition(RANDOM_BITS)
def random_bits(key: Tensor, numbers: Tensor | None = None, *, shape: tuple[int, ...], stream: int) -> Tensor:
    start, salt = scramble(key[0] + stream, key[1]), scramble(key[1] + stream, key[0])
    if numbers is None:
        ends = (key.builder.constant(end, INT64) for end in (0, math.prod(shape), 1))
        numbers = key.op.Range(*ends).astype(UINT32).reshape(shape)
    return scramble(numbers + start, salt)


OPERATIONS[RANDOM_BITS] = 14


def drop_threshold(ratio: float) -> int:
    """An element is kept if its random bits are at least this."""
    return min(round(ratio * 2**32), 2**32 - 1)


def kept(key: Tensor, shape: tuple[int, ...], ratio: float, stream: int, numbers: Tensor | None = None) -> Tensor:
    return key.builder.call(RANDOM_BITS, key, numbers, shape=shape, stream=stream) >= drop_threshold(ratio)


@signature(DROP)
def drop_signature(x: Value, key: Value, numbers: Value | None = None, *, ratio: float, stream: int) -> Types:
    """Dropout by `RandomBits`."""
    return [(x.dtype, x.shape)]


@definition(DROP)
def drop(x: Tensor, key: Tensor, numbers: Tensor | None = None, *, ratio: float, stream: int) -> Tensor:
    return x.op.Where(kept(key, x.shape, ratio, stream, numbers), x * (1 / (1 - ratio)), 0)


@gradient(DROP)
def drop_gradient(dy: Tensor, y: Tensor, x: Tensor, *drawn: Tensor, **attrs: Any) -> Tensor:
    return y.builder.call(DROP, dy, *drawn, **attrs)


@axes_of(DROP, RANDOM_BITS)
def random_axes(node: Node, *_: Any, **__: Any) -> Iterator[Axis]:
    key = int(node.op == DROP)
    for dim, size in enumerate(node.output.shape):
        yield Axis(size, [BROADCAST if position == key else dim for position in range(len(node.inputs))], [dim])


@axes_of("Dropout")
def dropout_axes(node: Node, x: Value, *_: Any, **__: Any) -> Iterable[Axis]:
    return mapped(node, all_but(x), inputs=1)


gradient("Bernoulli", "RandomNormalLike", "RandomUniformLike")(flat)
