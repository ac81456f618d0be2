"""`stageline export --training`: what `stageline train` would train, written as one step of plain ONNX."""

import shutil
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stageline.export.training.folder import BESIDE, check_folder
from stageline.export.training.returning import merge_state
from stageline.frontend import decoders
from stageline.frontend.attaching.feeding import self_fed
from stageline.frontend.source import Source
from stageline.ir.errors import Error
from stageline.tasks.kinds.task import LOSS, Task
from stageline.tasks.reading.published import Published
from stageline.tasks.reading.table import Table
from stageline.tasks.settings import TaskSettings
from stageline.tasks.tuning import check_for_task, faster_head, opened_task, usual_rate, with_head
from stageline.tasks.writing import folder as tuned_folder
from stageline.tasks.writing.folder import files_beside, model_outputs
from stageline.train.fine_tuning.arrays import prepared
from stageline.train.fine_tuning.training import tables, trainable
from stageline.train.options.optimizer import NEVER, Schedules, make_optimizer
from stageline.train.options.schema import in_model
from stageline.train.options.types import Names
from stageline.train.session import Session

Shapes = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class StepSettings(TaskSettings):
    classes: Names = in_model((), "with no DATA, a task's labels, or how many there are", words="many")


_WITHOUT_MEANING = ("lr_schedule_by_epoch", "loss_scaling", "ls_schedule_by_step", "ls_schedule_by_epoch")
_OTHERS = ("training_steps", "seed", "padding", "text_column", "label_column", "multi_label", "tokenizer")
OF_A_STEP = [
    name
    for name, option in StepSettings.options().items()
    if (option.group in ("model", "optimizer") and name not in _WITHOUT_MEANING) or name in _OTHERS
]


def export_for_loss(source: Source, folder: Path, values: Mapping[str, Any], shapes: Shapes) -> list[str]:
    """Returns the names of the trained weights. A decoder's cache is empty in training, so the step has none."""
    s = StepSettings(**values)
    check_folder(folder)
    source, loss = prepared(source, s)
    source = self_fed(
        source, [name for name in source.feeds if name not in {*decoders.caches(source), decoders.BRANCH}]
    )
    with _session(source, [loss, *s.metric], s, values, {}) as session:
        return session._export_training(folder, shapes)


def export_for_task(
    name: str, data: Sequence[str], folder: Path, values: Mapping[str, Any], shapes: Shapes
) -> list[str]:
    """The `data` only shows what the labels are."""
    s = StepSettings(**values)
    check_for_task(values)
    check_folder(folder)
    if data and s.classes:
        raise Error("The data and --classes both say what the labels are. Give one of them.")
    task = opened_task(Published(name), s)
    task.learn(Table(data)) if data else task.assume(_classes(s.classes))
    source = with_head(task)
    s = replace(s, learning_rate=values.get("learning_rate") or usual_rate(task, source))
    with _session(source, [LOSS], s, values, faster_head(source, values)) as session:
        return session._export_training(folder, shapes, [task.result], _notes(task), files_beside(task))


def merge_for_task(folder: Path, state: Path, tuned: Path) -> None:
    """Writes the folder that `stageline train --task` would, less its report."""
    tuned_folder.check_folder(tuned, [folder, state], None)

    def describe(draft: Path) -> None:
        try:
            shutil.unpack_archive(folder / BESIDE, draft)
        except (OSError, zipfile.BadZipFile) as error:
            raise Error(f"Cannot read {folder / BESIDE}: {error}. Name an .onnx file to get the model alone.") from None

    tuned_folder.assemble(tuned, lambda path: merge_state(folder, state, path), describe)


def _classes(given: Sequence[str]) -> list[str]:
    is_count = len(given) == 1 and given[0].isdecimal()
    return [str(number) for number in range(int(given[0]))] if is_count else list(given)


def _notes(task: Task) -> dict[str, Any]:
    labels = {"labels": task.record["labels"]} if "labels" in task.record else {}
    return {"merged_outputs": model_outputs(task), "task": task.s.task, **labels}


def _session(
    source: Source, scalars: Sequence[str], s: StepSettings, given: Mapping[str, Any], faster: Mapping[str, float]
) -> Session:
    """With no number of steps the rate cannot decay, so it stays at its peak."""
    if not s.training_steps and not s.lr_schedule_by_step:
        if given.get("learning_rate_function", "constant") != "constant":
            raise Error(f"A {s.learning_rate_function} schedule needs --steps, to know where it ends.")
        s = replace(s, learning_rate_function="constant", lr_warmup_steps=s.lr_warmup_steps or 0)
    schedules = Schedules(s, s.learning_rate, s.training_steps or NEVER, NEVER)
    optimizer = make_optimizer(schedules, tables=tables(source), faster=faster)
    if s.learning_rate_function == "constant" and s.lr_warmup_steps == 0 and not s.lr_schedule_by_step:
        optimizer.lr = s.learning_rate  # a number, so that it becomes an input of the step
        optimizer.groups = {glob: {"lr": factor * s.learning_rate} for glob, factor in faster.items()}
    chosen: dict[str, Any] = {
        "trainable": trainable(source, s),
        "freeze": s.freeze,
        "seed": s.seed,
        "padding": s.padding,
    }
    return Session(source, loss=scalars[0], optimizer=optimizer, outputs=scalars, **chosen)
