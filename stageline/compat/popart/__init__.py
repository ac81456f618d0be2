"""PopART's Python interface, over Stageline. docs/popart.md says what differs."""

import functools

from stageline.compat.popart import enums
from stageline.compat.popart.builder import Builder, DebugContext
from stageline.compat.popart.building.transformer import GraphTransformer
from stageline.compat.popart.devices import DeviceInfo, DeviceManager, syncPatternFromString, syncPatternToString
from stageline.compat.popart.errors import (
    OutOfMemoryException,
    getLogger,
    popart_exception,
    popart_internal_exception,
    popart_runtime_error,
    poplar_application_runtime_error,
    poplar_exception,
    poplar_recoverable_runtime_error,
    poplar_runtime_error,
    poplar_system_runtime_error,
    poplar_unknown_runtime_error,
    poplar_unrecoverable_runtime_error,
    poplibs_exception,
)
from stageline.compat.popart.options import (
    AccumulateOuterFragmentSettings,
    AutodiffSettings,
    AutomaticLossScalingSettings,
    BatchSerializationSettings,
    CommGroup,
    ExecutionPhaseSettings,
    ExperimentalSettings,
    InputSettings,
    Patterns,
    ReplicatedCollectivesSettings,
    SessionOptions,
    TensorLocation,
    TensorLocationSettings,
    VariableSettings,
)
from stageline.compat.popart.running.dataflow import (
    AnchorReturnType,
    DataFlow,
    IStepIO,
    IWeightsIO,
    PyStepIO,
    PyStepIOCallback,
    PyWeightsIO,
)
from stageline.compat.popart.running.losses import IdentityLoss, L1Loss, Loss, NllLoss
from stageline.compat.popart.session import InferenceSession, TrainingSession
from stageline.compat.popart.tensors import InputShapeInfo, TensorInfo
from stageline.compat.popart.training.numerics import NumericsReport
from stageline.compat.popart.training.optimizers import (
    SGD,
    Adam,
    Adaptive,
    ClipNormSettings,
    ConstSGD,
    Optimizer,
    OptimizerValue,
    OptimizerValueMap,
)

__version__ = "3.4.0+stageline"

defaultAiOnnxOpset, defaultAiOnnxMlOpset, defaultAiGraphcoreOpset = 10, 1, 1
getTensorInfo = TensorInfo

_PREFIXES = enums.PREFIXES | enums.OTHER_PREFIXES
_PREFIX_FUNCTIONS = {f"reserved{name}Prefix": functools.partial(str, text) for name, text in _PREFIXES.items()}
globals().update(enums.ENUMS | _PREFIX_FUNCTIONS)


def versionString() -> str:
    return __version__


def versionNumber() -> tuple[int, int, int]:
    return 3, 4, 0


def packageHash() -> str:
    return "stageline"


def reservedOptimizerStatePrefixes() -> list[str]:
    return [enums.PREFIXES[name] for name in ("Accl", "Accl1", "Accl2", "Accl3", "Step")]


__all__ = [
    "SGD",
    "AccumulateOuterFragmentSettings",
    "Adam",
    "Adaptive",
    "AnchorReturnType",
    "AutodiffSettings",
    "AutomaticLossScalingSettings",
    "BatchSerializationSettings",
    "Builder",
    "ClipNormSettings",
    "CommGroup",
    "ConstSGD",
    "DataFlow",
    "DebugContext",
    "DeviceInfo",
    "DeviceManager",
    "ExecutionPhaseSettings",
    "ExperimentalSettings",
    "GraphTransformer",
    "IStepIO",
    "IWeightsIO",
    "IdentityLoss",
    "InferenceSession",
    "InputSettings",
    "InputShapeInfo",
    "L1Loss",
    "Loss",
    "NllLoss",
    "NumericsReport",
    "Optimizer",
    "OptimizerValue",
    "OptimizerValueMap",
    "OutOfMemoryException",
    "Patterns",
    "PyStepIO",
    "PyStepIOCallback",
    "PyWeightsIO",
    "ReplicatedCollectivesSettings",
    "SessionOptions",
    "TensorInfo",
    "TensorLocation",
    "TensorLocationSettings",
    "TrainingSession",
    "VariableSettings",
    "defaultAiGraphcoreOpset",
    "defaultAiOnnxMlOpset",
    "defaultAiOnnxOpset",
    "getLogger",
    "getTensorInfo",
    "packageHash",
    "popart_exception",
    "popart_internal_exception",
    "popart_runtime_error",
    "poplar_application_runtime_error",
    "poplar_exception",
    "poplar_recoverable_runtime_error",
    "poplar_runtime_error",
    "poplar_system_runtime_error",
    "poplar_unknown_runtime_error",
    "poplar_unrecoverable_runtime_error",
    "poplibs_exception",
    "reservedOptimizerStatePrefixes",
    "syncPatternFromString",
    "syncPatternToString",
    "versionNumber",
    "versionString",
]  # fmt: skip
__all__ += [*enums.ENUMS, *_PREFIX_FUNCTIONS]
