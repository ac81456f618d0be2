"""`stageline train`"""

import argparse
import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from stageline.cli import options
from stageline.cli.arguments import PUBLISHED, add_data, is_arrays, model_file, model_parser
from stageline.cli.destinations import reserved
from stageline.data.formats.arrays import read_arrays
from stageline.frontend.source import Source
from stageline.ir.errors import Error
from stageline.ir.files import as_path
from stageline.tasks.settings import BY_TASK, NAMES, OF_TASKS
from stageline.tasks.settings import TaskSettings as Settings
from stageline.train.display import say
from stageline.train.fine_tuning.arrays import fine_tune
from stageline.train.fine_tuning.settings import FineTuningSettings


def main(arguments: Sequence[str]) -> None:
    parser = model_parser(
        "train", "Fine-tunes a model: for a --task on tables or images, or else on arrays.", PUBLISHED
    )
    add_data(parser)
    parser.add_argument(
        "-o", "--output", metavar="PATH", help="a task's folder, or else a file (default: MODEL's stem + .tuned[.onnx])"
    )
    parser.add_argument(
        "--validation", action="append", default=[], metavar="DATA", help="held-out data, scored after each epoch"
    )
    options.add_config(parser)
    options.add_options(parser, Settings)
    parser.epilog = "A glob matches any name that `stageline inspect` shows. Repeat a flag to give several."
    given = options.parse(parser, arguments)
    values = options.training_values(given, Settings)
    if "task" in values:
        decided = {name: x for name, x in vars(Settings(**values)).items() if name in values or name not in BY_TASK}
        return options.show(decided) if given.dry_run else _for_task(given, values)
    if misplaced := [options.spelt(name) for name in OF_TASKS if name in values]:
        raise Error(f"{misplaced[0]} needs a --task: {', '.join(NAMES)}.")
    settings = FineTuningSettings(**values)
    if given.dry_run:
        return options.show(vars(settings))
    if others := [data for data in given.data if not is_arrays(data)]:
        raise Error(f"{others[0]} is not an .npz or .npy file. To train on it, give a --task: {', '.join(NAMES)}.")
    output = f"{Path(given.model).stem}.tuned.onnx" if given.output is None else given.output
    source = Source(model_file(given.model))
    with reserved(output, source, [*given.data, *given.validation], copies_model=True):
        losses = fine_tune(source, read_arrays(given.data), output, settings, read_arrays(given.validation), say)
    if not losses:
        return say(f"The run had ended already. Wrote {output}.")
    losses = list(filter(math.isfinite, losses)) or losses
    tenth = max(1, len(losses) // 10)
    before, after = statistics.fmean(losses[:tenth]), statistics.fmean(losses[-tenth:])
    return say(f"The training loss went from {before:.4g} to {after:.4g}. Wrote {output}.")


def _for_task(given: argparse.Namespace, values: Mapping[str, Any]) -> None:
    from stageline.tasks.tuning import tune_for_task  # training on arrays need not wait for the families

    if arrays := [data for data in given.data if data.endswith((".npz", ".npy"))]:
        raise Error(f"A task reads tables, texts or images. To train on {arrays[0]}, leave out --task.")
    name = Path(given.model).resolve().name.removesuffix(".onnx")
    output = as_path(f"{name}.tuned" if given.output is None else given.output)
    tuned = tune_for_task(given.model, given.data, given.validation or None, output, values)
    changes = (f"{name} {tuned.before.get(name, math.nan):.4g} -> {after:.4g}" for name, after in tuned.after.items())
    say(f"Scores: {', '.join(changes)}. Wrote {output}, with report.html.")
