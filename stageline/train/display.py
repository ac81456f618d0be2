"""Showing a training run: a live line on a terminal, and otherwise a line every few seconds."""

import datetime
import math
import sys
import time
from collections import deque
from collections.abc import Mapping
from typing import Any, Self

from rich.progress import BarColumn, Progress, TextColumn

from stageline.ir.errors import Error, printable
from stageline.runtime.distributed import launcher
from stageline.runtime.distributed.world import world
from stageline.train.callbacks import Callback, Logs

_WINDOW = 10  # updates that the shown numbers are averaged over
_SECONDS_PER_LINE = 5
_LONGEST_WAIT = 1e13  # seconds that a timedelta can still hold
_BOOKKEEPING = ("epoch", "step", "seconds", "samples_per_second")


def say(text: str) -> None:
    """Prints on the first rank alone."""
    if world().rank:
        return
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"  # a terminal's may lack the letters of a name
    try:
        print(printable(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Error(f"Cannot write to standard output: {error.strerror}.") from error


class Display(Callback):
    """`formats` says which numbers to show and how, such as {"loss": "loss {:.3f}"}. By default, all are shown."""

    def __init__(self, formats: Mapping[str, str] | None = None) -> None:
        console = launcher.console()
        columns = BarColumn(10), TextColumn("{task.description}", markup=False)
        hidden = not console.is_terminal or world().rank > 0
        self.bar = Progress(*columns, console=console, transient=True, refresh_per_second=4, disable=hidden)
        self.formats, self.recent = formats, deque[Logs](maxlen=_WINDOW)
        self.by_epochs = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self.bar.live.is_started:
            self.bar.stop()

    def on_message(self, text: str) -> None:
        self.close()
        self.shown_at = time.monotonic()
        say(text)

    def on_start(self, session: Any, logs: Logs) -> None:
        self.by_epochs, self.epochs = "epochs" in logs, logs.get("epochs")
        self.done, self.length = logs["done"], logs["length"]
        self.task = self.bar.add_task("", total=self.length, completed=self.done)
        self.shown_at = time.monotonic() if self.by_epochs else -math.inf

    def on_update(self, session: Any, logs: Logs) -> None:
        self.done += 1
        self.recent.append(logs)
        mean = {name: sum(each[name] for each in self.recent) / len(self.recent) for name in logs}
        place, ending = [f"{self.done}/{self.length}" if self.length else str(self.done)], []
        if self.length:
            seconds = min(max(self.length - self.done, 0) * mean["seconds"], _LONGEST_WAIT)
            ending = [f"{datetime.timedelta(seconds=round(seconds))} left"]
        rate = [f"lr {logs['learning_rate']:.1e}"] if self.formats else []
        line = "  ".join([*self._epoch(logs), *place, *self._numbers(mean), *rate, _speed(mean), *ending])
        self.bar.update(self.task, completed=self.done, description=printable(line))
        is_last = self.done == self.length and not self.by_epochs
        if is_last or (self.bar.disable and time.monotonic() > self.shown_at + _SECONDS_PER_LINE):
            self.on_message(line)
        else:
            self.bar.start()

    def on_validation(self, session: Any, logs: Logs) -> None:
        if self.by_epochs and self.length in (None, self.done):  # the epoch's own line has them
            return
        scores = ", ".join(self._numbers(logs)) or "predicted, with no answers to score against"
        self.on_message(f"Held-out at step {session.step}: {scores}" if session.optimizer else f"Scores: {scores}")

    def on_epoch(self, session: Any, logs: Logs) -> None:
        self.done = 0
        self.on_message("  ".join([*self._epoch(logs), *self._numbers(logs), _speed(logs)]))

    def _epoch(self, logs: Logs) -> list[str]:
        if not self.by_epochs:
            return []
        return [f"epoch {logs['epoch']}" + (f"/{self.epochs}" if self.epochs else "")]

    def _numbers(self, logs: Logs) -> list[str]:
        if self.formats:
            return [form.format(logs[name]) for name, form in self.formats.items() if name in logs]
        return [f"{name} {number:.4g}" for name, number in logs.items() if name not in _BOOKKEEPING]


def _speed(logs: Logs) -> str:
    if "samples_per_second" in logs:
        return f"{logs['samples_per_second']:,.0f} samples/s"
    return f"{logs['tokens'] / logs['seconds']:,.0f} tokens/s"
