"""Runs Triton's kernels in its own interpreter, for `pretend_gpu`, and checks every address that they touch.

The interpreter lacks libdevice, rounds to bfloat16 by cutting digits off, and cannot multiply in it. This adds those.
"""

import threading
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import scipy.special
import torch
import triton.language as tl
from pretend_gpu import span
from torch.utils._pytree import tree_leaves
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

_FUNCTIONS = {
    **{name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "floor", "ceil", "rint", "pow")},
    **{name: getattr(np, name) for x in ("sin", "cos", "tan") for name in (x, f"{x}h", f"a{x}", f"a{x}h")},
    "erf": scipy.special.erf,
}
_interpreting = threading.Lock()  # it works by changing `triton.language`


def _numbers(x):
    return x.data.view(ml_dtypes.bfloat16).astype(np.float32) if x.dtype.scalar == tl.bfloat16 else x.data


def _elementwise(function):
    def call(x, *others):
        result = function(*(each.handle.data for each in (x, *others))).astype(x.handle.data.dtype)
        kind = tl.block_type(x.dtype, list(result.shape)) if any(each.shape for each in (x, *others)) else x.type
        return tl.tensor(TensorHandle(result, x.dtype), kind)

    return call


def _convert_float(data, source, target, rounding):
    assert {source, target} == {tl.float32, tl.bfloat16}
    return data.astype(ml_dtypes.bfloat16) if source == tl.float32 else data.view(ml_dtypes.bfloat16).astype(np.float32)


def _dot(builder, a, b, total, *_):
    return TensorHandle(_numbers(a).astype(np.float32) @ _numbers(b).astype(np.float32) + total.data, tl.float32)


def install(monkeypatch, machine):
    launch, patch = GridExecutor.__call__, interpreter._patch_lang
    spans, touched, patched = [], set(), []

    def watch(method, writing, mask_at):
        original = getattr(InterpreterBuilder, method)

        def watched(builder, *arguments):
            pointers = next(x for x in arguments if isinstance(x, TensorHandle))
            places = pointers.data if mask_at is None else pointers.data[arguments[mask_at].data != 0]
            if places.size:
                inside = [n for n, (start, end) in enumerate(spans) if start <= places.min() and places.max() < end]
                assert inside, f"{method} reaches from {places.min()} to {places.max()}, outside all of {spans}"
                touched.update((n, writing) for n in inside)
            return original(builder, *arguments)

        monkeypatch.setattr(InterpreterBuilder, method, watched)

    def patch_once(function):
        """The interpreter would do this slow step again at each call of one function from another."""
        patched[:] = patched or [patch(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))]
        return patched[0]

    def run(executor, arguments, keywords):
        tensors = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
        with _interpreting, torch._C.DisableTorchFunction(), np.errstate(all="ignore"):
            spans[:] = map(span, tensors)
            touched.clear()
            patched.clear()
            launch(executor, *arguments, **keywords)
            reads, writes = ([tensors[n] for n, wrote in touched if wrote == writing] for writing in (False, True))
            machine.access(machine.current_stream(), reads, writes, executor.fn.__name__)

    watch("create_masked_load", False, 1)
    watch("create_masked_store", True, 2)
    watch("create_atomic_rmw", True, 3)
    watch("create_atomic_cas", True, None)
    for name, function in _FUNCTIONS.items():
        monkeypatch.setattr(libdevice, name, _elementwise(function))
    monkeypatch.setattr(interpreter, "_convert_float", _convert_float)
    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(InterpreterBuilder, "create_dot", _dot)
    monkeypatch.setattr(GridExecutor, "_init_args_hst", lambda executor, *given: given)
    monkeypatch.setattr(GridExecutor, "_restore_args_dev", lambda *_: None)
    monkeypatch.setattr(
        GridExecutor, "__call__", lambda self, *given, **named: machine.queue(lambda: run(self, given, named))
    )
