"""A run's training loss and held-out scores, thinned so that a checkpoint can hold them however long it runs."""

import math
from collections.abc import Mapping
from typing import Any

from stageline.train.callbacks import Callback, Logs

_MOST = 256  # points of a curve


class Curves(Callback):
    """`saved` are the extras of the checkpoint that the run goes on from."""

    def __init__(self, loss: str, saved: Mapping[str, Any]) -> None:
        state, self._loss = saved.get("curves", {}), loss
        self._stretches: list[list[float]] = state.get("training", [])  # each has its last step, a total and a count
        self.held_out: list[tuple[int, Logs]] = state.get("held_out", [])
        self.after: Logs = {}  # the scores of the weights that are written

    @property
    def training(self) -> list[tuple[float, float]]:
        """Steps, and the mean loss of the updates since the point before."""
        return [(step, total / count) for step, total, count in self._stretches]

    @property
    def before(self) -> Logs:
        return self.held_out[0][1] if self.held_out else {}

    def state(self) -> dict[str, Any]:
        return {"curves": {"training": self._stretches, "held_out": self.held_out}}

    def on_update(self, session: Any, logs: Logs) -> None:
        if not math.isfinite(loss := logs[self._loss]):
            return
        parts = self._stretches
        if len(parts) > 1 and parts[-1][2] < parts[0][2]:
            parts[-1] = [session.step, parts[-1][1] + loss, parts[-1][2] + 1]
            return
        if len(parts) == _MOST:
            parts[:] = [[b[0], a[1] + b[1], a[2] + b[2]] for a, b in zip(parts[::2], parts[1::2], strict=True)]
        parts.append([session.step, loss, 1])

    def on_validation(self, session: Any, logs: Logs) -> None:
        self.after = logs
        finite = {name: score for name, score in logs.items() if math.isfinite(score)}
        earlier = [point for point in self.held_out if point[0] < session.step]
        self.held_out = [*earlier[:: 1 + (len(earlier) == _MOST)], (session.step, finite)]
