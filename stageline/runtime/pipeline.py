"""The devices together: a thread for each, started and stopped as one."""

import math
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from importlib import import_module
from typing import Any

import numpy as np

from stageline.backends.base import Array, Backend
from stageline.compiler.lowering.cost import program_seconds
from stageline.compiler.plan import Instruction, Plan
from stageline.compiler.targets import TYPICAL_CPU, core_shares
from stageline.ir.errors import Error
from stageline.ir.graph import Shape
from stageline.ir.limits import MOST_WORKERS, OutOfRoom, check_memory
from stageline.ir.printing import format_bytes
from stageline.runtime.distributed.transport import Address, Ranks, Routes, Stopped, Transport, Wire, addresses
from stageline.runtime.distributed.world import ALONE, World
from stageline.runtime.interrupts import interrupts_deferred
from stageline.runtime.variables import Variables
from stageline.runtime.worker import Streams, Worker

_BRIEF = 0.05  # seconds


class Pipeline:
    def __init__(
        self, backend: type[Backend], variables: Variables, threads: int | None = None, world: World = ALONE
    ) -> None:
        """Unless each is to have so many `threads`, this rank's devices share its cores."""
        self._backend, self._variables, self._share, self.ranks = backend, variables, threads, Ranks(world)
        self._workers: dict[Address, tuple[Worker, ThreadPoolExecutor]] = {}
        self._host: Worker | None = None
        self._wire = Wire(self.ranks)
        self._routes: weakref.WeakKeyDictionary[Plan, Routes] = weakref.WeakKeyDictionary()
        self._alone: weakref.WeakKeyDictionary[Plan, tuple[Worker, float]] = weakref.WeakKeyDictionary()
        self._nowhere = Transport(Routes())  # for a worker that is on its own
        self._lasting: dict[int, tuple[dict[Any, int], int]] = {}  # each device's variables, and its other bytes

    def load(self, plan: Plan) -> None:
        world, opset = self.ranks.world, plan.graph.opset
        if first := not self._lasting:
            self.ranks = Ranks(world, plan.replicas, tuple(map(math.prod, plan.meshes[: plan.host])))
        if self.ranks.workers > MOST_WORKERS * world.size:
            raise Error(f"One process runs {MOST_WORKERS:,} devices at most, and the plan has {self.ranks.workers:,}.")
        self._routes[plan] = Routes.of(plan, self.ranks)
        self._check_room(plan)
        here = self._addresses(plan)
        shares = core_shares(max(sum(x.device != plan.host for x in here), 1) * world.sharing)
        for position, address in enumerate(here):
            if address not in self._workers:
                # Shards must round alike, or their copies of a weight would drift apart.
                share = shares[-1] if plan.axes else shares[position * world.sharing % len(shares)]
                index = None if address.device == plan.host else self.ranks.number(address)
                backend = self._backend(opset, self._share or share, index)
                thread = ThreadPoolExecutor(1, f"stageline-device{address.device}")
                self._workers[address] = Worker(address, plan.replicas, backend, self._variables), thread
        if first:
            self._wire = self._open_wire()
        for address in here:
            self._workers[address][0].load(plan)
        if len(here) == self.ranks.workers == world.size == 1 and (seconds := _seconds_alone(plan)) is not None:
            self._alone[plan] = self._workers[here[0]][0], seconds
        if plan.prelude:
            self._host = self._host or Worker(Address(), 1, self._backend(opset, 1), self._variables)
            self._host.load(plan.prelude)

    def _open_wire(self) -> Wire:
        if self.ranks.world.size == 1 or not self._backend.carrier:
            return Wire(self.ranks)
        backends = {address: worker.backend for address, (worker, _) in self._workers.items()}
        return import_module("stageline.runtime.nccl.wire").open_wire(self.ranks, self._backend.carrier, backends)

    def _zeros(self, address: Address, shape: Shape, dtype: np.dtype) -> Array:
        return self._workers[address][0].backend.zeros(shape, dtype)

    def _addresses(self, plan: Plan) -> list[Address]:
        return sorted(
            x for device in range(len(plan.devices)) for x in addresses(plan, device) if self.ranks.is_here(x)
        )

    def _check_room(self, plan: Plan) -> None:
        """Variables and arenas outlast the plan that they were made for, so all plans must fit together."""
        lasting = dict(self._lasting)
        for number, (device, chip) in enumerate(zip(plan.devices, plan.chips, strict=True)):
            variables, rest = lasting.get(number, ({}, 0))
            own = {(x.name, x.parts or x.panels): x.nbytes for x in device.variables if x not in plan.keepers}
            if plan.keepers:  # all state stands under one name, as much of it as any one replica has
                own["", None] = (
                    device.memory.weights + device.memory.gradients + device.memory.optimizer - sum(own.values())
                )
            variables, rest = lasting[number] = variables | own, max(rest, device.memory.total - sum(own.values()))
            if (total := sum(variables.values()) + rest) > chip.memory:
                raise OutOfRoom(
                    f"Beside what device {number} already holds, this would take {format_bytes(total)} of its "
                    f"{format_bytes(chip.memory)}. Use a smaller batch, or a session of its own."
                )
        on_host = [x for x in self._addresses(plan) if self._backend.shares_host_memory or x.device == plan.host]
        held = sum(sum(lasting[x.device][0].values()) + lasting[x.device][1] for x in on_host)
        check_memory("The plan", held, "Try a smaller micro-batch, or recompute=True.")
        self._lasting = lasting

    def warm_up(self, plan: Plan) -> None:
        """Does what the plan's first replay would have to, and changes no value."""
        self._variables.serve(plan, self.ranks, self._zeros)
        for address in self._addresses(plan):
            worker, thread = self._workers[address]
            thread.submit(worker.warm_up, plan).result()

    def run_prelude(self, plan: Plan, streams: Streams) -> None:
        assert self._host and plan.prelude
        self._host.replay(plan.prelude.devices[0].passes, streams, self._nowhere)

    def replay(self, plan: Plan, streams: Streams, updated: Callable[[], None] = lambda: None) -> None:
        """The passes can be stopped. Once they are through, the update is made whole, and `updated` is called."""
        self._variables.serve(plan, self.ranks, self._zeros)
        if (worker := self._if_brief(plan, streams)) and not streams.stopwatch:
            try:
                worker.replay(plan.devices[0].passes, streams, self._nowhere)
            except Exception as error:
                raise _failure(worker, error) from (None if isinstance(error, Error) else error)
            return updated()
        transport = Transport(self._routes[plan], self._wire)
        here = {x: plan.devices[x.device] for x in self._addresses(plan)}
        for address in (address for address in here if streams.stopwatch and not (address.replica or address.shard)):
            self._workers[address][0].take_apart(here[address].instructions, streams)
        self._wire.prepare(plan, self._routes[plan], len(streams.batches))
        with self._wire.carrying(plan, len(streams.batches), update=False):
            self._together(plan, {address: device.passes for address, device in here.items()}, streams, transport)
        with interrupts_deferred():
            if any(device.update for device in plan.devices):
                with self._wire.carrying(plan, len(streams.batches), update=True):
                    self._together(plan, {address: x.update for address, x in here.items()}, streams, transport)
            return updated()

    def _if_brief(self, plan: Plan, streams: Streams) -> Worker | None:
        """Then waking a thread would take much of the time, and Ctrl-C can wait: the caller runs the plan itself."""
        worker, seconds = self._alone.get(plan, (None, 0.0))
        if plan.open and streams.sizes:  # the estimate is for its capacity
            seconds *= max(x.fullness for x in streams.sizes)
        return worker if seconds < _BRIEF else None

    def _together(
        self, plan: Plan, lists: dict[Address, list[Instruction]], streams: Streams, transport: Transport
    ) -> None:
        def work(worker: Worker, instructions: Sequence[Instruction]) -> None:
            try:
                worker.replay(instructions, streams, transport, plan.meshes[worker.number])
            except BaseException as error:
                self.ranks.world.fail(str(_failure(worker, error)))
                transport.stop()
                raise

        futures: dict[Worker, Future[None]] = {}
        try:
            with interrupts_deferred():
                for address, instructions in lists.items():
                    worker, thread = self._workers[address]
                    futures[worker] = thread.submit(work, worker, instructions)
            wait(futures.values())
        except BaseException:  # Ctrl-C. The buffers are in use until each worker's C call returns.
            with interrupts_deferred():
                self.ranks.world.fail("It was interrupted in the middle of a step.")
                transport.stop()
                for worker in futures:
                    worker.backend.cancel(True)
                wait(futures.values())
                for worker in futures:
                    worker.backend.cancel(False)
            raise
        for worker, future in futures.items():
            if (error := future.exception()) and not isinstance(error, Stopped):
                raise _failure(worker, error) from (None if isinstance(error, Error) else error)
        transport.flush()

    def close(self) -> None:
        for worker, thread in self._workers.values():
            thread.shutdown()
            worker.close()
        self._wire.close()
        if self._host:
            self._host.close()
        self._workers, self._host = {}, None


def _seconds_alone(plan: Plan) -> float | None:
    """An estimate for one device, if the plan changes no weight and is sure to end."""
    if plan.devices[0].update or any(node.is_dynamic or node.bodies for node in plan.graph.nodes):
        return None
    with plan.at_capacity():
        return plan.micro_batches * sum(program_seconds(x, TYPICAL_CPU.chips[0]) for x in plan.programs)


def _failure(worker: Worker, error: BaseException) -> Error:
    device = (
        f"{worker.number}"
        + f", shard {worker.shard}" * bool(worker.shard)
        + f" of replica {worker.replica}" * (worker.replicas > 1)
    )
    if isinstance(error, Error):
        return Error(f"On device {device}: {error}")
    return Error(f"Device {device} failed with {type(error).__name__}: {error}")
