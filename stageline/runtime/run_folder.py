"""The folder of one training run: its lock, and its series of checkpoints."""

import fcntl
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stageline.ir.errors import Error
from stageline.ir.files import RUN_MARK, PathLike
from stageline.runtime.world import world

if TYPE_CHECKING:
    from stageline.runtime.session import Session


def checkpoints_in(folder: Path) -> list[Path]:
    """From the oldest to the newest. A checkpoint gets its name only once it is whole."""
    found = [path for path in folder.glob("checkpoints/step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))


class RunFolder:
    """One job at a time has it open. The lock goes when its first rank's process does, however that ends."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        world().alone(self._open)

    def _open(self) -> None:
        self._made_here = not self.path.exists()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = (self.path / RUN_MARK).open("w")
        except OSError as error:
            raise Error(f"Cannot write to {self.path}: {error.strerror}.") from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.close()
            raise Error(f"Another run is using {self.path}. Give this one a folder of its own.") from None
        except OSError:  # some network file systems have no locks
            pass
        for left in [*self.path.glob(".*.partial"), *self.path.glob("checkpoints/.*.partial")]:
            shutil.rmtree(left, ignore_errors=True) if left.is_dir() else left.unlink()

    def latest(self) -> Path | None:
        name = world().alone(lambda: next((path.name for path in reversed(checkpoints_in(self.path))), None))
        return name and self.path / "checkpoints" / name

    def save(self, session: "Session", extra: Mapping[str, Any], keep: int) -> Path:
        """Old checkpoints go only after the new one is on disk."""
        path = self.path / "checkpoints" / f"step-{session.step:08}"
        if not world().alone(path.exists):
            session.save(path, extra)
        for old in checkpoints_in(self.path)[:-keep] if world().rank == 0 else ():
            shutil.rmtree(old.rename(old.with_name(f".{old.name}.partial")), ignore_errors=True)
        return path

    def close(self) -> None:
        """A run that never got as far as a file to show leaves no folder behind."""
        if world().rank:
            return
        if self._made_here and all(path.name.startswith(".") for path in self.path.glob("*")):
            shutil.rmtree(self.path, ignore_errors=True)
        self._lock.close()
