"""Showing a training run: a live line on a terminal, and otherwise a line every few seconds."""

import datetime
import math
import sys
import time
from collections import deque
from collections.abc import Mapping
from typing import Self

from rich.progress import Progress

from stageline.ir.errors import Error, printable
from stageline.models.common.listening import Listener
from stageline.runtime.distributed import launcher
from stageline.runtime.distributed.world import world

_WINDOW = 10  # updates that the shown numbers are averaged over
_SECONDS_PER_LINE = 5
_LONGEST_WAIT = 1e13  # seconds that a timedelta can still hold

_FORMATS = {
    "loss": "loss {:.3f}",
    "accuracy": "accuracy {:.1%}",
    "mlm_accuracy": "accuracy {:.1%}",
    "nsp_accuracy": "next sentence {:.1%}",
    "exact_match": "exact match {:.2f}",
    "f1": "F1 {:.2f}",
}


def say(text: str) -> None:
    if world().rank:
        return
    encoding = sys.stdout.encoding or "utf-8"  # a terminal's may lack the letters of a name or a token
    try:
        print(printable(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Error(f"Cannot write to standard output: {error.strerror}.") from error


def _formatted(numbers: Mapping[str, float]) -> list[str]:
    return [form.format(numbers[name]) for name, form in _FORMATS.items() if name in numbers]


class Display(Listener):
    def __init__(self) -> None:
        console = launcher.console()
        self.bar = Progress(
            "{task.description}",
            console=console,
            refresh_per_second=4,
            disable=not console.is_terminal or world().rank > 0,
        )
        self.recent: deque[Mapping[str, float]] = deque(maxlen=_WINDOW)
        self.shown_at = -math.inf

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.finish()

    def finish(self) -> None:
        if self.bar.live.is_started:
            self.bar.stop()

    def note(self, text: str) -> None:
        self.finish()  # a note in the middle of training is its last word
        say(text)

    def started(self, step: int, steps: int) -> None:
        self.steps = steps
        self.task = self.bar.add_task("", total=steps, completed=step)
        if step < steps:
            self.bar.start()

    def updated(self, step: int, numbers: Mapping[str, float]) -> None:
        self.recent.append(numbers)
        mean = {name: sum(each[name] for each in self.recent) / len(self.recent) for name in numbers}
        mean.pop("nsp_accuracy", None)  # there is no room for it
        left = datetime.timedelta(seconds=round(min((self.steps - step) * mean["seconds"], _LONGEST_WAIT)))
        unit = "tokens" if "tokens" in mean else "examples"
        speed = (
            f"lr {numbers['learning_rate']:.1e}",
            f"{mean[unit] / mean['seconds']:,.0f} {unit}/s",
            f"{left} left",
        )
        line = "  ".join([f"{step}/{self.steps}", *_formatted(mean), *speed])
        self.bar.update(self.task, completed=step, description=line)
        if self.bar.disable and (step == self.steps or time.monotonic() > self.shown_at + _SECONDS_PER_LINE):
            self.shown_at = time.monotonic()
            say(line)
        if step == self.steps:
            self.finish()

    def validated(self, step: int | None, numbers: Mapping[str, float]) -> None:
        scores = ", ".join(_formatted(numbers)) or "predicted, with no answers to score against"
        say(f"Scores: {scores}" if step is None else f"Held-out at step {step}: {scores}")
