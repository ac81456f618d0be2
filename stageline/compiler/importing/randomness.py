"""ONNX's random operators, drawn from the key that is fed, so that no layout or backend changes their numbers."""

import math
from typing import Any

from stageline.ir.dtypes import FLOAT32, as_dtype
from stageline.ir.errors import Error
from stageline.ir.operators import DROP, RANDOM_BITS
from stageline.ops.random import kept
from stageline.ops.tensor import Tensor, as_shape


def dropout(
    key: Tensor, stream: int, training: bool, x: Any, ratio: Any = None, mode: Any = None
) -> tuple[Tensor, ...] | None:
    """The result and the mask. A mode that is fed is obeyed; one fixed at true counts only in training."""
    b = key.builder
    ratio = b.constant(0.5) if ratio is None else ratio.reshape([])
    fixed = False if mode is None else mode.value.number
    if fixed is not None and not (fixed and training):
        ratio = b.constant(0.0)
    share = ratio.value.number
    if x.value.opaque:
        return (x, b.op.Expand(True, b.op.Shape(x))) if share == 0 else None
    if fixed is None or share is None:
        ratio = b.op.Where(mode.reshape([]), ratio, 0).astype(x.dtype)
        mask = b.call(RANDOM_BITS, key, shape=x.shape, stream=stream).astype(x.dtype) * 2.0**-32 >= ratio
        return b.op.Where(mask, x / (1 - ratio), 0), mask
    if not 0 <= share < 1:
        raise Error(f"The dropout ratio of {x.name} must be at least 0 and below 1, not {share}.")
    if share == 0:
        return x, b.op.Expand(True, as_shape(x.shape))
    return b.call(DROP, x, key, ratio=share, stream=stream), kept(key, x.shape, share, stream)


DRAWN = ("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike", "Bernoulli", "Multinomial")


def draw(key: Tensor, stream: int, op: str, x: Any = None, *, dtype: int | None = None, **attrs: Any) -> Tensor:
    b, shape = key.builder, attrs["shape"] if x is None else x.shape
    shape = (shape[0], attrs.get("sample_size", 1), shape[1]) if op == "Multinomial" else shape
    kind = as_dtype(dtype) if dtype else FLOAT32 if x is None else x.dtype

    def uniform(number: int) -> Tensor:
        """Never 0 or 1."""
        bits = b.call(RANDOM_BITS, key, shape=tuple(shape), stream=number)
        return ((bits & 0xFFFFFE00).astype(FLOAT32) + 256) * 2.0**-32

    if op == "Multinomial":  # the class that is greatest once Gumbel's noise is added
        noisy = x[:, None] - b.op.Log(-b.op.Log(uniform(stream))).astype(x.dtype)
        return b.op.ArgMax(noisy, axis=2, keepdims=0).astype(as_dtype(dtype or "int32"))
    if op == "Bernoulli":  # ONNX's own definition gives 1 with the opposite chance
        return (uniform(stream).astype(x.dtype) < x).astype(kind)
    if op.startswith("RandomUniform"):
        low, high = attrs.get("low", 0.0), attrs.get("high", 1.0)
        return (low + (high - low) * uniform(stream)).astype(kind)
    unit = b.op.Sqrt(-2 * b.op.Log(uniform(stream))) * b.op.Cos(2 * math.pi * uniform(stream ^ 0x80000000))
    return (attrs.get("mean", 0.0) + attrs.get("scale", 1.0) * unit).astype(kind)
