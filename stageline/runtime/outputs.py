"""Collecting a run's outputs, each in the mode that was asked for."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from stageline.compiler.plan import GRADIENT
from stageline.compiler.reading.source import Source
from stageline.ir.dtypes import HALVES, INT64, widened
from stageline.ir.errors import Error, as_names, unknown
from stageline.ir.graph import Value
from stageline.ir.limits import check_memory
from stageline.runtime.world import World

Mode = str | int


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


def presented(source: Source, name: str, array: np.ndarray) -> np.ndarray:
    """An output in its declared type, and likewise each array in one of boxes."""
    declared = source.declared_types.get(tensor_of(name, source), array.dtype)
    if array.dtype.hasobject and declared in HALVES:
        for index in np.ndindex(array.shape):
            array[index] = array[index].astype(declared)
    return array.astype(declared, copy=False) if widened(declared) == array.dtype else array


class Outputs:
    def __init__(self, modes: Mapping[str, Mode], values: Mapping[str, Value], count: int, replicas: int = 1) -> None:
        self._modes, self._count = modes, count
        self.arrays: dict[str, np.ndarray] = {}  # a sum has a row for each replica, until `results`
        for name, mode in modes.items():
            value = values[name]
            if mode == "sum" and value.dtype.hasobject:
                raise Error(f"{name!r} cannot be summed: it holds strings, or the data decides its shape.")
            rows = replicas if mode == "sum" else 1 if isinstance(mode, str) else count // mode
            dtype = INT64 if mode == "sum" and value.dtype.kind in "biu" and value.dtype.itemsize < 8 else value.dtype
            check_memory(f"{rows:,} results for {name!r}", rows * value.size * dtype.itemsize, "Fetch only the last.")
            self.arrays[name] = np.zeros((rows, *value.shape), dtype)

    def deliver(self, name: str, micro: int, replica: int, array: np.ndarray) -> None:
        mode, rows = self._modes[name], self.arrays[name]
        if mode == "sum":
            with np.errstate(all="ignore"):
                rows[replica, ...] += array
        elif (micro + 1) % (period := self._count if isinstance(mode, str) else mode) == 0:
            rows[micro // period, ...] = array

    def exchange(self, world: World, rank_of: Callable[[str, int], int], replica_of: Callable[[int], int]) -> None:
        """Every rank gets the rows that others made. `rank_of` takes an output and a replica."""
        for name, rows in self.arrays.items():
            mode = self._modes[name]
            period = self._count if isinstance(mode, str) else mode
            replicas = [row if mode == "sum" else replica_of((row + 1) * period - 1) for row in range(len(rows))]
            ranks = np.array([rank_of(name, replica) for replica in replicas])
            for rank in np.unique(ranks).tolist():
                world.broadcast(part := rows[ranks == rank], rank)
                rows[ranks == rank] = part

    def results(self) -> dict[str, np.ndarray]:
        return {name: _whole(self._modes[name], rows) for name, rows in self.arrays.items()}


def _whole(mode: Mode, rows: np.ndarray) -> np.ndarray:
    if mode == "sum" and len(rows) > 1:
        with np.errstate(all="ignore"):
            rows = rows.sum(0, rows.dtype, keepdims=True)
    return rows[0, ...] if isinstance(mode, str) else rows
