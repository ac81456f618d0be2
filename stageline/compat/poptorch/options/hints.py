"""The groups of options that steer the hardware. Only recomputation and synthetic data have an effect."""

from typing import Any, ClassVar, Self

import torch

from stageline.compat.poptorch.errors import UnknownOptionError, UnsupportedError, UsageError
from stageline.compat.poptorch.options.settings import Settings
from stageline.ir.errors import unknown, whole_number

_POPART_HINTS = """
    accumulateOuterFragmentSettings activationTensorLocationSettings aliasZeroCopy autoRecomputation
    automaticLossScalingSettings batchSerializationSettings cachePath compileEngine constantWeights convolutionOptions
    createImplicitPipeliningFwdOnlyProgram decomposeGradSum defaultBufferingDepth defaultPrefetchBufferingDepth
    delayVarUpdates disableGradAccumulationTensorStreams disableOptimizerStateTensorStreams dotChecks
    enableConstantFoldingOfMultipleConsumers enableEngineCaching enableExplicitIR enableExplicitMainLoops
    enableFloatingPointChecks enableFullyConnectedPass enableInplaceAmbiguityChecking enableLoadAndOffloadRNGState
    enableMergeExchange enableNonStableSoftmax enableOutlining enableOutliningCopyCostPruning enablePipelining
    enablePrefetchDatastreams enableStableNorm enableStochasticRounding enableSupportedDataTypeCasting
    enableVariablesCaching engineOptions executionPhaseSettings explicitRecomputation exportPoplarComputationGraph
    exportPoplarVertexGraph gclOptions groupHostSync groupNormStridedChannelGrouping
    instrumentWithHardwareCycleCounter kahnTieBreaker logDir looseThresholdAtPeak lstmOptions matmulOptions
    meanAccumulationAndReplicationReductionStrategy mergeVarUpdate mergeVarUpdateMemThreshold numIOTiles
    opxAliasChecking opxModifyChecking outlineSequenceBreakCost outlineThreshold partialsTypeMatMuls
    rearrangeAnchorsOnHost rearrangeStreamsOnHost replicatedCollectivesSettings reportOptions saveInitializersToFile
    scheduleNonWeightUpdateGradientConsumersEarly serializedPoprithmsShiftGraphsDir strictOpVersions
    subgraphCopyingStrategy swapLimitScheduler syntheticDataMode timeLimitScheduler
    transitiveClosureOptimizationThreshold updatableNamedBuffers useHostCopyOps virtualGraphMode
    weightTensorLocationSettings
"""
SYNTHETIC_OFF, SYNTHETIC_ZEROS, SYNTHETIC_NORMAL, SYNTHETIC_UNIFORM = range(4)  # PopART's SyntheticDataMode
_POPART_REFUSED = {
    "accumulationFactor": "use Training.gradientAccumulation",
    "enableGradientAccumulation": "use Training.gradientAccumulation",
    "accumulationAndReplicationReductionType": "use Training.accumulationAndReplicationReductionType",
    "replicatedGraphCount": "use replicationFactor",
    "enableReplicatedGraphs": "use replicationFactor",
    "customCodelets": "there is no IPU to run them",
}


class PopartOptions(Settings):
    _HINTS: ClassVar = {"setPatterns": ("patterns", {}), "setEngineOptions": ("engine_options", {})}

    def __init__(self) -> None:
        super().__init__(options={})

    def set(self, key: str, value: Any) -> Self:
        if key in _POPART_REFUSED and value:
            raise UnsupportedError(f"The PopART option {key} is not supported: {_POPART_REFUSED[key]}.")
        if key.partition(".")[0] not in (known := [*_POPART_HINTS.split(), *_POPART_REFUSED]):
            raise UnknownOptionError(str(unknown("PopART option", key, known)))
        if key == "syntheticDataMode":
            value = whole_number(key, int(value or 0), SYNTHETIC_OFF, SYNTHETIC_UNIFORM)
        self.options[key] = value
        return self


class PrecisionOptions(Settings):
    """Half floats are computed in float32, so there is no rounding to choose."""

    _HINTS: ClassVar = {
        "enableStochasticRounding": ("stochastic_rounding", False),
        "enableFloatingPointExceptions": ("floating_point_exceptions", False),
        "halfFloatCasting": ("half_float_casting", None),
        "runningStatisticsAlwaysFloat": ("running_statistics_always_float", True),
        "autocastEnabled": ("autocast_enabled", True),
        "autocastPolicy": ("autocast_policy", None),
    }

    def __init__(self) -> None:
        super().__init__(partials_type=torch.float32)

    def setPartialsType(self, dtype: torch.dtype) -> Self:
        if dtype not in (torch.float16, torch.float32):
            raise UsageError(f"The type of partials must be torch.float or torch.half, not {dtype!r}.")
        return self._set(partials_type=dtype)


class JitOptions(Settings):
    _HINTS: ClassVar = {"traceModel": ("trace_model", False)}


class TensorLocationSettings(Settings):
    _HINTS: ClassVar = {
        "minElementsForOffChip": ("min_elements_for_off_chip", 2),
        "minElementsForReplicatedTensorSharding": ("min_elements_for_sharding", 8192),
        "useOnChipStorage": ("on_chip", True),
        "useReplicatedTensorSharding": ("replicated_tensor_sharding", False),
        "useIOTilesToLoad": ("io_tiles_to_load", False),
        "useIOTilesToStore": ("io_tiles_to_store", False),
    }


class TensorLocationOptions(Settings):
    _HINTS: ClassVar = {
        "numIOTiles": ("io_tiles", 0),
        "setActivationLocation": ("location_activation", None),
        "setWeightLocation": ("location_weight", None),
        "setOptimizerLocation": ("location_optimizer", None),
        "setAccumulatorLocation": ("location_accumulator", None),
    }


class DistributedOptions(Settings):
    _HINTS: ClassVar = {"setEnvVarNames": ("variables", None)}

    def __init__(self) -> None:
        super().__init__(processId=0, numProcesses=1, shares_gradients=False, disabled=False)

    @property
    def distributed_process_id(self) -> int:
        return int(self.processId)

    @property
    def num_distributed_processes(self) -> int:
        return int(self.numProcesses)

    def configureProcessId(self, process_id: int, num_processes: int) -> Self:
        """Data loaders give this process its own part. Only PopDist's options make the processes train together."""
        count = whole_number("num_processes", num_processes)
        return self._set(processId=whole_number("process_id", process_id, 0, count - 1), numProcesses=count)

    def disable(self, *args: Any, **kwargs: Any) -> Self:
        """Any arguments are passed over, as in our first release."""
        return self._set(processId=0, numProcesses=1, shares_gradients=False, disabled=True)
