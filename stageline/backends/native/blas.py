"""SciPy's BLAS, for doubles, and for large products if it beats our own tiles on this processor.

It is reached through its public Cython pointers, and held to one thread while we use it.
"""

import ctypes
import functools
import hashlib
import threading
import time
import timeit
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from stageline.backends.native.toolchain import cache_folder, find_toolchain
from stageline.ir.dtypes import FLOAT32
from stageline.ir.errors import Error
from stageline.ir.files import atomic

LARGE = 256  # the least size, in each direction, of a product that BLAS may be better at
_CLEAR_LEAD, _PROBE, _TRIES = 1.15, 512, 7
_lock = threading.Lock()
_users = 0
_threads_before: list[int] = []


@functools.cache
def gemm_address(dtype: np.dtype) -> int:
    from scipy.linalg import cython_blas

    capsule = cython_blas.__pyx_capi__["sgemm" if dtype == FLOAT32 else "dgemm"]
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    signature = name_of(capsule)
    if not signature.startswith(b"void (char *, char *, int *, int *, int *,"):
        raise Error("This SciPy's BLAS does not take 32-bit integers. Use backend='onnxruntime'.")
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, signature)


@functools.cache
def is_faster(source: str) -> bool:
    """Than the `matmul` in this source. The answer is stored, so that later runs round alike."""
    toolchain = find_toolchain()
    assert toolchain
    path = cache_folder("targets") / f"blas-{hashlib.sha256(toolchain.identity + source.encode()).hexdigest()[:32]}"
    if not path.exists():
        x, y, z, room = np.ones((4, _PROBE * _PROBE), FLOAT32)
        kernel, share = toolchain.library(source).matmul, np.array([0, 1, room.ctypes.data, 0, 0])
        matrices = [word for matrix in (x, y, z) for word in (matrix.ctypes.data, _PROBE, 0)]
        choices = [np.array([gemm, *[_PROBE] * 3, 0, 0, *matrices, 0, 0, 0, 0]) for gemm in (0, gemm_address(FLOAT32))]
        calls = [
            functools.partial(kernel, *(ctypes.c_void_p(x.ctypes.data) for x in (each, share))) for each in choices
        ]
        with single_threaded():
            times = [[timeit.timeit(call, timer=time.thread_time, number=1) for call in calls] for _ in range(_TRIES)]
        ours, theirs = np.min(times, axis=0)
        with suppress(Error), atomic(path) as scratch:
            scratch.write_text("BLAS" if ours > _CLEAR_LEAD * theirs else "tiles")
    return path.exists() and path.read_text(errors="replace") == "BLAS"


@functools.cache
def _libraries() -> list[Any]:
    """SciPy's own copy if it has one, so that the user's NumPy keeps its threads."""
    gemm_address(FLOAT32)
    found = ThreadpoolController().select(user_api="blas").lib_controllers
    return [library for library in found if "scipy.libs" in library.filepath or "scipy/" in library.filepath] or found


def _set_threads(library: Any, count: int) -> None:
    """threadpoolctl heeds only the first thread that ever asked, so OpenBLAS is told directly."""
    names = ("scipy_openblas_set_num_threads", "openblas_set_num_threads")
    direct = next(filter(None, (getattr(library.dynlib, name, None) for name in names)), None)
    (direct or library.set_num_threads)(count)


def while_in_use() -> AbstractContextManager[None]:
    return single_threaded() if gemm_address.cache_info().currsize else nullcontext()


@contextmanager
def single_threaded() -> Iterator[None]:
    """The thread count is the whole process's, so the first to come sets it and the last to leave restores it."""
    global _users
    with _lock:
        if not _users:
            _threads_before[:] = [library.get_num_threads() for library in _libraries()]
            for library in _libraries():
                _set_threads(library, 1)
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            for library, threads in zip(_libraries(), [] if _users else _threads_before, strict=False):
                _set_threads(library, threads)
