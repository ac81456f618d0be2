"""What a run's folder says of it: its name among the runs, and its stored settings."""

import glob
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from stageline.data.text import read_json_object
from stageline.ir.errors import Error
from stageline.ir.files import atomic
from stageline.models.training.settings import FamilySettings
from stageline.train.options.types import PATH, PATH_OR_NAME

FILE = "settings.json"
FOR_ONE_CALL = ("checkpoint_dir", "resume", "compile_only", "no_training")

_FORMAT = 1
_RUNS = Path("runs")


def command(task: str) -> str:
    """A task is named as "gpt-pretrain" is, except that BERT's go without their family."""
    return task.replace("-", " ") if "-" in task else f"bert {task}"


def default_folder(task: str, resume: bool = False) -> str:
    """The newest run of this task, or a folder after all that there are."""
    names = (re.fullmatch(rf"{task}-(\d+)", path.name) for path in _RUNS.glob(f"{task}-*"))
    numbers = sorted(int(name[1]) for name in names if name)
    runs = [number for number in numbers if resume and (_RUNS / f"{task}-{number}" / FILE).exists()]
    return str(_RUNS / f"{task}-{runs[-1] if runs else max(numbers, default=0) + 1}")


def _portable(settings: FamilySettings) -> dict[str, Any]:
    """Every setting, so that no later default changes the run, with paths that hold from any directory."""
    values = {name: value for name, value in vars(settings).items() if name not in FOR_ONE_CALL and value is not None}
    values.setdefault("dampening", settings.momentum)
    for name, option in settings.options().items():
        if name in values and option.accepts in (PATH, PATH_OR_NAME):
            place = os.path.expanduser(values[name])
            if option.accepts is PATH or os.path.exists(place) or glob.glob(f"{glob.escape(place)}.*"):
                values[name] = os.path.abspath(place)
    for name in ("input_files", "validation_files"):
        patterns = map(os.path.expanduser, values[name])
        values[name] = tuple(
            os.path.abspath(x) if os.path.exists(x) else os.path.join(glob.escape(os.getcwd()), x) for x in patterns
        )
    return values


def store(settings: FamilySettings, task: str, folder: Path) -> None:
    with atomic(folder / FILE) as scratch:
        scratch.write_text(
            json.dumps({"format": _FORMAT, "task": task, "settings": _portable(settings)}, indent=2) + "\n"
        )


def changed(settings: FamilySettings, task: str, folder: Path) -> list[str]:
    """The settings that differ from those stored in the run's folder."""
    before, now = stored(type(settings), folder, task) if (folder / FILE).exists() else {}, _portable(settings)
    return [name for name in settings.options() if before and before.get(name) != now.get(name)]


def stored(kind: type[FamilySettings], folder: Path, task: str) -> dict[str, Any]:
    path = folder / FILE
    content = read_json_object(path)
    if (version := content.get("format", 1)) != _FORMAT:
        raise Error(f"{path} is in format {version}, and this release reads a run's settings in {_FORMAT}. Upgrade.")
    if not isinstance(content.get("settings"), dict):
        raise Error(f"{path} does not hold the settings of a run.")
    if content.get("task") != task:
        raise Error(
            f"{folder} holds a run of `stageline {command(str(content.get('task')))}`, which this cannot resume."
        )
    return kind.read_file(path, content["settings"])


def has_settings(folder: Path) -> bool:
    """Whether a run has stored its settings there. A file of that name may also be someone else's."""
    with suppress(Error):
        return {"task", "settings"} <= read_json_object(folder / FILE).keys()
    return False
