"""The training loop: batches are made ahead of the devices, and each update is handed back as it ends."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

Arrays = Mapping[str, np.ndarray]

_AHEAD = 2


@dataclass(frozen=True)
class Update:
    feeds: Arrays
    outputs: Any
    seconds: float  # including any wait for the batch


class Trainer(Protocol):
    @property
    def step(self) -> int: ...
    def run(self, feeds: Arrays) -> Arrays: ...


def updates(run: Callable[[Arrays], Any], batches: Iterable[Arrays]) -> Iterator[Update]:
    coming = iter(batches)
    with ThreadPoolExecutor(1, "stageline-loader") as loader:
        ready = deque(loader.submit(next, coming, None) for _ in range(_AHEAD))
        start = time.perf_counter()
        while (feeds := ready.popleft().result()) is not None:
            ready.append(loader.submit(next, coming, None))
            yield Update(feeds, run(feeds), time.perf_counter() - start)
            start = time.perf_counter()


def train(session: Trainer, batch: Callable[[int], Arrays], steps: int) -> Iterator[Update]:
    """Runs one update at a time until the session has made `steps`. `batch` gives the feeds for an update number."""
    return updates(session.run, map(batch, range(session.step, steps)))
