"""`stageline train`"""

import math
import statistics
from collections.abc import Sequence
from pathlib import Path

from stageline.cli import options
from stageline.cli.arguments import add_data, model_parser
from stageline.cli.destinations import reserved
from stageline.data.formats.arrays import read_arrays
from stageline.frontend.source import Source
from stageline.ir.errors import Error
from stageline.train.display import say
from stageline.train.fine_tuning.settings import FineTuningSettings as Settings
from stageline.train.fine_tuning.training import fine_tune


def main(arguments: Sequence[str]) -> None:
    parser = model_parser("train", "Fine-tunes an ONNX file, and writes the same graph with new weights.")
    add_data(parser)
    parser.add_argument("-o", "--output", metavar="FILE", help="the tuned file (default: MODEL's stem + .tuned.onnx)")
    parser.add_argument(
        "--validation", action="append", default=[], metavar="DATA", help="held-out data, scored after each epoch"
    )
    options.add_config(parser)
    options.add_options(parser, Settings)
    parser.epilog = "A glob matches any name that `stageline inspect` shows. Repeat a flag to give several."
    given = options.parse(parser, arguments)
    flags = Settings.read(options.given(given, Settings))
    if {"epochs", "training_steps"} <= flags.keys():
        raise Error("--epochs and --steps contradict each other. Give one of them.")
    Settings.check_exclusive(flags)
    values = Settings.layered(Settings.read_file(given.config) if given.config else {}, flags)
    if not values.get("lora") and values.keys() & {"lora_rank", "lora_alpha"}:
        raise Error("--lora-rank and --lora-alpha need --lora, which says what matrices get adapters.")
    settings = Settings(**values)
    if given.dry_run:
        return options.show(vars(settings))
    output = f"{Path(given.model).stem}.tuned.onnx" if given.output is None else given.output
    source = Source(given.model)
    with reserved(output, source, [*given.data, *given.validation], copies_model=True):
        losses = fine_tune(source, read_arrays(given.data), output, settings, read_arrays(given.validation), say)
    if not losses:
        return say(f"The run had ended already. Wrote {output}.")
    losses = list(filter(math.isfinite, losses)) or losses
    tenth = max(1, len(losses) // 10)
    before, after = statistics.fmean(losses[:tenth]), statistics.fmean(losses[-tenth:])
    return say(f"The training loss went from {before:.4g} to {after:.4g}. Wrote {output}.")
