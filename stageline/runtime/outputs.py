"""Collecting a run's outputs, each in the mode that was asked for."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from stageline.compiler.plan import GRADIENT
from stageline.frontend.source import Source
from stageline.ir.dtypes import HALF_FLOATS, INT64, widened
from stageline.ir.errors import Error, as_names, unknown
from stageline.ir.graph import Value
from stageline.ir.limits import check_memory
from stageline.ir.sizes import FIXED, Sizes, is_open
from stageline.runtime.distributed.world import World
from stageline.runtime.feeds import Resident, micro_batch

Mode = str | int
RESIDENT = "resident"  # the mode of an output that stays on its device, as a `Resident` for each micro-batch


def read_modes(outputs: Any, source: Source, count: int, training: bool) -> dict[str, Mode]:
    """The `outputs` argument as a dict of name to "final", "sum" or a period."""
    names = as_names("outputs", source.outputs if outputs is None else outputs)
    modes = dict(outputs) if isinstance(outputs, Mapping) else dict.fromkeys(names, "all")
    if not modes and not training:
        raise Error("An inference session needs at least one output.")
    for name, mode in modes.items():
        tensor = tensor_of(name, source)
        if tensor not in source.names:
            raise unknown("tensor", tensor, source.names)
        if tensor != name and not training:
            raise Error(f"Fetching the gradient of {tensor!r} needs a loss and an optimizer.")
        periodic = isinstance(mode, numbers.Integral) and not isinstance(mode, bool) and 1 <= int(mode) <= count
        if not periodic and mode not in ("all", "final", "sum"):
            raise Error(
                f"The mode of {name!r} must be 'all', 'final', 'sum' or a period from 1 to {count}, not {mode!r}."
            )
    return {name: 1 if mode == "all" else mode for name, mode in modes.items()}


def tensor_of(output: str, source: Source) -> str:
    """The model's tensor that an output is, or is the gradient of."""
    return output if output in source.names else output.removeprefix(GRADIENT)


def presented(source: Source, name: str, array: Any) -> Any:
    """An output in its declared type, and likewise each array in a list, or in an array of objects."""
    if isinstance(array, list):
        return [presented(source, name, each) for each in array]
    declared = source.declared_types.get(tensor_of(name, source), array.dtype)
    if array.dtype.hasobject and declared in HALF_FLOATS:
        for index in np.ndindex(array.shape):
            array[index] = array[index].astype(declared)
    return array.astype(declared, copy=False) if widened(declared) == array.dtype else array


class Outputs:
    """`sizes` are those of each micro-batch, if the plan has open axes."""

    def __init__(
        self,
        modes: Mapping[str, Mode],
        values: Mapping[str, Value],
        count: int,
        replicas: int = 1,
        sizes: Sequence[Sizes] = (),
    ) -> None:
        self._modes, self._count = modes, count
        # A sum has a row for each replica, until `results`. Rows that differ in shape are a list.
        self.arrays: dict[str, Any] = {}
        self.resident = {name: [Resident() for _ in range(count)] for name, mode in modes.items() if mode == RESIDENT}
        for name, mode in modes.items():
            if mode == RESIDENT:
                continue
            value = values[name]
            if mode == "sum" and value.dtype.hasobject:
                raise Error(f"{name!r} cannot be summed: it holds strings, or the data decides its shape.")
            rows = replicas if mode == "sum" else 1 if isinstance(mode, str) else count // mode
            dtype = INT64 if mode == "sum" and value.dtype.kind in "biu" and value.dtype.itemsize < 8 else value.dtype
            period = 1 if mode == "sum" else count if isinstance(mode, str) else mode
            kept = sizes[period - 1 :: period] if is_open(value.shape) else [FIXED]
            shapes = [each.shape(value.shape) for each in kept]
            size = rows * max(map(math.prod, shapes)) * dtype.itemsize
            check_memory(f"{rows:,} results for {name!r}", size, "Fetch only the last.")
            if len(set(shapes)) == 1:
                self.arrays[name] = np.zeros((rows, *shapes[0]), dtype)
            elif mode == "sum":
                raise Error(f"{name!r} cannot be summed over micro-batches in which its shape differs.")
            else:
                self.arrays[name] = [np.zeros(shape, dtype) for shape in shapes]

    def deliver(self, name: str, micro: int, replica: int, array: np.ndarray) -> None:
        mode, rows = self._modes[name], self.arrays[name]
        if mode == "sum":
            with np.errstate(all="ignore"):
                rows[replica, ...] += array
        elif (micro + 1) % (period := self._count if isinstance(mode, str) else mode) == 0:
            micro_batch(rows, micro // period)[...] = array

    def exchange(self, world: World, rank_of: Callable[[str, int], int], replica_of: Callable[[int], int]) -> None:
        """Every rank gets the rows that others made. `rank_of` takes an output and a replica."""
        for name, rows in self.arrays.items():
            mode = self._modes[name]
            period = self._count if isinstance(mode, str) else mode
            replicas = [row if mode == "sum" else replica_of((row + 1) * period - 1) for row in range(len(rows))]
            ranks = np.array([rank_of(name, replica) for replica in replicas])
            if isinstance(rows, list):
                for row, rank in zip(rows, ranks.tolist(), strict=True):
                    world.broadcast(row, rank)
                continue
            for rank in np.unique(ranks).tolist():
                world.broadcast(part := rows[ranks == rank], rank)
                rows[ranks == rank] = part

    def results(self) -> dict[str, Any]:
        return {name: _whole(self._modes[name], rows) for name, rows in self.arrays.items()} | self.resident


def _whole(mode: Mode, rows: np.ndarray) -> np.ndarray:
    if mode == "sum" and len(rows) > 1:
        with np.errstate(all="ignore"):
            rows = rows.sum(0, rows.dtype, keepdims=True)
    return rows[0, ...] if isinstance(mode, str) else rows
