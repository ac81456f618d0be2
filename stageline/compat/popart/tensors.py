"""Types and shapes, as PopART spells them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from stageline.compat.popart.enums import DataType
from stageline.compat.popart.errors import spaced, translating
from stageline.ir.dtypes import as_dtype, onnx_type
from stageline.ir.errors import Error, whole_number


def dtype_of(given: Any) -> np.dtype:
    """From "FLOAT", a `DataType` or a NumPy type."""
    name = given.name if isinstance(given, DataType) else given
    known = isinstance(name, str) and name in onnx.TensorProto.DataType.keys()  # noqa: SIM118
    return as_dtype(onnx.TensorProto.DataType.Value(name) if known else name)


def type_name(dtype: np.dtype) -> str:
    return onnx.TensorProto.DataType.Name(onnx_type(dtype))


@translating
class TensorInfo:
    def __init__(self, *arguments: Any, dataType: Any = None, shape: Sequence[int] | None = None) -> None:
        given = [x for x in (dataType, *arguments, shape) if x is not None]
        if len(given) == 1 and isinstance(given[0], np.ndarray | np.generic):
            given = [given[0].dtype, given[0].shape]
        if len(given) != 2 or np.ndim(given[1]) != 1:
            raise Error(f"TensorInfo takes an array, or a type and a shape, not {given!r}.")
        self.dtype, self._shape = dtype_of(given[0]), [whole_number("Each size", n, least=-1) for n in given[1]]

    def shape(self) -> list[int]:
        return list(self._shape)

    def rank(self) -> int:
        return len(self._shape)

    def nelms(self) -> int:
        return math.prod(self._shape)

    def nbytes(self) -> int:
        return self.nelms() * self.dtype.itemsize

    def dim(self, axis: int) -> int:
        if not 0 <= axis < self.rank():
            raise Error(f"Invalid input dimension {axis}, tensor of rank {self.rank()}")
        return self._shape[axis]

    def dataType(self) -> Any:
        return DataType[self.data_type()]

    def set(self, dataType: Any, shape: Sequence[int] | None = None) -> None:
        vars(self).update(vars(TensorInfo(dataType, self._shape if shape is None else shape)))

    def data_type(self) -> str:
        return type_name(self.dtype)

    def data_type_lcase(self) -> str:
        return self.dtype.name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorInfo) and vars(other) == vars(self)

    def __repr__(self) -> str:
        return f"{self.data_type()} {spaced(self._shape)}"


@translating
class InputShapeInfo:
    def __init__(self) -> None:
        self.infos: dict[str, TensorInfo] = {}

    def add(self, id: str, info: TensorInfo) -> None:
        self.infos[id] = info

    def has(self, id: str) -> bool:
        return id in self.infos

    def get(self, id: str) -> TensorInfo:
        if id not in self.infos:
            raise Error(f"No input shape info for Tensor `{id}' in InputShapeInfo::get")
        return self.infos[id]
