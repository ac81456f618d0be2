"""Element types. NumPy's dtypes stand for ONNX's, with ml_dtypes supplying the narrow ones."""

import re
from typing import Any

import ml_dtypes
import numpy as np
import onnx

from stageline.ir.errors import Error

BOOL = np.dtype(np.bool_)
INT32 = np.dtype(np.int32)
INT64 = np.dtype(np.int64)
UINT32 = np.dtype(np.uint32)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)
OBJECT = np.dtype(object)  # of strings, and of opaque values
HALF_FLOATS = (np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16))


def as_dtype(spelling: Any) -> np.dtype:
    """The dtype meant by a name such as "float32", a NumPy type or an ONNX type number."""
    try:
        if isinstance(spelling, int):
            return onnx.helper.tensor_dtype_to_np_dtype(spelling)
        dtype = np.dtype(spelling)
        return as_dtype(onnx_type(dtype))
    except (TypeError, ValueError, KeyError):
        raise Error(f"{spelling!r} is not an ONNX element type. Try 'float32' or 'int64'.") from None


def onnx_type(dtype: np.dtype) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(dtype)


def is_float(dtype: np.dtype) -> bool:
    return dtype in (FLOAT32, FLOAT64, *HALF_FLOATS)


def is_addressable(dtype: np.dtype) -> bool:
    """Whether NumPy and ONNX lay out the type alike. ONNX packs types below 8 bits."""
    return not re.match(r"(u?int|float)[246](_|$)", dtype.name)


def widened(dtype: np.dtype) -> np.dtype:
    """The type that a CPU computes `dtype` in."""
    return FLOAT32 if dtype in HALF_FLOATS else dtype


def as_numpy(content: Any) -> np.ndarray:
    """Numbers, lists, or any library's array. Raises ValueError for what is none of these."""
    if np.ma.is_masked(content):
        raise ValueError("some of its elements are masked. Fill them in first")
    try:
        if hasattr(content, "resolve_neg"):  # PyTorch's, which has types that NumPy lacks. Float32 holds them all.
            narrow = content.is_floating_point() and content.element_size() < 4
            name = str(content.dtype).removeprefix("torch.")
            return content.float().numpy(force=True).astype(name) if narrow else content.numpy(force=True)
        return np.asarray(content)
    except (TypeError, RuntimeError) as error:
        raise ValueError(error) from None


def convert(array: np.ndarray, dtype: np.dtype) -> np.ndarray | None:
    """`array` as `dtype`, or None where that would lose more than a float's last digits."""
    if array.dtype == dtype:
        return array
    if dtype.kind == "O":
        return array.astype(object) if array.dtype.kind in "US" else None
    if array.dtype.kind in "OUSMm" or array.dtype.type is np.void or (array.dtype.kind == "c" and dtype.kind != "c"):
        return None
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        if dtype.kind in "biu":
            return converted if np.array_equal(converted, array) else None
        return converted if np.array_equal(np.isinf(converted), np.isinf(array)) else None


def short_name(dtype: np.dtype) -> str:
    return dtype.name.replace("float", "f").replace("uint", "u").replace("int", "i").replace("object", "string")
