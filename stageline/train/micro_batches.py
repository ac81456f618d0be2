"""Cutting a batch of any size into the micro-batches of one update."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from stageline.data.datasets import Arrays, rows_of
from stageline.ir.errors import Error
from stageline.runtime.runner import Runner
from stageline.train.batches import fixed_size, in_parts, size_of


@dataclass
class Updater:
    runner: Runner
    size: int  # of a whole batch
    accumulation: int
    whole: bool  # whether we cut the batches, so that all but the last have that size

    def __post_init__(self) -> None:
        self.fixed = fixed_size(self.runner.feeds)
        self.rigid = False  # whether the model turned out to need its declared size
        self.refused: set[tuple[int, int]] = set()  # the examples and parts for which no plan could be made
        if self.whole and self.size % (self.fixed or self.accumulation):
            parts = f"micro-batches of {self.fixed}" if self.fixed else f"{self.accumulation} equal micro-batches"
            raise Error(f"A batch of {self.size} cannot be divided into {parts}.")

    def update(self, batch: Arrays) -> tuple[Any, ...]:
        """Returns what `Totals.add` takes."""
        count = size_of(batch)
        parts = self.parts(batch)
        if parts is None:
            assert self.fixed
            parts = math.ceil(count / self.fixed)
            batch = rows_of(batch, np.arange(parts * self.fixed) % count)
        sizes = np.array([len(rows) for rows in np.array_split(np.arange(size_of(batch)), parts)])
        plan, outputs = self.runner.run(in_parts(batch, parts, self.runner.feeds), 1, parts)
        if self.runner.saw_whole_batch:
            return plan, outputs, size_of(batch), np.full(parts, 1 / parts)
        return plan, outputs, sizes, np.ones(parts)

    def parts(self, batch: Arrays) -> int | None:
        """Into how many micro-batches to cut it. None if the model takes only its declared size, which does not fit."""
        count = size_of(batch)
        usual = self.fixed or math.ceil((self.size if self.whole else count) / self.accumulation)
        parts = math.ceil(count / usual)
        if count == parts * usual:
            return parts
        statistics = self.runner.request.source.statistics
        if statistics and usual > 1:  # one example has no variance
            parts = max(min(parts, count // 2), 1)
        if self.rigid:
            return None
        if self.takes(batch, parts):
            return parts
        # The parts must be equal. Many small ones take no more memory than usual, but change a result that
        # depends on the micro-batch. For that, few large ones come first.
        equal = [number for number in range(1, count + 1) if count % number == 0]
        few, many = max(x for x in equal if x <= parts), min(x for x in equal if x >= parts)
        latest = self.runner.shared.latest
        exact = not statistics and latest and latest.reduction == "weighted"
        for parts in (many,) if exact else (few, many):
            if self.takes(batch, parts):
                return parts
        if not self.fixed:
            return many  # whose run says what is wrong
        self.runner.plan({name: (self.fixed, *x.shape[1:])[: x.ndim] for name, x in batch.items()}, 1)
        self.rigid = True
        warnings.warn(
            f"The model is built for {self.fixed} examples at a time, so a short batch is filled up with "
            "repeats. To avoid that, make its batch size dynamic or pass drop_last=True.",
            stacklevel=2,
        )
        return None

    def takes(self, batch: Arrays, parts: int) -> bool:
        """Most models that declare a batch size compile for another. A fixed axis needs equal micro-batches."""
        if (key := (size_of(batch), parts)) not in self.refused:
            try:
                self.runner.prepare(in_parts(batch, parts, self.runner.feeds), parts)
            except Error:
                self.refused.add(key)
        return key not in self.refused
