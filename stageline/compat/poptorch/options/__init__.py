"""`poptorch.options`: the options, their groups, the execution strategies, and files of options."""

from stageline.compat.poptorch.errors import ConfigFileError
from stageline.compat.poptorch.options.hints import TensorLocationSettings
from stageline.compat.poptorch.options.options import Options, checked, micro_batches
from stageline.compat.poptorch.options.strategies import (
    ParallelPhasedExecution,
    Phase,
    PipelinedExecution,
    SerialPhasedExecution,
    ShardedExecution,
    Stage,
)

__all__ = [
    "ConfigFileError",
    "Options",
    "ParallelPhasedExecution",
    "Phase",
    "PipelinedExecution",
    "SerialPhasedExecution",
    "ShardedExecution",
    "Stage",
    "TensorLocationSettings",
    "checked",
    "micro_batches",
]
