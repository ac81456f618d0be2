"""From the micro-batches' results to what a call returns."""

from dataclasses import dataclass

import numpy as np
import torch

from stageline.compat.poptorch.enums import OutputMode
from stageline.compat.poptorch.errors import UsageError
from stageline.compat.poptorch.options import Options
from stageline.compat.poptorch.running.arrays import to_tensor


@dataclass(frozen=True)
class Returns:
    """Which micro-batches of a tensor come back. Every replica returns its own."""

    mode: OutputMode
    period: int
    options: Options

    def __post_init__(self) -> None:
        if self.options.device_iterations * self.options.Training.gradient_accumulation % self.period:
            raise UsageError(f"EveryN's period ({self.period}) must divide deviceIterations x gradientAccumulation.")

    @property
    def session_mode(self) -> str:
        alone = self.options.replication_factor == 1 and not self.options.Distributed.shares_gradients
        return "final" if self.mode is OutputMode.Final and alone else "all"

    @property
    def count(self) -> int:
        steps = self.options.device_iterations * self.options.Training.gradient_accumulation
        kept = 1 if self.mode in (OutputMode.Final, OutputMode.Sum) else steps // self.period
        return int(kept * self.options.replication_factor)

    def joined(self, array: np.ndarray, fetched: str) -> torch.Tensor:
        """Takes the array as a session gives it in the mode `fetched`."""
        x = to_tensor(array)
        rows = (x[None] if fetched == "final" else x).unflatten(0, (-1, self.options.replication_factor))
        if self.mode is OutputMode.Sum:
            rows = rows.sum(0, keepdim=True)
        else:
            rows = rows[-1:] if self.mode is OutputMode.Final else rows[self.period - 1 :: self.period]
        if rows.shape[:2] == (1, 1):
            return rows[0, 0]
        return rows.flatten(0, min(2, rows.ndim - 1))
