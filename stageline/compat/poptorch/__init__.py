"""Graphcore's PopTorch interface, over `from_module` and a session. docs/poptorch.md says where it differs."""

# ruff: noqa: E402
from stageline.compat.extras import require_torch

require_torch("PopTorch's interface")

from stageline.compat.poptorch import _impl, _logging, optim, poptorch_core, profiling  # noqa: F401
from stageline.compat.poptorch._logging import setLogLevel
from stageline.compat.poptorch.blocks import BeginBlock, Block, BlockFunction, module_repr, removeBlocks
from stageline.compat.poptorch.enums import (
    AnchorMode,
    AutoStage,
    CommGroupType,
    ConnectionType,
    DataLoaderMode,
    HalfFloatCastingBehavior,
    Liveness,
    MatMulSerializationMode,
    MeanReductionStrategy,
    MultiConvPlanType,
    OutputMode,
    OverlapMode,
    ReductionType,
    SharingStrategy,
    SyncPattern,
    VariableRetrievalMode,
)
from stageline.compat.poptorch.errors import ConfigFileError, RecoverableError, UnrecoverableError
from stageline.compat.poptorch.loading.loaders import AsynchronousDataAccessor, DataLoader
from stageline.compat.poptorch.loading.old_samplers import restore_data_source
from stageline.compat.poptorch.ops import (
    CPU,
    Attribute,
    MultiConv,
    NameScope,
    cond,
    ctc_beam_search_decoder,
    custom_op,
    dynamic_slice,
    dynamic_update,
    for_loop,
    identity_loss,
    ipu_print_tensor,
    isRunningOnIpu,
    nop,
    recomputationCheckpoint,
    serializedMatMul,
    set_available_memory,
    set_overlap_for_input,
    set_overlap_for_output,
)
from stageline.compat.poptorch.options import Options
from stageline.compat.poptorch.options.hints import TensorLocationSettings
from stageline.compat.poptorch.options.strategies import (
    ParallelPhasedExecution,
    Phase,
    PipelinedExecution,
    SerialPhasedExecution,
    ShardedExecution,
    Stage,
)
from stageline.compat.poptorch.running.executor import PoplarExecutor, inferenceModel, load, trainingModel
from stageline.compat.poptorch.system import ipuHardwareIsAvailable, ipuHardwareVersion
from stageline.compat.poptorch.tracing.hooks import registerPostCompileHook, registerPreCompileHook
from stageline.compat.poptorch.tracing.nests import ICustomArgParser, registerCustomArgParser
from stageline.ir.errors import Error

restore_data_source()

__version__ = "3.4.0"  # of the PopTorch whose interface this is
__all__ = [
    "CPU",
    "AnchorMode",
    "AsynchronousDataAccessor",
    "Attribute",
    "AutoStage",
    "BeginBlock",
    "Block",
    "BlockFunction",
    "CommGroupType",
    "ConfigFileError",
    "ConnectionType",
    "DataLoader",
    "DataLoaderMode",
    "Error",
    "HalfFloatCastingBehavior",
    "ICustomArgParser",
    "Liveness",
    "MatMulSerializationMode",
    "MeanReductionStrategy",
    "MultiConv",
    "MultiConvPlanType",
    "NameScope",
    "Options",
    "OutputMode",
    "OverlapMode",
    "ParallelPhasedExecution",
    "Phase",
    "PipelinedExecution",
    "PoplarExecutor",
    "RecoverableError",
    "ReductionType",
    "SerialPhasedExecution",
    "ShardedExecution",
    "SharingStrategy",
    "Stage",
    "SyncPattern",
    "TensorLocationSettings",
    "UnrecoverableError",
    "VariableRetrievalMode",
    "cond",
    "ctc_beam_search_decoder",
    "custom_op",
    "dynamic_slice",
    "dynamic_update",
    "for_loop",
    "identity_loss",
    "inferenceModel",
    "ipuHardwareIsAvailable",
    "ipuHardwareVersion",
    "ipu_print_tensor",
    "isRunningOnIpu",
    "load",
    "module_repr",
    "nop",
    "optim",
    "profiling",
    "recomputationCheckpoint",
    "registerCustomArgParser",
    "registerPostCompileHook",
    "registerPreCompileHook",
    "removeBlocks",
    "serializedMatMul",
    "setLogLevel",
    "set_available_memory",
    "set_overlap_for_input",
    "set_overlap_for_output",
    "trainingModel",
]
