"""Settling a run's settings: a config file's, under those of the run that is resumed, under the caller's."""

import itertools
import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from stageline.data.text import read_json_object
from stageline.ir.errors import Error
from stageline.ir.files import PathLike, atomic
from stageline.models.bert.graphcore import read_config_file
from stageline.models.bert.settings import FIELDS, Settings, layered, read_settings

_FILE, _FORMAT = "settings.json", 1
_RUNS = Path("runs")
_FOR_ONE_CALL = ("checkpoint_dir", "resume", "compile_only", "no_training")
_PATHS = ("input_files", "validation_files", "vocab_file", "length_histogram", "squad_results_dir")


def resolve(task: str, given: Mapping[str, Any], config: PathLike | None, note: Callable[[str], None]) -> Settings:
    values, lower = read_settings(given), []
    for name in values:
        if FIELDS[name].metadata["only"] not in ("", task):
            raise Error(f"{name} is a setting of `bert {FIELDS[name].metadata['only']}`, not of `bert {task}`.")
    if config is not None:
        file = read_config_file(config)
        if file.task not in (None, task):
            raise Error(f"{config} is a config for `stageline bert {file.task}`.")
        if file.ignored:
            note(f"These keys of {config} are for the IPU, and have no effect here: {', '.join(file.ignored)}.")
        lower = [file.defaults(has_model=bool({"preset", "weights"} & {*values, *file.values})), file.values]
    merged = layered(*lower, values)
    folder = merged.get("checkpoint_dir") or default_folder(task, merged.get("resume", False))
    if merged.get("resume") and (Path(folder) / _FILE).exists():
        merged = layered(*lower, _stored(Path(folder) / _FILE, task), values)
    return Settings(**layered(merged, {"checkpoint_dir": folder}))


def default_folder(task: str, resume: bool = False) -> str:
    """The newest run of this task, or one after it."""
    names = (re.fullmatch(rf"{task}-(\d+)", path.name) for path in _RUNS.glob(f"{task}-*"))
    newest = max((int(name[1]) for name in names if name), default=0)
    return str(_RUNS / f"{task}-{newest if resume and newest else newest + 1}")


def store(settings: Settings, task: str, folder: Path) -> None:
    """Keeps what differs from the defaults, with paths that hold from any directory."""
    values = {name: getattr(settings, name) for name, each in FIELDS.items() if getattr(settings, name) != each.default}
    if settings.dampening is None:
        values["dampening"] = settings.momentum
    for name in itertools.compress(_PATHS, map(values.get, _PATHS)):
        path = values[name]
        values[name] = _absolute(path) if isinstance(path, str) else list(map(_absolute, path))
    kept = {name: value for name, value in values.items() if name not in _FOR_ONE_CALL}
    with atomic(folder / _FILE) as scratch:
        scratch.write_text(json.dumps({"format": _FORMAT, "task": task, "settings": kept}, indent=2) + "\n")


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _stored(path: Path, task: str) -> dict[str, Any]:
    content = read_json_object(path)
    if content.get("format") != _FORMAT or not isinstance(content.get("settings"), dict):
        raise Error(
            f"{path} is in format {content.get('format')}, and this release reads a run's settings in {_FORMAT}."
        )
    if content.get("task") != task:
        raise Error(f"{path.parent} holds a run of `stageline bert {content.get('task')}`, which this cannot resume.")
    try:
        return read_settings(content["settings"])
    except Error as error:
        raise Error(f"{path}: {error}") from None
