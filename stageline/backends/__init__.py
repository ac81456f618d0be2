"""Backends turn a plan's programs into functions."""

import warnings
from importlib import import_module

from stageline.backends.base import Backend
from stageline.backends.native.toolchain import find_toolchain
from stageline.ir.errors import Error, require, unknown

# Each is loaded when it is first asked for, since PyTorch takes seconds.
BACKENDS = {
    "native": ("native.backend", "NativeBackend"),
    "onnxruntime": ("onnxruntime", "OnnxRuntimeBackend"),
    "torch": ("torch.backend", "TorchBackend"),
}


def find_backend(name: str | None, cuda: bool = False) -> type[Backend]:
    """By default the native one, or for GPUs PyTorch."""
    name = ("torch" if cuda else "native") if name is None else name
    if not isinstance(name, str) or name not in BACKENDS:
        raise unknown("backend", name, BACKENDS)
    if cuda and name != "torch":
        raise Error(f"The {name} backend cannot run on the target 'cuda'. Leave the backend out, or choose 'torch'.")
    if name == "torch":
        require("The target 'cuda'" if cuda else "The torch backend", "torch", "torch")
    if cuda:
        import_module(f"{__name__}.torch.gpus").check_for_a_gpu()
        require("The target 'cuda'", "torch", "triton")
    module, kind = ("torch.cuda", "CudaBackend") if cuda else BACKENDS[name]
    return getattr(import_module(f"{__name__}.{module}"), kind)


def runnable(backend: type[Backend]) -> type[Backend]:
    """It, or the fallback if it is the native backend and that cannot be had."""
    if backend.name == "native" and find_toolchain() is None:
        advice = "For the faster native backend, install gcc or clang, set CC, or pip install 'stageline[compiler]'."
        warnings.warn(f"Found no working C compiler, so the model runs on ONNX Runtime. {advice}", stacklevel=3)
        return find_backend("onnxruntime")
    return backend
