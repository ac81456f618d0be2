"""Stageline as an `onnx.backend`: pass this module wherever one is wanted."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from stageline.ir.errors import Error
from stageline.train.session import Session

__all__ = ["prepare", "run_model", "supports_device"]


class _Prepared(base.BackendRep):
    def __init__(self, model: onnx.ModelProto, **options: Any) -> None:
        if not isinstance(model, onnx.ModelProto):
            raise Error(f"A backend takes an onnx.ModelProto, such as onnx.load gives, not {type(model).__name__}.")
        stored = {tensor.name for tensor in model.graph.initializer}
        self._inputs = [value.name for value in model.graph.input if value.name not in stored]
        self._outputs = [value.name for value in model.graph.output]
        self._session = Session(model, **options)

    def run(self, inputs: Mapping[str, Any] | Sequence[Any] | np.ndarray, **_: Any) -> tuple[Any, ...]:
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, Sequence) else [inputs]
            if len(given) != len(self._inputs):
                raise Error(f"The model has {len(self._inputs)} inputs, and was given {len(given)}.")
            inputs = dict(zip(self._inputs, given, strict=True))
        results = self._session.run(inputs)
        return base.namedtupledict("Outputs", self._outputs)(*(results[name] for name in self._outputs))


def supports_device(device: str) -> bool:
    return device.partition(":")[0] == "CPU"


def prepare(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> base.BackendRep:
    """`options` are those of `sl.Session`."""
    if not supports_device(device):
        raise Error(f"Stageline cannot run on the device {device!r}. Use 'CPU'.")
    # ONNX's test runner passes its tolerances along.
    return _Prepared(model, **{name: value for name, value in options.items() if name not in ("rtol", "atol")})


def run_model(model: onnx.ModelProto, inputs: Any, device: str = "CPU", **options: Any) -> tuple[Any, ...]:
    return prepare(model, device, **options).run(inputs)
