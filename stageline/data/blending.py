"""Several data sets as one."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from stageline.data.datasets import Arrays, Dataset
from stageline.data.packing import IGNORED
from stageline.ir.errors import Error

_PERIOD = 1 << 16  # rows, after which the order of the sources repeats


class Blend:
    """Each source gives its share of any stretch of rows, and goes through its own epochs as fast as that takes.

    An epoch has as many rows as the sources' together. With no `weights`, it has each of their rows once.
    """

    def __init__(self, sources: Sequence[Dataset], weights: Sequence[float] | None = None) -> None:
        self.sources, sizes = sources, np.array([source.rows_per_epoch for source in sources])
        self.rows_per_epoch = int(sizes.sum())
        if weights is None:
            self._counts = sizes
        elif len(weights) != len(sources) or not all(0 < weight < np.inf for weight in weights):
            raise Error(f"Each of the {len(sources)} sources needs a weight above 0, unlike {list(weights)}.")
        else:
            shares = np.divide(weights, max(weights))
            self._counts = np.maximum(np.rint(shares / shares.sum() * _PERIOD), 1).astype(np.int64)
        times = np.concatenate([(np.arange(count) + 0.5) / max(count, 1) for count in self._counts])
        order = np.argsort(times, kind="stable")
        self._owners = np.repeat(np.arange(len(sources)), self._counts)[order]
        self._turns = np.concatenate([np.arange(count) for count in self._counts])[order]
        firsts = [source.rows(0, 1) for source in sources if source.rows_per_epoch]
        self._shapes = {name: max(rows[name].shape[1:] for rows in firsts) for name in firsts[0]} if firsts else {}

    @property
    def fingerprint(self) -> str:
        described = [source.fingerprint for source in self.sources], self._counts.tolist()
        return hashlib.sha256(repr(described).encode()).hexdigest()[:32]

    def rows(self, start: int, count: int) -> Arrays:
        """A source with narrower rows has them filled up, with zeros or with labels that are ignored."""
        laps, places = np.divmod(np.arange(start, start + count), len(self._owners))
        rows = {
            name: np.full((count, *shape), IGNORED if name.endswith("labels") else 0, np.int64)
            for name, shape in self._shapes.items()
        }
        for number, source in enumerate(self.sources):
            if (own := np.flatnonzero(self._owners[places] == number)).size:
                first = int(laps[own[0]] * self._counts[number] + self._turns[places[own[0]]])
                for name, array in source.rows(first, len(own)).items():
                    where: tuple[Any, ...] = (own, *map(slice, array.shape[1:]))
                    rows[name][where] = array
        return rows
