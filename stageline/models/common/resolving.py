"""Settling a run's settings: the caller's, over a config file's or those of the run that is resumed."""

import glob
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from stageline.data.text import read_json_object
from stageline.ir.errors import Error
from stageline.ir.files import PathLike, as_path, atomic
from stageline.models.common import readers
from stageline.models.common.settings import Settings

FILE = "settings.json"
_FORMAT = 1
_RUNS = Path("runs")
_FOR_ONE_CALL = ("checkpoint_dir", "resume", "compile_only", "no_training")
_SHAPES_THE_RATE = ("learning_rate_function", "lr_warmup_steps")


S = TypeVar("S", bound=Settings)
Note = Callable[[str], None]
Layers = Sequence[Mapping[str, Any]]


def resolve(
    kind: type[S],
    task: str,
    given: Mapping[str, Any],
    config: PathLike | None,
    note: Note,
    read_config: Callable[[PathLike, Mapping[str, Any]], Layers] | None = None,
) -> S:
    """`config` is a JSON object of settings, unless `read_config` makes layers of it, knowing the caller's values."""
    values, layered = kind.read(given), kind.layered
    _check(kind, values, task)
    lower: Layers = []
    if config is not None:
        lower = read_config(config, values) if read_config else [_read(kind, read_json_object(as_path(config)), config)]
    merged = layered(*lower, values)
    folder = os.path.expanduser(merged.get("checkpoint_dir") or default_folder(task, merged.get("resume", False)))
    resumed = bool(merged.get("resume")) and Path(folder, FILE).exists()
    if resumed:
        if config is not None:
            note(f"The settings stored in {folder} stand in for {config}. To change one, use its flag.")
        once = {name: merged[name] for name in _FOR_ONE_CALL if name in merged}
        merged = layered(_stored(kind, Path(folder), task), once, values)
    elif merged.get("resume") and not any(map(merged.get, kind.sources)):
        raise Error(f"There is no run in {folder} to resume.")

    if values.keys() & _SHAPES_THE_RATE and not values.keys() & {"lr_schedule_by_step", "lr_schedule_by_epoch"}:
        merged |= {"lr_schedule_by_step": None, "lr_schedule_by_epoch": None}
        if "learning_rate_function" not in values and merged.get("learning_rate_function") == "scheduled":
            merged["learning_rate_function"] = "linear"
    if "learning_rate" in values and any(
        0 in (merged.get(f"lr_schedule_by_{unit}") or ()) for unit in ("step", "epoch")
    ):
        note("The learning rate that you gave has no effect, because a schedule sets it from the start.")
    if merged.get("no_training"):  # then the inputs are what to score, unless they are a run's own
        own = () if resumed else merged.get("input_files")
        scored = [*values.get("input_files", ()), *values.get("validation_files", ())]
        merged |= {
            "validation_files": tuple(scored or merged.get("validation_files") or own or ()),
            "no_validation": False,
        }
    return kind(**layered(merged, {"checkpoint_dir": folder}))


def command(task: str) -> str:
    """A task is named as "gpt-pretrain" is, except that BERT's go without their family."""
    return task.replace("-", " ") if "-" in task else f"bert {task}"


def _check(kind: type[Settings], values: Mapping[str, Any], task: str) -> None:
    for name, option in kind.options().items():
        if name in values and option.only not in ("", task):
            raise Error(f"{name} is a setting of `{command(option.only)}`, not of `{command(task)}`.")
    for first, second in kind.exclusive:
        if values.get(first) and values.get(second):
            raise Error(f"Give {first} or {second}, not both.")
    if values.get("epochs") == 0:
        raise Error("epochs must be above 0.")


def default_folder(task: str, resume: bool = False) -> str:
    """The newest run of this task, or a folder after all that there are."""
    names = (re.fullmatch(rf"{task}-(\d+)", path.name) for path in _RUNS.glob(f"{task}-*"))
    numbers = sorted(int(name[1]) for name in names if name)
    runs = [number for number in numbers if resume and (_RUNS / f"{task}-{number}" / FILE).exists()]
    return str(_RUNS / f"{task}-{runs[-1] if runs else max(numbers, default=0) + 1}")


def _portable(settings: Settings) -> dict[str, Any]:
    """Every setting, so that no later default changes the run, with paths that hold from any directory."""
    values = {name: value for name, value in vars(settings).items() if name not in _FOR_ONE_CALL and value is not None}
    values.setdefault("dampening", settings.momentum)
    for name, option in settings.options().items():
        if name in values and option.read in (readers.path, readers.path_or_name):
            place = os.path.expanduser(values[name])
            if option.read is readers.path or os.path.exists(place) or glob.glob(f"{glob.escape(place)}.*"):
                values[name] = os.path.abspath(place)
    for name in ("input_files", "validation_files"):
        patterns = map(os.path.expanduser, values[name])
        values[name] = tuple(
            os.path.abspath(x) if os.path.exists(x) else os.path.join(glob.escape(os.getcwd()), x) for x in patterns
        )
    return values


def store(settings: Settings, task: str, folder: Path) -> None:
    with atomic(folder / FILE) as scratch:
        scratch.write_text(
            json.dumps({"format": _FORMAT, "task": task, "settings": _portable(settings)}, indent=2) + "\n"
        )


def changed(settings: Settings, task: str, folder: Path) -> list[str]:
    """The settings that differ from those stored in the run's folder."""
    before, now = _stored(type(settings), folder, task) if (folder / FILE).exists() else {}, _portable(settings)
    return [name for name in settings.options() if before and before.get(name) != now.get(name)]


def _stored(kind: type[Settings], folder: Path, task: str) -> dict[str, Any]:
    path = folder / FILE
    content = read_json_object(path)
    if content.get("format") != _FORMAT or not isinstance(content.get("settings"), dict):
        raise Error(
            f"{path} is in format {content.get('format')}, and this release reads a run's settings in {_FORMAT}."
        )
    if content.get("task") != task:
        raise Error(
            f"{folder} holds a run of `stageline {command(str(content.get('task')))}`, which this cannot resume."
        )
    return _read(kind, content["settings"], path)


def _read(kind: type[Settings], content: Mapping[str, Any], path: PathLike) -> dict[str, Any]:
    try:
        return kind.read(content)
    except Error as error:
        raise Error(f"{path}: {error}") from None
