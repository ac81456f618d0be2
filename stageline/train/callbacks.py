"""Watching a run."""

from collections.abc import Mapping
from typing import Any

Logs = Mapping[str, Any]


class Callback:
    """Override any method. Return True to stop the training. A plain function stands for `on_epoch`."""

    def on_start(self, session: Any, logs: Logs) -> bool | None:
        """`logs` has the `length` in updates of an epoch, or of a run with no `epochs`, and how many are `done`."""

    def on_update(self, session: Any, logs: Logs) -> bool | None:
        """`logs` has the model's scalars for this update, its seconds, and from `fit` the epoch and the step."""

    def on_validation(self, session: Any, logs: Logs) -> bool | None:
        """`logs` has the scores on the held-out data."""

    def on_epoch(self, session: Any, logs: Logs) -> bool | None:
        """`logs` has an update's keys for the whole epoch, and each scalar again as `validation_` + its name."""

    def on_message(self, text: str) -> None:
        """Something that a family's run has to say."""


class Listener(Callback):
    """A callback that is told only the step and the numbers. It says nothing; override what you want to show."""

    def note(self, text: str) -> None: ...

    def started(self, step: int, steps: int) -> None: ...

    def updated(self, step: int, numbers: Mapping[str, float]) -> None: ...

    def validated(self, step: int | None, numbers: Mapping[str, float]) -> None:
        """`step` is None if the run does no training."""

    def on_start(self, session: Any, logs: Logs) -> None:
        self.started(logs["done"], logs["length"])

    def on_update(self, session: Any, logs: Logs) -> None:
        self.updated(session.step, logs)

    def on_validation(self, session: Any, logs: Logs) -> None:
        self.validated(session.step if session.optimizer else None, logs)

    def on_message(self, text: str) -> None:
        self.note(text)
