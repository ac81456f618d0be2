"""Execution strategies, which say what IPU each block is on. All of them run as a pipeline, with the same results."""

from typing import Any, Self

from stageline.compat.poptorch.enums import AutoStage
from stageline.compat.poptorch.errors import UsageError
from stageline.ir.errors import listed, whole_number


class Stage:
    def __init__(self, *block_ids: str) -> None:
        if not all(isinstance(name, str) for name in block_ids):
            raise UsageError(f"Block IDs are supposed to be strings, not {block_ids!r}.")
        self.blocks = block_ids
        self.device: int | None = None

    def ipu(self, ipu: int) -> Self:
        self.device = whole_number("ipu", ipu, 0)
        return self

    def __repr__(self) -> str:
        placed = "" if self.device is None else f".ipu({self.device})"
        return f"Stage({', '.join(map(repr, self.blocks))}){placed}"


def _as_stage(given: Stage | str | list[str]) -> Stage:
    if isinstance(given, list | tuple):
        return Stage(*given)
    return given if isinstance(given, Stage) else Stage(given)


class Phase:
    def __init__(self, *stages: Stage | str) -> None:
        named = [x for x in stages if isinstance(x, str)]
        self.stages = [Stage(*named)] if len(named) == len(stages) else [_as_stage(x) for x in stages]

    def stage(self, idx: int) -> Stage:
        return self.stages[idx]

    def ipus(self, *ipus: int) -> Self:
        if len(ipus) != len(self.stages):
            raise UsageError(f"The phase contains {len(self.stages)} stages but you provided {len(ipus)} ipus.")
        for stage, ipu in zip(self.stages, ipus, strict=True):
            stage.ipu(ipu)
        return self


class PipelinedExecution:
    def __init__(self, *stages: Stage | str | list[str] | AutoStage) -> None:
        self._stages = [_as_stage(x) for x in stages if not isinstance(x, AutoStage)]
        blocks = [name for stage in self._stages for name in stage.blocks]
        if repeated := sorted({name for name in blocks if blocks.count(name) > 1}):
            raise UsageError(f"A block can be in only one stage, and {listed(repeated)} is in several.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self._stages))})"

    def stage(self, block_id: str) -> Stage:
        for stage in self._stages:
            if block_id in stage.blocks:
                return stage
        known = listed(name for stage in self._stages for name in stage.blocks)
        raise UsageError(f"Unknown block {block_id!r}. The execution strategy lists {known or 'none'}.")

    def device(self, block_id: str, ipu_id: int | None, earlier: list[str]) -> int:
        """The strategy's IPU, or else the block's, or else the stage's number. `earlier` includes the block."""
        if not self._stages:
            return earlier.index(block_id) if ipu_id is None else ipu_id
        stage = self.stage(block_id)
        return next(x for x in (stage.device, ipu_id, self._stages.index(stage)) if x is not None)


class ShardedExecution(PipelinedExecution):
    pass


class ParallelPhasedExecution(PipelinedExecution):
    def __init__(self, *phases: Any) -> None:
        lists = (x if isinstance(x, Phase | list | tuple) else [x] for x in phases)
        self._phases = [x if isinstance(x, Phase) else Phase(*x) for x in lists]
        super().__init__(*(stage for phase in self._phases for stage in phase.stages))

    def phase(self, phase: int) -> Phase:
        return self._phases[phase]

    def sendTensorsOffChipAfterFwd(self, off_chip: bool = True) -> Self:
        return self

    def useSeparateBackwardPhase(self, use: bool = True) -> Self:
        return self


class SerialPhasedExecution(ParallelPhasedExecution):
    def setTensorsLiveness(self, liveness: Any) -> Self:
        return self
