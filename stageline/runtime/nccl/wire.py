"""Taking PyTorch's tensors between ranks: by NCCL from GPU to GPU, or by gloo on the CPU.

NCCL has no tags and no buffers: a send or a receive holds up its stream until the other end has come to it.
It also wants all of a GPU's operations to come from one thread, in an order that all ranks agree on.
So workers only hand their arrays over, and one thread makes the transfers in the order that `ordering` gives.
"""

import contextlib
import functools
import itertools
import queue
import socket
import weakref
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import distributed

from stageline.backends.base import Array, handed_over
from stageline.backends.torch import arrays
from stageline.backends.torch.backend import TorchBackend
from stageline.compiler.plan import Plan
from stageline.ir.errors import Error
from stageline.runtime.distributed.transport import Address, Link, Ranks, Routes, Wire
from stageline.runtime.nccl.ordering import Transfer, order_transfers

_PATIENCE = timedelta(days=1)  # a rank may compile for long, and one that falls silent is noticed through MPI
_thread = ThreadPoolExecutor(1, "stageline-nccl")  # for all sessions


class _End(NamedTuple):
    """A GPU of a rank. Each two that talk have a group."""

    rank: int
    gpu: int


_Pair = tuple[_End, _End]  # the lower rank is first


def open_wire(ranks: Ranks, carrier: str, backends: Mapping[Address, TorchBackend]) -> Wire:
    """NCCL cannot join two ranks that share a GPU. In such a job, tensors go through the host."""
    world = ranks.world
    devices = {ranks.number(x): backend.device for x, backend in backends.items() if _has_gpu(ranks, x)}
    gpus = sorted({_identity(device) for device in devices.values() if device.type == "cuda"})
    indices = [(number, device.index or 0) for number, device in devices.items()]
    with world.working():
        machines, claimed, placed = zip(*world.gather([socket.gethostname(), gpus, indices]), strict=True)
        if sum(map(len, claimed)) > len(set(itertools.chain(*claimed))):
            return Wire(ranks)
        host = machines[0] if len(set(machines)) > 1 else "127.0.0.1"
        store = None if world.rank else distributed.TCPStore(host, 0, None, True, wait_for_workers=False)
        port = world.gather(store and store.port)[0]
        store = store or distributed.TCPStore(host, port)
        store.set_timeout(_PATIENCE)
    ends = {number: _End(rank, gpu) for rank, each in enumerate(placed) for number, gpu in each}
    return _Groups(ranks, carrier, ends, {ends[number]: device for number, device in devices.items()}, store, host)


def _identity(gpu: torch.device) -> str:
    return str(torch.cuda.get_device_properties(gpu).uuid)


def _has_gpu(ranks: Ranks, worker: Address) -> bool:
    """The host's worker has none, so MPI takes its messages."""
    return worker.device < len(ranks.shards)


class _Groups(Wire):
    """`ends` says where each worker is, by its number. `devices` are this rank's."""

    def __init__(
        self,
        ranks: Ranks,
        carrier: str,
        ends: Mapping[int, _End],
        devices: Mapping[_End, torch.device],
        store: Any,
        host: str,
    ) -> None:
        super().__init__(ranks)
        self._carrier, self._ends, self._devices, self._store, self._host = carrier, ends, devices, store, host
        self._streams = {end: torch.cuda.Stream(device) for end, device in devices.items() if carrier == "nccl"}
        self._groups: dict[_Pair, Any] = {}
        self._orders: weakref.WeakKeyDictionary[Plan, dict[int, list[list[Transfer]]]] = weakref.WeakKeyDictionary()
        self._handed: dict[Transfer, queue.SimpleQueue[Callable[[], None] | None]] = {}
        self._waiter = ThreadPoolExecutor(1, "stageline-sent")  # only waits for events

    def prepare(self, plan: Plan, routes: Routes, batches: int) -> None:
        """Works out the order, and opens the groups that it needs while nothing is under way."""
        if batches in self._orders.setdefault(plan, {}):
            return
        halves = [device.passes for device in plan.devices], [device.update for device in plan.devices]
        orders = [order_transfers(plan, routes, lists, batches) for lists in halves]
        outline = [(x.link.source, x.link.target, x.tag) for order in orders for x in order]
        self.ranks.world.agree("a run", lambda: {"order of transfers": outline})
        own = [[x for x in order if any(map(self.ranks.is_here, (x.link.source, x.link.target)))] for order in orders]
        needed = {self._pair(x.link) for order in own for x in order if self._carries(x.link)}
        pairs = sorted(needed - self._groups.keys())
        with self.ranks.world.together_with({end.rank for pair in pairs for end in pair}):
            _thread.submit(self._open, pairs).result()
        self._orders[plan][batches] = own

    @contextlib.contextmanager
    def carrying(self, plan: Plan, batches: int, update: bool) -> Iterator[None]:
        order = self._orders[plan][batches][update]
        self._handed = {transfer: queue.SimpleQueue() for transfer in order}
        peers = {self.ranks.of(worker) for x in self._handed for worker in (x.link.source, x.link.target)}
        with self.ranks.world.together_with(peers):
            carried = _thread.submit(self._carry, order)
            yield
            for handed in self._handed.values():
                handed.put(None)
            carried.result()

    def send(self, array: Array, link: Link, tag: int) -> Future[None]:
        """Done when the tensor has left, and not when it is queued. Otherwise a mailbox would never be full."""
        if not self._carries(link):
            done = super().send(array, link, tag)
            self._handed[Transfer(link, tag)].put(done.result)
            return done
        done = Future[None]()

        def wait(sent: Array) -> None:
            sent.taken(None)
            done.set_result(None)

        self._hand(array, link, tag).add_done_callback(lambda queued: self._waiter.submit(wait, queued.result()))
        return done

    def receive(self, into: Array, link: Link, tag: int) -> None:
        """On a GPU the worker's thread waits until the transfer is queued, and its stream for the tensor."""
        if not self._carries(link):
            super().receive(into, link, tag)
            return self._handed[Transfer(link, tag)].put(lambda: None)
        dense = into if into.tensor.is_contiguous() else np.empty_like(into)
        arrived = self._hand(handed_over(dense), link, tag).result()
        if dense is into:
            arrived.taken(arrays.stream_of(into.tensor))
        else:
            into[...] = arrived
        return None

    def close(self) -> None:
        """No transfer is under way. `shutdown` might wait for the other rank, which need not be closing too."""
        self._waiter.shutdown()
        for pair in sorted(self._groups):
            self._groups.pop(pair).abort()

    def _carries(self, link: Link) -> bool:
        """What goes by MPI has its place in the order too, and later transfers wait for it.

        A transfer that was queued before its turn could hold up the whole GPU, as when a new kernel is loaded.
        """
        return _has_gpu(self.ranks, link.source) and _has_gpu(self.ranks, link.target)

    def _pair(self, link: Link) -> _Pair:
        first, second = sorted(self._ends[self.ranks.number(worker)] for worker in (link.source, link.target))
        return first, second

    def _hand(self, array: Array, link: Link, tag: int) -> Future[Array]:
        """Gives the array back once its transfer is queued, with the event that marks the end of that."""
        queued = Future[Array]()
        self._handed[Transfer(link, tag)].put(functools.partial(self._transfer, link, array, queued))
        return queued

    # The rest runs in the one thread.

    def _open(self, pairs: list[_Pair]) -> None:
        """NCCL joins two ranks at their first transfer, and blocks meanwhile. It does so again for the way back."""
        with self._ending_the_job_on_error():
            for pair in pairs:
                with self._at_own_end(pair) as side:
                    self._groups[pair] = self._group(pair, side)
                    greeting = torch.zeros(1, dtype=torch.uint8, device=self._devices[pair[side]])
                    for sender in (0, 1):
                        self._move(greeting, pair, side, sends=side == sender)
                self._wait_for_streams()

    def _group(self, pair: _Pair, side: int) -> Any:
        store = distributed.PrefixStore(f"{tuple(pair[0])}{tuple(pair[1])}", self._store.clone())
        if self._carrier == "nccl":
            kind: Any = distributed.ProcessGroupNCCL
            options = kind.Options()
        else:
            kind = distributed.ProcessGroupGloo
            options = kind._Options()
            local = self._host == "127.0.0.1"
            options._devices = [kind.create_device(self._host) if local else kind.create_default_device()]
        options._timeout = _PATIENCE
        return kind(store, side, 2, options)

    def _carry(self, order: list[Transfer]) -> None:
        with self._ending_the_job_on_error():
            for transfer in order:
                if (handed := self._handed[transfer].get()) is None:
                    raise Error("the workers left out a transfer that the plan has.")
                handed()
                del handed  # or a message would outlast its place in the mailbox
            self._wait_for_streams()

    def _transfer(self, link: Link, array: Array, queued: Future[Array]) -> None:
        pair = self._pair(link)
        with self._at_own_end(pair) as side:
            tensor = array.taken(self._streams.get(pair[side]))
            if array.size:
                flat = tensor.contiguous().reshape(-1).view(torch.uint8)
                self._move(flat, pair, side, sends=self.ranks.is_here(link.source))
            queued.set_result(handed_over(array))

    def _move(self, tensor: torch.Tensor, pair: _Pair, side: int, sends: bool) -> None:
        """Each group has a stream of its own. It waits for ours and ours for it, so groups never run side by side."""
        group = self._groups[pair]
        (group.send if sends else group.recv)([tensor], 1 - side, 0).wait()

    @contextlib.contextmanager
    def _at_own_end(self, pair: _Pair) -> Iterator[int]:
        """Gives this rank's place in the pair, with that GPU and our stream on it made current."""
        side = int(pair[1].rank == self.ranks.world.rank)
        with torch.cuda.stream(self._streams[pair[side]]) if self._streams else contextlib.nullcontext():
            yield side

    def _wait_for_streams(self) -> None:
        for stream in self._streams.values():
            stream.synchronize()

    @contextlib.contextmanager
    def _ending_the_job_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.ranks.world.fail(f"In {self._carrier}: {error}")
            raise
