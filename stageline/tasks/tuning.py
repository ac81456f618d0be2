"""From a published model and a table or a folder of images to the tuned folder."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from stageline.frontend.attaching.losses import with_loss
from stageline.frontend.source import Source
from stageline.ir.errors import Error, listed
from stageline.ir.files import PathLike, as_path
from stageline.tasks import heads
from stageline.tasks.kinds import TASKS
from stageline.tasks.kinds.task import HEAD, LOSS, Example, Examples, Task
from stageline.tasks.reading.inputs import Images
from stageline.tasks.reading.published import Published
from stageline.tasks.reading.table import Table
from stageline.tasks.settings import OF_ARRAYS, TaskSettings
from stageline.tasks.writing.folder import check_folder, write_folder
from stageline.tasks.writing.report import report_page
from stageline.train.display import say
from stageline.train.fine_tuning.arrays import adapted, after
from stageline.train.fine_tuning.curves import Curves
from stageline.train.fine_tuning.resuming import origin_of
from stageline.train.fine_tuning.training import Tuning, tune
from stageline.train.session import Session

_HELD_OUT, _MOST_HELD_OUT, _FEWEST_TO_SHARE = 0.1, 1000, 100  # a share, and two numbers of rows
_FEWEST_UPDATES, _MOST_EPOCHS = 200, 20  # a new head needs some updates, however small the data
_HEAD_FACTOR = 10  # on the rate of a new head


@dataclass(frozen=True)
class Tuned:
    folder: Path
    before: Mapping[str, float]  # the held-out scores
    after: Mapping[str, float]
    losses: Sequence[float]  # of each update that this call made


def fine_tune(
    model: PathLike, data: Any, *, task: str, output: PathLike, validation: Any = None, **settings: Any
) -> Tuned:
    """`stageline train --task` as one call, whose flags are the `settings`. docs/tasks.md describes them."""
    values = TaskSettings.read({**settings, "task": task})
    TaskSettings.check_exclusive(values)
    return tune_for_task(model, data, validation, as_path(output), values)


def tune_for_task(name: PathLike, data: Any, validation: Any, output: Path, values: Mapping[str, Any]) -> Tuned:
    """`values` are the settings that were given. The task, the model and the data decide some of the others."""
    s = TaskSettings(**values)
    check_for_task(values)
    table, others = Table(data), None if validation is None else Table(validation)
    model = Published(name)
    check_folder(output, [model.folder, *table.files, *(others.files if others else ())], s.checkpoint_dir)
    task = opened_task(model, s)
    task.learn(table)
    training, notes = _examples(task, table)
    if others:
        held_out, more = _examples(task, others)
        notes += more
    else:
        training, held_out = _shared_out(training, s)
    facts = _facts(task, training, held_out)
    say("\n".join(facts))

    source = with_head(task)
    s = replace(s, **{key: x for key, x in _defaults(task, source, training).items() if key not in values})
    rows, scored = Examples(task, training, training=True), Examples(task, held_out or training[:_MOST_HELD_OUT])
    scores: list[Mapping[str, float]] = []

    def write(session: Session, curves: Curves) -> None:
        scores.extend([curves.before, curves.after])
        facts.append(f"{session.step:,} updates of {s.batch_size} examples, at a peak rate of {s.learning_rate:.2g}.")
        write_folder(output, task, session, report_page(model.name, [*facts, *notes], curves, task.confusions))

    tuning = Tuning(
        source,
        [LOSS],
        rows,
        scored,
        origin=lambda: origin_of(model.files, rows, scored, s),
        write=write,
        score=lambda session, size: task.score(session, scored, size),
        faster=faster_head(source, values),
    )
    losses = tune(tuning, output, s, say)
    return Tuned(output, scores[0], scores[1], losses)


def check_for_task(values: Mapping[str, Any]) -> None:
    if misplaced := [key for key in OF_ARRAYS if key in values]:
        raise Error(
            f"--{misplaced[0].replace('_', '-')} is for training on arrays. A task has its own loss and scores."
        )


def opened_task(model: Published, s: TaskSettings) -> Task:
    kind, (encoder, source) = TASKS[str(s.task)], model.graphs(masked_words=s.task == "mlm")
    if encoder:
        raise Error(
            f"{model.name} has both an encoder and a decoder, which no task tunes. See `stageline t5 finetune`."
        )
    return kind(model, heads.making_room(source, kind.new_names(source)), s, {})


def with_head(task: Task) -> Source:
    """The task's model with its adapters, its head and its loss."""
    base = adapted(task.source, task.s)
    return task.fed(after(base, with_loss(base, lambda b, tensors: task.head(b, heads.Tensors(b, base, tensors)))))


def faster_head(source: Source, values: Mapping[str, Any]) -> dict[str, float]:
    """The factor on the rate of a new head, unless the user chose the rate."""
    return {f"{HEAD}/*": _HEAD_FACTOR} if "learning_rate" not in values and source.matching(f"{HEAD}/*") else {}


def _examples(task: Task, table: Table) -> tuple[list[Example], list[str]]:
    examples, notes = task.examples(table), table.report()
    if not examples:
        raise Error(f"No row of {table.name} can be used. {' '.join(notes)}".strip())
    return examples, notes


def _shared_out(examples: list[Example], s: TaskSettings) -> tuple[list[Example], list[Example]]:
    """Those to train on, and those to score. The parts of one row stay together."""
    rows = sorted({example.row for example in examples})
    usual = min(int(len(rows) * _HELD_OUT), _MOST_HELD_OUT) if len(rows) >= _FEWEST_TO_SHARE else 0
    count = usual if s.held_out is None else min(math.ceil(len(rows) * s.held_out), len(rows) - 1)
    held = set(np.random.default_rng(0).permutation(rows)[:count].tolist())
    return [x for x in examples if x.row not in held], [x for x in examples if x.row in held]


def _facts(task: Task, training: Sequence[Example], held_out: Sequence[Example]) -> list[str]:
    """All that was found or chosen without being asked."""
    record = task.record
    line = f"Task {task.s.task}, from {listed(record['inputs'])}"
    line += f" to {listed(record['targets'])}" if record.get("targets") else ""
    line += f", with {len(record['labels']):,} labels: {listed(record['labels'], 5)}" if "labels" in record else ""
    lines = [line + ". An example may have several" * bool(record.get("multi_label")) + "."]
    scored = f"{len(held_out):,} held out" if held_out else "none held out, so the scores are on training examples"
    lines.append(f"{len(training):,} examples to train on, and {scored}.")
    if isinstance(task.inputs, Images) and task.inputs.is_guessed:
        width, height = task.inputs.preprocessor.size
        usual = "as ImageNet's are" if task.inputs.mode == "RGB" else "to lie between -1 and 1"
        lines.append(f"The model has no preprocessor, so images are resized to {height} by {width} and scaled {usual}.")
    return lines


def usual_rate(task: Task, source: Source) -> float:
    """Wide models want a low rate, and so does a task that adds no head, as it must not undo what is known."""
    s, has_head = task.s, bool(source.matching(f"{HEAD}/*"))
    if isinstance(task.inputs, Images):
        rate = 5e-4 if source.statistics else 1e-4
    else:
        width = _width(source)
        rate = min(max(2e-4 * (384 / width) ** 2, 1e-5), 5e-4)
        rate = rate if has_head or s.task != "embed" else rate / 5
    return 5e-4 if s.lora else rate


def _defaults(task: Task, source: Source, training: Sequence[Example]) -> dict[str, Any]:
    s, has_head = task.s, bool(source.matching(f"{HEAD}/*"))
    size = 8 if s.task == "lm" else 16 if s.task == "mlm" else 32
    updates = math.ceil(len(training) / (s.batch_size if s.batch_size != TaskSettings.batch_size else size))
    epochs = min(max(s.epochs, math.ceil(_FEWEST_UPDATES / updates)), _MOST_EPOCHS) if has_head else s.epochs
    return {"learning_rate": usual_rate(task, source), "batch_size": size, "epochs": epochs}


def _width(source: Source) -> int:
    """The commonest shorter side of its matrices."""
    sides = [min(x.shape) for name, x in source.weights.items() if len(x.shape) == 2 and "/lora_" not in name]
    return max(sorted(set(sides)), key=sides.count, default=384)
