"""PopTorch's enumerations."""

from enum import IntEnum


def _numbered(name: str, members: str) -> type[IntEnum]:
    return IntEnum(name, members, start=0, module=__name__)  # type: ignore[return-value]


class OutputMode(IntEnum):
    Final = 0
    EveryN = 1
    All = 2
    Sum = 3
    Default = 4


class ReductionType(IntEnum):
    Sum = 0
    Mean = 1
    NoReduction = 2


class AutoStage(IntEnum):
    SameAsIpu = 0
    AutoIncrement = 1


class DataLoaderMode(IntEnum):
    Sync = 0
    Async = 1
    AsyncRebatched = 2


class MatMulSerializationMode(IntEnum):
    InputChannels = 0
    ReducingDim = 1
    OutputChannels = 2
    Disabled = 3


AnchorMode = OutputMode  # its name before PopTorch 2.4

# These only steer the hardware.
CommGroupType = _numbered("CommGroupType", "All Consecutive Orthogonal NoGrouping")
ConnectionType = _numbered("ConnectionType", "Always OnDemand Never")
HalfFloatCastingBehavior = _numbered("HalfFloatCastingBehavior", "FloatDowncastToHalf HalfUpcastToFloat")
Liveness = _numbered("Liveness", "AlwaysLive OffChipAfterFwd OffChipAfterFwdNoOverlap OffChipAfterEachPhase")
MeanReductionStrategy = _numbered("MeanReductionStrategy", "Running Post")
MultiConvPlanType = _numbered("MultiConvPlanType", "Parallel Serial")
OverlapMode = _numbered("OverlapMode", "NoOverlap OverlapAccumulationLoop OverlapDeviceIterationLoop")
SharingStrategy = _numbered("SharingStrategy", "SharedMemory FileSystem Fork ForkServer")
SyncPattern = _numbered("SyncPattern", "Full SinglePipeline ReplicaAndLadder")
VariableRetrievalMode = _numbered("VariableRetrievalMode", "OnePerGroup AllReduceReplicas AllReplicas")
