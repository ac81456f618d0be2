"""Binding a program's kernels to their buffers, as tables that a team of threads runs in one C call."""

import ctypes
import itertools
import os
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from stageline.backends.base import Backend, Storage, aligned, in_turn, out_of_range
from stageline.backends.native import blas
from stageline.backends.native.calls import Call, Table
from stageline.backends.native.loops import loop_calls
from stageline.backends.native.lowering import LOWERING, TEMPLATES
from stageline.backends.native.templates import transposing
from stageline.backends.native.toolchain import c_file, find_toolchain
from stageline.backends.onnxruntime import OnnxRuntimeBackend
from stageline.compiler.plan import Kernel, Kind, Program

_POINTER, _INT = ctypes.c_void_p, ctypes.c_int64


class NativeBackend(Backend):
    name, lowering = "native", LOWERING
    running = staticmethod(blas.while_in_use)

    def __init__(self, opset: int, threads: int, index: int | None = None) -> None:
        toolchain = find_toolchain()
        assert toolchain
        self._toolchain, self._fallback = toolchain, OnnxRuntimeBackend(opset, threads)
        library, granted = toolchain.library(c_file("team.c")), _INT(threads)
        self._team = ctypes.CFUNCTYPE(_POINTER, _POINTER)(("team_open", library))(ctypes.byref(granted))
        if not self._team:
            raise MemoryError
        super().__init__(opset, granted.value)
        self._run = ctypes.CFUNCTYPE(_INT, _POINTER, _POINTER, _INT, _POINTER, _INT, _POINTER)(("team_run", library))
        self._disband = weakref.finalize(self, _disband, library, self._team, os.getpid())
        self._disband.atexit = False
        self._calls: weakref.WeakKeyDictionary[Kernel, list[Call]] = weakref.WeakKeyDictionary()
        self._workspaces = np.empty((self.threads, 0), np.uint8)

    def load(self, programs: Sequence[Program]) -> None:
        self._fallback.load(programs)
        fresh = {
            kernel: self._calls_of(kernel, program)
            for program in programs
            for kernel in program.kernels
            if kernel.kind in (Kind.LOOP, Kind.TEMPLATE) and kernel not in self._calls
        }
        calls = [call for each in fresh.values() for call in each]
        self._toolchain.load(call.source for call in calls)
        self._calls.update(fresh)
        needed = max((call.workspace_bytes for call in calls), default=0)
        if needed > self._workspaces.shape[1]:
            self._workspaces = aligned((self.threads, -(-needed // 64) * 64), np.dtype(np.uint8))

    def _calls_of(self, kernel: Kernel, program: Program) -> list[Call]:
        if not any(value.size for node in kernel.nodes for value in node.outputs or node.operands):
            return []
        if kernel.kind is Kind.LOOP:
            copy = transposing(kernel, program, self.threads)
            return [copy] if copy else loop_calls(kernel, program, self.threads)
        return [TEMPLATES[kernel.nodes[0].op].call(kernel, program, self.threads)]

    def bind(self, program: Program, storage: Storage) -> Callable[[], None]:
        steps = []
        for foreign, kernels in itertools.groupby(program.kernels, lambda kernel: kernel.kind is Kind.FOREIGN):
            if foreign:
                steps += [self._fallback.bind_kernel(kernel, program, storage) for kernel in kernels]
            elif calls := [(kernel, call) for kernel in kernels for call in self._calls[kernel]]:
                steps.append(self._bind_calls(calls, storage))
        return in_turn(steps)

    def _bind_calls(self, calls: list[tuple[Kernel, Call]], storage: Storage) -> Callable[[], None]:
        functions = [getattr(self._toolchain.library(call.source), call.function) for _, call in calls]
        table, bad_index = Table([call for _, call in calls], functions, storage), _INT()
        start = (self._team, table.address, len(calls))

        def run() -> None:
            if storage.sizes is not table.sizes:
                table.resize(storage.sizes)
            spaces = self._workspaces
            failed = self._run(*start, spaces.ctypes.data, spaces.shape[1], ctypes.byref(bad_index))
            if failed >= 0:
                raise out_of_range(calls[failed][0].nodes[0], bad_index.value, storage.sizes)

        return run

    def cancel(self, on: bool) -> None:
        self._fallback.cancel(on)

    def close(self) -> None:
        self._disband()


def _disband(library: ctypes.CDLL, team: int, process: int) -> None:
    if os.getpid() == process:  # a forked child has no such threads to wait for
        ctypes.CFUNCTYPE(None, _POINTER)(("team_close", library))(team)
