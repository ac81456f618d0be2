"""How workers hand tensors to each other."""

import threading
from collections import defaultdict, deque
from collections.abc import Hashable

import numpy as np


class Stopped(Exception):
    """The worker did nothing wrong, but the others have stopped."""


class Transport:
    """Mailboxes between the threads of one process. A message is found by its tag, and sending never waits."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._boxes: dict[Hashable, deque[np.ndarray]] = defaultdict(deque)
        self.stopped = False

    def send(self, source: int, target: int, tag: Hashable, array: np.ndarray) -> None:
        message = array.copy()
        with self._changed:
            self._boxes[source, target, tag].append(message)
            self._changed.notify_all()

    def receive(self, source: int, target: int, tag: Hashable, into: np.ndarray) -> None:
        key = (source, target, tag)
        with self._changed:
            self._changed.wait_for(lambda: key in self._boxes or self.stopped)
            if self.stopped:
                raise Stopped
            message = self._boxes[key].popleft()
            if not self._boxes[key]:
                del self._boxes[key]
        into[...] = message

    def stop(self) -> None:
        """Wakes every worker that waits, with `Stopped`."""
        with self._changed:
            self.stopped = True
            self._changed.notify_all()
