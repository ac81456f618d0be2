"""A kernel as the C side sees it: a function, and a list of 64-bit arguments."""

import ctypes
import struct
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stageline.backends.base import Storage
from stageline.compiler.views import View
from stageline.ir.dtypes import HALF_FLOATS
from stageline.ir.sizes import Size, Sizes, computed

C_TYPES = {
    np.dtype(np.bool_): "uint8_t",
    np.dtype(np.float32): "float",
    np.dtype(np.float64): "double",
    **dict.fromkeys(HALF_FLOATS, "uint16_t"),  # they are only ever cast
    **{np.dtype(f"{sign}int{bits}"): f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}


@dataclass(frozen=True)
class Call:
    source: str
    function: str
    arguments: list[int | float | View]  # a view stands for the address of its first element. An int may be open.
    threads: int
    workspace_bytes: int = 0  # for each thread


class Table:
    """Calls as c/team.c walks them: each one's function, arguments' address and threads, and then all arguments."""

    def __init__(self, calls: Sequence[Call], functions: Sequence[Any], storage: Storage) -> None:
        self._arrays: list[np.ndarray] = []  # to keep them alive
        self._words = np.empty(sum(3 + len(call.arguments) for call in calls), np.int64)
        self.address = self._words.ctypes.data
        heads: list[Any] = []
        arguments: list[Any] = []
        for call, function in zip(calls, functions, strict=True):
            first = self.address + 8 * (3 * len(calls) + len(arguments))
            heads += [ctypes.cast(function, ctypes.c_void_p).value, first, call.threads]
            arguments += [self._word(argument, storage) for argument in call.arguments]
        words = heads + arguments
        self._words[:] = [0 if isinstance(word, Size) else word for word in words]

        # Many words have one formula, which need be worked out only once.
        self._places = np.flatnonzero([isinstance(word, Size) for word in words])
        numbers: dict[Size, int] = {}
        self._choices = np.array([numbers.setdefault(words[place], len(numbers)) for place in self._places], int)
        self._formulas = tuple(numbers)
        self._earlier: weakref.WeakKeyDictionary[Sizes, np.ndarray] = weakref.WeakKeyDictionary()
        self.resize(storage.sizes)

    def _word(self, argument: int | float | View, storage: Storage) -> int:
        if isinstance(argument, View):
            self._arrays.append(array := storage(argument.base))
            assert argument.at(storage.sizes).is_inside(array.size), f"a view of {argument.base} reaches outside it"
            return array.ctypes.data + argument.offset * array.itemsize
        return struct.unpack("q", struct.pack("d", argument))[0] if isinstance(argument, float) else argument

    def resize(self, sizes: Sizes) -> None:
        if (numbers := self._earlier.get(sizes)) is None:
            numbers = self._earlier[sizes] = np.array(sizes.shape(self._formulas), np.int64)
        self._words[self._places] = numbers[self._choices]
        self.sizes = sizes


def threads_for(work: int, available: int) -> int:
    """How many threads are worth waking for this many multiply-adds: each should get some microseconds of it."""
    return 1 if available == 1 else computed(_threads, work, available)


def _threads(work: int, available: int) -> int:
    return max(1, min(available, work // 200_000))
