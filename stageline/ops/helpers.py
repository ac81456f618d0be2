"""Small formulas that several families of operators share."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from stageline.ir.dtypes import INT64
from stageline.ir.graph import Node
from stageline.ir.sizes import Size, is_unbounded, room
from stageline.ops.tables import Unsupported
from stageline.ops.tensor import Tensor, as_shape


def known(x: Tensor) -> list[Any]:
    """The numbers in a tensor that a rule needs while compiling."""
    if x.value.const is None:
        raise Unsupported(f"{x.name!r} is not a constant")
    return x.value.const.reshape(-1).tolist()


def numbers(x: Tensor) -> list[int]:
    assert x.value.const is not None
    return x.value.const.reshape(-1).tolist()


def made_by(x: Tensor, op: str) -> Node | None:
    producer = x.value.producer
    return producer if producer and producer.op == op and not producer.is_dynamic else None


def expand(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x.op.Expand(x, as_shape(shape))


def full(like: Tensor, content: Any) -> Tensor:
    return expand(like.builder.constant(content, like.dtype), like.shape)


def counting(beside: Tensor, count: Any, dtype: np.dtype = INT64) -> Tensor:
    """0, 1, 2 and so on. An open count takes the start of a constant that is long enough for any."""
    if is_unbounded(count):
        return beside.op.Range(*(beside.builder.constant(x, INT64) for x in (0, count, 1))).astype(dtype)
    numbers = beside.builder.constant(_numbers(room(count), dtype))
    return numbers[:count] if isinstance(count, Size) else numbers


@functools.lru_cache(16)
def _numbers(count: int, dtype: np.dtype) -> np.ndarray:
    """One array for all who ask, so that what each layer computes from it is seen to be the same."""
    numbers = np.arange(count, dtype=dtype)
    numbers.flags.writeable = False
    return numbers


def nonzero(x: Tensor) -> Tensor:
    return x.op.Where(x == 0, 1, x)


def mean_from(x: Tensor, axis: int) -> Tensor:
    """The mean over `axis` and every axis after it."""
    return x.sum(range(axis % x.ndim, x.ndim), keepdims=True) / math.prod(x.shape[axis:])


def per_channel(factor: Tensor, x: Tensor) -> Tensor:
    """A vector, shaped to broadcast along axis 1 of x."""
    return factor.astype(x.dtype).reshape(-1, *[1] * (x.ndim - 2))
