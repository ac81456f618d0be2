"""A tensor in a device's memory, with as much of NumPy's interface as the runtime uses.

On the CPU too the runtime sees only this class, so a test there takes the path that a GPU does.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from stageline.backends.base import handed_over
from stageline.ir.graph import Shape

_TYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")


def has_arithmetic(dtype: np.dtype) -> bool:
    return dtype.name in _TYPES


def torch_type(dtype: np.dtype) -> torch.dtype:
    """A type that PyTorch cannot compute in is held as the signed integers with its bits."""
    return getattr(torch, dtype.name if has_arithmetic(dtype) else _bits(dtype))


def _bits(dtype: np.dtype) -> str:
    return f"int{8 * dtype.itemsize}" if dtype.itemsize <= 8 else "complex128"


def host_tensor(content: Any, dtype: np.dtype) -> torch.Tensor:
    """It shares the array's memory where it can."""
    array = np.require(content, dtype, ["C", "A", "W"])
    return torch.from_numpy(array.reshape(-1).view(_bits(dtype))).view(torch_type(dtype)).reshape(array.shape)


def host_array(tensor: torch.Tensor, dtype: np.dtype) -> np.ndarray:
    flat = tensor.cpu().contiguous().reshape(-1).view(getattr(torch, _bits(dtype)))
    return flat.numpy().view(dtype).reshape(tensor.shape)


def stream_of(tensor: torch.Tensor) -> Any:
    """That on which this thread's work on the tensor waits its turn, if any."""
    return torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None


@functools.cache
def _bridge(source: torch.device, reader: Any) -> Any:
    """The stream of one GPU on which a stream of another has its copies made."""
    return torch.cuda.Stream(source)


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """A copy to or from the host's memory is done when it returns. Others are only queued on the thread's stream."""

    tensor: torch.Tensor
    dtype: np.dtype
    written: Any = None  # an event of the stream that handed it over

    @property
    def shape(self) -> Shape:
        return tuple(self.tensor.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __getitem__(self, index: Any) -> DeviceArray:
        return replace(self, tensor=self.tensor[index])

    def __setitem__(self, index: Any, content: Any) -> None:
        target = self.tensor[index]
        if not isinstance(content, DeviceArray):
            target.copy_(host_tensor(content, self.dtype))
            return
        ours, theirs = stream_of(target), stream_of(content.tensor)
        if ours and theirs and ours.device != theirs.device:
            # PyTorch copies on the source's current stream, in step with ours. The default one would queue all copies.
            with torch.cuda.stream(bridge := _bridge(theirs.device, ours)):
                target.copy_(content.taken(bridge))
        else:
            target.copy_(content.taken(ours))

    def taken(self, stream: Any) -> torch.Tensor:
        """The tensor, for work on another stream, or with none on the host."""
        if self.written and stream:
            stream.wait_event(self.written)
            self.tensor.record_stream(stream)  # or its memory might be given out again before that stream has read it
        elif self.written:
            self.written.synchronize()
        return self.tensor

    def reshape(self, shape: int | Sequence[int]) -> DeviceArray:
        return replace(self, tensor=self.tensor.reshape(shape))

    def view(self, dtype: np.dtype) -> DeviceArray:
        return replace(self, tensor=self.tensor.view(torch_type(dtype)), dtype=dtype)

    def copy(self) -> DeviceArray:
        return DeviceArray(self.tensor.clone(memory_format=torch.contiguous_format), self.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(host_array(self.taken(None), self.dtype), dtype, copy=copy or None)

    def __array_ufunc__(self, function: Any, method: str, *terms: DeviceArray, out: Sequence[DeviceArray]) -> Any:
        if (function, method) != (np.add, "__call__"):
            return NotImplemented
        torch.add(terms[0].tensor, terms[1].tensor, out=out[0].tensor)
        return out[0]

    def __array_function__(self, function: Any, types: Any, arguments: Sequence[Any], keywords: Any) -> Any:
        if function is np.empty_like:
            return DeviceArray(self.tensor.new_empty(self.shape), self.dtype)
        if function is np.concatenate:
            return DeviceArray(torch.cat([part.tensor for part in arguments[0]]), self.dtype)
        return NotImplemented


@handed_over.register
def _(array: DeviceArray) -> DeviceArray:
    stream = stream_of(array.tensor)
    return replace(array, written=stream.record_event()) if stream else array
