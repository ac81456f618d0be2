"""How workers hand tensors to each other, within a process and between ranks."""

import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from stageline.compiler.plan import Channel, Plan, Send
from stageline.ir.errors import Error
from stageline.runtime.world import ALONE, FIRST_TAG, World

Address = tuple[int, int]  # a replica, and one of its devices


class Stopped(Exception):
    """The worker did nothing wrong, but the others have stopped."""


@dataclass(frozen=True)
class Ranks:
    """Which process has each device. Ranks take runs of them, replica after replica."""

    world: World = ALONE
    replicas: int = 1
    devices: int = 1  # of each replica. One beyond them, such as the host, goes with the first.

    def of(self, address: Address) -> int:
        replica, device = address
        number, count = replica * self.devices + device % self.devices, self.replicas * self.devices
        return number * min(self.world.size, count) // count

    def is_here(self, address: Address) -> bool:
        return self.of(address) == self.world.rank


@dataclass(frozen=True)
class Routes:
    """A plan's channels, numbered alike on every rank."""

    ranks: Ranks = Ranks()
    mailboxes: Mapping[Channel, int] = field(default_factory=dict)
    numbers: Mapping[Hashable, int] = field(default_factory=dict)
    span: int = 1  # of the numbers that tell one channel's messages apart

    @staticmethod
    def of(plan: Plan, ranks: Ranks) -> "Routes":
        lists = enumerate(device.instructions for device in plan.devices if ranks.world.size > 1)
        channels = dict.fromkeys((n, x.target, x.value) for n, each in lists for x in each if isinstance(x, Send))
        for source, target, value in channels:
            if value.dtype.hasobject and any(
                ranks.of((r, source)) != ranks.of((r, target)) for r in range(plan.replicas)
            ):
                raise Error(
                    f"{value.name} holds strings or has a shape that the data decides, so it cannot leave a rank."
                )
        numbers = {channel: number for number, channel in enumerate([*range(len(plan.devices)), *channels])}
        return Routes(ranks, plan.mailboxes, numbers, max(plan.micro_batches, plan.replicas))


class Transport:
    """For one replay. A message is found by its channel and number, and a mailbox has room for so many.

    A variable has no mailbox: nothing writes it before all devices are through, so it is read where it is.
    Sending and receiving return the time at which they stopped waiting.
    """

    def __init__(self, routes: Routes) -> None:
        self._routes, self._ranks, self._changed = routes, routes.ranks, threading.Condition()
        self._taken = Counter[Hashable]()
        self._messages: dict[Hashable, deque[np.ndarray]] = defaultdict(deque)
        self._leaving: list[Future[None]] = []
        self.stopped = False

    def send(self, source: Address, target: Address, channel: Channel | int, number: int, array: np.ndarray) -> float:
        """Between replicas, the channel is the device, and messages arrive in the order in which they were sent."""
        mailbox, room = (source, channel), self._routes.mailboxes.get(channel)  # type: ignore[arg-type]
        if room:
            with self._changed:
                self._wait_for(lambda: self._taken[mailbox] < room)
                self._taken[mailbox] += 1
        began, message = time.perf_counter(), array.copy() if room else array
        if self._ranks.is_here(target):
            with self._changed:
                self._messages[mailbox, number].append(message)
                self._changed.notify_all()
        else:
            sent = self._ranks.world.send(message, self._ranks.of(target), self._tag(*mailbox, number))
            sent.add_done_callback(lambda _: self._release(mailbox))
            self._leaving.append(sent)
        return began

    def receive(self, source: Address, channel: Channel | int, number: int, into: np.ndarray) -> float:
        if not self._ranks.is_here(source):
            self._ranks.world.receive(into, self._ranks.of(source), self._tag(source, channel, number)).result()
            return time.perf_counter()
        key = (source, channel), number
        with self._changed:
            self._wait_for(lambda: key in self._messages)
            waiting = self._messages[key] if len(self._messages[key]) > 1 else self._messages.pop(key)
            message = waiting.popleft()
        began = time.perf_counter()
        into[...] = message
        del message
        self._release(key[0])
        return began

    def _tag(self, source: Address, channel: Channel | int, number: int) -> int:
        return (
            FIRST_TAG + (self._routes.numbers[channel] * self._ranks.replicas + source[0]) * self._routes.span + number
        )

    def _release(self, mailbox: Hashable) -> None:
        with self._changed:
            self._taken[mailbox] -= 1
            self._changed.notify_all()

    def _wait_for(self, ready: Callable[[], bool]) -> None:
        self._changed.wait_for(lambda: ready() or self.stopped)
        if self.stopped:
            raise Stopped

    def flush(self) -> None:
        """Waits until other ranks have taken all that was sent to them."""
        while self._leaving:
            self._leaving.pop().result()

    def stop(self) -> None:
        """Wakes every worker that waits, with `Stopped`."""
        with self._changed:
            self.stopped = True
            self._changed.notify_all()
