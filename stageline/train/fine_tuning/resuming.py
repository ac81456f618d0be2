"""The folder of a `stageline train` run, and whether a command goes on with the run that it finds there."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from stageline.data.datasets import Arrays, Dataset
from stageline.ir.errors import Error
from stageline.ir.files import PathLike
from stageline.runtime.checkpoint import read_progress
from stageline.train.callbacks import Callback, Logs
from stageline.train.fine_tuning.settings import FineTuningSettings
from stageline.train.run_folder import RunFolder

_HASHED_ROWS = 256  # at a time, as a memory map may be larger than the memory
_FIXED = ("model", "data", "validation", "optimizer", "lora", "lora_rank", "seed")  # as a run is resumed


class Diverged(Error):
    """Going on from a checkpoint would only meet the same."""


class Clearing(Callback):
    """Removes an earlier run once this one has made an update, so that a command which is refused loses nothing."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder

    def on_update(self, session: Any, logs: Logs) -> None:
        if session.step == 1:
            self.folder.clear()


@contextmanager
def run_folder(output: PathLike, s: FineTuningSettings) -> Iterator[RunFolder]:
    """One that the user did not name lasts only while there is something to go on with."""
    with closing(RunFolder(s.checkpoint_dir or f"{os.fspath(output)}.run", s.keep_checkpoints)) as folder:
        try:
            yield folder
        except Diverged:
            if not s.checkpoint_dir:
                folder.clear()
            raise
        if not s.checkpoint_dir:
            folder.clear()


def to_go_on_from(
    folder: RunFolder, origin: Callable[[], Mapping[str, Any]], s: FineTuningSettings, say: Callable[[str], object]
) -> Path | None:
    """The same command goes on with a stopped run, which gives what starting again would."""
    if not (latest := folder.latest()):
        if s.resume:
            say(f"There is no checkpoint in {folder.path}, so the run starts from the beginning.")
        return None
    before, now = read_progress(latest).extra.get("origin", {}), origin()["origin"]
    changed = [name for name in now if before.get(name) != now[name]]
    fixed = [name for name in changed if name in _FIXED and None not in (before.get(name), now[name])]
    if not changed or (s.resume and not fixed):
        say(f"Resuming from {latest}" + "".join(f", with another {name}" for name in changed) + ".")
        return latest
    if not s.checkpoint_dir and not s.resume:
        say(f"Starting again, as the stopped run in {folder.path} had another {changed[0]}.")
        return None
    advice = "Choose another folder." if fixed else "Go on with --resume, or choose another folder."
    raise Error(f"{folder.path} holds a run with another {(fixed or changed)[0]}. {advice}")


def origin_of(
    files: Sequence[Path], data: Arrays | Dataset, validation: Arrays | Dataset, s: FineTuningSettings
) -> dict[str, Any]:
    """What tells this run from another. Held-out data counts only where it decides something."""
    model = hashlib.sha256()
    for path in sorted(files):
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: model)
    judge = _digest(validation) if s.patience or s.keep_best else None
    return {"model": model.hexdigest(), "data": _digest(data), "validation": judge, **s.deciding()}


def _digest(arrays: Arrays | Dataset) -> str:
    if not isinstance(arrays, Mapping):
        return arrays.fingerprint
    digest = hashlib.sha256()
    for name, array in arrays.items():
        digest.update(repr((name, array.dtype.str, array.shape)).encode())
        rows = np.atleast_1d(array)
        for start in range(0, len(rows), _HASHED_ROWS):
            part = rows[start : start + _HASHED_ROWS]
            digest.update(repr(part.tolist()).encode() if part.dtype.hasobject else part.tobytes())
    return digest.hexdigest()
