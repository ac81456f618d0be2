"""What the commands of the families of models share."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stageline.cli import options
from stageline.ir.errors import listed
from stageline.models.training.job import Job
from stageline.models.weights.converter import Converter
from stageline.models.weights.exporting import FORMATS
from stageline.train.display import Display, say

Parser = argparse.ArgumentParser
Commands = Mapping[str, tuple[Callable[[Parser, Sequence[str]], None], str]]  # each with its description

SHOWN = {
    "loss": "loss {:.3f}",
    "accuracy": "accuracy {:.1%}",
    "mlm_loss": "words {:.3f}",
    "mlm_accuracy": "accuracy {:.1%}",
    "nsp_loss": "next sentence {:.3f}",
    "nsp_accuracy": "accuracy {:.1%}",
    "exact_match": "exact match {:.2f}",
    "f1": "F1 {:.2f}",
}


def dispatch(family: str, commands: Commands, arguments: Sequence[str]) -> None:
    parser = Parser(prog=f"stageline {family}")
    choices = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (_, about) in commands.items():
        choices.add_parser(name, help=about)
    name = parser.parse_args(arguments[:1] or ["--help"]).command
    command, about = commands[name]
    command(Parser(prog=f"stageline {family} {name}", description=about, allow_abbrev=False), arguments[1:])


def train(job: type[Job], parser: Parser, arguments: Sequence[str]) -> None:
    run(job, parse_run(job, parser, arguments))


def parse_run(job: type[Job], parser: Parser, arguments: Sequence[str]) -> argparse.Namespace:
    parser.add_argument("inputs", nargs="*", metavar="INPUT", help="files, folders or globs to train on")
    options.add_config(parser)
    options.add_options(parser, job.kind, task=job.task)
    return options.parse(parser, arguments)


def run(job: type[Job], parsed: argparse.Namespace) -> None:
    settings = options.given(parsed, job.kind)
    if parsed.inputs:
        settings["input_files"] = [*parsed.inputs, *settings.get("input_files", [])]
    with Display(SHOWN) as display:
        if parsed.dry_run:
            options.show(job(job.resolve(settings, parsed.config, say), display).preview())
        else:
            job.start(None, parsed.config, display, settings)


def export(converter: Converter[Any], parser: Parser, arguments: Sequence[str]) -> None:
    result = converter.export(**export_options(parser, arguments, "safetensors or Stageline weights"))
    say_names("Not used", result.unused)
    say(f"Wrote {result.path}: {result.config.describe()}.")


def export_options(parser: Parser, arguments: Sequence[str], sources: str) -> dict[str, Any]:
    parser.add_argument("weights", metavar="WEIGHTS", help=f"{sources}, or a hub name")
    parser.add_argument(
        "-o", "--output", dest="path", required=True, metavar="PATH", help="the .onnx file, or a new folder for hf"
    )
    parser.add_argument("--devices", type=int, default=1, metavar="N", help="annotate a pipeline over this many")
    parser.add_argument("--format", choices=FORMATS, default="onnx")
    parser.add_argument(
        "--external-data", action="store_true", help="store the weights beside the file, as from 2 GB on"
    )
    return vars(options.parse(parser, arguments))


def say_names(label: str, names: Sequence[str]) -> None:
    if names:
        say(f"{label}: {listed(names, most=len(names))}.")
