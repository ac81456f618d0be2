"""Binding a program's kernels, each an FX graph, to their places in the device's memory.

Kernels with open sizes are bound for each size that they meet, a piece of the program at a time.
"""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import fx

from stageline.backends.base import Array, Backend, Storage, aligned, in_turn, out_of_memory, out_of_range
from stageline.backends.onnxruntime import OnnxRuntimeBackend
from stageline.backends.torch import attention
from stageline.backends.torch.arrays import DeviceArray, host_tensor, torch_type
from stageline.backends.torch.calls import Argument, Calls
from stageline.backends.torch.loops import emit_loop
from stageline.backends.torch.lowering import lowering
from stageline.backends.torch.sizing import Axes, at_sizes, open_sizes, pieces
from stageline.backends.torch.templates import emit_template
from stageline.compiler.plan import Kernel, Kind, Program
from stageline.compiler.views import View
from stageline.ir.dtypes import INT64
from stageline.ir.graph import Node, Shape, Value
from stageline.ir.operators import EFFECTS

_MOST_MODULES = 4096
_MOST_KEPT = 2**15  # of one program's kernels, over all sizes. Those for later sizes are bound anew for each run.
_FEW_BYTES = 64
_modules: dict[str, fx.GraphModule] = {}  # by their code, so that equal layers share one

# Given the tensor for each of a kernel's arguments, it returns the function that runs the kernel.
Binder = Callable[[Callable[[Argument], torch.Tensor]], Callable[[], Any]]


class TorchBackend(Backend):
    name, carrier, lowering = "torch", "gloo", lowering(attention.ON_THE_CPU)

    def __init__(self, opset: int, threads: int, index: int | None = None) -> None:
        super().__init__(opset, threads)
        self.device, self._fallback = self.choose_device(index), OnnxRuntimeBackend(opset, threads)
        self._binders: weakref.WeakKeyDictionary[Kernel, Binder] = weakref.WeakKeyDictionary()
        self._constants: weakref.WeakValueDictionary[Hashable, torch.Tensor] = weakref.WeakValueDictionary()
        self._lookups: dict[str, tuple[int, Node]] = {}
        self._fault = self.zeros((2,), INT64).tensor

    def choose_device(self, index: int | None) -> torch.device:
        return torch.device("cpu")

    def zeros(self, shape: Shape, dtype: np.dtype) -> DeviceArray:
        if self.device.type == "cpu":
            return DeviceArray(host_tensor(aligned(shape, dtype), dtype), dtype)
        try:
            return DeviceArray(torch.zeros(shape, dtype=torch_type(dtype), device=self.device), dtype)
        except torch.OutOfMemoryError:
            raise out_of_memory(int(np.prod(shape)) * dtype.itemsize) from None

    def load(self, programs: Sequence[Program]) -> None:
        self._fallback.load(programs)
        for kernel, program in ((x, each) for each in programs for x in each.kernels):
            if kernel not in self._binders and not open_sizes(kernel, program) and _has_work(kernel):
                self._binders[kernel] = self.binder(kernel, program)

    def cancel(self, on: bool) -> None:
        self._fallback.cancel(on)

    def binder(self, kernel: Kernel, program: Program) -> Binder:
        g = Calls(self.device, self.lookup_number)
        (emit_loop if kernel.kind is Kind.LOOP else emit_template)(g, kernel)
        if (module := _modules.get(code := g.graph.python_code("self").src)) is None:
            if len(_modules) >= _MOST_MODULES:
                _modules.clear()
            module = _modules[code] = fx.GraphModule(torch.nn.Module(), g.graph)
        arguments = g.arguments
        return lambda tensor: functools.partial(module.forward, *map(tensor, arguments))

    def lookup_number(self, node: Node) -> int:
        """The copy that is kept, for the message, holds on to nothing of the plan."""
        bare = [tuple(replace(x, producer=None, const=None) for x in side) for side in (node.operands, node.outputs)]
        entry = len(self._lookups) + 1, replace(node, inputs=bare[0], outputs=bare[1])
        return self._lookups.setdefault(str(out_of_range(node, 0)), entry)[0]

    def bind(self, program: Program, storage: Storage) -> Callable[[], None]:
        steps, kept = list[Callable[[], None]](), itertools.count()
        bare = replace(program, kernels=[])  # the worker lets go of a binding when nothing else holds its program
        for foreign, group in itertools.groupby(program.kernels, lambda kernel: kernel.kind is Kind.FOREIGN):
            if foreign:
                steps += [self._on_the_host(kernel, bare, storage) for kernel in group]
            else:
                steps += [self._piece(axes, kernels, bare, storage, kept) for axes, kernels in pieces(group, bare)]
        return in_turn(steps)

    def _piece(
        self, axes: Axes, kernels: list[Kernel], program: Program, storage: Storage, kept: Iterator[int]
    ) -> Callable[[], None]:
        if not axes:
            return self.joined(self._calls(kernels, program, storage))
        known: dict[tuple[int, ...], Callable[[], None]] = {}

        def run() -> None:
            key = tuple(storage.sizes.axes[axis] for axis in axes)
            if (call := known.get(key)) is None:
                lasting = max(next(kept) for _ in kernels) < _MOST_KEPT
                call = self.joined(self._calls(kernels, program, storage), lasting)
                known.update({key: call} if lasting else {})
            call()

        return run

    def _calls(self, kernels: list[Kernel], program: Program, storage: Storage) -> list[Callable[[], Any]]:
        """For the present sizes."""
        calls = []
        for kernel in kernels:
            binder, own = self._binders.get(kernel), program
            if not binder:
                sized, own = at_sizes(kernel, program, storage.sizes)
                binder = self.binder(sized, own) if _has_work(sized) else None
            if binder:
                calls.append(binder(functools.partial(self._tensor, program=own, storage=storage)))
        return calls

    def joined(self, calls: list[Callable[[], Any]], lasting: bool = True) -> Callable[[], None]:
        """Unless it is `lasting`, the result is called once."""
        return in_turn(calls)

    def _tensor(self, argument: Argument, program: Program, storage: Storage) -> torch.Tensor:
        if isinstance(argument, str):
            return self._fault
        if isinstance(argument, np.ndarray):
            return self._constant(argument)
        return self.viewed(program, storage, argument).tensor

    def viewed(self, program: Program, storage: Storage, value: Value) -> Array:
        if value.dtype.hasobject:
            return super().viewed(program, storage, value)
        view = program.view(value).at(storage.sizes)
        const = storage.sizes.array(np.asarray(view.base.const), view.base.dtype) if view.base.holds_sizes else None
        const = view.base.const if const is None else const
        whole = storage(view.base).tensor if const is None else self._constant(const)
        return DeviceArray(_strided(whole, view), value.dtype)

    def _constant(self, array: np.ndarray) -> torch.Tensor:
        """Small ones that are equal are shared, so that binding for a new size seldom waits for an upload."""
        key = (array.dtype, array.shape, array.tobytes()) if array.nbytes <= _FEW_BYTES else id(array)
        if (tensor := self._constants.get(key)) is None:
            tensor = self._constants[key] = host_tensor(array, array.dtype).to(self.device, copy=True)
            vars(tensor)["source"] = array  # so that no other array gets its id
        return tensor

    def _on_the_host(self, kernel: Kernel, program: Program, storage: Storage) -> Callable[[], None]:
        """ONNX Runtime works on copies. Only those for the latest sizes are kept."""
        bound = functools.lru_cache(1)(lambda _sizes: self._on_copies(kernel, program, storage))
        return lambda: bound(storage.sizes)()

    def _on_copies(self, kernel: Kernel, program: Program, storage: Storage) -> Callable[[], None]:
        changed = [*kernel.outputs, *(program.base(x.operands[0]) for x in kernel.nodes if x.op in EFFECTS)]
        read = [base for x in kernel.inputs if (base := program.base(x)).const is None]
        arrays = {x: storage(x) for x in (*read, *changed)}
        copies = {x: array if x.dtype.hasobject else aligned(array.shape, x.dtype) for x, array in arrays.items()}
        on_host = Storage(lambda x: copies[x] if x in copies else storage(x), storage.sizes)
        call = self._fallback.bind_kernel(kernel, program, on_host)

        def run() -> None:
            for x in (x for x in read if not x.dtype.hasobject):
                copies[x][...] = np.asarray(arrays[x])
            call()
            for x in (x for x in changed if not x.dtype.hasobject):
                arrays[x][...] = copies[x]

        return run

    def fetch(self, array: Array, deliver: Callable[[np.ndarray], None]) -> None:
        deliver(np.asarray(array))

    def replay(self, instructions: Callable[[], None]) -> None:
        with self._as_the_plan_says():
            try:
                instructions()
            finally:
                number, index = self._fault.tolist()
                if number:
                    self._fault.zero_()
                    raise out_of_range(next(x for n, x in self._lookups.values() if n == number), index) from None

    @contextlib.contextmanager
    def _as_the_plan_says(self) -> Iterator[None]:
        """A brief plan runs in the caller's thread, whose settings are the caller's own."""
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            yield


def _has_work(kernel: Kernel) -> bool:
    results = (x for node in kernel.nodes for x in node.outputs or node.operands)
    return kernel.kind in (Kind.LOOP, Kind.TEMPLATE) and any(x.size for x in results)


def _strided(whole: torch.Tensor, view: View) -> torch.Tensor:
    assert view.is_inside(whole.numel()), f"a view of {view.base} reaches outside it"
    if 0 in view.shape:
        return whole.new_empty(view.shape)
    return whole.reshape(-1)[view.offset :].as_strided(view.shape, _strides(view))


def _strides(view: View) -> list[int]:
    """Along an axis of one element they mean nothing, but some kernels look at them all the same."""
    strides, span = [], 1
    for size, stride in zip(view.shape[::-1], view.strides[::-1], strict=True):
        strides.append(span if size == 1 else stride)
        span = max(span, size * stride)
    return strides[::-1]
