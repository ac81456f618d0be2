"""How items become batches where PyTorch's own loader would do it differently."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import data

from stageline.compat.poptorch.errors import UsageError
from stageline.compat.poptorch.tracing import nests

Collate = Callable[[list[Any]], Any]


class Grouped(data.Dataset[Any]):
    """A data set that is asked for several micro-batches at a time, and keeps them apart."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getattr__(self, name: str) -> Any:
        if name == "dataset":
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        return self.dataset[index]

    def __getitems__(self, groups: list[Any]) -> list[list[Any]]:
        fetch = getattr(self.dataset, "__getitems__", None)
        return [fetch(group) if fetch else [self.dataset[index] for index in group] for group in groups]


@dataclass
class CollateEach:
    """Collates each micro-batch alone, since a program may pad it to a fixed number of rows."""

    collate: Collate

    def __call__(self, groups: list[list[Any]]) -> Any:
        batch = nests.joined([self.collate(group) for group in groups])
        return self.collate([item for group in groups for item in group]) if batch is None else batch


@dataclass
class _Remainder:
    items: list[Any]


@dataclass
class Rebatching:
    """Each worker ends with too few items for a batch. It hands those over, and they fill further batches."""

    collate: Collate
    size: int
    drop_last: bool

    def __call__(self, items: list[Any]) -> Any:
        return self.collate(items) if len(items) == self.size else _Remainder(items)

    def batches(self, loaded: Iterable[Any]) -> Iterator[Any]:
        waiting: list[Any] = []
        for batch in loaded:
            if not isinstance(batch, _Remainder):
                yield batch
                continue
            waiting += batch.items
            if len(waiting) >= self.size:
                yield self.collate(waiting[: self.size])
                del waiting[: self.size]
        if waiting and not self.drop_last:
            yield self.collate(waiting)


def resized(batches: Iterable[Any], size: int, drop_last: bool) -> Iterator[Any]:
    """The rows of batches of any sizes, in batches of this size."""
    rest = None
    for batch in batches:
        if (rest := nests.joined([batch] if rest is None else [rest, batch])) is None:
            raise UsageError("rebatched_size needs batches that hold only tensors, whose rows keep their shapes.")
        while _rows(rest) >= size:
            yield nests.mapped(rest, lambda x: x[:size])
            rest = nests.mapped(rest, lambda x: x[size:])
    if rest is not None and _rows(rest) and not drop_last:
        yield rest


def _rows(batch: Any) -> int:
    return min(map(torch.Tensor.__len__, nests.leaves(batch)), default=0)
