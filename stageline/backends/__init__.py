"""Backends turn a plan's programs into functions."""

import warnings

from stageline.backends.base import Backend
from stageline.backends.native.backend import NativeBackend
from stageline.backends.native.toolchain import find_toolchain
from stageline.backends.onnxruntime import OnnxRuntimeBackend
from stageline.ir.errors import unknown

BACKENDS: dict[str, type[Backend]] = {"native": NativeBackend, "onnxruntime": OnnxRuntimeBackend}


def choose_backend(name: str) -> str:
    """`name`, or the fallback if the native backend is asked for and cannot be had."""
    if not isinstance(name, str) or name not in BACKENDS:
        raise unknown("backend", name, BACKENDS)
    if name == "native" and find_toolchain() is None:
        advice = "Install gcc or clang, or set CC, for the faster native backend."
        warnings.warn(f"Found no working C compiler, so the model runs on ONNX Runtime. {advice}", stacklevel=3)
        return "onnxruntime"
    return name
