"""What `fit`, `evaluate` and `predict` are given, as batches."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np

from stageline.data.datasets import ArrayRows, Arrays, Dataset, is_dataset
from stageline.ir.errors import Error, listed
from stageline.ir.graph import Value
from stageline.ir.operators import agree
from stageline.runtime.feeds import check_shapes, checked_array


class Data:
    """A `Dataset`; or arrays whose first axis counts examples, by name or in the order of the `inputs`; or batches.

    An input with no axes has one number, which is the same for all examples. The first two are `whole`: we cut them up.
    """

    def __init__(self, given: Any, inputs: Mapping[str, Value]) -> None:
        self.inputs, self.given = inputs, given
        columns = isinstance(given, list) and 1 < len(given) == len(inputs) and all(map(_is_array, given))
        self.whole = columns or is_dataset(given) or isinstance(given, Mapping | tuple) or _is_array(given)
        if not self.whole and (isinstance(given, str | bytes) or not isinstance(given, Iterable)):
            raise Error(f"The data must be a dict or tuple of arrays, or an iterable of such batches, not {given!r}.")

    @property
    def repeats(self) -> bool:
        """Whether it can be read a second time."""
        return self.whole or not isinstance(self.given, Iterator)

    def named(self, batch: Any) -> Mapping[str, Any]:
        if isinstance(batch, Mapping):
            return batch
        columns = [batch] if _is_array(batch) else batch
        if not isinstance(columns, Sequence) or isinstance(columns, str) or len(columns) > len(self.inputs):
            raise Error(f"A batch must be a dict of arrays, or a tuple of them in the order {listed(self.inputs)}.")
        return dict(zip(self.inputs, columns, strict=False))

    def columns(self, batch: Any, feeds: Mapping[str, Value]) -> tuple[dict[str, np.ndarray], int]:
        """The arrays for these feeds, and the number of examples. A memory map stays one."""
        given = self.named(batch)
        if missing := [repr(feed) for name, feed in feeds.items() if name not in given]:
            raise Error(f"The data lacks {', '.join(missing)}. It has {listed(given) or 'nothing'}.")
        arrays = {
            name: _switch(given[name], name) if _is_switch(feed, feeds) else _fitted(given[name], feed)
            for name, feed in feeds.items()
        }
        counts = {name: len(array) for name, array in arrays.items() if array.ndim}
        if len(set(counts.values())) != 1 or 0 in counts.values():
            raise Error(f"The arrays need the same number of examples, and at least one, but have {counts}.")
        return arrays, max(counts.values())

    def dataset(self, feeds: Mapping[str, Value], seed: int | None = None) -> Dataset:
        """Of whole data. A `seed` shuffles arrays, and a data set has an order of its own."""
        if is_dataset(self.given):
            return self.given
        return ArrayRows(self.columns(self.given, feeds)[0], seed or 0, shuffle=seed is not None)

    def length(self, feeds: Mapping[str, Value], size: int, drop_last: bool = False) -> int | None:
        """In batches, if it is known."""
        if self.whole:
            return (math.floor if drop_last else math.ceil)(self.dataset(feeds).rows_per_epoch / size)
        try:
            return len(self.given) if isinstance(self.given, Sized) else None
        except TypeError:  # a DataLoader over a stream
            return None

    def batches(
        self,
        feeds: Mapping[str, Value],
        size: int,
        seed: int | None = None,
        epoch: int = 0,
        drop_last: bool = False,
        skip: int = 0,
    ) -> Iterator[Arrays]:
        """An iterable's own batches come as they are, but for the first `skip`. Of whole data, that counts rows.

        Call this in the user's thread: a DataLoader starts its workers here.
        """
        if not self.whole:
            given = itertools.islice(self.given, skip, None)
            return (_converted(_copied(self.columns(batch, feeds)[0]), feeds) for batch in given)
        rows = self.dataset(feeds, seed)
        count = rows.rows_per_epoch
        starts = range(skip, count - (size - 1) * drop_last, size)
        batches = (rows.rows(epoch * count + start, min(size, count - start)) for start in starts)
        return (_converted(self.columns(batch, feeds)[0], feeds) for batch in batches)


def fixed_size(feeds: Mapping[str, Value]) -> int | None:
    """The examples in a micro-batch, if the model fixes that."""
    shapes = (x.shape for x in feeds.values() if not _is_switch(x, feeds))
    return next((shape[0] for shape in shapes if shape and isinstance(shape[0], int)), None)


def _is_switch(feed: Value, feeds: Mapping[str, Value]) -> bool:
    """Whether its one truth value is for the whole batch, as `use_cache_branch` is. Batches hold it with no axes."""
    return feed.dtype == bool and feed.shape == (1,) and any(x.shape[:1] not in ((), (1,)) for x in feeds.values())


def _switch(content: Any, name: str) -> np.ndarray:
    if len(values := np.unique(content)) != 1:
        raise Error(f"The input {name!r} takes one value for all examples, and the data has {len(values)}.")
    return values.reshape(())


def size_of(batch: Arrays) -> int:
    return next(len(array) for array in batch.values() if array.ndim)


def in_parts(batch: Arrays, count: int, feeds: Mapping[str, Value]) -> dict[str, Any]:
    """The batch as `count` micro-batches, whose sizes differ by one at most. If they do, each feed is a list."""

    def cut(array: np.ndarray) -> Any:
        if len(array) % count:
            return np.array_split(array, count)
        return array.reshape(count, len(array) // count, *array.shape[1:])

    return {name: cut(x) if x.ndim else np.full((count, *feeds[name].shape), x) for name, x in batch.items()}


def _copied(batch: Arrays) -> Arrays:
    """A generator may fill the same buffer with the next batch, while this one still waits."""
    return {name: np.array(array) for name, array in batch.items()}


def _is_array(item: Any) -> bool:
    return hasattr(item, "shape") and hasattr(item, "__array__")


def _fitted(content: Any, feed: Value) -> np.ndarray:
    array = content if isinstance(content, np.ndarray) else checked_array("data for", content, feed.name, feed.dtype)
    if array.ndim == 1 and feed.shape[1:] == (1,):  # one number for each example
        return array[:, None]
    if array.shape[1:] == (1,) and len(feed.shape) == 1:
        return array[:, 0]
    if not (feed.opaque or agree(array.shape, (None, *feed.shape[1:])[: len(feed.shape)])):
        raise Error(f"The data for {feed} has shape {list(array.shape)}. Only its first axis may differ.")
    return array


def _converted(batch: Arrays, feeds: Mapping[str, Value]) -> Arrays:
    fixed = fixed_size(feeds)
    check_shapes({name: (fixed or len(x), *x.shape[1:]) for name, x in batch.items() if x.ndim}, feeds)
    return {name: checked_array("data for", array, name, feeds[name].dtype) for name, array in batch.items()}
