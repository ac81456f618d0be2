"""SciPy's BLAS, reached through its public Cython pointers and held to one thread while we use it."""

import ctypes
import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from stageline.ir.dtypes import FLOAT32
from stageline.ir.errors import Error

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
