"""The torch backend on a GPU. A device is a stream, and its worker only queues work, so it runs ahead of that."""

import contextlib
import functools
import threading
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from stageline.backends.base import Array, in_turn
from stageline.backends.torch import attention
from stageline.backends.torch.arrays import DeviceArray, host_array, host_tensor
from stageline.backends.torch.backend import TorchBackend, Traced
from stageline.backends.torch.lowering import lowering
from stageline.compiler.passes import no_collection
from stageline.compiler.plan import KEY, Kernel
from stageline.compiler.targets import Target, gpus
from stageline.ir.errors import Error
from stageline.ir.graph import Shape, Value

_USABLE = 0.9  # of a GPU's memory. The rest is for CUDA's context, its libraries and the graphs' pools.
_LEAD = 4  # programs that a worker may queue ahead. Their feeds and messages take memory meanwhile.
# Tracing, capturing and the random generator all belong to the whole process.
_launching = threading.RLock()


def find_gpus(ranks: int) -> Target:
    """Under MPI, each rank is taken to have one at least."""
    if not torch.cuda.is_available():
        cause = "PyTorch finds no GPU" if torch.version.cuda else f"PyTorch {torch.__version__} was built without CUDA"
        advice = "To run the same backend on the CPU, use the target 'cpu' with the backend 'torch'."
        raise Error(f"The target 'cuda' needs an NVIDIA GPU, and {cause}. {advice} To plan for one, use 'h100'.")
    count = torch.cuda.device_count()
    return gpus(
        max(count, ranks), _USABLE * min(torch.cuda.get_device_properties(n).total_memory for n in range(count))
    )


@functools.lru_cache(4096)
def _compiled(module: torch.fx.GraphModule, signature: object) -> Callable[..., None]:
    """Each signature has code of its own, since torch.compile limits how often it compiles any one piece."""
    own = torch.fx.GraphModule(module, module.graph)
    return torch.compile(own, fullgraph=True, dynamic=False, options={"emulate_precision_casts": True})


@dataclass(eq=False)
class _Steady:
    """What is known of a run of kernels, after its first launch."""

    threads: set[int] = field(default_factory=set)  # that have launched it, and so have cuBLAS's and cuDNN's handles
    graph: Any = None


class CudaBackend(TorchBackend):
    """The host's worker, which has no seat, stays on the CPU."""

    carrier, lowering = "nccl", lowering(attention.gpu_takes)
    shares_host_memory = False

    def __init__(self, opset: int, threads: int, seat: int | None = None) -> None:
        self._seat = seat
        super().__init__(opset, threads, seat)
        if seat is not None:
            # PyTorch hands out 32 streams of each priority in turn, and no other work may land in one that captures.
            self._stream, self._uploads = torch.cuda.Stream(self.device, priority=-1), torch.cuda.Stream(self.device)
            self._pool, self._generator = torch.cuda.graph_pool_handle(), torch.Generator(self.device)
        self._fetches: deque[tuple[Any, Callable[[], None]]] = deque()
        self._queued: deque[Any] = deque()  # an event for each program
        self._steady: dict[weakref.ref[Callable[[], None]], _Steady] = {}
        self._key = b""

    def choose_device(self, seat: int | None) -> torch.device:
        return torch.device("cpu") if seat is None else torch.device("cuda", seat % torch.cuda.device_count())

    def zeros(self, shape: Shape, dtype: np.dtype) -> DeviceArray:
        array = super().zeros(shape, dtype)
        self.wait()  # they are made on the caller's stream, which ours does not wait for
        return array

    def wait(self) -> None:
        if self._seat is not None:
            torch.cuda.current_stream(self.device).synchronize()

    def feed(self, value: Value, array: Array, content: Any) -> None:
        """An upload has a stream of its own, so it is done while earlier micro-batches compute."""
        if self._seat is None or value.dtype.hasobject:
            return super().feed(value, array, content)
        self._key = content.tobytes() if value.name == KEY else self._key
        tensor = host_tensor(content, value.dtype)
        if tensor.numel() == 1:
            array.tensor.fill_(tensor.item())
            return None
        with torch.cuda.stream(self._uploads):
            arrived = tensor.pin_memory().to(self.device, non_blocking=True)
        array[...] = DeviceArray(arrived, value.dtype, self._uploads.record_event())
        return None

    def fetch(self, array: Array, deliver: Callable[[np.ndarray], None]) -> None:
        if self._seat is None or not isinstance(array, DeviceArray):
            return super().fetch(array, deliver)
        copy = torch.empty_like(array.tensor, device="cpu").pin_memory().copy_(array.tensor, non_blocking=True)
        self._fetches.append((self._stream.record_event(), lambda: deliver(host_array(copy, array.dtype))))
        while self._fetches and self._fetches[0][0].query():
            self._fetches.popleft()[1]()
        return None

    def replay(self, instructions: Callable[[], None]) -> None:
        if self._seat is None:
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

    def bind_calls(self, calls: list[tuple[Traced, list[torch.Tensor]]], kernels: list[Kernel]) -> Callable[[], None]:
        """The first run compiles. The second is captured as a CUDA graph, which all later ones replay."""
        if self._seat is None:
            return super().bind_calls(calls, kernels)
        launch = in_turn([functools.partial(self._function(traced, tensors), *tensors) for traced, tensors in calls])
        salt = " ".join(x.nodes[0].name for x in kernels if attention.draws(x.nodes[0])).encode(errors="replace")

        def run() -> None:
            with _launching, self._drawing(salt):
                steady = self._steady.setdefault(weakref.ref(launch), _Steady())
                if steady.graph or threading.get_ident() in steady.threads:
                    steady.graph = steady.graph or self._captured(launch)
                    steady.graph.replay()
                else:
                    launch()
                    steady.threads.add(threading.get_ident())
            self._queued.append(self._stream.record_event())
            if len(self._queued) > _LEAD:
                self._queued.popleft().synchronize()

        return run

    def _forget_graphs(self) -> None:
        """They share a pool and cuBLAS's workspace, which PyTorch may free with any one of them. So all go together."""
        with _launching:
            self._steady.clear()
            self._pool = torch.cuda.graph_pool_handle()

    def close(self) -> None:
        if self._seat is not None:
            self._forget_graphs()

    def _function(self, traced: Traced, tensors: list[torch.Tensor]) -> Callable[..., None]:
        if not traced.compiled:
            return traced.module.forward
        return _compiled(traced.module, (self.device, *((x.dtype, x.shape, x.stride()) for x in tensors)))

    def _captured(self, launch: Callable[[], None]) -> Any:
        """Nothing that a graph allocates outlives it, so all of a device's graphs share one pool."""
        graph = torch.cuda.CUDAGraph()
        with no_collection():  # which might destroy another session's graph
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                launch()
            finally:
                graph.capture_end()
        return graph

    @contextlib.contextmanager
    def _drawing(self, salt: bytes) -> Iterator[None]:
        """Attention's kernel draws from PyTorch's generator. For a while that is our own, seeded by the micro-batch."""
        generator = torch.cuda.default_generators[self.device.index]
        theirs = generator.graphsafe_get_state()
        self._generator.manual_seed(int.from_bytes(self._key, "little") ^ zlib.crc32(salt))
        generator.graphsafe_set_state(self._generator)
        try:
            yield
        finally:
            generator.graphsafe_set_state(theirs)
