"""What the runtime needs from a backend."""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from stageline.compiler.lowering.memory import ALIGNMENT
from stageline.compiler.plan import Lowering, Program
from stageline.ir.errors import Error
from stageline.ir.graph import Node, Shape, Value
from stageline.ir.limits import OutOfRoom
from stageline.ir.operators import PUT, TAKE
from stageline.ir.printing import format_bytes
from stageline.ir.sizes import FIXED, Sizes

# An array in a device's memory. It is NumPy's, or else a backend's own that is indexed, reshaped, viewed, copied,
# joined and added up in the same way, and that `np.asarray` brings to the host.
Array = Any


@dataclass
class Storage:
    """Calling it gives the dense array that holds a value which is no view.

    The array's address does not change. Its shape follows `sizes`, which the worker sets before each run of a program.
    """

    find: Callable[[Value], Array]
    sizes: Sizes = FIXED

    def __call__(self, value: Value) -> Array:
        return self.find(value)


class Backend:
    """One device's way of running programs, on `threads` cores. `index` counts the job's devices; the host has none."""

    name: ClassVar[str]
    lowering: ClassVar[Lowering]
    carrier: ClassVar[str | None] = None  # what takes its arrays to other ranks, if MPI itself does not
    shares_host_memory: ClassVar[bool] = True

    def __init__(self, opset: int, threads: int, index: int | None = None) -> None:
        self.opset, self.threads = opset, threads

    def zeros(self, shape: Shape, dtype: np.dtype) -> Array:
        return aligned(shape, dtype)

    def load(self, programs: Sequence[Program]) -> None:
        """Does the slow part of `bind` ahead of time."""

    def bind(self, program: Program, storage: Storage) -> Callable[[], None]:
        """The function that runs `program` on these arrays."""
        raise NotImplementedError

    def viewed(self, program: Program, storage: Storage, value: Value) -> Array:
        return viewed(program, storage, value)

    def feed(self, value: Value, array: Array, content: Any) -> None:
        array[...] = content

    def fetch(self, array: Array, deliver: Callable[[np.ndarray], None]) -> None:
        """Lends what the array holds now to `deliver`, by the end of the replay."""
        deliver(array)

    def replay(self, instructions: Callable[[], None]) -> None:
        """Calls the function. When this returns, the device has done all that it was asked to."""
        instructions()

    def wait(self) -> None:
        """Until the device has caught up."""

    def cancel(self, on: bool) -> None:
        """From any thread. While it is on, a kernel that might never end fails instead."""

    @staticmethod
    def running() -> AbstractContextManager[None]:
        """Surrounds each run, for settings that belong to the whole process."""
        return nullcontext()

    def close(self) -> None:
        """Ends any threads."""


@functools.singledispatch
def handed_over(array: Array) -> Array:
    """The array as another worker may read it: once this one's device has written it."""
    return array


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
        raise out_of_memory(size) from None
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def out_of_memory(size: int) -> Error:
    return OutOfRoom(f"Cannot allocate {format_bytes(size)}. Try a smaller micro-batch, or recompute=True.")


def entries(node: Node) -> int:
    """Of the table that a Take, a Put or a Store indexes."""
    return node.output.shape[1] if node.op == PUT else node.operands[0].shape[node.op == TAKE]


def out_of_range(node: Node, index: int, sizes: Sizes = FIXED) -> Error:
    count = sizes(entries(node))
    return Error(f"{node.name} (stage {node.stage}): the index {index} is out of range for {count} entries.")


def viewed(program: Program, storage: Storage, value: Value) -> np.ndarray:
    """A value's elements, wherever they are."""
    view = program.view(value).at(storage.sizes)
    base = storage(view.base)
    if value.dtype.hasobject:
        return base
    if 0 in view.shape:
        return np.empty(view.shape, value.dtype)
    strides = [stride * base.itemsize for stride in view.strides]
    # NumPy checks that the strides stay inside the buffer.
    return np.ndarray(view.shape, base.dtype, base.reshape(-1).view(np.uint8), view.offset * base.itemsize, strides)
