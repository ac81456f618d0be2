"""PopART's enumerations, and the prefixes of the tensors that it adds."""

import enum
from typing import Any

_SHOWN = {
    "DeviceType": {"Cpu": "cpu", "Ipu": "ipu", "IpuModel": "ipu-model", "OfflineIpu": "offline-ipu", "Sim": "sim"},
    "SyncPattern": {"Full": "full", "SinglePipeline": "singlePipeline", "ReplicaAndLadder": "replicaAndLadder"},
}


class _Enum(enum.Enum):
    def __int__(self) -> int:
        return self.value

    def __call__(self) -> "_Enum":
        """PopART gives some settings by a method, such as `InputSettings.tileSet()`, that are attributes here."""
        return self

    def __str__(self) -> str:
        return _SHOWN.get(type(self).__name__, {}).get(self.name) or super().__str__()


def _enum(name: str, members: str, **aliases: int) -> Any:
    numbered = [(member, number) for number, member in enumerate(members.split())]
    return _Enum(name, [*numbered, *aliases.items()], module=__name__)  # type: ignore[call-arg]


AccumulateOuterFragmentSchedule = _enum(
    "AccumulateOuterFragmentSchedule", "Scheduler Serial OverlapCycleOptimized OverlapMemoryOptimized"
)
AdamMode = _enum("AdamMode", "Adam AdamNoBias AdaMax Lamb LambNoBias")
AdaptiveMode = _enum("AdaptiveMode", "AdaGrad RMSProp CenteredRMSProp AdaDelta")
AnchorReturnTypeId = _enum("AnchorReturnTypeId", "Final EveryN All Sum")
AutodiffStitchStrategy = _enum(
    "AutodiffStitchStrategy", "RecomputeMinimal RecomputeAllNonInputs AddFwdOutputs SafeAddFwdOutputs"
)
BatchSerializationBatchSchedule = _enum(
    "BatchSerializationBatchSchedule", "Scheduler Isomorphic OverlapOnIo OverlapOnCompute"
)
BatchSerializationMethod = _enum("BatchSerializationMethod", "UnrollDynamic UnrollStatic Loop")
BatchSerializationTransformContext = _enum("BatchSerializationTransformContext", "Fwd Bwd", Forward=0, Backward=1)
CollectiveOperator = _enum("CollectiveOperator", "Add Mean Mul Min Max LogicalAnd LogicalOr SquareAdd Local")
CommGroupType = _enum("CommGroupType", "All Consecutive Orthogonal Ungrouped")
DataType = _enum(
    "DataType",
    "UINT8 INT8 UINT16 INT16 INT32 INT64 UINT32 UINT64 BOOL FLOAT FLOAT16 BFLOAT16 DOUBLE "
    "COMPLEX64 COMPLEX128 STRING UNDEFINED",
)
DeviceConnectionType = _enum("DeviceConnectionType", "Always OnDemand Never")
DeviceSelectionCriterion = _enum("DeviceSelectionCriterion", "First Random")
DeviceType = _enum("DeviceType", "IpuModel Cpu Ipu OfflineIpu Sim")
ExchangeStrategy = _enum("ExchangeStrategy", "JustInTime OverlapInnerLoop OverlapLoops OverlapStep")
ExecutionPhaseIOSchedule = _enum("ExecutionPhaseIOSchedule", "Preload OnDemand")
ExecutionPhaseSchedule = _enum("ExecutionPhaseSchedule", "Interleaving Batch BatchClusteredIO")
GradientTensorTrackingMethod = _enum(
    "GradientTensorTrackingMethod",
    "AllNonViewChangingGradientTensors ConvAndMatmulGradients GradientsOfUserSpecifiedTensors",
)
InitType = _enum("InitType", "NoInit Zero")
Instrumentation = _enum("Instrumentation", "Outer Inner")
IrSerializationFormat = _enum("IrSerializationFormat", "JSON")
MeanReductionStrategy = _enum("MeanReductionStrategy", "Running Post")
MergeVarUpdateType = _enum("MergeVarUpdateType", "Off All AutoLoose AutoTight")
PatternsLevel = _enum("PatternsLevel", "NoPatterns Minimal Default All")
RecomputationType = _enum("RecomputationType", "NoRecompute Standard NormOnly Pipeline RecomputeAll")
RecomputeType = _enum("RecomputeType", "Undefined Checkpoint Recompute Recomputed")
RecoveryAction = _enum("RecoveryAction", "IPU_RESET LINK_RESET PARTITION_RESET FULL_RESET")
ReductionType = _enum("ReductionType", "Sum Mean NoReduction")
ReplicatedStreamMode = _enum("ReplicatedStreamMode", "Broadcast Replicate")
ReplicatedTensorSharding = _enum("ReplicatedTensorSharding", "Off On")
SGDAccumulatorAndMomentum = _enum("SGDAccumulatorAndMomentum", "Combined Separate")
ScatterReduction = _enum("ScatterReduction", "Sum Max Min Mul NoReduction")
SubgraphCopyingStrategy = _enum("SubgraphCopyingStrategy", "OnEnterAndExit JustInTime")
SyncPattern = _enum("SyncPattern", "Full SinglePipeline ReplicaAndLadder")
SyntheticDataMode = _enum("SyntheticDataMode", "Off Zeros RandomNormal RandomUniform")
TensorRemapType = _enum("TensorRemapType", "FwdBwdReverse FwdBwd Fwd")
TensorStorage = _enum("TensorStorage", "OnChip OffChip")
TileSet = _enum("TileSet", "Compute IO")
VariableRetrievalMode = _enum("VariableRetrievalMode", "OnePerGroup AllReduceReplicas AllReplicas")
VirtualGraphMode = _enum("VirtualGraphMode", "Off Manual Auto ExecutionPhases")
WeightDecayMode = _enum("WeightDecayMode", "Decay L2Regularization")

ENUMS = {name: kind for name, kind in globals().items() if isinstance(kind, enum.EnumType) and name != "_Enum"}

PREFIXES = {
    **{name: f"{name}___" for name in "Gradient Accum Accl Accl1 Accl2 Accl3 Step UpdatedVar Stashed Restored".split()},  # noqa: SIM905
    "LossScaling": "lossScaling_",
}

# The optimizer's scalars, each with a prefix for all weights and one for a weight with values of its own.
SCALARS = """
    weightDecayScaleFactor0 scaledLearningRate0 scaledWeightDecay1 scaledLearningRate1 dampeningScaleFactor1
    scaledMomentum1 learningRate weightDecay lossScaling maxWeightNorm adamBeta1 adamBeta2 adamEps step
"""
OTHER_PREFIXES = {
    **{
        f"{scope.title()}{name[0].upper()}{name[1:]}": f"{name}___{scope}___"
        for name in SCALARS.split()
        for scope in ("default", "specific")
    },
    "AcclFinalOut": "AcclOutOfAcclUpdate___",
    "AcclToReduce": "AcclIntoReduce___",
    "AcclToUpdate": "AcclIntoUpdate___",
    "AdamUpdater": "AdamUpdater___",
    "AutomaticLossScale": "AutomaticLossScaleProxy___",
    "FinalReducedGrad": "FinalReducedGradient___",
    "GlobalNorm": "GlobalNorm___",
    "LambR1Sq": "LambR1Sq___",
    "LambR2Sq": "LambR2Sq___",
    "RandomSeed": "randomSeed___",
    "RemoteArg": "RemoteArg___",
    "SeedModifier": "randomSeedModifier___",
}
