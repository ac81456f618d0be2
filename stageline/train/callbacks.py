"""Watching `Session.fit`."""

import datetime
import time
from collections.abc import Mapping
from typing import Any

from rich.progress import BarColumn, Progress, TextColumn

from stageline.ir.errors import printable
from stageline.runtime.distributed import launcher

Logs = Mapping[str, Any]

_SECONDS_PER_LINE = 10


class Callback:
    """Override either method, and return True to stop the training. A plain function stands for `on_epoch`."""

    def on_update(self, session: Any, logs: Logs) -> bool | None:
        """`logs` has the epoch, the step, samples_per_second and the model's scalars for this update."""
        return None

    def on_epoch(self, session: Any, logs: Logs) -> bool | None:
        """`logs` has the same for the whole epoch, and each scalar again as `validation_` + its name."""
        return None


class ProgressBar(Callback):
    """A live bar on a terminal, and otherwise a line now and then. Each epoch leaves a line."""

    def __init__(self, epochs: int | None, length: int | None, done: int = 0) -> None:
        """An epoch has `length` updates, of which the first epoch has `done` so many already."""
        console = launcher.console()
        columns = BarColumn(20), TextColumn("{task.description}", markup=False)
        self.bar = Progress(*columns, console=console, transient=True, refresh_per_second=4)
        self.task, self.live = self.bar.add_task("", total=length), console.is_terminal
        self.epochs, self.length = epochs, length
        self.done, self.timed, self.seconds, self.shown_at = done, 0, 0.0, time.monotonic()

    def line(self, logs: Logs, *middle: str) -> str:
        numbers = [f"{x} {logs[x]:.4g}" for x in logs if x not in ("epoch", "step", "samples_per_second", "seconds")]
        epoch = f"epoch {logs['epoch']}" + (f"/{self.epochs}" if self.epochs else "")
        return printable("  ".join([epoch, *middle, *numbers, f"{logs['samples_per_second']:,.0f} samples/s"]))

    def on_update(self, session: Any, logs: Logs) -> None:
        self.done, self.timed, self.seconds = self.done + 1, self.timed + 1, self.seconds + logs["seconds"]
        left = datetime.timedelta(seconds=round(self.seconds / self.timed * max((self.length or 0) - self.done, 0)))
        line = self.line(logs, f"{self.done}/{self.length}, {left} left" if self.length else str(self.done))
        self.bar.update(self.task, completed=self.done, description=line)
        if self.live:
            self.bar.start()
        elif time.monotonic() > self.shown_at + _SECONDS_PER_LINE:
            self.say(line)

    def on_epoch(self, session: Any, logs: Logs) -> None:
        self.close()
        self.done, self.timed, self.seconds = 0, 0, 0.0
        self.say(self.line(logs))

    def say(self, line: str) -> None:
        self.shown_at = time.monotonic()
        print(line, flush=True)

    def close(self) -> None:
        if self.bar.live.is_started:
            self.bar.stop()
