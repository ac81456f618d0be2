"""What a run tells its caller, as it goes and at the end."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

Numbers = dict[str, float]


class Listener:
    """Hears how a run goes. This one says nothing; override what you want to show."""

    def note(self, text: str) -> None: ...

    def started(self, step: int, steps: int) -> None: ...

    def updated(self, step: int, numbers: Mapping[str, float]) -> None: ...

    def validated(self, step: int | None, numbers: Mapping[str, float]) -> None:
        """`step` is None if the run does no training."""


@dataclass
class Result:
    folder: Path
    model: Path | None = None  # the trained model, for inference
    updates: dict[int, Numbers] = field(default_factory=dict)  # by the number of updates made so far
    validations: dict[int, Numbers] = field(default_factory=dict)
