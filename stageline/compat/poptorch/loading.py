"""Data loaders whose batches are what one call of a wrapped model takes."""

import itertools
from collections.abc import Iterator, Sized
from typing import Any

import torch
from torch.utils import data

from stageline.compat.poptorch.enums import DataLoaderMode
from stageline.compat.poptorch.errors import UsageError
from stageline.compat.poptorch.options import Options, checked, micro_batches
from stageline.ir.errors import whole_number


class _Combined(data.Sampler[list[int]]):
    """So many of a sampler's micro-batches at a time."""

    def __init__(self, sampler: Any, count: int, drop_last: bool) -> None:
        self._groups = data.BatchSampler(sampler, count, drop_last)

    def __iter__(self) -> Iterator[list[int]]:
        groups: Iterator[Any] = iter(self._groups)
        return (list(itertools.chain(*group)) for group in groups)

    def __len__(self) -> int:
        return len(self._groups)


class _Share(data.Sampler[int]):
    """One process's part of each epoch. All processes shuffle alike, by the options' seed."""

    def __init__(self, count: int, options: Options, shuffle: bool, drop_last: bool) -> None:
        if shuffle and options.random_seed is None:
            raise UsageError("When using auto_distributed_partitioning you must set poptorch.Options.randomSeed().")
        self._number, self._processes = options.Distributed.processId, options.Distributed.numProcesses
        self._count, self._used = count, count - count % self._processes * drop_last
        self._random = torch.Generator().manual_seed(options.random_seed) if shuffle else None

    def __iter__(self) -> Iterator[int]:
        order = torch.randperm(self._count, generator=self._random) if self._random else torch.arange(self._count)
        return iter(order[: self._used].tensor_split(self._processes)[self._number].tolist())

    def __len__(self) -> int:
        return len(range(self._number, self._used, self._processes))


class DataLoader(data.DataLoader[Any]):
    """`batch_size` is that of a micro-batch. Every mode gives the same batches, through PyTorch's workers."""

    def __init__(
        self,
        options: Options,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        num_workers: int = 0,
        drop_last: bool = True,
        persistent_workers: bool | None = None,
        auto_distributed_partitioning: bool = True,
        mode: DataLoaderMode = DataLoaderMode.Sync,
        async_options: Any = None,
        rebatched_worker_size: int | None = None,
        batch_sampler: Any = None,
        **kwargs: Any,
    ) -> None:
        self.options, self.mode = checked(options), mode
        count = micro_batches(self.options)
        size = (
            None if batch_size is None or batch_sampler is not None else whole_number("batch_size", batch_size) * count
        )
        self.combinedBatchSize = size
        indexed = isinstance(dataset, Sized) and not isinstance(dataset, data.IterableDataset)
        if auto_distributed_partitioning and self.options.Distributed.numProcesses > 1:
            if not indexed or batch_sampler is not None or kwargs.get("sampler") is not None:
                raise UsageError("auto_distributed_partitioning is not supported for an IterableDataset or a sampler.")
            kwargs["sampler"], shuffle = _Share(len(dataset), self.options, bool(shuffle), drop_last), None
        if batch_sampler is not None:
            kwargs["batch_sampler"] = _Combined(batch_sampler, count, drop_last)
        else:
            kwargs |= {"batch_size": size, "drop_last": drop_last and size is not None}
        if size and drop_last and indexed and kwargs.get("sampler") is None and len(dataset) < size:
            raise UsageError(f"The dataset has {len(dataset)} elements, fewer than the combined batch size of {size}.")
        persistent = bool(persistent_workers and num_workers)
        super().__init__(dataset, shuffle=shuffle, num_workers=num_workers, persistent_workers=persistent, **kwargs)

    def terminate(self) -> None:
        self._iterator = None


class AsynchronousDataAccessor:
    """Gives the data set's items as they are."""

    def __init__(self, dataset: Any, *hints: Any, **more: Any) -> None:
        self._dataset = dataset

    def __iter__(self) -> Iterator[Any]:
        return iter(self._dataset)

    def __len__(self) -> int:
        return len(self._dataset)

    def terminate(self) -> None:
        pass
