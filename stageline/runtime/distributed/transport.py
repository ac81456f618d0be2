"""How workers hand tensors to each other, within a process and between ranks."""

import functools
import itertools
import math
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from stageline.backends.base import Array, handed_over
from stageline.compiler.plan import Channel, Plan, Send
from stageline.ir.errors import Error
from stageline.runtime.distributed.world import ALONE, FIRST_TAG, World


class Address(NamedTuple):
    """Of a worker."""

    replica: int = 0
    device: int = 0
    shard: int = 0


def addresses(plan: Plan, device: int) -> list[Address]:
    shards = range(math.prod(plan.meshes[device]))
    return [Address(replica, device, shard) for replica in range(plan.replicas) for shard in shards]


class Stopped(Exception):
    """The worker did nothing wrong, but the others have stopped."""


@dataclass(frozen=True)
class Ranks:
    """Which process has each worker. Ranks take runs of them: shard by shard, device by device, replica by replica."""

    world: World = ALONE
    replicas: int = 1
    shards: tuple[int, ...] = (1,)  # of each device. One beyond them, such as the host, goes with the first.

    @functools.cached_property
    def _firsts(self) -> list[int]:
        return list(itertools.accumulate(self.shards, initial=0))

    @property
    def workers(self) -> int:
        return self.replicas * self._firsts[-1]

    def number(self, address: Address) -> int:
        device = address.device % len(self.shards)
        return address.replica * self._firsts[-1] + self._firsts[device] + address.shard % self.shards[device]

    def of(self, address: Address) -> int:
        return self.number(address) * min(self.world.size, self.workers) // self.workers

    @property
    def all_read_everything(self) -> bool:
        return self.world.size == 1 or (self.replicas == 1 and self.world.size <= self.workers)

    def micro_batches(self, count: int, period: int) -> list[int]:
        """Those of a run that this rank has a worker for. In each `period`, the replicas take them in turn."""
        last = len(self.shards) - 1, self.shards[-1] - 1
        own = [self.of(Address(n)) <= self.world.rank <= self.of(Address(n, *last)) for n in range(self.replicas)]
        return [micro for micro in range(count) if own[micro % period % self.replicas]]

    def is_here(self, address: Address) -> bool:
        return self.world.size == 1 or self.of(address) == self.world.rank


class Link(NamedTuple):
    """Between the replicas or the shards of a device, the channel is that device, and messages keep their order."""

    source: Address
    target: Address
    channel: Channel | int


class Wire:
    """Takes arrays to workers in other ranks. This one gives them to MPI, from the host's memory."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks

    def prepare(self, plan: Plan, routes: "Routes", batches: int) -> None:
        """All ranks call this before a replay of so many micro-batches."""

    def carrying(self, plan: Plan, batches: int, update: bool) -> AbstractContextManager[None]:
        """Surrounds the replay's passes, and then its update."""
        return nullcontext()

    def send(self, array: Array, link: Link, tag: int) -> Future[None]:
        return self.ranks.world.send(np.require(array, requirements="C"), self.ranks.of(link.target), tag)

    def receive(self, into: Array, link: Link, tag: int) -> None:
        direct = isinstance(into, np.ndarray) and into.flags.c_contiguous
        dense = into if direct else np.empty(into.shape, into.dtype)
        self.ranks.world.receive(dense, self.ranks.of(link.source), tag).result()
        if not direct:
            into[...] = dense

    def close(self) -> None:
        """Ends any threads."""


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
        for source, target, value in (channel for channel in channels if channel[2].dtype.hasobject):
            homes = {(x.replica, ranks.of(x)) for device in (source, target) for x in addresses(plan, device)}
            if len(homes) > plan.replicas:
                raise Error(
                    f"{value.name} holds strings or has a shape that the data decides, so it cannot leave a rank."
                )
        numbers = {channel: number for number, channel in enumerate([*range(len(plan.devices)), *channels])}
        return Routes(ranks, plan.mailboxes, numbers, plan.micro_batches)


class Transport:
    """For one replay. A message is found by its link and number, and a mailbox has room for so many.

    A variable has no mailbox: nothing writes it before all devices are through, so it is read where it is.
    Sending and receiving return the time at which they stopped waiting.
    """

    def __init__(self, routes: Routes, wire: Wire | None = None) -> None:
        self._wire = wire or Wire(routes.ranks)
        self._routes, self._ranks, self._changed = routes, routes.ranks, threading.Condition()
        self._taken = Counter[Link]()
        self._messages: dict[Hashable, deque[Array]] = defaultdict(deque)
        self._leaving: list[Future[None]] = []
        self.stopped = False

    def send(self, link: Link, number: int, array: Array) -> float:
        if room := self._routes.mailboxes.get(link.channel):  # type: ignore[arg-type]
            with self._changed:
                self._wait_for(lambda: self._taken[link] < room)
                self._taken[link] += 1
        began, message = time.perf_counter(), handed_over(array.copy() if room else array)
        if self._ranks.is_here(link.target):
            with self._changed:
                self._messages[link, number].append(message)
                self._changed.notify_all()
        else:
            sent = self._wire.send(message, link, self._tag(link, number))
            sent.add_done_callback(lambda _: self._release(link))
            self._leaving.append(sent)
        return began

    def receive(self, link: Link, number: int, into: Array) -> float:
        if not self._ranks.is_here(link.source):
            self._wire.receive(into, link, self._tag(link, number))
            return time.perf_counter()
        key = link, number
        with self._changed:
            self._wait_for(lambda: key in self._messages)
            waiting = self._messages[key] if len(self._messages[key]) > 1 else self._messages.pop(key)
            message = waiting.popleft()
        began = time.perf_counter()
        into[...] = message
        del message
        self._release(link)
        return began

    def _tag(self, link: Link, number: int) -> int:
        """MPI knows the two ranks, so the tag need only tell each one's own workers apart."""
        ranks, tag = self._ranks, self._routes.numbers[link.channel]
        per_rank = -(-ranks.workers // ranks.world.size)
        for end in (link.source, link.target):
            tag = tag * per_rank + ranks.number(end) % per_rank
        return FIRST_TAG + tag * self._routes.span + number

    def _release(self, link: Link) -> None:
        with self._changed:
            self._taken[link] -= 1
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
