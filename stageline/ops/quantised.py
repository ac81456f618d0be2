"""Products with weights that stay quantised, and rounding that gradients pass straight through."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from stageline.ir.dtypes import FLOAT32, INT32
from stageline.ir.graph import Node, Value
from stageline.ir.operators import INTEGER_PRODUCT, QUANTISED_PRODUCT, ROUND_THROUGH
from stageline.ir.sizes import capacity
from stageline.ops.axes import Axis, all_but, mapped
from stageline.ops.elementwise import elementwise
from stageline.ops.tables import Types, axes_of, definition, gradient, multiply_adds_of, signature
from stageline.ops.tensor import Tensor

BYTES = (np.dtype(np.int8), np.dtype(np.uint8))


@signature(QUANTISED_PRODUCT)
def quantised_signature(x: Value, codes: Value, *_: Value, columns: int, transposed: int, **__: Any) -> Types:
    """x times a constant matrix of so many `columns`, or its transpose. The inputs are x, codes, scales and zeros.

    An element is (code - zero) * scale. A byte has 8 // `bits` codes, the first in its lowest bits.
    Each `block` of rows by columns has a scale, and a zero unless there is only one.
    If it `rounds`, x is first rounded as by DynamicQuantizeLinear. With `any_rows` its range may be that of fewer rows.
    """
    return [(x.dtype, (*x.shape[:-1], codes.shape[0] if transposed else columns))]


def quantised_product(
    x: Tensor, codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray, block: tuple[int, int], **attrs: Any
) -> Tensor | None:
    """The node, or None if the arrays do not fit each other."""
    attrs = {"bits": 8, "columns": codes.shape[-1], "transposed": 0, "rounds": 0, "any_rows": 0} | attrs
    if x.dtype != FLOAT32 or not x.ndim or codes.ndim != 2 or codes.dtype not in BYTES or not codes.size:
        return None
    shape = len(codes), attrs["columns"]
    grid = tuple(-(-size // each) for size, each in zip(shape, block, strict=True))
    if (
        x.shape[-1] != shape[attrs["transposed"]]
        or scales.size != math.prod(grid)
        or zeros.size not in (1, scales.size)
    ):
        return None
    if block[1] > 1 and (zeros == zeros.flat[0]).all():
        zeros = zeros.reshape(-1)[:1].reshape(1, 1)
    else:
        zeros = np.broadcast_to(zeros.reshape(-1), scales.size).reshape(grid)
    floats = (np.ascontiguousarray(each, FLOAT32) for each in (scales.reshape(grid), zeros))
    return x.builder.call(QUANTISED_PRODUCT, x, np.ascontiguousarray(codes), *floats, block=block, **attrs)


def by_columns(x: Tensor, codes: Any, scales: Any, zeros: Any, **attrs: Any) -> Tensor | None:
    """For tensors as MatMulInteger has them, with one scale or one for each column."""
    arrays = constants(codes, scales, zeros)
    if not arrays or codes.ndim != 2:
        return None
    factors = np.broadcast_to(arrays[1], arrays[2].shape) if arrays[1].shape == () else arrays[1]
    block = codes.shape[0], codes.shape[1] if factors.size == 1 else 1
    return quantised_product(x, arrays[0], factors, arrays[2], block, **attrs)


def constants(codes: Tensor, scales: Tensor, zeros: Tensor | None) -> tuple[Any, Any, Any] | None:
    arrays = codes.value.const, scales.value.const, np.zeros(1) if zeros is None else zeros.value.const
    return None if any(x is None or not x.size for x in arrays) else arrays


def unpacked(codes: np.ndarray, bits: int) -> np.ndarray:
    """One code to a byte, along the last axis."""
    if bits == 8:
        return codes
    return (codes[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & 2**bits - 1).reshape(*codes.shape[:-1], -1)


@definition(QUANTISED_PRODUCT)
def dequantising(
    x: Tensor, *stored: Any, bits: int, block: tuple[int, int], columns: int, transposed: int, rounds: int, **_: Any
) -> Tensor:
    codes, scales, zeros = (each.value.const for each in stored)
    if rounds:
        rounded, scale, zero = x.op.DynamicQuantizeLinear(x)
        product = x.op.MatMulInteger(rounded, stored[0], zero, zeros.astype(codes.dtype).reshape(-1))
        return product.astype(FLOAT32) * (scale * scales.reshape(-1))
    places = np.ix_(np.arange(len(codes)) // block[0], np.arange(columns) // block[1])
    matrix = (unpacked(codes, bits)[:, :columns] - np.broadcast_to(zeros, scales.shape)[places]) * scales[places]
    return x @ np.ascontiguousarray(matrix.T if transposed else matrix)


@gradient(QUANTISED_PRODUCT)
def quantised_gradient(dy: Tensor, y: Tensor, x: Tensor, *stored: Tensor, transposed: int, **attrs: Any) -> Tensor:
    attrs.update(transposed=1 - transposed, rounds=0)
    return x.builder.call(QUANTISED_PRODUCT, dy, *stored, **attrs)


@axes_of(QUANTISED_PRODUCT)
def quantised_axes(node: Node, x: Value, *_: Value, **__: Any) -> Iterable[Axis]:
    """Like a batch norm's statistics, the range that x is rounded to is each micro-batch's own."""
    return mapped(node, all_but(x, -1), inputs=1)


@signature(INTEGER_PRODUCT)
def integer_signature(x: Value, w: Value, x_zero: Value, w_zeros: Value) -> Types:
    """MatMulInteger with a matrix, and zeros in int32: one for x, and one for each column."""
    return [(INT32, (*x.shape[:-1], w.shape[1]))]


@multiply_adds_of(QUANTISED_PRODUCT, INTEGER_PRODUCT)
def quantised_multiply_adds(node: Node) -> float:
    return capacity(node.output.size * node.operands[0].shape[-1])


@signature(ROUND_THROUGH)
def round_through_signature(x: Value) -> Types:
    """Round, with the gradient of an identity."""
    return [(x.dtype, x.shape)]


@definition(ROUND_THROUGH)
def round_through(x: Tensor) -> Tensor:
    return x.op.Round(x)


elementwise(ROUND_THROUGH, lambda dy, y, x: dy)


def along(factor: Tensor | None, x: Tensor, axis: int = 1, block_size: int = 0, **_: Any) -> Tensor | None:
    """A scale or a zero of QuantizeLinear or DequantizeLinear, as floats that broadcast. None if it is by blocks."""
    if factor is None or (factor.value.size == 1 and not block_size):
        return x.builder.constant(0, FLOAT32) if factor is None else factor.astype(FLOAT32).reshape([])
    if block_size or not -x.ndim <= axis < x.ndim or factor.shape != (x.shape[axis],):
        return None
    return factor.astype(FLOAT32).reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


def codes_as_floats(x: Tensor, dtype: np.dtype, scale: Tensor, zero: Tensor | None = None, **attrs: Any) -> Any:
    """What QuantizeLinear gives, before it is cast to `dtype`. None for a form that is not covered."""
    factor, shift = along(scale, x, **attrs), along(zero, x, **attrs)
    if factor is None or shift is None or not is_whole(dtype) or {x.dtype, scale.dtype} != {FLOAT32}:
        return None
    limits = np.iinfo(dtype)
    return x.op.Clip(x.builder.call(ROUND_THROUGH, x / factor) + shift, float(limits.min), float(limits.max))


def dequantised(codes: Tensor, scale: Tensor, zero: Tensor | None = None, **attrs: Any) -> Tensor | None:
    factor, shift = along(scale, codes, **attrs), along(zero, codes, **attrs)
    return None if factor is None or shift is None else (codes.astype(FLOAT32) - shift) * factor


def is_whole(dtype: np.dtype) -> bool:
    return dtype.kind in "iu" and dtype.itemsize <= 2
