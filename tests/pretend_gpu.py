"""Stands in for GPUs, so that the CUDA backend's own code runs on the CPU.

Work is done as it is queued. But each read and write is noted with its stream's vector clock, and two that touch the
same bytes fail the test unless events or the host's waiting put them in order. A graph records calls and replays them
on the same tensors. As on a GPU, capturing changes no tensor and cannot read one. `pretend_triton` runs the kernels.
"""

import contextlib
import threading
import weakref
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

HOST = "the host"


class Race(AssertionError):
    pass


def span(tensor):
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (reach + 1) * tensor.element_size() * bool(tensor.numel())


def memory(tensor):
    """What is known of a GPU's memory, or of pinned memory. It is None for the host's other tensors."""
    return getattr(tensor.untyped_storage(), "pretended", None)


def gpu_of(tensor):
    return memory(tensor) and memory(tensor).device


class Event:
    def __init__(self, machine, clock):
        self.machine, self.clock = machine, clock

    def query(self):
        """It is never ready when asked, so nothing can rely on that."""
        return False

    def synchronize(self):
        with self.machine.lock:
            self.machine.finished |= self.clock


class Stream:
    """Its clock says how much of each stream's work comes before its next."""

    def __init__(self, machine, device):
        self.machine, self.device, self.clock, self.graph = machine, device, Counter(), None

    def record_event(self):
        with self.machine.lock:
            return Event(self.machine, self.clock.copy())

    def wait_event(self, event):
        with self.machine.lock:
            self.machine.counts["waits"] += 1
            self.clock |= event.clock

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self):
        assert not self.graph, "the host waited for a stream that was capturing"
        self.record_event().synchronize()


class Graph:
    def __init__(self, machine):
        self.machine, self.calls = machine, []

    def capture_begin(self, pool, capture_error_mode):
        assert pool.graphs or not pool.used, "a pool is gone with its last graph"
        assert vars(self.machine.thread).pop("emptied", False), "a capture cannot release what PyTorch has cached"
        pool.used = True
        pool.graphs.add(self)
        self.machine.counts["captures"] += 1
        self.machine.current_stream().graph = self

    def capture_end(self):
        self.machine.current_stream().graph = None

    def replay(self):
        self.machine.counts["replays"] += 1
        with torch._C.DisableTorchFunction():
            for call in self.calls:
                call()


class Machine:
    """It has as much of `torch.cuda` as the backend uses."""

    def __init__(self, gpus):
        self.gpus, self.counts, self.races = gpus, Counter(), []
        self.lock, self.thread = threading.RLock(), threading.local()
        self.finished = Counter()  # the work that the host has waited for
        self.defaults = [Stream(self, torch.device("cuda", number)) for number in range(gpus)]

    def is_available(self):
        return True

    def device_count(self):
        return self.gpus

    def get_device_properties(self, device):
        return SimpleNamespace(total_memory=8e9)

    def graph_pool_handle(self):
        return SimpleNamespace(used=False, graphs=weakref.WeakSet())

    def empty_cache(self):
        self.thread.emptied = True

    def Stream(self, device, priority=0):
        return Stream(self, device)

    def CUDAGraph(self):
        return Graph(self)

    def current_stream(self, device=None):
        number = getattr(self.thread, "number", 0) if device is None else device.index
        return getattr(self.thread, "streams", self.defaults)[number]

    @contextlib.contextmanager
    def _with(self, **state):
        before = dict(vars(self.thread))
        vars(self.thread).update(state)
        try:
            yield
        finally:
            vars(self.thread).clear()
            vars(self.thread).update(before)

    def device(self, device):
        return self._with(number=device.index)

    def stream(self, stream):
        streams = [stream if x.device == stream.device else self.current_stream(x.device) for x in self.defaults]
        return self._with(number=stream.device.index, streams=streams)

    def allocate(self, tensor, device):
        """With no device, it is pinned."""
        known = SimpleNamespace(device=device, accesses=[], owners={device and self.current_stream(device)})
        tensor.untyped_storage().pretended = known
        if device:
            weakref.finalize(tensor.untyped_storage(), self._free, known, self.current_stream(device))
        return tensor

    def _free(self, known, owner):
        """PyTorch gives it to its own stream again at once, unless told of others that use it."""
        for stream, time, *_ in known.accesses:
            if stream not in known.owners and time > max(owner.clock[stream], self.finished[stream]):
                self.races.append("memory was freed while another stream may be using it")

    def access(self, stream, reads, writes, what):
        with self.lock:
            if stream is not HOST:
                stream.clock[stream] += 1
            clock = self.finished if stream is HOST else stream.clock | self.finished
            for tensor, writing in [*((x, False) for x in reads), *((x, True) for x in writes)]:
                if known := memory(tensor):
                    self._check(known, span(tensor), writing, clock, what)
                    known.accesses += [(stream, clock[stream], span(tensor), writing, what)] * (stream is not HOST)

    def _check(self, known, bytes_, writing, clock, what):
        known.accesses = [x for x in known.accesses if x[1] > self.finished[x[0]]]
        for stream, time, other, wrote, earlier in known.accesses:
            if time > clock[stream] and (writing or wrote) and max(bytes_[0], other[0]) < min(bytes_[1], other[1]):
                self.races.append(f"{what} and {earlier} use the same bytes in no fixed order")
                raise Race(self.races[-1])

    def queue(self, call):
        """Runs it, unless this thread's stream is capturing."""
        graph = self.current_stream().graph
        graph.calls.append(call) if graph else call()


class OnPretendedGpus(TorchFunctionMode):
    """A tensor that is asked for on a GPU is made on the CPU, and its storage says where it is meant to be."""

    def __init__(self, machine):
        super().__init__()
        self.machine = machine

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords, machine = dict(keywords or {}), self.machine
        name = getattr(function, "__name__", "")
        if name == "__get__":
            gpu, attribute = gpu_of(arguments[0]), function.__self__.__name__
            return (
                {"device": gpu, "is_cuda": True}.get(attribute) or function(*arguments) if gpu else function(*arguments)
            )
        if hasattr(self, f"do_{name}"):
            return getattr(self, f"do_{name}")(*arguments, **keywords)
        tensors = [x for x in tree_leaves((arguments, keywords)) if isinstance(x, torch.Tensor)]
        gpus = {gpu_of(x) for x in tensors}
        if "device" in keywords:
            gpus, tensors = (
                {keywords["device"] if torch.device(keywords["device"] or "cpu").type == "cuda" else None},
                [],
            )
            keywords["device"] = "cpu" if any(gpus) else keywords["device"]
        if not any(gpus):
            machine.access(HOST, tensors * (name == "numpy"), [], name)
            return function(*arguments, **keywords)
        assert len(gpus) == 1, f"{name} was given tensors on {gpus}"
        assert name not in ("numpy", "item"), f"{name} of a tensor on a GPU"
        if keywords.pop("out_dtype", None):  # which only a GPU has
            function, arguments = _widening(function), arguments
        return self._call(function, name, arguments, keywords, tensors, gpus.pop())

    def _call(self, function, name, arguments, keywords, tensors, gpu):
        machine = self.machine
        in_place = name.endswith("_") and not name.endswith("__")
        if (target := keywords.get("out", arguments[0] if in_place else None)) is not None:

            def change():
                machine.access(machine.current_stream(gpu), tensors, [target], name)
                function(*arguments, **keywords)

            machine.queue(change)
            return target
        results = function(*arguments, **keywords)
        made = [x for x in tree_leaves(results) if isinstance(x, torch.Tensor)]
        if not made or all(map(memory, made)):  # it only looked at the shape, or gave a view
            return results
        for x in made:
            machine.allocate(x, gpu)

        def again():
            machine.access(machine.current_stream(gpu), tensors, made, name)
            for old, new in zip(made, tree_leaves(function(*arguments, **keywords)), strict=True):
                old.copy_(new)

        if graph := machine.current_stream(gpu).graph:
            graph.calls.append(again)
        elif "empty" not in name:
            machine.access(machine.current_stream(gpu), tensors, made, name)
        return results

    def do_copy_(self, target, source, non_blocking=False):
        machine, ends = self.machine, [gpu_of(x) for x in (source, target)]

        def copy():
            stream, *others = [machine.current_stream(x) for x in dict.fromkeys(ends) if x] or [HOST]
            for other in others:  # between two GPUs, it is the source's stream that copies
                assert stream not in machine.defaults, "a copy between GPUs ran on the default stream"
                machine.counts["copies between GPUs"] += 1
                stream.wait_stream(other)
            machine.access(stream, [source], [target], "a copy")
            target.copy_(source)
            for other in others:
                other.wait_stream(stream)
            if any(ends) and not all(ends) and not (non_blocking and memory(source) and memory(target)):
                stream.synchronize()

        machine.queue(copy) if all(ends) else copy()
        return target

    def do_to(self, x, *arguments, non_blocking=False, **keywords):
        if not (arguments and isinstance(arguments[0], torch.device) and arguments[0].type == "cuda"):
            assert not gpu_of(x)
            return x.to(*arguments, **keywords)
        return self.do_copy_(self.machine.allocate(torch.empty_like(x), arguments[0]), x, non_blocking)

    def do_cpu(self, x):
        return self.do_copy_(torch.empty_like(x), x) if gpu_of(x) else x

    def do_tolist(self, x):
        return self.do_cpu(x).tolist()

    def do_pin_memory(self, x):
        self.machine.counts["pinned"] += 1
        return self.machine.allocate(x.clone(), None)


def _widening(function):
    return lambda *arguments, **keywords: function(*(x.float() for x in arguments), **keywords)


@contextlib.contextmanager
def pretending(monkeypatch, gpus=1, interpret_loops=True):
    """Yields the machine. Triton's interpreter is slow, so a test that is not about loops may have ATen run them."""
    pytest.importorskip("triton")
    import pretend_triton

    from stageline.backends.torch import arrays, cuda
    from stageline.backends.torch import gpus as finding
    from stageline.compiler.plan import Kind

    machine, run, is_triton = Machine(gpus), threading.Thread.run, cuda.is_triton

    class Torch:
        """Only the backend is deceived, and not PyTorch itself."""

        cuda = machine

        def __getattr__(self, name):
            return getattr(torch, name)

    def run_pretending(thread):
        with OnPretendedGpus(machine):
            run(thread)

    for module in (arrays, cuda, finding):
        monkeypatch.setattr(module, "torch", Torch())
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda x, stream: memory(x).owners.add(stream))
    monkeypatch.setattr(threading.Thread, "run", run_pretending)
    if not interpret_loops:
        monkeypatch.setattr(cuda, "is_triton", lambda kernel: kernel.kind is not Kind.LOOP and is_triton(kernel))
    pretend_triton.install(monkeypatch, machine)
    with OnPretendedGpus(machine):
        yield machine
    assert not machine.races, machine.races[0]
