"""A device: its arena, its backend, and the loop that replays its instructions."""

import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from stageline.backends.base import Backend, Storage, aligned
from stageline.compiler.plan import Fetch, Instruction, Kernel, Load, Plan, Program, Recv, Run, Send, Share
from stageline.compiler.simulation import Span
from stageline.ir.graph import Role, Shape, Value
from stageline.runtime.collectives import share
from stageline.runtime.transport import Address, Stopped, Transport
from stageline.runtime.variables import Variables


@dataclass
class Stopwatch:
    """What a profiled replay records."""

    prelude: float = 0.0  # seconds, for each step
    instructions: dict[int, list[Span]] = field(default_factory=lambda: defaultdict(list))  # by device, less waiting
    kernels: dict[Kernel, list[Span]] = field(default_factory=lambda: defaultdict(list))  # each time that it ran


@dataclass
class Streams:
    """The host's side of one replay."""

    feeds: Mapping[str, np.ndarray]  # each with a first axis over micro-batches
    deliver: Callable[[str, int, int, np.ndarray], None]  # an output's name, micro-batch and replica; a borrowed array
    settings: Mapping[str, Any] = field(default_factory=dict)
    batches: range = range(1)  # the replay's micro-batches, which the replicas take in turn
    stopwatch: Stopwatch | None = None


@dataclass
class _Binding:
    """A program and the arrays at its edges, for one slot."""

    run: Callable[[], None]
    arrays: dict[Value, np.ndarray]
    storage: Storage
    kernels: Sequence[Callable[[], None]] = ()

    def run_timed(self, program: Program, watch: Stopwatch) -> None:
        for kernel, run in zip(program.kernels, self.kernels, strict=True):
            start = time.perf_counter()
            run()
            watch.kernels[kernel].append((start, time.perf_counter()))


class Worker:
    def __init__(self, address: Address, replicas: int, backend: Backend, variables: Variables) -> None:
        self.address, self.replicas, self.backend, self.variables = address, replicas, backend, variables
        self.replica, self.number = address
        self._arena = np.empty(0, np.uint8)  # shared by every plan, as only one runs at a time
        self._objects: dict[tuple[int, Shape], np.ndarray] = {}  # strings and boxes, by their place in the arena
        self._bindings: weakref.WeakKeyDictionary[Program, dict[int, _Binding]] = weakref.WeakKeyDictionary()

    def load(self, plan: Plan) -> None:
        self.backend.load([program for program in plan.programs if program.device == self.number])
        needed = plan.devices[self.number].memory.arena
        if needed > self._arena.size:
            self._bindings.clear()
            self._arena = np.empty(0, np.uint8)  # so that both are never held
            self._arena = aligned((needed,), self._arena.dtype)

    def replay(self, instructions: Sequence[Instruction], streams: Streams, transport: Transport) -> None:
        watch, batches = streams.stopwatch, streams.batches[self.replica :: self.replicas]
        for instruction in instructions:
            start = time.perf_counter() if watch else 0.0
            if self._is_due(instruction, len(batches)):
                start = self._do(instruction, batches, streams, transport) or start
            if watch and not self.replica:
                watch.instructions[self.number].append((start, time.perf_counter()))

    def _is_due(self, instruction: Instruction, batches: int) -> bool:
        """The last replicas may have one micro-batch less, and some programs are one replica's alone."""
        if isinstance(instruction, Share) or (isinstance(instruction, Send | Recv) and instruction.value.is_variable):
            return True
        program = instruction.program
        return instruction.micro < batches if program.phase.repeats else program.replica in (None, self.replica)

    def _do(self, instruction: Instruction, batches: range, streams: Streams, transport: Transport) -> float | None:
        """Returns when it stopped waiting, if it may have had to."""
        match instruction:
            case Load(program, micro, value) if value.role is Role.FEED:
                self._array(program, micro, value)[...] = streams.feeds[value.name][batches[micro], ...]
            case Load(program, micro, value):
                self._array(program, micro, value)[...] = streams.settings[value.name]
            case Recv(program, micro, value, source):
                channel = source, self.number, value
                return transport.receive((self.replica, source), channel, micro, self._array(program, micro, value))
            case Run(program, micro):
                if transport.stopped:
                    raise Stopped
                bound, watch = self._bind(program, micro), None if self.replica else streams.stopwatch
                bound.run_timed(program, watch) if watch else bound.run()
            case Send(program, micro, value, target):
                channel, array = (self.number, target, value), self._array(program, micro, value)
                return transport.send(self.address, (self.replica, target), channel, micro, array)
            case Fetch(program, micro, value, name):
                number = batches[micro] if program.phase.repeats else streams.batches[0]
                streams.deliver(name, number, self.replica, self._array(program, micro, value))
            case Share(_, _, values, root):
                share(
                    transport,
                    self.address,
                    self.replicas,
                    [self.variables.on(self.address, x.name) for x in values],
                    root,
                )
        return None

    def _array(self, program: Program, micro: int, value: Value) -> np.ndarray:
        return (
            self.variables.on(self.address, value.name)
            if value.is_variable
            else self._bind(program, micro).arrays[value]
        )

    def take_apart(self, instructions: Sequence[Instruction]) -> None:
        """Binds the kernels one by one, so that they can be timed."""
        for program, bound in (
            (x.program, self._bind(x.program, x.micro)) for x in instructions if x.program.replica in (None, 0)
        ):
            singles = (replace(program, kernels=[kernel]) for kernel in program.kernels)
            bound.kernels = bound.kernels or [self.backend.bind(single, bound.storage) for single in singles]

    def _bind(self, program: Program, micro: int) -> _Binding:
        slots, slot = self._bindings.setdefault(program, {}), micro % program.slots
        if slot not in slots:

            def storage(value: Value) -> np.ndarray:
                if value.const is not None:
                    return np.require(value.const, requirements=["C", "A"])
                if value.is_variable:
                    return self.variables.on(self.address, value.name)
                start = program.extents[value].start(slot)
                if value.dtype.hasobject:
                    return self._objects.setdefault((start, value.shape), np.empty(value.shape, object))
                return self._arena[start : start + value.nbytes].view(value.dtype).reshape(value.shape)

            edges = {value: storage(value) for value in (*program.inputs, *program.outputs)}
            slots[slot] = _Binding(self.backend.bind(program, storage), edges, storage)
        return slots[slot]

    def close(self) -> None:
        self._bindings.clear()
        self._objects.clear()
        self._arena = np.empty(0, np.uint8)
        self.backend.close()
