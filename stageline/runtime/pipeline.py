"""The devices together: a thread for each, started and stopped as one."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

from stageline.backends.base import Backend
from stageline.compiler.plan import Instruction, Plan
from stageline.compiler.targets import core_shares
from stageline.ir.errors import Error
from stageline.ir.printing import format_bytes
from stageline.runtime.interrupts import interrupts_deferred
from stageline.runtime.transport import Stopped, Transport
from stageline.runtime.variables import Variables
from stageline.runtime.worker import Streams, Worker


class Pipeline:
    def __init__(self, backend: type[Backend], variables: Variables, threads: int | None = None) -> None:
        """Unless each is to have so many `threads`, the devices share the cores."""
        self._backend, self._variables, self._share = backend, variables, threads
        self._workers: list[Worker] = []
        self._threads: list[ThreadPoolExecutor] = []
        self._host: Worker | None = None
        self._lasting: dict[int, tuple[dict[str, int], int]] = {}  # each device's variables, and its other bytes

    def load(self, plan: Plan) -> None:
        count, opset = len(plan.devices), plan.graph.opset
        self._check_room(plan)
        shares = [self._share] if self._share else core_shares(count - (plan.host is not None))
        for number in range(len(self._workers), count):
            self._workers.append(Worker(number, self._backend(opset, shares[number % len(shares)]), self._variables))
            self._threads.append(ThreadPoolExecutor(1, f"stageline-device{number}"))
        for worker in self._workers[:count]:
            worker.load(plan)
        if plan.prelude:
            self._host = self._host or Worker(0, self._backend(opset, 1), self._variables)
            self._host.load(plan.prelude)

    def _check_room(self, plan: Plan) -> None:
        """Variables and arenas outlast the plan that they were made for, so all plans must fit together."""
        lasting = dict(self._lasting)
        for number, (device, chip) in enumerate(zip(plan.devices, plan.chips, strict=True)):
            variables, rest = lasting.get(number, ({}, 0))
            own = {value.name: value.nbytes for value in device.variables}
            variables, rest = lasting[number] = variables | own, max(rest, device.memory.total - sum(own.values()))
            if (total := sum(variables.values()) + rest) > chip.memory:
                raise Error(
                    f"Beside what device {number} already holds, this would take {format_bytes(total)} of its "
                    f"{format_bytes(chip.memory)}. Use a smaller batch, or a session of its own."
                )
        self._lasting = lasting

    def run_prelude(self, plan: Plan, streams: Streams) -> None:
        assert self._host and plan.prelude
        self._host.replay(plan.prelude.devices[0].passes, streams, Transport({}))

    def replay(self, plan: Plan, streams: Streams, updated: Callable[[], None] = lambda: None) -> None:
        """The passes can be stopped. Once they are through, the update is made whole, and `updated` is called."""
        self._variables.serve(plan)
        for worker, device in zip(self._workers, plan.devices if streams.stopwatch else (), strict=False):
            worker.take_apart(device.instructions)
        transport = Transport(plan.mailboxes)
        self._together([device.passes for device in plan.devices], streams, transport)
        with interrupts_deferred():
            if any(device.update for device in plan.devices):
                self._together([device.update for device in plan.devices], streams, transport)
            updated()

    def _together(self, lists: list[list[Instruction]], streams: Streams, transport: Transport) -> None:
        def work(worker: Worker, instructions: Sequence[Instruction]) -> None:
            try:
                worker.replay(instructions, streams, transport)
            except BaseException:
                transport.stop()
                raise

        futures: list[Future[None]] = []
        try:
            with interrupts_deferred():
                for thread, worker, instructions in zip(self._threads, self._workers, lists, strict=False):
                    futures.append(thread.submit(work, worker, instructions))
            wait(futures)
        except BaseException:  # Ctrl-C. The buffers are in use until each worker's C call returns.
            with interrupts_deferred():
                transport.stop()
                wait(futures)
            raise
        for number, future in enumerate(futures):
            error = future.exception()
            if isinstance(error, Error):
                raise Error(f"On device {number}: {error}") from None
            if error and not isinstance(error, Stopped):
                raise Error(f"Device {number} failed with {type(error).__name__}: {error}") from error

    def close(self) -> None:
        for thread in self._threads:
            thread.shutdown()
        for worker in [*self._workers, *filter(None, [self._host])]:
            worker.close()
        self._workers, self._threads, self._host = [], [], None
