"""Data loaders whose batches are what one call of a wrapped model takes."""

from collections.abc import Iterator, Sized
from typing import Any

from torch.utils import data

from stageline.compat.poptorch.enums import DataLoaderMode
from stageline.compat.poptorch.errors import UsageError
from stageline.compat.poptorch.loading.collating import CollateEach, Grouped, Rebatching, resized
from stageline.compat.poptorch.loading.sampling import Combined, Share
from stageline.compat.poptorch.options import Options, checked, micro_batches
from stageline.ir.errors import whole_number


class DataLoader(data.DataLoader[Any]):
    """`batch_size` is that of a micro-batch. Every mode loads through PyTorch's workers."""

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
        processes = self.options.Distributed.numProcesses if auto_distributed_partitioning else 1
        if size and drop_last and indexed and kwargs.get("sampler") is None and len(dataset) < size * processes:
            raise UsageError(
                f"The dataset has {len(dataset)} elements, fewer than the combined batch size of {size * processes}."
            )
        if processes > 1:
            if not indexed or batch_sampler is not None or kwargs.get("sampler") is not None:
                raise UsageError("auto_distributed_partitioning is not supported for an IterableDataset or a sampler.")
            unit = (size or 1) if drop_last else 0
            kwargs["sampler"], shuffle = Share(len(dataset), self.options, bool(shuffle), unit), None

        collate = kwargs.get("collate_fn")
        pools = mode == DataLoaderMode.AsyncRebatched or (mode == DataLoaderMode.Async and not drop_last)
        if batch_sampler is not None and collate and count > 1:
            dataset = Grouped(dataset)
            kwargs["batch_sampler"] = data.BatchSampler(batch_sampler, count, drop_last)
            kwargs["collate_fn"] = CollateEach(collate)
        elif batch_sampler is not None:
            kwargs["batch_sampler"] = Combined(batch_sampler, count, drop_last)
        elif size and pools and num_workers > 1 and isinstance(dataset, data.IterableDataset):
            kwargs |= {"batch_size": size, "collate_fn": Rebatching(collate or data.default_collate, size, drop_last)}
        else:
            kwargs |= {"batch_size": size, "drop_last": drop_last and size is not None}
        persistent = bool(persistent_workers and num_workers)
        super().__init__(dataset, shuffle=shuffle, num_workers=num_workers, persistent_workers=persistent, **kwargs)

    def __iter__(self) -> Any:
        loaded = super().__iter__()
        return self.collate_fn.batches(loaded) if isinstance(self.collate_fn, Rebatching) else loaded

    def __len__(self) -> int:
        if isinstance(self.collate_fn, Rebatching) and self.collate_fn.drop_last:
            return len(self.dataset) // self.collate_fn.size  # type: ignore[arg-type]
        return super().__len__()

    def terminate(self) -> None:
        self._iterator = None


class AsynchronousDataAccessor:
    """Gives the data set's items as they are, or with `rebatched_size` a loader's rows in batches of that size."""

    def __init__(self, dataset: Any, *hints: Any, **more: Any) -> None:
        size = hints[5] if len(hints) > 5 else more.get("rebatched_size")  # PopTorch's other five steer its buffers
        self.rebatched_size = None if size is None else whole_number("rebatched_size", size)
        self._dataset, self._drop_last = dataset, getattr(dataset, "drop_last", True)

    def __iter__(self) -> Iterator[Any]:
        if self.rebatched_size:
            return resized(self._dataset, self.rebatched_size, self._drop_last)
        return iter(self._dataset)

    def __len__(self) -> int:
        if not self.rebatched_size:
            return len(self._dataset)
        if self._drop_last:
            return int(len(self._dataset) * self._dataset.batch_size // self.rebatched_size)
        return -(-len(self._dataset.dataset) // self.rebatched_size)

    def terminate(self) -> None:
        pass
