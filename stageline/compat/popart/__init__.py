"""PopART's Python interface, over Stageline. docs/popart.md says what differs."""

import functools

from stageline.compat.popart import enums
from stageline.compat.popart.builder import Builder, DebugContext
from stageline.compat.popart.devices import DeviceInfo, DeviceManager
from stageline.compat.popart.errors import (
    OutOfMemoryException,
    getLogger,
    popart_exception,
    popart_internal_exception,
    popart_runtime_error,
    poplar_exception,
    poplar_runtime_error,
    poplibs_exception,
)
from stageline.compat.popart.options import (
    AccumulateOuterFragmentSettings,
    AutomaticLossScalingSettings,
    BatchSerializationSettings,
    CommGroup,
    ExecutionPhaseSettings,
    InputSettings,
    Patterns,
    SessionOptions,
    TensorLocation,
    TensorLocationSettings,
    VariableSettings,
)
from stageline.compat.popart.running.dataflow import AnchorReturnType, DataFlow, PyStepIO, PyStepIOCallback, PyWeightsIO
from stageline.compat.popart.running.losses import IdentityLoss, L1Loss, Loss, NllLoss
from stageline.compat.popart.session import InferenceSession, TrainingSession
from stageline.compat.popart.tensors import InputShapeInfo, TensorInfo
from stageline.compat.popart.training.optimizers import (
    SGD,
    Adam,
    Adaptive,
    ClipNormSettings,
    ConstSGD,
    Optimizer,
    OptimizerValue,
)

__version__ = "3.4.0+stageline"

_PREFIX_FUNCTIONS = {f"reserved{name}Prefix": functools.partial(str, text) for name, text in enums.PREFIXES.items()}
globals().update(enums.ENUMS | _PREFIX_FUNCTIONS)


def versionString() -> str:
    return __version__


def reservedOptimizerStatePrefixes() -> list[str]:
    return [enums.PREFIXES[name] for name in ("Accl", "Accl1", "Accl2", "Accl3", "Step")]


__all__ = [
    "SGD", "AccumulateOuterFragmentSettings", "Adam", "Adaptive", "AnchorReturnType", "AutomaticLossScalingSettings",
    "BatchSerializationSettings", "Builder", "ClipNormSettings", "CommGroup", "ConstSGD", "DataFlow", "DebugContext",
    "DeviceInfo", "DeviceManager", "ExecutionPhaseSettings", "IdentityLoss", "InferenceSession", "InputSettings",
    "InputShapeInfo", "L1Loss", "Loss", "NllLoss", "Optimizer", "OptimizerValue", "OutOfMemoryException", "Patterns",
    "PyStepIO", "PyStepIOCallback",
    "PyWeightsIO", "SessionOptions", "TensorInfo", "TensorLocation", "TensorLocationSettings",
    "TrainingSession", "VariableSettings", "getLogger", "popart_exception", "popart_internal_exception",
    "popart_runtime_error", "poplar_exception", "poplar_runtime_error", "poplibs_exception",
    "reservedOptimizerStatePrefixes", "versionString",
]  # fmt: skip
__all__ += [*enums.ENUMS, *_PREFIX_FUNCTIONS]
