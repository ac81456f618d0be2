"""What the commands of the families of models share."""

import argparse
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stageline.cli import options
from stageline.cli.display import Display, say
from stageline.ir.errors import listed
from stageline.models.common.converter import Converter
from stageline.models.common.exporting import FORMATS
from stageline.models.common.job import Job

Parser = argparse.ArgumentParser
Commands = Mapping[str, tuple[Callable[[Parser, Sequence[str]], None], str]]  # each with its description


def dispatch(family: str, commands: Commands, arguments: Sequence[str]) -> None:
    parser = Parser(prog=f"stageline {family}")
    choices = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (_, about) in commands.items():
        choices.add_parser(name, help=about)
    name = parser.parse_args(arguments[:1] or ["--help"]).command
    command, about = commands[name]
    command(Parser(prog=f"stageline {family} {name}", description=about, allow_abbrev=False), arguments[1:])


def train(job: type[Job], parser: Parser, arguments: Sequence[str]) -> None:
    options.add_settings(parser, job.kind, job.task)
    run(job, options.parse(parser, arguments))


def run(job: type[Job], given: argparse.Namespace) -> None:
    settings = options.settings_of(given, job.kind)
    if given.dry_run:
        shown = job(job.resolve(settings, given.config, say), Display()).preview()
        say("\n".join(f"{name}: {json.dumps(value)}" for name, value in shown.items() if value is not None))
        return
    with Display() as display:
        job.start(None, given.config, display, settings)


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
