"""How workers hand tensors to each other."""

import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping

import numpy as np

from stageline.compiler.plan import Channel


class Stopped(Exception):
    """The worker did nothing wrong, but the others have stopped."""


class Transport:
    """Mailboxes between the threads of one process, each with room for so many messages.

    A variable has no mailbox: nothing writes it before all devices are through, so it is read where it is.
    Sending and receiving return the time at which they stopped waiting.
    """

    def __init__(self, mailboxes: Mapping[Channel, int]) -> None:
        self._changed = threading.Condition()
        self._room, self._taken = mailboxes, Counter[Channel]()
        self._messages: dict[tuple[Channel, int], deque[np.ndarray]] = defaultdict(deque)
        self.stopped = False

    def send(self, channel: Channel, micro: int, array: np.ndarray) -> float:
        began = time.perf_counter()
        if channel in self._room:
            with self._changed:
                self._wait_for(lambda: self._taken[channel] < self._room[channel])
                self._taken[channel] += 1
            began = time.perf_counter()
            array = array.copy()
        with self._changed:
            self._messages[channel, micro].append(array)
            self._changed.notify_all()
        return began

    def receive(self, channel: Channel, micro: int, into: np.ndarray) -> float:
        key = channel, micro
        with self._changed:
            self._wait_for(lambda: key in self._messages)
            waiting = self._messages[key] if len(self._messages[key]) > 1 else self._messages.pop(key)
            message = waiting.popleft()
        began = time.perf_counter()
        into[...] = message
        del message
        with self._changed:
            self._taken[channel] -= 1
            self._changed.notify_all()
        return began

    def _wait_for(self, ready: Callable[[], bool]) -> None:
        self._changed.wait_for(lambda: ready() or self.stopped)
        if self.stopped:
            raise Stopped

    def stop(self) -> None:
        """Wakes every worker that waits, with `Stopped`."""
        with self._changed:
            self.stopped = True
            self._changed.notify_all()
