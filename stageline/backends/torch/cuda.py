"""The torch backend on a GPU. A device is a stream, and its worker only queues work, so it runs ahead of that."""

import functools
import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from stageline.backends.base import Array, Storage, in_turn
from stageline.backends.torch.arrays import DeviceArray, host_array, host_tensor
from stageline.backends.torch.backend import Binder, TorchBackend
from stageline.backends.torch.triton.launches import Launches
from stageline.backends.torch.triton.lowering import LOWERING, is_triton, launches
from stageline.compiler.passes import no_collection
from stageline.compiler.plan import Kernel, Program
from stageline.ir.graph import Shape, Value
from stageline.ir.machine import cores

_LEAD = 4  # programs that a worker may queue ahead. Their feeds and messages take memory meanwhile.
# Loading a kernel and emptying PyTorch's cache wait for the whole GPU, which no thread may do while another captures.
_preparing = threading.RLock()


@dataclass(eq=False)
class _Steady:
    """What is known of a run of kernels, after its first launch."""

    threads: set[int] = field(default_factory=set)  # that have launched it, and so have cuBLAS's and cuDNN's handles
    graph: Any = None


class CudaBackend(TorchBackend):
    """The host's worker, which has no index, stays on the CPU."""

    carrier, lowering = "nccl", LOWERING
    shares_host_memory = False

    def __init__(self, opset: int, threads: int, index: int | None = None) -> None:
        self._index = index
        super().__init__(opset, threads, index)
        if index is not None:
            # PyTorch hands out 32 streams of each priority in turn, and no other work may land in one that captures.
            self._stream, self._uploads = torch.cuda.Stream(self.device, priority=-1), torch.cuda.Stream(self.device)
            self._pool = torch.cuda.graph_pool_handle()
        self._fetches: deque[tuple[Any, Callable[[], None]]] = deque()
        self._queued: deque[Any] = deque()  # an event for each program
        self._steady: dict[weakref.ref[Callable[[], None]], _Steady] = {}

    def choose_device(self, index: int | None) -> torch.device:
        return torch.device("cpu") if index is None else torch.device("cuda", index % torch.cuda.device_count())

    def zeros(self, shape: Shape, dtype: np.dtype) -> DeviceArray:
        array = super().zeros(shape, dtype)
        self.wait()  # they are made on the caller's stream, which ours does not wait for
        return array

    def wait(self) -> None:
        if self._index is not None:
            torch.cuda.current_stream(self.device).synchronize()

    def feed(self, value: Value, array: Array, content: Any) -> None:
        """An upload has a stream of its own, so it is done while earlier micro-batches compute."""
        if self._index is None or value.dtype.hasobject:
            return super().feed(value, array, content)
        tensor = host_tensor(content, value.dtype)
        if tensor.numel() == 1:
            array.tensor.fill_(tensor.item())
            return None
        with torch.cuda.stream(self._uploads):
            arrived = tensor.pin_memory().to(self.device, non_blocking=True)
        array[...] = DeviceArray(arrived, value.dtype, self._uploads.record_event())
        return None

    def fetch(self, array: Array, deliver: Callable[[np.ndarray], None]) -> None:
        if self._index is None or not isinstance(array, DeviceArray):
            return super().fetch(array, deliver)
        copy = torch.empty_like(array.tensor, device="cpu").pin_memory().copy_(array.tensor, non_blocking=True)
        self._fetches.append((self._stream.record_event(), lambda: deliver(host_array(copy, array.dtype))))
        while self._fetches and self._fetches[0][0].query():
            self._fetches.popleft()[1]()
        return None

    def replay(self, instructions: Callable[[], None]) -> None:
        if self._index is None:
            return super().replay(instructions)
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            if any(launch() is None for launch in self._steady):
                self._forget_graphs()
            try:
                super().replay(instructions)
            finally:
                self.wait()
                fetches, self._fetches = self._fetches, deque()
        for _, deliver in fetches:
            deliver()
        return None

    def binder(self, kernel: Kernel, program: Program) -> Binder:
        if self._index is None or not is_triton(kernel):
            return super().binder(kernel, program)
        return functools.partial(Launches, launches(kernel, program, self.lookup_number), device=self.device)

    def bind(self, program: Program, storage: Storage) -> Callable[[], None]:
        queue = super().bind(program, storage)

        def run() -> None:
            queue()
            self._queued.append(self._stream.record_event())
            if len(self._queued) > _LEAD:
                self._queued.popleft().synchronize()

        return queue if self._index is None else run

    def joined(self, calls: list[Callable[[], Any]], lasting: bool = True) -> Callable[[], None]:
        """The first run compiles. The second is captured as a CUDA graph, which all later ones replay."""
        launch = in_turn(calls)
        if self._index is None or not calls:
            return launch

        def run() -> None:
            steady = self._steady.setdefault(weakref.ref(launch), _Steady()) if lasting else _Steady()
            if steady.graph or threading.get_ident() in steady.threads:
                steady.graph = steady.graph or self._captured(launch)
                steady.graph.replay()
            else:
                with _preparing:
                    self._compile(calls)
                    launch()
                steady.threads.add(threading.get_ident())

        return run

    def _forget_graphs(self) -> None:
        """They share a pool and cuBLAS's workspace, which PyTorch may free with any one of them. So all go together."""
        with _preparing:
            self._steady.clear()
            self._pool = torch.cuda.graph_pool_handle()

    def close(self) -> None:
        if self._index is not None:
            self._forget_graphs()

    def _compile(self, calls: list[Callable[[], Any]]) -> None:
        """On all cores. A launch would compile what it needs, but one kernel after another."""
        jobs = {key: job for x in calls if isinstance(x, Launches) for key, job in x.compilations().items()}

        def compile_one(job: Callable[[], Any]) -> None:
            with torch.cuda.device(self.device):
                job()

        if len(jobs) > 1:
            with ThreadPoolExecutor(min(cores(), 16), "stageline-compile") as pool:
                list(pool.map(compile_one, jobs.values()))

    def _captured(self, launch: Callable[[], None]) -> Any:
        """Nothing that a graph allocates outlives it, so all of a device's graphs share one pool."""
        graph = torch.cuda.CUDAGraph()
        with _preparing, no_collection():  # a collection might destroy another session's graph
            torch.cuda.empty_cache()  # what the first run freed is of no use to the pool, nor can a capture release it
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                launch()
            finally:
                graph.capture_end()
        return graph
