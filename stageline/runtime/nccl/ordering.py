"""One order for all of a job's transfers between ranks, which follows from the plan alone.

Stand-ins for the workers go through their instructions with no data, and note what they send and receive.
Those notes are then played against each other, at the plan's predicted times.
A transfer takes its place in the order when it is received.

So all that a transfer waits for comes earlier in the order, and the first unfinished one can always go ahead.
Ranks that each make their transfers one at a time, in this order, cannot deadlock. Wrong times only cost speed.
"""

from __future__ import annotations

import heapq
import math
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from stageline.backends.base import Array, Backend
from stageline.compiler.lowering.cost import kernel_work, priced
from stageline.compiler.plan import Instruction, Kind, Plan, Program, Recv, Run, Send, Share
from stageline.ir.errors import Error
from stageline.ir.graph import Shape, Value
from stageline.ir.sizes import capacity
from stageline.runtime.distributed.transport import Address, Link, Routes, Transport, addresses
from stageline.runtime.variables import Variables
from stageline.runtime.worker import Stopwatch, Streams, Worker


class Transfer(NamedTuple):
    link: Link
    tag: int


def order_transfers(plan: Plan, routes: Routes, lists: Sequence[Sequence[Instruction]], batches: int) -> list[Transfer]:
    """For a replay of each device's list, on so many micro-batches of all replicas together."""
    notes = {}
    for device, instructions in enumerate(lists):
        for address in addresses(plan, device):
            notebook = _Notebook(routes)
            stand_in = _StandIn(address, plan, notebook)
            stand_in.replay(instructions, Streams({}, print, batches=range(batches)), notebook, plan.meshes[device])
            notes[address] = notebook.notes
    return _Play(plan, routes, notes).finish()


@dataclass(frozen=True)
class _Blank:
    """An array with no elements to read, and as much of NumPy's interface as the runtime uses."""

    shape: Shape
    dtype: np.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __getitem__(self, index: Any) -> _Blank:
        return replace(self, shape=np.empty(self.shape, [])[index].shape)  # whose elements take no bytes

    def __setitem__(self, index: Any, content: Any) -> None:
        pass

    def reshape(self, shape: int | Shape) -> _Blank:
        return replace(self, shape=np.empty(self.shape, []).reshape(shape).shape)

    def copy(self) -> _Blank:
        return self

    def __array_ufunc__(self, *arguments: Any, **keywords: Any) -> _Blank:
        return self

    def __array_function__(self, function: Any, types: Any, arguments: Sequence[Any], keywords: Any) -> _Blank:
        return replace(self, shape=(sum(x.size for x in arguments[0]),)) if function is np.concatenate else self


def _blank(value: Value) -> _Blank:
    """An open size changes only how long a message is, and not which are sent."""
    return _Blank(tuple(map(capacity, value.shape)), value.dtype)


class _Note(NamedTuple):
    sends: bool  # or else it receives
    transfer: Transfer
    nbytes: int
    after: float  # seconds of computing, since the worker's last note


class _Notebook(Transport):
    """Takes one worker's messages nowhere."""

    def __init__(self, routes: Routes) -> None:
        super().__init__(routes)
        self.notes, self.computed = deque[_Note](), 0.0

    def send(self, link: Link, number: int, array: Array) -> float:
        return self._note(True, link, number, array)

    def receive(self, link: Link, number: int, into: Array) -> float:
        return self._note(False, link, number, into)

    def _note(self, sends: bool, link: Link, number: int, array: Array) -> float:
        self.notes.append(_Note(sends, Transfer(link, self._tag(link, number)), array.nbytes, self.computed))
        self.computed = 0.0
        return 0.0


class _StandIn(Worker):
    """It sends and receives by the real worker's code, so the two cannot disagree."""

    def __init__(self, address: Address, plan: Plan, notebook: _Notebook) -> None:
        super().__init__(address, plan.replicas, Backend(plan.graph.opset, 1), Variables())
        self._chip, self._notebook = plan.chips[address.device], notebook

    def _do(self, instruction: Instruction, batches: range, streams: Streams, watch: Stopwatch | None) -> float | None:
        if isinstance(instruction, Send | Recv | Share):
            super()._do(instruction, batches, streams, watch)
        for kernel in instruction.program.kernels if isinstance(instruction, Run) else ():
            if kernel.kind is Kind.EXCHANGE:
                (node,) = kernel.nodes
                self._exchange(node, *map(_blank, (node.operands[0], node.output)))
            else:
                self._notebook.computed += priced(kernel_work(kernel, instruction.program), self._chip)
        return None

    def _array(self, program: Program, micro: int, value: Value) -> Array:
        return _blank(value)


class _Play:
    """The worker whose next note is due first takes it, unless it must wait for a message or for room in a mailbox."""

    def __init__(self, plan: Plan, routes: Routes, notes: dict[Address, deque[_Note]]) -> None:
        self.chips, self.routes, self.notes = plan.chips, routes, notes
        # A heap. Of two that are due at once, the one that has been idle for longer is first.
        self.due = sorted((own[0].after, own[0].after, worker) for worker, own in notes.items() if own)
        self.idle_since = {worker: since for _, since, worker in self.due}
        self.waiting: dict[Hashable, Address] = {}  # for a transfer to be sent, or for room on a link
        self.sent, self.taken = Counter[Transfer](), Counter[Link]()
        self.free: dict[int, float] = defaultdict(float)  # when each rank's latest transfer ends
        self.order: list[Transfer] = []

    def finish(self) -> list[Transfer]:
        while self.due:
            now, _, worker = heapq.heappop(self.due)
            own = self.notes[worker]
            ended = (self.send if own[0].sends else self.receive)(own[0], now)
            if ended is not None:
                own.popleft()
                if own:
                    self.idle_since[worker] = ended + own[0].after
                    self.resume(worker, self.idle_since[worker])
        if self.waiting or self.sent.total():
            raise Error("The plan would deadlock: its workers' messages do not match.")
        return self.order

    def send(self, note: _Note, now: float) -> float | None:
        link = note.transfer.link
        if self.taken[link] == self.routes.mailboxes.get(link.channel):  # type: ignore[arg-type]
            self.waiting[link] = link.source
            return None
        self.taken[link] += 1
        self.sent[note.transfer] += 1
        self.wake(note.transfer, now)
        return now

    def receive(self, note: _Note, now: float) -> float | None:
        link = note.transfer.link
        if not self.sent[note.transfer]:
            self.waiting[note.transfer] = link.target
            return None
        source, target = self.routes.ranks.of(link.source), self.routes.ranks.of(link.target)
        if source != target:
            if (start := max(self.free[source], self.free[target])) > now:
                self.resume(link.target, start)
                return None
            chip = self.chips[link.target.device]
            now = self.free[source] = self.free[target] = now + chip.latency + note.nbytes / chip.link
            self.order.append(note.transfer)
        self.sent[note.transfer] -= 1
        self.taken[link] -= 1
        self.wake(link, now)
        return now

    def wake(self, awaited: Hashable, now: float) -> None:
        if awaited in self.waiting:
            self.resume(self.waiting.pop(awaited), now)

    def resume(self, worker: Address, time: float) -> None:
        heapq.heappush(self.due, (time, self.idle_since[worker], worker))
