"""`poptorch.Options`."""

import copy
import os
from typing import Any, ClassVar, Self

import torch

from stageline.compat.poptorch.enums import MeanReductionStrategy, OutputMode, ReductionType
from stageline.compat.poptorch.errors import UsageError
from stageline.compat.poptorch.options import hints
from stageline.compat.poptorch.options.files import apply_file, apply_json
from stageline.compat.poptorch.options.settings import Settings
from stageline.compat.poptorch.options.strategies import PipelinedExecution
from stageline.ir.errors import whole_number
from stageline.ir.files import PathLike


class TrainingOptions(Settings):
    _HINTS: ClassVar = {
        "setAutomaticLossScaling": ("automatic_loss_scaling", False),
        "setConvolutionDithering": ("convolution_dithering", False),
        "setMeanAccumulationAndReplicationReductionStrategy": ("mean_reduction_strategy", None),
    }

    def __init__(self) -> None:
        super().__init__(gradient_accumulation=1, accumulation_and_replication_reduction_type=ReductionType.Mean)

    @property
    def meanAccumulationAndReplicationReductionStrategy(self) -> Any:
        chosen = self.mean_reduction_strategy
        return MeanReductionStrategy["Post"] if chosen is None else chosen

    def gradientAccumulation(self, gradient_accumulation: int) -> Self:
        return self._set(gradient_accumulation=whole_number("gradientAccumulation", gradient_accumulation))

    def accumulationAndReplicationReductionType(self, reduction_type: ReductionType) -> Self:
        if not isinstance(reduction_type, ReductionType) or reduction_type is ReductionType.NoReduction:
            raise UsageError(f"reduction_type must be ReductionType.Mean or ReductionType.Sum, not {reduction_type!r}.")
        return self._set(accumulation_and_replication_reduction_type=reduction_type)

    accumulationReductionType = accumulationAndReplicationReductionType


class Options(Settings):
    _HINTS: ClassVar = {
        "appendToLocationExcludes": ("source_location_excludes", None),
        "autoRoundNumIPUs": ("auto_round_num_ipus", False),
        "broadcastBuffers": ("broadcast_buffers", True),
        "connectionType": ("connection_type", 0),
        "disableModuleNamescope": ("module_namescope_disabled", False),
        "enableExecutableCaching": ("cache_path", None),
        "enableProfiling": ("profile_dir", None),
        "enableStableNorm": ("stable_norm", False),
        "logCycleCount": ("log_cycle_count", False),
        "logDir": ("log_dir", "."),
        "maxRepeatLogs": ("max_repeat_logs", 4),
        "modelName": ("model_name", None),
        "relaxOptimizerAttributesChecks": ("relax_optimizer_checks", False),
        "setAvailableMemoryProportion": ("available_memory_proportion", {}),
        "showCompilationProgressBar": ("show_compilation_progress_bar", True),
        "sourceLocationExcludes": ("source_location_excludes", None),
        "syncPattern": ("sync_pattern", 0),
        "updatableNamedBuffers": ("updatable_named_buffers", None),
        "useIpuId": ("ipu_id", None),
        "useIpuModel": ("use_model", False),
        "useOfflineIpuTarget": ("ipu_version", None),
    }
    _REFUSED: ClassVar = {
        "inputReplicaGrouping": "each replica reads its own part of the batch",
    }

    def __init__(self) -> None:
        super().__init__(
            device_iterations=1,
            replication_factor=1,
            output_mode=OutputMode.Default,
            output_return_period=1,
            anchored_tensors={},
            random_seed=None,
            check_against_eager=True,
            execution_strategy=PipelinedExecution(),
            Training=TrainingOptions(),
            Precision=hints.PrecisionOptions(),
            Jit=hints.JitOptions(),
            TensorLocations=hints.TensorLocationOptions(),
            Distributed=hints.DistributedOptions(),
            _Popart=hints.PopartOptions(),
        )
        if defaults := os.environ.get("POPTORCH_DEFAULT_OPTIONS"):
            self.from_json(defaults)

    def deviceIterations(self, device_iterations: int) -> Self:
        return self._set(device_iterations=whole_number("deviceIterations", device_iterations))

    def replicationFactor(self, replication_factor: int) -> Self:
        return self._set(replication_factor=whole_number("replicationFactor", replication_factor))

    def outputMode(self, output_mode: OutputMode, output_return_period: int | None = None) -> Self:
        return self._set(output_return_period=_period(output_mode, output_return_period), output_mode=output_mode)

    anchorMode = outputMode

    def defaultOutputMode(self) -> bool:
        return self.output_mode is OutputMode.Default

    def anchorTensor(
        self, short_name: str, long_name: str, output_mode: OutputMode | None = None, output_return_period: int = 1
    ) -> Self:
        mode = OutputMode.Default if output_mode is None else output_mode
        self.anchored_tensors[short_name] = long_name, mode, _period(mode, output_return_period)
        return self

    def randomSeed(self, random_seed: int) -> Self:
        torch.manual_seed(whole_number("randomSeed", random_seed, 0))
        return self._set(random_seed=random_seed)

    def checkAgainstEager(self, enabled: bool) -> Self:
        """Stageline's own: whether to refuse a compiled model that differs from the module on its first micro-batch."""
        return self._set(check_against_eager=bool(enabled))

    def setExecutionStrategy(self, strategy: PipelinedExecution) -> Self:
        if not isinstance(strategy, PipelinedExecution):
            raise UsageError(f"The strategy must be one such as poptorch.PipelinedExecution(), not {strategy!r}.")
        return self._set(execution_strategy=strategy)

    def enableSyntheticData(self, enabled: bool) -> Self:
        """The inputs are not read. Floats are drawn from the standard normal distribution, and integers are 0."""
        self._Popart.set("syntheticDataMode", hints.SYNTHETIC_NORMAL if enabled else hints.SYNTHETIC_OFF)
        return self

    def from_json(self, string: str) -> Self:
        """An object of setters and their arguments, such as `{"Training.gradientAccumulation": 4}`."""
        apply_json(self, string)
        return self

    def loadFromFile(self, filepath: PathLike) -> Self:
        """Each line is a setter's call, such as `deviceIterations(4)`."""
        apply_file(self, filepath)
        return self

    def clone(self) -> Self:
        return copy.deepcopy(self)

    def toDict(self) -> dict[str, Any]:
        groups = [self, *(x for x in vars(self).values() if isinstance(x, Settings))]
        return {name: x for group in groups for name, x in vars(group).items() if not isinstance(x, Settings)}


def micro_batches(options: Options) -> int:
    """How many one call runs."""
    return int(options.device_iterations * options.Training.gradient_accumulation * options.replication_factor)


def checked(options: Any) -> Options:
    if not isinstance(options, Options | None):
        raise UsageError(f"options must be a poptorch.Options, not {type(options).__name__}.")
    return options or Options()


def _period(mode: OutputMode, period: int | None) -> int:
    if not isinstance(mode, OutputMode):
        raise UsageError(f"The output mode must be a poptorch.OutputMode, not {mode!r}.")
    return whole_number("EveryN's output_return_period", period) if mode is OutputMode.EveryN else 1
