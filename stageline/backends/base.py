"""What the runtime needs from a backend."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import ClassVar

import numpy as np

from stageline.compiler.memory import ALIGNMENT
from stageline.compiler.plan import Lowering, Program
from stageline.ir.errors import Error
from stageline.ir.graph import Shape, Value
from stageline.ir.printing import format_bytes

# The dense array that holds a value which is no view. Its address does not change.
Storage = Callable[[Value], np.ndarray]


class Backend:
    """One device's way of running programs, on `threads` cores."""

    lowering: ClassVar[Lowering]

    def __init__(self, opset: int, threads: int) -> None:
        self.opset, self.threads = opset, threads

    def load(self, programs: Sequence[Program]) -> None:
        """Does the slow part of `bind` ahead of time."""

    def bind(self, program: Program, storage: Storage) -> Callable[[], None]:
        """The function that runs `program` on these arrays."""
        raise NotImplementedError

    @staticmethod
    def running() -> AbstractContextManager[None]:
        """Surrounds each run, for settings that belong to the whole process."""
        return nullcontext()

    def close(self) -> None:
        """Ends any threads."""


def in_turn(steps: Sequence[Callable[[], None]]) -> Callable[[], None]:
    def run() -> None:
        for step in steps:
            step()

    return steps[0] if len(steps) == 1 else run


def aligned(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Zeros that start on a cache line. The system provides their pages as they are first touched."""
    size = math.prod(shape) * dtype.itemsize
    try:
        raw = np.zeros(size + ALIGNMENT, np.uint8)
    except (MemoryError, ValueError):
        raise Error(f"Cannot allocate {format_bytes(size)}. Try a smaller micro-batch, or recompute=True.") from None
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def viewed(program: Program, storage: Storage, value: Value) -> np.ndarray:
    """A value's elements, wherever they are."""
    view = program.view(value)
    base = storage(view.base)
    if value.dtype.hasobject:
        return base
    if not value.size:
        return np.empty(value.shape, value.dtype)
    strides = [stride * base.itemsize for stride in view.strides]
    # NumPy checks that the strides stay inside the buffer.
    return np.ndarray(view.shape, base.dtype, base.reshape(-1).view(np.uint8), view.offset * base.itemsize, strides)
