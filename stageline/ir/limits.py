"""How large a model may be. Each limit is far above real use, and docs/limits.md states it."""

import functools
import math
import os
from contextlib import suppress

import onnx

from stageline.ir.dtypes import as_dtype
from stageline.ir.errors import Error
from stageline.ir.graph import Shape
from stageline.ir.machine import control_groups
from stageline.ir.printing import format_bytes
from stageline.ir.sizes import capacity

MOST_NODES = 1_000_000  # with functions and calls inlined, and loops unrolled
DEEPEST_SUBGRAPH = 16
DEEPEST_FUNCTION = 64
MOST_AXES = 32
MOST_ELEMENTS = 2**48  # of one tensor, so that no count of bytes or product of strides overflows
MOST_TRIPS = 4096  # that are unrolled, in all the loops of a model
MOST_UNROLLED = 250_000  # nodes
MOST_STEPS = 16_384  # of one recurrent operator, whose gradient is unrolled
MOST_FOLDED = 2**30  # bytes
MOST_MICRO_BATCHES = 1_000_000  # in one run
MOST_DEVICES = 16_384  # that are planned for; likewise replicas
MOST_WORKERS = 1024  # devices that one process runs, with their replicas and shards


class OutOfRoom(Error):
    """Something would take more memory than there is."""


def too_many_nodes() -> Error:
    return Error(f"With its functions and calls inlined, the model has more than {MOST_NODES:,} nodes.")


def check_shape(owner: object, shape: Shape, held_here: bool) -> None:
    """A broadcast takes no memory, but one with more elements than memory has bytes would take for ever to walk."""
    elements = math.prod(filter(None, map(capacity, shape)))
    if len(shape) > MOST_AXES or elements > MOST_ELEMENTS:
        raise Error(f"A tensor may have {MOST_AXES} axes and 2^48 elements, and {owner} has the shape {list(shape)}.")
    if held_here and elements > machine_memory():
        check_memory(f"At a byte for each element, {owner}, of shape {list(shape)},", elements)


def check_steps(count: int, what: str) -> None:
    """For a rule that makes nodes for each of so many steps."""
    if count > MOST_STEPS:
        raise ValueError(f"it would be unrolled over {count:,} {what}, and {MOST_STEPS:,} is the most.")


@functools.cache
def machine_memory() -> int:
    """In bytes. In a container or a scheduler's job, it is what that is allowed."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in control_groups("memory"):
        for file in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                limits.append(int((folder / file).read_text()))
    return min(limits)


def check_memory(what: str, size: int, advice: str = "") -> None:
    """The system grants memory that it does not have, and kills the process that then uses it."""
    if size > machine_memory():
        needed, present = format_bytes(min(size, 10**30)), format_bytes(machine_memory())
        raise OutOfRoom(f"{what} would take {needed}, beyond this machine's memory of {present}. {advice}".strip())


def declared_bytes(tensor: onnx.TensorProto | onnx.SparseTensorProto) -> int:
    values, dims = tensor if isinstance(tensor, onnx.TensorProto) else tensor.values, list(tensor.dims)
    if len(dims) > MOST_AXES or min(dims, default=0) < 0:
        raise Error(f"The tensor {values.name!r} claims the impossible shape {dims}.")
    size = math.prod(dims) * (as_dtype(values.data_type).itemsize if values.data_type else 0)
    check_memory(f"The tensor {values.name!r}, of shape {dims},", size)
    return size
