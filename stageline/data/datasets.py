"""What a data set is: an endless stream of rows, any of which can be had by its number.

So a run resumes from one number, and a rank reads only its own rows.
"""

import functools
import hashlib
from collections.abc import Mapping
from typing import Protocol

import numpy as np

Arrays = Mapping[str, np.ndarray]


class Dataset(Protocol):
    @property
    def rows_per_epoch(self) -> int: ...

    @property
    def fingerprint(self) -> str:
        """Equal for two data sets only if they give the same rows."""

    def rows(self, start: int, count: int) -> Arrays:
        """Rows `start` to `start + count`, by the name of the input that they feed. They run on into later epochs."""


def is_dataset(given: object) -> bool:
    return callable(getattr(given, "rows", None)) and hasattr(given, "rows_per_epoch")


class ArrayRows:
    """Arrays whose first axis counts examples. One with no axes is the same for all. Each epoch has its own order."""

    def __init__(self, arrays: Arrays, seed: int = 0, shuffle: bool = True) -> None:
        self.arrays, self._seed, self._shuffle = arrays, seed, shuffle
        self.rows_per_epoch = next(len(array) for array in arrays.values() if array.ndim)
        self._order = functools.lru_cache(2)(functools.partial(_permutation, seed, self.rows_per_epoch))

    @property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr((self._seed, self._shuffle)).encode())
        for array in self.arrays.values():
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()[:32]

    def rows(self, start: int, count: int) -> Arrays:
        first_epoch, start = divmod(start, self.rows_per_epoch)
        laps, places = np.divmod(np.arange(start, start + count), self.rows_per_epoch)
        for lap in np.unique(laps).tolist() if self._shuffle else ():
            places[laps == lap] = self._order(first_epoch + lap)[places[laps == lap]]
        return rows_of(self.arrays, places)


def rows_of(arrays: Arrays, rows: np.ndarray) -> dict[str, np.ndarray]:
    return {name: array[rows] if array.ndim else array for name, array in arrays.items()}


def _permutation(seed: int, count: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)
