"""ONNX Runtime's quantised products. As in `microsoft.py`, a form that a rule does not cover runs as it is."""

from typing import Any

import numpy as np

from stageline.ir.operators import MICROSOFT
from stageline.ops.quantised import by_columns, constants, quantised_product, unpacked
from stageline.ops.rules import Rules
from stageline.ops.tensor import Tensor

rule = QUANTISED = Rules()


def _biased(product: Tensor | None, bias: Tensor | None) -> Tensor | None:
    return product if product is None or bias is None else product + bias


@rule(f"{MICROSOFT}.MatMulNBits")
def few_bits(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,  # only allows x to be rounded
    **others: Any,
) -> Tensor | None:
    arrays = constants(codes, scales, zeros)
    plain = groups is None and not any(others.values()) and bits in (2, 4, 8) and codes.dtype == np.uint8
    if not arrays or not plain or min(K, N, block_size) < 1 or block_size % 16:
        return None
    blocks, shifts = -(-K // block_size), np.array(2 ** (bits - 1)) if zeros is None else arrays[2]
    if arrays[0].size != N * blocks * block_size * bits // 8:
        return None
    if shifts.dtype == np.uint8:
        if shifts.size != N * -(-blocks * bits // 8):
            return None
        shifts = unpacked(shifts.reshape(N, -1), bits)[:, :blocks]
    how = {"bits": bits, "columns": K, "transposed": 1}
    return _biased(quantised_product(x, arrays[0].reshape(N, -1), arrays[1], shifts, (1, block_size), **how), bias)


@rule(f"{MICROSOFT}.DynamicQuantizeMatMul")
def dynamic(x: Tensor, codes: Tensor, scales: Tensor, zeros: Any = None, bias: Any = None) -> Tensor | None:
    return _biased(by_columns(x, codes, scales, zeros, rounds=1), bias)


@rule(f"{MICROSOFT}.MatMulIntegerToFloat")
def to_float(
    x: Tensor, codes: Tensor, scale: Tensor, scales: Tensor, zero: Any = None, zeros: Any = None, bias: Any = None
) -> Tensor | None:
    if scale.value.size != 1:
        return None
    return _biased(x.op.MatMulInteger(x, codes, zero, zeros).astype(scales.dtype) * (scale * scales), bias)
