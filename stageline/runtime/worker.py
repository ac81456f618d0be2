"""A device: its arena, its backend, and the loop that replays its instructions."""

import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from stageline.backends.base import Backend, Storage, aligned
from stageline.compiler.plan import Fetch, Instruction, Kernel, Load, Plan, Program, Recv, Run, Send
from stageline.compiler.simulation import Span
from stageline.ir.graph import Role, Shape, Value
from stageline.runtime.transport import Stopped, Transport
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
    deliver: Callable[[str, int, np.ndarray], None]  # takes an output's name, its micro-batch, and a borrowed array
    settings: Mapping[str, Any] = field(default_factory=dict)
    first: int = 0  # the micro-batch that the replay calls number 0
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
    def __init__(self, number: int, backend: Backend, variables: Variables) -> None:
        self.number, self.backend, self.variables = number, backend, variables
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
        watch = streams.stopwatch
        for instruction in instructions:
            bound = self._bind(instruction.program, instruction.micro)
            start = time.perf_counter() if watch else 0.0
            match instruction:
                case Load(_, micro, value) if value.role is Role.FEED:
                    bound.arrays[value][...] = streams.feeds[value.name][streams.first + micro, ...]
                case Load(_, _, value):
                    bound.arrays[value][...] = streams.settings[value.name]
                case Recv(_, micro, value, source):
                    start = transport.receive((source, self.number, value), micro, bound.arrays[value])
                case Run(program):
                    if transport.stopped:
                        raise Stopped
                    bound.run_timed(program, watch) if watch else bound.run()
                case Send(_, micro, value, target):
                    start = transport.send((self.number, target, value), micro, bound.arrays[value])
                case Fetch(_, micro, value, name):
                    streams.deliver(name, streams.first + micro, bound.arrays[value])
            if watch:
                watch.instructions[self.number].append((start, time.perf_counter()))

    def take_apart(self, instructions: Sequence[Instruction]) -> None:
        """Binds the kernels one by one, so that they can be timed."""
        for program, bound in ((x.program, self._bind(x.program, x.micro)) for x in instructions):
            singles = (replace(program, kernels=[kernel]) for kernel in program.kernels)
            bound.kernels = bound.kernels or [self.backend.bind(single, bound.storage) for single in singles]

    def _bind(self, program: Program, micro: int) -> _Binding:
        slots, slot = self._bindings.setdefault(program, {}), micro % program.slots
        if slot not in slots:

            def storage(value: Value) -> np.ndarray:
                if value.const is not None:
                    return np.require(value.const, requirements=["C", "A"])
                if value.is_variable:
                    return self.variables.on(self.number, value.name)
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
