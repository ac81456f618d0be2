"""Settling a run's settings: the caller's, over a config file's or those of the run that is resumed."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from stageline.ir.errors import Error
from stageline.ir.files import PathLike
from stageline.models.training import runs
from stageline.models.training.settings import FamilySettings

_SHAPES_THE_RATE = ("learning_rate_function", "lr_warmup_steps")


S = TypeVar("S", bound=FamilySettings)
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
    if config is not None and read_config:
        lower = read_config(config, values)
    elif config is not None:
        lower = [kind.read_file(config)]
    merged = layered(*lower, values)
    folder = os.path.expanduser(merged.get("checkpoint_dir") or runs.default_folder(task, merged.get("resume", False)))
    resumed = bool(merged.get("resume")) and os.path.exists(Path(folder, runs.FILE))
    if resumed:
        if config is not None:
            note(f"The settings stored in {folder} stand in for {config}. To change one, use its flag.")
        once = {name: merged[name] for name in runs.FOR_ONE_CALL if name in merged}
        merged = layered(runs.stored(kind, Path(folder), task), once, values)
    elif merged.get("resume") and not any(map(merged.get, kind.sources)):
        raise Error(f"There is no run in {folder} to resume.")

    merged = layered(kind(**merged).implied() if not resumed else {}, merged)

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


def _check(kind: type[FamilySettings], values: Mapping[str, Any], task: str) -> None:
    for name, option in kind.options().items():
        if name in values and option.only not in ("", task):
            raise Error(f"{name} is a setting of `{runs.command(option.only)}`, not of `{runs.command(task)}`.")
    kind.check_exclusive(values)
    if values.get("epochs") == 0:
        raise Error("epochs must be above 0.")
