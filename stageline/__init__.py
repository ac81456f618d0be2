"""Stageline compiles an ONNX model into a pipeline over devices, then trains or serves it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stageline.ir.errors import Error

if TYPE_CHECKING:
    from stageline import data, init, layers, losses, optim
    from stageline.builder.builder import Builder
    from stageline.builder.custom import register_operator
    from stageline.checks.layouts import verify
    from stageline.compiler.plan import grad
    from stageline.export.training.returning import merge_state
    from stageline.frontend.attaching.lora import with_lora
    from stageline.frontend.attaching.losses import with_loss
    from stageline.ops.tensor import Tensor
    from stageline.runtime.dry_run import plan
    from stageline.runtime.splitting import split
    from stageline.tasks.generating.generator import Generator, generate
    from stageline.tasks.predicting import predict
    from stageline.tasks.tuning import fine_tune
    from stageline.train.callbacks import Callback
    from stageline.train.session import Session

__all__ = [
    "Builder",
    "Callback",
    "Error",
    "Generator",
    "Session",
    "Tensor",
    "data",
    "fine_tune",
    "generate",
    "grad",
    "init",
    "layers",
    "losses",
    "merge_state",
    "optim",
    "plan",
    "predict",
    "register_operator",
    "split",
    "verify",
    "with_lora",
    "with_loss",
]
__version__ = "0.1.0"

# Loaded on first use, so that the command line starts without waiting for ONNX and NumPy.
_HOMES = {
    "Builder": "builder.builder",
    "Callback": "train.callbacks",
    "register_operator": "builder.custom",
    "Tensor": "ops.tensor",
    "Session": "train.session",
    "grad": "compiler.plan",
    "merge_state": "export.training.returning",
    "plan": "runtime.dry_run",
    "fine_tune": "tasks.tuning",
    "predict": "tasks.predicting",
    "generate": "tasks.generating.generator",
    "Generator": "tasks.generating.generator",
    "verify": "checks.layouts",
    "split": "runtime.splitting",
    "with_lora": "frontend.attaching.lora",
    "with_loss": "frontend.attaching.losses",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"stageline.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"stageline.{name}")
    raise AttributeError(f"module 'stageline' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
