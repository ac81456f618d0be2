"""Stands in for `torch.cuda`, so that the CUDA backend's own code runs on the CPU.

Streams do their work at once. A graph records ATen calls and replays them on the same tensors. As on a GPU, capturing
changes no tensor and cannot read one.
"""

import contextlib
import threading
import weakref
from collections import Counter
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from stageline.backends.torch import arrays, cuda


class Event:
    """It is never ready when asked, so nothing can rely on that."""

    def query(self):
        return False

    def synchronize(self):
        pass


class Graph(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self.counts, self.calls = counts, []

    def capture_begin(self, pool, capture_error_mode):
        self.counts["captures"] += 1
        assert pool.graphs or not pool.used, "a pool is gone with its last graph"
        pool.used = True
        pool.graphs.add(self)
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        assert operator is not torch.ops.aten._local_scalar_dense.default, "the host read a tensor during a capture"
        if operator._schema.is_mutable:
            self.calls.append((operator, arguments, keywords, None))
            return keywords.get("out", arguments[0])
        results = operator(*arguments, **keywords)
        if not operator.is_view and "_unsafe_view" not in operator.name():
            self.calls.append((operator, arguments, keywords, results))
        return results

    def replay(self):
        self.counts["replays"] += 1
        for operator, arguments, keywords, results in self.calls:
            fresh = operator(*arguments, **keywords)
            for old, new in zip(tree_leaves(results), tree_leaves(fresh), strict=True) if results is not None else ():
                old.copy_(new)


def install(monkeypatch, compiles=False):
    """Returns the counts of what has happened. With `compiles`, torch.compile is real and a graph only calls again."""
    counts, thread = Counter(), threading.local()

    class Stream:
        def __init__(self, device=None, priority=0):
            pass

        def record_event(self):
            return Event()

        def wait_event(self, event):
            counts["waits"] += 1

        def synchronize(self):
            pass

    @contextlib.contextmanager
    def on(stream):
        outer, thread.stream = current(), stream
        try:
            yield
        finally:
            thread.stream = outer

    def current(device=None):
        return getattr(thread, "stream", None) or Stream()

    generator = SimpleNamespace(graphsafe_get_state=lambda: None, graphsafe_set_state=lambda state: None)
    for name, stand_in in {
        "device_count": lambda: 1,
        "get_device_capability": lambda: (7, 0),  # so that no node needs cuDNN
        "Stream": Stream,
        "stream": on,
        "current_stream": current,
        "device": lambda device: contextlib.nullcontext(),
        "graph_pool_handle": lambda: SimpleNamespace(used=False, graphs=weakref.WeakSet()),
        "CUDAGraph": lambda: Graph(counts),
        "default_generators": {None: generator},
        "is_available": lambda: True,
        "get_device_properties": lambda device: SimpleNamespace(total_memory=8e9),
    }.items():
        monkeypatch.setattr(pretended, name, stand_in, raising=False)
    monkeypatch.setattr(cuda, "torch", Torch())
    monkeypatch.setattr(torch.cuda, "get_device_capability", pretended.get_device_capability)
    monkeypatch.setattr(cuda.CudaBackend, "choose_device", lambda backend, seat: torch.device("cpu"))
    monkeypatch.setattr(arrays, "stream_of", current)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x: counts.update(["pinned"]) or x.clone())
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda x, stream: None)
    if compiles:
        monkeypatch.setattr(cuda.CudaBackend, "_captured", lambda backend, launch: SimpleNamespace(replay=launch))
    else:
        monkeypatch.setattr(cuda, "_compiled", lambda module, signature: module.forward)
    return counts


pretended = SimpleNamespace()


class Torch:
    """Only the backend is deceived, and not PyTorch itself."""

    cuda = pretended

    def __getattr__(self, name):
        return getattr(torch, name)
