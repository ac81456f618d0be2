"""TensorFlow's element types and shapes."""

from typing import Any

import ml_dtypes
import numpy as np

# By TensorFlow's number: the NumPy type, and the field of a constant that lists values of that type.
DTYPES: dict[int, tuple[Any, str]] = {
    1: (np.float32, "floats"),
    2: (np.float64, "doubles"),
    3: (np.int32, "int32s"),
    4: (np.uint8, "int32s"),
    5: (np.int16, "int32s"),
    6: (np.int8, "int32s"),
    7: (object, "strings"),
    8: (np.complex64, "complex64s"),
    9: (np.int64, "int64s"),
    10: (np.bool_, "bools"),
    14: (ml_dtypes.bfloat16, "halves"),
    17: (np.uint16, "int32s"),
    18: (np.complex128, "complex128s"),
    19: (np.float16, "halves"),
    22: (np.uint32, "uint32s"),
    23: (np.uint64, "uint64s"),
    24: (ml_dtypes.float8_e5m2, "float8s"),
    25: (ml_dtypes.float8_e4m3fn, "float8s"),
}
FLOATS = frozenset({1, 2, 14, 19, 24, 25})


def dtype_of(tensor: Any) -> np.dtype:
    if tensor.dtype not in DTYPES:
        raise ValueError(f"has TensorFlow's type {tensor.dtype}, which is not supported")
    return np.dtype(DTYPES[tensor.dtype][0])


def shape_of(tensor: Any) -> tuple[int, ...]:
    return tuple(axis.size for axis in tensor.shape.axes)
