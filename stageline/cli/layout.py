"""The arguments that `plan`, `verify` and `export` share: a model, its shapes and a layout."""

import argparse
import os
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from stageline.cli import options
from stageline.cli.arguments import add_shapes
from stageline.compiler.samples import sample_shapes
from stageline.frontend.attaching.losses import KINDS, LOSS, with_loss
from stageline.frontend.source import Source
from stageline.ir.errors import Error, unknown, whole_number
from stageline.models.catalogue import NAMES, built_in
from stageline.train.options.layout import LayoutSettings
from stageline.train.options.types import Globs


@dataclass(frozen=True)
class _Settings(LayoutSettings):
    recompute_between: Globs | None = LayoutSettings.revised("recompute_between", aliases=("checkpoint",))


@dataclass(frozen=True)
class Subject:
    source: Source
    shapes: dict[str, list[int]]
    options: dict[str, Any]  # of a session


def layout_parser(command: str, about: str, only: Collection[str] | None = None) -> argparse.ArgumentParser:
    """With `only`, the command has just those options of the layout, and none of training."""
    parser = argparse.ArgumentParser(prog=f"stageline {command}", description=about, allow_abbrev=False)
    parser.add_argument("model", metavar="MODEL", help=f"an .onnx file, or one of {', '.join(NAMES)}")
    add = parser.add_argument_group("the model").add_argument
    add("--loss", metavar="NAME", help=f"a tensor to train on, or one of {', '.join(KINDS)} (default: inference)")
    add("--inference", action="store_true", help="only the forward pass of a built-in model")
    add("--fetch", action="append", metavar="TENSOR", help="an output to fetch (default: the model's own)")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="change a built-in model, such as layers=96")
    add("--batch-size", type=int, metavar="N", help="examples in a micro-batch, where that is open (default: 1)")
    add("--length", type=int, metavar="N", help="of a built-in model's rows (default: its positions, up to 1024)")
    add_shapes(parser)
    parser.set_defaults(trainable=None, accumulation=1)
    if only is None:
        add("--trainable", action="append", metavar="GLOB", help="train only these weights")
        add("--accumulation", type=int, metavar="A", help="each replica's micro-batches in a step (default: 1)")
    options.add_options(parser, _Settings, only)
    return parser


def subject(given: argparse.Namespace, hollow: bool) -> Subject:
    layout = _Settings(**_Settings.read(options.given(given, _Settings)))
    if given.inference and given.loss:
        raise Error("--inference and --loss contradict each other. Give one of them.")
    if layout.recompute_between and layout.recompute is False:
        raise Error("--checkpoint and --recompute false contradict each other. Give one of them.")
    chosen = {"outputs": given.fetch, "trainable": given.trainable, "accumulation": given.accumulation}
    chosen |= layout.session_arguments()
    batch = None if given.batch_size is None else whole_number("--batch-size", given.batch_size)
    name, loss, shapes = given.model, given.loss, dict[str, list[int]]()
    if name in NAMES and not os.path.isfile(name):
        changes = dict(each.partition("=")[::2] for each in given.set)
        model, shapes = built_in(name, changes, batch or 1, given.length, hollow, dict(given.shape))
        source, loss = Source(model, hollow), None if given.inference else loss or LOSS
    elif not os.path.exists(name) and not name.endswith(".onnx"):
        raise unknown("file or built-in model", name, NAMES)
    elif given.set or given.length is not None:
        raise Error("--set and --length are for built-in models. Give a file's sizes with --shape.")
    else:
        source = Source(name, hollow and loss not in KINDS)
        if loss in KINDS and loss not in source.names:
            source, loss = Source(with_loss(source, loss), hollow), LOSS
        if batch or given.loss in KINDS:
            shapes = {feed: list(x) for feed, x in sample_shapes(source, dict(given.shape), batch or 1).items()}
    return Subject(source, shapes | dict(given.shape), {"loss": loss, **chosen})
