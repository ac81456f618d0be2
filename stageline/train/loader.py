"""Making batches ahead of the devices."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from stageline.data.datasets import Arrays

_AHEAD = 2


@dataclass(frozen=True)
class Update:
    feeds: Arrays
    outputs: Any
    seconds: float  # including any wait for the batch


@contextmanager
def updates(run: Callable[[Arrays], Any], batches: Iterable[Arrays]) -> Iterator[Iterator[Update]]:
    """Gives an iterator that runs each batch in the caller's thread, while another thread makes the next ones."""
    coming, loader, waits = iter(batches), ThreadPoolExecutor(1, "stageline-loader"), True

    def made() -> Iterator[Update]:
        ready = deque(loader.submit(next, coming, None) for _ in range(_AHEAD))
        start = time.perf_counter()
        while (feeds := ready.popleft().result()) is not None:
            ready.append(loader.submit(next, coming, None))
            yield Update(feeds, run(feeds), time.perf_counter() - start)
            start = time.perf_counter()

    try:
        yield made()
    except KeyboardInterrupt:
        waits = False  # the next batch may never come
        raise
    finally:
        loader.shutdown(waits, cancel_futures=not waits)
