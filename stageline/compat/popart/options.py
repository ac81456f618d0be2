"""SessionOptions and its parts. Most are hints to hardware that is not here, and are only stored."""

import copy
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from stageline.compat.popart import enums
from stageline.compat.popart.errors import also_spelt
from stageline.ir.errors import unknown, whole_number


class Record:
    """Has the attributes in `defaults` and no others. Its constructor takes them in that order."""

    defaults: ClassVar[Mapping[str, Any]] = {}

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        if len(arguments) > len(self.defaults):
            raise TypeError(f"{type(self).__name__} takes {len(self.defaults)} arguments at most.")
        self.__dict__.update(copy.deepcopy(self.defaults))
        for name, value in (*zip(self.defaults, arguments, strict=False), *keywords.items()):
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.defaults:
            raise AttributeError(str(unknown(f"attribute of {type(self).__name__}", name, self.defaults)))
        self.__dict__[name] = value

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


def _record(name: str, **defaults: Any) -> Any:
    return type(name, (Record,), {"defaults": defaults, "__module__": __name__})


class Overloaded(Record):
    """PopART has several constructors for it. So each argument goes to the next attribute of its own type."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        for value in arguments:
            free = [name for name in self.defaults if name not in keywords]
            if not free:
                raise TypeError(f"{type(self).__name__} takes {len(self.defaults)} arguments at most.")
            keywords[next((name for name in free if type(self.defaults[name]) is type(value)), free[0])] = value
        super().__init__(**keywords)


CommGroup = _record("CommGroup", type=enums.CommGroupType.All, replicaGroupSize=0)


class VariableSettings(Overloaded):
    """Which replicas share a weight."""

    defaults: ClassVar = {"sharedVariableDomain": CommGroup(), "retrievalMode": enums.VariableRetrievalMode.OnePerGroup}

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **{name.rstrip("_"): value for name, value in keywords.items()})

    def getSharedVariableDomain(self) -> Any:
        return self.sharedVariableDomain

    def getRetrievalMode(self) -> Any:
        return self.retrievalMode

    def getRealGroupSize(self, replicaCount: int) -> int:
        domain = self.sharedVariableDomain
        return {"All": replicaCount, "Ungrouped": 1}.get(domain.type.name, domain.replicaGroupSize)

    def getGroupCount(self, replicaCount: int) -> int:
        return replicaCount // whole_number("replicaGroupSize", self.getRealGroupSize(replicaCount))

    def groups(self, replicaCount: int) -> list[list[int]]:
        replicas, count = np.arange(replicaCount), self.getGroupCount(replicaCount)
        across = self.sharedVariableDomain.type is enums.CommGroupType.Orthogonal
        return (replicas.reshape(-1, count).T if across else replicas.reshape(count, -1)).tolist()

    def numReplicasReturningVariable(self, replicaCount: int) -> int:
        every = self.retrievalMode is enums.VariableRetrievalMode.AllReplicas
        return replicaCount if every else self.getGroupCount(replicaCount)


class TensorLocation(Overloaded):
    defaults: ClassVar = {
        "storage": enums.TensorStorage.OnChip,
        "loadTileSet": enums.TileSet.Compute,
        "storageTileSet": enums.TileSet.Compute,
        "replicatedTensorSharding": enums.ReplicatedTensorSharding.Off,
        "shardingDomain": CommGroup(),
    }


class TensorLocationSettings(Record):
    defaults: ClassVar = {
        "location": TensorLocation(),
        "minElementsForOffChip": 2,
        "minElementsForReplicatedTensorSharding": 8192,
    }

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, enums.TensorStorage) and name in ("location", "storage"):
            name, value = "location", TensorLocation(value)
        super().__setattr__(name, value)


ExecutionPhaseSettings = _record(
    "ExecutionPhaseSettings",
    phases=0,
    stages=2,
    **dict.fromkeys(
        ("weightIOSchedule", "activationIOSchedule", "optimizerStateIOSchedule", "accumulatorIOSchedule"),
        enums.ExecutionPhaseIOSchedule.Preload,
    ),
    schedule=enums.ExecutionPhaseSchedule.Interleaving,
)
BatchSerializationSettings = _record(
    "BatchSerializationSettings",
    factor=0,
    **dict.fromkeys(
        ("concatOnVirtualGraphChange", "concatOnExecutionPhaseChange", "concatOnPipelineStageChange"), True
    ),
    transformContext=enums.BatchSerializationTransformContext.Fwd,
    method=enums.BatchSerializationMethod.UnrollDynamic,
    batchSchedule=enums.BatchSerializationBatchSchedule.Isomorphic,
)
AccumulateOuterFragmentSettings = _record(
    "AccumulateOuterFragmentSettings", schedule=enums.AccumulateOuterFragmentSchedule.Serial, excludedVirtualGraphs=[]
)
AutomaticLossScalingSettings = _record(
    "AutomaticLossScalingSettings",
    enabled=False,
    toTrackTensors=None,
    binEdgeLocation=0.125,
    thresholdUpperCountProportion=1e-7,
    updatePeriod=1,
    gradientTensorTrackingMethod=enums.GradientTensorTrackingMethod.AllNonViewChangingGradientTensors,
)
AutodiffSettings = _record("AutodiffSettings", stitchStrategy=enums.AutodiffStitchStrategy.RecomputeAllNonInputs)
ExperimentalSettings = _record(
    "ExperimentalSettings", customTransformApplierSettings={}, createHostTransferableTensorWithOffset=False
)
ReplicatedCollectivesSettings = _record(
    "ReplicatedCollectivesSettings",
    prepareScheduleForMergingCollectives=False,
    mergeAllReduceCollectives=False,
    mergeReduceScatterCollectives=False,
    mergeAllGatherCollectives=False,
)


class InputSettings(Overloaded):
    defaults: ClassVar = {
        "tileSet": enums.TileSet.Compute,
        "exchangeStrategy": enums.ExchangeStrategy.JustInTime,
        "replicatedStreamMode": enums.ReplicatedStreamMode.Replicate,
    }


_OFF = """
    aliasZeroCopy decomposeGradSum disableGradAccumulationTensorStreams disableOptimizerStateTensorStreams
    enableEngineCaching enableExplicitMainLoops enableFloatingPointChecks enableNonStableSoftmax enableStableNorm
    enableStochasticRounding explicitRecomputation groupHostSync opxAliasChecking opxModifyChecking useHostCopyOps
    enableSerializedMatmuls instrumentWithHardwareCycleCounter exportPoplarComputationGraph exportPoplarVertexGraph
    separateCallOpPdfs scheduleNonWeightUpdateGradientConsumersEarly rearrangeStreamsOnHost enableLoadAndOffloadRNGState
    enableRngStateManagement ensureFp32LossScaleTensor enableGroupedMatmuls dotOpNames enableInplaceAmbiguityChecking
    enableEfficientOverlapIOTopoCons createImplicitPipeliningFwdOnlyProgram useLoopCandidateCreator
    stashAllTensorsInferencePipeline _enableRngStateManagement
"""
_ON = """
    delayVarUpdates enableOutlining enablePrefetchDatastreams rearrangeAnchorsOnHost enableOutliningCopyCostPruning
    enableFullyConnectedPass compileEngine enableVariablesCaching throwIfLog2ScaleTensorNotInRange strictOpVersions
    enableMergeExchange enableConstantFoldingOfMultipleConsumers
"""
_HINTS = {
    **dict.fromkeys(_OFF.split(), False),
    **dict.fromkeys(_ON.split(), True),
    **{f"{name}Options": {} for name in ("engine", "convolution", "matmul", "lstm", "gcl", "report")},
    **{
        f"{name}TensorLocationSettings": TensorLocationSettings()
        for name in ("activation", "weight", "optimizerState", "accumulator")
    },
    "accumulateOuterFragmentSettings": AccumulateOuterFragmentSettings(),
    "experimentalSettings": ExperimentalSettings(),
    "replicatedCollectivesSettings": ReplicatedCollectivesSettings(),
    "batchSerializationSettings": BatchSerializationSettings(),
    "executionPhaseSettings": ExecutionPhaseSettings(),
    "meanAccumulationAndReplicationReductionStrategy": enums.MeanReductionStrategy.Post,
    "mergeVarUpdate": enums.MergeVarUpdateType.Off,
    "subgraphCopyingStrategy": enums.SubgraphCopyingStrategy.OnEnterAndExit,
    **dict.fromkeys(
        ("logDir", "partialsTypeMatMuls", "customCodeletCompileFlags", "serializedPoprithmsShiftGraphsDir"), ""
    ),
    **dict.fromkeys(("defaultBufferingDepth", "defaultPrefetchBufferingDepth"), 1),
    **{name: {} for name in ("bufferingDepthMap", "prefetchBufferingDepthMap", "tensorLocationSettingsOverride")},
    **{name: set() for name in ("dotChecks", "hardwareInstrumentations")},
    **{name: [] for name in ("virtualGraphSplitRatios", "customCodelets", "updatableNamedBuffers")},
    "serializedPoprithmsAnnealGraphsDir": "",
    "cachePath": "session_cache",
    "compilationProgressLogger": None,
    "compilationProgressTotal": 100,
    "finalDotOp": 10000,
    "firstDotOp": 0,
    "kahnTieBreaker": "greedy",
    "looseThresholdAtPeak": 8000,
    "mergeVarUpdateMemThreshold": 1000000,
    "numIOTiles": 0,
    "outlineSequenceBreakCost": 10000.0,
    "outlineThreshold": 1.0,
    "swapLimitScheduler": 1e9,
    "timeLimitScheduler": 1e9,
    "transitiveClosureOptimizationThreshold": 100000,
}


class SessionOptions(Record):
    defaults: ClassVar = {
        "enableGradientAccumulation": False,
        "accumulationFactor": 1,
        "enableReplicatedGraphs": False,
        "replicatedGraphCount": 1,
        "accumulationAndReplicationReductionType": enums.ReductionType.Sum,
        "constantWeights": True,
        "syntheticDataMode": enums.SyntheticDataMode.Off,
        "automaticLossScalingSettings": AutomaticLossScalingSettings(),
        "groupNormStridedChannelGrouping": False,
        "enableSupportedDataTypeCasting": True,
        "enableDistributedReplicatedGraphs": False,
        "globalReplicationFactor": 1,
        "globalReplicaOffset": 0,
        "virtualGraphMode": enums.VirtualGraphMode.Off,
        "enableVirtualGraphs": False,  # this and the next are the mode's spelling in 2019
        "autoVirtualGraph": False,
        "enablePipelining": False,
        "autoRecomputation": enums.RecomputationType.NoRecompute,
        **_HINTS,
    }

    def enableExplicitIR(self, enable: bool) -> None:
        self.useHostCopyOps = self.enableExplicitMainLoops = self.explicitRecomputation = enable

    def getAccumulationFactor(self) -> int:
        return self.accumulationFactor if self.enableGradientAccumulation else 1

    def getGlobalReplicationFactor(self) -> int:
        return self.globalReplicationFactor if self.enableDistributedReplicatedGraphs else self.local_replicas()

    def local_replicas(self) -> int:
        return self.replicatedGraphCount if self.enableReplicatedGraphs else 1


class Patterns:
    """Rewrites change no result, and the compiler chooses its own. So this only remembers what it is told."""

    @also_spelt(level="chosen", patterns="chosen")
    def __init__(self, chosen: Any = enums.PatternsLevel.Default) -> None:
        level = chosen if isinstance(chosen, enums.PatternsLevel) else enums.PatternsLevel.NoPatterns
        self._others = level.value >= enums.PatternsLevel.Default.value
        self.__dict__.update(dict.fromkeys(() if level is chosen else chosen, True))

    def __getattr__(self, name: str) -> bool:
        if not name[0].isupper():
            raise AttributeError(name)
        return self._others

    def __repr__(self) -> str:
        return " ".join(name for name, enabled in vars(self).items() if enabled and name[0].isupper())

    def enablePattern(self, name: str, enable: bool) -> "Patterns":
        setattr(self, name, bool(enable))
        return self

    def isPatternEnabled(self, name: str) -> bool:
        return self.__dict__.get(name, self._others)

    def enableRuntimeAsserts(self, enable: bool) -> "Patterns":
        return self

    def enableInPlace(self, enable: bool) -> "Patterns":
        return self.enablePattern("InPlace", enable)
