"""Following a held-out score: to stop when it no longer improves, and to end on the best weights."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from stageline.ir.errors import Error, unknown, whole_number
from stageline.runtime.checkpoint import read_checkpoint
from stageline.runtime.session import BareSession
from stageline.train.callbacks import Logs
from stageline.train.run_folder import RunFolder

_RISING = ("accuracy", "f1", "exact_match")
_FALLING = ("loss", "mse", "rmse", "mae")


@dataclass
class _Record:
    monitor: str
    score: float | None = None  # the best so far
    step: int = 0  # at which it was reached
    since: int = 0  # validations after that
    seen: int = -1  # the step of the latest validation


class Best:
    """`monitor` names a score. With `keep`, the best weights are in the run's folder, or without one in memory."""

    def __init__(
        self, session: BareSession, monitor: str, patience: int | None, keep: bool, folder: RunFolder | None
    ) -> None:
        self.name, self.sign = _read_monitor(monitor)
        self.patience = math.inf if patience is None else whole_number("patience", patience)
        self.session, self.keep, self.folder, self.record = session, keep, folder, _Record(monitor)
        self.weights: Mapping[str, np.ndarray] | None = None
        self.ends_on_best = False  # by a last validation that the record leaves out

    def resume(self, saved: Mapping[str, Any]) -> None:
        """A record of another score, or one whose weights were not kept, starts again."""
        record = _Record(**saved.get("best", asdict(self.record)))
        if record.monitor == self.record.monitor and (not self.keep or (self.folder and self.folder.best.exists())):
            self.record = record

    def state(self) -> dict[str, Any]:
        return {"best": asdict(self.record)}

    @property
    def gives_up(self) -> bool:
        return self.record.since >= self.patience

    def see(self, scores: Logs, scheduled: bool) -> None:
        if self.name not in scores:
            raise unknown("held-out score to monitor", self.name, scores)
        old, step, score = self.record, self.session.step, scores[self.name]
        better = math.isfinite(score) and (old.score is None or self.sign * score > self.sign * old.score)
        self.ends_on_best = better and not scheduled
        if step == old.seen or not scheduled:
            return
        if not better:
            self.record = _Record(old.monitor, old.score, old.step, old.since + 1, step)
            return
        if self.keep and self.folder:
            self.session.save(self.folder.best)
        elif self.keep:
            self.weights = self.session.weights()
        self.record = _Record(old.monitor, score, step, 0, step)

    def finish(self) -> list[str]:
        """Returns what there is to say."""
        record, lines = self.record, []
        if self.gives_up:
            lines.append(f"Stopped early, as the held-out {self.name} has not improved since step {record.step}.")
        if self.keep and record.score is not None and record.step != self.session.step and not self.ends_on_best:
            weights = read_checkpoint(self.folder.best, state=False)[0] if self.folder else self.weights
            self.session.set_weights(weights or {})
            lines.append(f"Went back to the weights of step {record.step}, whose {self.name} is {record.score:.4g}.")
        return lines


def _read_monitor(monitor: str) -> tuple[str, int]:
    """The score's name, and 1 if higher is better or else -1."""
    if not isinstance(monitor, str):
        raise Error(f"monitor must be the name of a held-out score, not {monitor!r}.")
    way, _, name = monitor.partition(":")
    if way in ("max", "min") and name:
        return name.removeprefix("validation_"), 1 if way == "max" else -1
    if not monitor.endswith((*_RISING, *_FALLING)):
        raise Error(f"Is a higher or a lower {monitor!r} better? Monitor 'max:{monitor}' or 'min:{monitor}'.")
    return monitor.removeprefix("validation_"), 1 if monitor.endswith(_RISING) else -1
