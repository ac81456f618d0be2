"""A device: its arena, its backend, and the loop that replays its instructions."""

import functools
import itertools
import math
import mmap
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from stageline.backends.base import Array, Backend, Storage, handed_over, in_turn
from stageline.compiler.lowering.simulation import Span
from stageline.compiler.plan import (
    Extent,
    Fetch,
    Instruction,
    Kernel,
    Kind,
    Load,
    Move,
    Plan,
    Program,
    Recv,
    Run,
    Send,
    Share,
    coordinate_name,
)
from stageline.ir.graph import Node, Role, Shape, Value
from stageline.ir.parts import Piece, coordinates, pieces
from stageline.ir.sizes import FIXED, Sizes
from stageline.runtime.distributed.collectives import Group, exchange, share
from stageline.runtime.distributed.transport import Address, Link, Routes, Stopped, Transport
from stageline.runtime.feeds import Resident, micro_batch
from stageline.runtime.variables import Variables

_MESSAGES = (Send, Recv)


@dataclass
class Stopwatch:
    """What a profiled replay records."""

    prelude: float = 0.0  # seconds, for each step
    instructions: dict[int, list[Span]] = field(default_factory=lambda: defaultdict(list))  # by device, less waiting
    kernels: dict[Kernel, list[Span]] = field(default_factory=lambda: defaultdict(list))  # each time that it ran


@dataclass
class Streams:
    """The host's side of one replay."""

    feeds: Mapping[str, Any]  # each has an array for each micro-batch
    deliver: Callable[[str, int, int, np.ndarray], None]  # an output's name, micro-batch and replica; a borrowed array
    settings: Mapping[str, Any] = field(default_factory=dict)
    batches: range = range(1)  # the replay's micro-batches, which the replicas take in turn
    stopwatch: Stopwatch | None = None
    sizes: Sequence[Sizes] = ()  # of each micro-batch, if the plan has open axes
    resident: Mapping[str, Sequence[Resident]] = field(default_factory=dict)  # for the outputs that are not delivered


@dataclass
class _Binding:
    """A program and the arrays at its edges, for one slot."""

    storage: Storage
    constants: dict[Value, np.ndarray]  # those that hold sizes
    run: Callable[[], None] = lambda: None
    arrays: dict[Value, Array] = field(default_factory=dict)  # at the present sizes
    earlier: weakref.WeakKeyDictionary[Sizes, dict[Value, Array]] = field(default_factory=weakref.WeakKeyDictionary)
    kernels: Sequence[Callable[[], None]] = ()

    def resize(self, sizes: Sizes) -> None:
        self.storage.sizes, self.arrays = sizes, self.earlier.setdefault(sizes, {})
        for value, array in self.constants.items():
            array[...] = sizes.array(np.asarray(value.const), value.dtype)

    def array(self, value: Value) -> Array:
        if value not in self.arrays:
            self.arrays[value] = self.storage(value)
        return self.arrays[value]

    def run_timed(self, program: Program, watch: Stopwatch, backend: Backend) -> None:
        for kernel, run in zip(program.kernels, self.kernels, strict=True):
            start = time.perf_counter()
            run()
            backend.wait()
            watch.kernels[kernel].append((start, time.perf_counter()))


class Worker:
    def __init__(self, address: Address, replicas: int, backend: Backend, variables: Variables) -> None:
        self.address, self.replicas, self.backend, self.variables = address, replicas, backend, variables
        self.replica, self.number, self.shard = address
        self._arena: Array = np.empty(0, np.uint8)  # shared by every plan, as only one runs at a time
        # Strings and opaque values, by their place in the arena.
        self._objects: dict[tuple[int, Shape], np.ndarray] = {}
        self._bindings: weakref.WeakKeyDictionary[Program, dict[int, _Binding]] = weakref.WeakKeyDictionary()
        self._mesh: tuple[int, ...] = ()  # these three are the present replay's
        self._transport = Transport(Routes())
        self._sizes: Sequence[Sizes] = ()  # of its micro-batches

    def load(self, plan: Plan) -> None:
        self.backend.load([program for program in plan.programs if program.device == self.number])
        needed = plan.devices[self.number].memory.arena
        if needed > self._arena.size:
            self._bindings.clear()
            self._arena = np.empty(0, np.uint8)  # so that both are never held
            self._arena = self.backend.zeros((needed,), self._arena.dtype)

    def warm_up(self, plan: Plan) -> None:
        """The system provides a page when it is first written, and a program is bound when it is first run."""
        device = plan.devices[self.number]
        own = (x for x in device.variables if plan.keepers.get(x, self.replica) == self.replica)
        for array in (self._arena, *(self.variables.on(self.address, x) for x in own)):
            if isinstance(array, np.ndarray) and array.flags.c_contiguous and not array.dtype.hasobject:
                array.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE] |= 0
        for each in () if plan.open else device.instructions:
            if isinstance(each, Run) and each.program.replica in (None, self.replica):
                self._bind(each.program, each.micro)

    def replay(
        self, instructions: Sequence[Instruction], streams: Streams, transport: Transport, mesh: tuple[int, ...] = ()
    ) -> None:
        self._transport, self._mesh = transport, mesh
        self._take_sizes(streams)
        self.backend.replay(lambda: self._follow(instructions, streams))

    def _take_sizes(self, streams: Streams) -> None:
        self._sizes = (
            [streams.sizes[n] for n in streams.batches[self.replica :: self.replicas]] if streams.sizes else ()
        )

    def _follow(self, instructions: Sequence[Instruction], streams: Streams) -> None:
        watch = None if self.replica or self.shard else streams.stopwatch
        batches = streams.batches[self.replica :: self.replicas]
        all_due = self.replicas == 1
        for instruction in instructions:
            start = time.perf_counter() if watch else 0.0
            if all_due or self._is_due(instruction, len(batches)):
                start = self._do(instruction, batches, streams, watch) or start
            if watch:
                watch.instructions[self.number].append((start, time.perf_counter()))

    def _is_due(self, instruction: Instruction, batches: int) -> bool:
        """The last replicas may have one micro-batch less, and some programs are one replica's alone."""
        if isinstance(instruction, Share) or (isinstance(instruction, _MESSAGES) and instruction.value.is_variable):
            return True
        program = instruction.program
        return instruction.micro < batches if program.phase.repeats else program.replica in (None, self.replica)

    def _do(self, instruction: Instruction, batches: range, streams: Streams, watch: Stopwatch | None) -> float | None:
        """Returns when it stopped waiting, if it may have had to."""
        match instruction:
            case Load(program, micro, value) if value.role is Role.FEED:
                content = micro_batch(streams.feeds[value.name], batches[micro])
                if isinstance(content, Resident):
                    self._array(program, micro, value)[...] = content.array
                else:
                    self.backend.feed(value, self._array(program, micro, value), content)
            case Load(program, micro, value):
                self.backend.feed(value, self._array(program, micro, value), self._setting(value.name, streams))
            case Recv():
                return self._receive(instruction)
            case Run(program, micro):
                if self._transport.stopped:
                    raise Stopped
                bound = self._bind(program, micro)
                bound.run_timed(program, watch, self.backend) if watch else bound.run()
            case Send():
                return self._send(instruction)
            case Fetch(program, micro, value, name) if not self.shard and name in streams.resident:
                streams.resident[name][batches[micro]].array = handed_over(self._array(program, micro, value).copy())
            case Fetch(program, micro, value, name) if not self.shard:
                number = batches[micro] if program.phase.repeats else streams.batches[0]
                deliver = functools.partial(streams.deliver, name, number, self.replica)
                self.backend.fetch(self._array(program, micro, value), deliver)
            case Share(program, micro, values, root):
                peers = [self.address._replace(replica=replica) for replica in range(self.replicas)]
                arrays = [self._array(program, micro, x) for x in values]
                share(Group(self._transport, peers, self.replica, lends=True), arrays, root)
        return None

    def _setting(self, name: str, streams: Streams) -> Any:
        if name in streams.settings:
            return streams.settings[name]
        return {coordinate_name(axis): x for axis, x in enumerate(coordinates(self._mesh, self.shard))}[name]

    def _send(self, x: Send) -> float | None:
        array, began = self._array(x.program, x.micro, x.move.sent if x.move else x.value), None
        for piece in (piece for piece in self._pieces(x.move) if piece.source == self.shard):
            link = Link(self.address, Address(self.replica, x.target, piece.target), (self.number, x.target, x.value))
            began = self._transport.send(link, x.micro, array[piece.taken])
        return began

    def _receive(self, x: Recv) -> float | None:
        array, began = self._array(x.program, x.micro, x.value), None
        for piece in (piece for piece in self._pieces(x.move) if piece.target == self.shard):
            link = Link(Address(self.replica, x.source, piece.source), self.address, (x.source, self.number, x.value))
            began = self._transport.receive(link, x.micro, array[piece.placed])
        return began

    def _pieces(self, move: Move | None) -> list[Piece]:
        return pieces(move.source, move.target) if move else [Piece(self.shard, self.shard, (...,), (...,))]

    def _exchange(self, node: Node, x: Array, y: Array) -> None:
        """With the shards that differ from this one along the node's axis alone."""
        axis = node.attrs["axis"]
        me, stride = coordinates(self._mesh, self.shard)[axis], math.prod(self._mesh[axis + 1 :])
        peers = [self.address._replace(shard=self.shard + (n - me) * stride) for n in range(self._mesh[axis])]
        exchange(Group(self._transport, peers, me), x, y, node.attrs["source"], node.attrs["target"])

    def _array(self, program: Program, micro: int, value: Value) -> Array:
        return self.variables.on(self.address, value) if value.is_variable else self._bind(program, micro).array(value)

    def take_apart(self, instructions: Sequence[Instruction], streams: Streams) -> None:
        """Binds the kernels one by one, so that they can be timed."""
        self._take_sizes(streams)
        for program, bound in (
            (x.program, self._bind(x.program, x.micro)) for x in instructions if x.program.replica in (None, 0)
        ):
            singles = (replace(program, kernels=[kernel]) for kernel in program.kernels)
            bound.kernels = bound.kernels or [self._runnable(single, bound.storage) for single in singles]

    def _bind(self, program: Program, micro: int) -> _Binding:
        slots, slot = self._bindings.get(program) or self._bindings.setdefault(program, {}), micro % program.slots
        sizes = self._sizes[micro] if micro < len(self._sizes) else FIXED
        if (bound := slots.get(slot)) is None:
            bound = self._storage(program.extents, slot, sizes)
            bound.run = self._runnable(program, bound.storage)
            slots[slot] = bound
        if bound.storage.sizes is not sizes and program.phase.repeats:
            bound.resize(sizes)
        return bound

    def _storage(self, extents: Mapping[Value, Extent], slot: int, sizes: Sizes) -> _Binding:
        """It must not hold the program itself, which would keep both alive for good."""
        constants: dict[Value, np.ndarray] = {}

        def find(value: Value) -> Array:
            if value.holds_sizes:
                return constants.setdefault(value, storage.sizes.array(np.asarray(value.const), value.dtype))
            if value.const is not None:
                return np.require(value.const, requirements=["C", "A"])
            if value.is_variable:
                return self.variables.on(self.address, value)
            start, shape = extents[value].start(slot), storage.sizes.shape(value.shape)
            if value.dtype.hasobject:
                return self._objects.setdefault((start, shape), np.empty(shape, object))
            return self._arena[start : start + math.prod(shape) * value.dtype.itemsize].view(value.dtype).reshape(shape)

        storage = Storage(find, sizes)
        return _Binding(storage, constants)

    def _runnable(self, program: Program, storage: Storage) -> Callable[[], None]:
        """The backend runs what lies between the exchanges."""
        steps: list[Callable[[], None]] = []
        for ours, kernels in itertools.groupby(program.kernels, lambda kernel: kernel.kind is Kind.EXCHANGE):
            if not ours:
                steps.append(self.backend.bind(replace(program, kernels=list(kernels)), storage))
            for (node,) in (kernel.nodes for kernel in kernels) if ours else ():
                steps.append(functools.partial(self._exchange_in, replace(program, kernels=[]), storage, node))
        return in_turn(steps)

    def _exchange_in(self, program: Program, storage: Storage, node: Node) -> None:
        self._exchange(node, self.backend.viewed(program, storage, node.operands[0]), storage(node.output))

    def close(self) -> None:
        self._bindings.clear()
        self._objects.clear()
        self._arena = np.empty(0, np.uint8)
        self.backend.close()
