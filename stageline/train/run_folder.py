"""The folder of one training run: its lock, its series of checkpoints, and the logs of its epochs."""

import itertools
import json
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from stageline.ir.errors import Error
from stageline.ir.files import RUN_MARK, PathLike, atomic, try_lock
from stageline.runtime.checkpoint import read_progress
from stageline.runtime.distributed.world import world
from stageline.runtime.session import BareSession


def checkpoints_in(folder: Path) -> list[Path]:
    """From the oldest to the newest. A checkpoint gets its name only once it is whole."""
    found = [path for path in folder.glob("checkpoints/step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))


class RunFolder:
    """One job at a time has it open. The lock goes when its first rank's process does, however that ends."""

    def __init__(self, path: PathLike, keep: int = 3) -> None:
        self.path, self.keep = Path(path), keep
        self.best, self._history = self.path / "best", self.path / ".epochs.jsonl"
        world().alone(self._open)

    def _open(self) -> None:
        self._made_here = not self.path.exists()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = (self.path / RUN_MARK).open("w")
        except OSError as error:
            raise Error(f"Cannot write to {self.path}: {error.strerror}.") from None
        if not try_lock(self._lock):
            self._lock.close()
            raise Error(f"Another run is using {self.path}. Give this one a folder of its own.")
        for left in [*self.path.glob(".*.partial"), *self.path.glob("checkpoints/.*.partial")]:
            shutil.rmtree(left, ignore_errors=True) if left.is_dir() else left.unlink()

    def latest(self) -> Path | None:
        name = world().alone(lambda: next((path.name for path in reversed(checkpoints_in(self.path))), None))
        return name and self.path / "checkpoints" / name

    def save(self, session: BareSession, extra: Mapping[str, Any]) -> Path:
        """Old checkpoints go only after the new one is on disk."""
        path = self.path / "checkpoints" / f"step-{session.step:08}"
        if world().alone(lambda: not path.exists() or read_progress(path).extra != extra):
            session.save(path, extra)
        for old in checkpoints_in(self.path)[: -self.keep] if world().rank == 0 else ():
            shutil.rmtree(old.rename(old.with_name(f".{old.name}.partial")), ignore_errors=True)
        return path

    def add_to_history(self, logs: Mapping[str, Any]) -> None:
        """The history has a file of its own, so that checkpoints do not grow with the epochs."""

        def append() -> None:
            with self._history.open("a") as file:
                file.write(json.dumps(logs) + "\n")
                file.flush()
                os.fsync(file.fileno())

        world().alone(append)

    def read_history(self, epochs: int) -> list[dict[str, Any]]:
        """Lines beyond those epochs are from after the checkpoint, and the last may be cut short."""

        def read() -> list[dict[str, Any]]:
            try:
                with self._history.open() as file:
                    return [json.loads(line) for line in itertools.islice(file, epochs)]
            except FileNotFoundError:
                return []
            except ValueError:
                raise Error(
                    f"{self._history} is damaged. Remove it to go on without the earlier epochs' logs."
                ) from None

        return world().alone(read)

    def write_history(self, history: Sequence[Mapping[str, Any]]) -> None:
        def write() -> None:
            with atomic(self._history) as scratch:
                scratch.write_text("".join(json.dumps(logs) + "\n" for logs in history))

        world().alone(write)

    def clear(self) -> None:
        """Removes what it would take to resume the run. Logs for other programs stay."""

        def remove() -> None:
            for folder in (self.path / "checkpoints", self.best):
                if folder.exists():  # under another name first, so that no half of it is ever taken for a run
                    shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.partial")), ignore_errors=True)
            self._history.unlink(missing_ok=True)
            self._made_here = True

        world().alone(remove)

    def close(self) -> None:
        """A run that never got as far as a file to show leaves no folder behind."""
        if world().rank:
            return
        with suppress(OSError):
            (self.path / "checkpoints").rmdir()  # if it is empty
        if self._made_here and all(path.name.startswith(".") for path in self.path.glob("*")):
            shutil.rmtree(self.path, ignore_errors=True)
        self._lock.close()
