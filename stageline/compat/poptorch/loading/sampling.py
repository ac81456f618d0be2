"""Which of a data set's items make up each batch."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import data

from stageline.compat.poptorch.errors import UsageError
from stageline.compat.poptorch.options import Options


class Combined(data.Sampler[list[int]]):
    """So many of a sampler's micro-batches at a time."""

    def __init__(self, sampler: Any, count: int, drop_last: bool) -> None:
        self._groups = data.BatchSampler(sampler, count, drop_last)

    def __iter__(self) -> Iterator[list[int]]:
        groups: Iterator[Any] = iter(self._groups)
        return (list(itertools.chain(*group)) for group in groups)

    def __len__(self) -> int:
        return len(self._groups)


class Share(data.Sampler[int]):
    """One process's part of each epoch. All processes shuffle alike, by the options' seed."""

    def __init__(self, count: int, options: Options, shuffle: bool, unit: int) -> None:
        """With a `unit`, every process gets the same multiple of it. With 0, no item is left out."""
        if shuffle and options.random_seed is None:
            raise UsageError("When using auto_distributed_partitioning you must set poptorch.Options.randomSeed().")
        self._number, self._processes = options.Distributed.processId, options.Distributed.numProcesses
        self._count, self._used = count, count - count % (self._processes * unit or 1)
        self._random = torch.Generator().manual_seed(options.random_seed) if shuffle else None

    def __iter__(self) -> Iterator[int]:
        order = torch.randperm(self._count, generator=self._random) if self._random else torch.arange(self._count)
        return iter(order[: self._used].tensor_split(self._processes)[self._number].tolist())

    def __len__(self) -> int:
        return len(range(self._number, self._used, self._processes))
