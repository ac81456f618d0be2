"""The training loop: batches are made ahead of the devices, and each update is handed back as it ends."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from stageline.runtime.session import Session

Arrays = Mapping[str, np.ndarray]

_AHEAD = 2


@dataclass(frozen=True)
class Update:
    feeds: Arrays
    outputs: Arrays
    seconds: float  # including any wait for the batch


def train(session: Session, batch: Callable[[int], Arrays], steps: int) -> Iterator[Update]:
    """Runs one update at a time until the session has made `steps`. `batch` gives the feeds for an update number."""
    with ThreadPoolExecutor(1, "stageline-loader") as loader:
        coming = (loader.submit(batch, step) for step in range(session.step, steps))
        ready = deque(itertools.islice(coming, _AHEAD))
        while ready:
            start = time.perf_counter()
            feeds = ready.popleft().result()
            ready.extend(itertools.islice(coming, 1))
            yield Update(feeds, session.run(feeds), time.perf_counter() - start)
