"""The arguments that `plan`, `verify` and `export` share: a model, its shapes and a layout."""

import argparse
import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import onnx

from stageline.backends import BACKENDS
from stageline.cli import options
from stageline.cli.arguments import ABOUT_PADDING, add_shapes
from stageline.compiler.plan import AUTO, OFFLOADS, PADDINGS
from stageline.compiler.samples import sample_shapes
from stageline.compiler.schedules import SCHEDULES
from stageline.compiler.targets import CHIPS
from stageline.compiler.training.precision import PRECISIONS
from stageline.frontend.attaching.losses import KINDS, LOSS, with_loss
from stageline.frontend.source import Source
from stageline.ir.errors import Error, unknown, whole_number
from stageline.models.catalogue import NAMES, built_in
from stageline.models.common.readers import flag

_PASSED_ON = ("target", "devices", "replicas", "accumulation", "backend", "precision", "padding")


@dataclass(frozen=True)
class Subject:
    model: onnx.ModelProto | str
    shapes: dict[str, list[int]]
    options: dict[str, Any]  # of a session


def layout_parser(command: str, about: str, only: Collection[str] | None = None) -> argparse.ArgumentParser:
    """Flags that are not among `only` keep their defaults."""
    parser = argparse.ArgumentParser(prog=f"stageline {command}", description=about, allow_abbrev=False)
    parser.add_argument("model", metavar="MODEL", help=f"an .onnx file, or one of {', '.join(NAMES)}")

    def group(title: str) -> Callable[..., None]:
        offered = parser.add_argument_group(title)

        def add(name: str, **details: Any) -> None:
            if only is None or name in only:
                offered.add_argument(name, **details)
            else:
                parser.set_defaults(**{name[2:].replace("-", "_"): details.get("default")})

        return add

    add = group("the model")
    add("--loss", metavar="NAME", help=f"a tensor to train on, or one of {', '.join(KINDS)} (default: inference)")
    add("--inference", action="store_true", help="only the forward pass of a built-in model")
    add("--fetch", action="append", metavar="TENSOR", help="an output to fetch (default: the model's own)")
    add("--trainable", action="append", metavar="GLOB", help="train only these weights")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="change a built-in model, such as layers=96")
    add("--batch-size", type=int, metavar="N", help="examples in a micro-batch, where that is open (default: 1)")
    add("--length", type=int, metavar="N", help="of a built-in model's rows (default: its positions, up to 1024)")
    add_shapes(parser)
    add = group("the layout")
    add("--devices", type=_count, metavar="N", help="devices in the pipeline, or auto (default: as annotated, or 1)")
    add("--replicas", type=_count, default=1, metavar="R", help="copies of the pipeline, or auto (default: 1)")
    add_arrangement(add)
    add("--target", default="cpu", metavar="T", help=f"cpu, cuda, {', '.join(CHIPS)}, or a JSON file (default: cpu)")
    add("--accumulation", type=int, default=1, metavar="A", help="each replica's micro-batches in a step (default: 1)")
    add("--checkpoint", action="append", metavar="GLOB", help="recompute between these tensors")
    add("--backend", choices=BACKENDS, help="default: native, or torch for cuda")
    add("--precision", choices=PRECISIONS, default="float32", help="of products (default: float32)")
    add("--padding", choices=PADDINGS, help=ABOUT_PADDING)
    return parser


def add_arrangement(add: Callable[..., Any]) -> None:
    """The flags that `arrangement` reads."""
    add("--shards", type=_count, metavar="S", help="divide each device's heads, features and vocabulary, or auto")
    add("--mesh", metavar="AXIS=N,...", help="each device's shards, such as data=2,model=4 (default: as annotated)")
    about = "such as heads=model, or '*/kernel=model:1' for a tensor's dimension"
    add("--sharding", action="append", default=[], metavar="RULE", help=about)
    add("--max-devices", type=int, metavar="N", help="that replicas, shards and stages may take together")
    add("--shard-optimizer", action="store_true", help="keep each weight's optimizer state on one replica only")
    add("--memory", metavar="SIZE", help="of each device, such as 900MB, or a list such as 2GB,1GB")
    add("--schedule", choices=[*SCHEDULES, AUTO], help="default: auto if memory is limited, else 1f1b")
    about = "in every stage, or in none (default: where memory is short)"
    add("--recompute", type=flag, help=about, **options.arity(switch=True, many=False))
    add("--offload", action="append", choices=[*OFFLOADS, "none"], help="keep on the host (default: as needed)")


def arrangement(given: argparse.Namespace) -> dict[str, Any]:
    """A session's arguments for how each device is divided, scheduled and made to fit."""
    if "none" in (given.offload or ()) and len(set(given.offload)) > 1:
        raise Error("--offload none and another --offload contradict each other. Give one of them.")
    return {
        "mesh": given.mesh and {axis: _count(size) for axis, size in map(_pair, given.mesh.split(","))},
        "sharding": _rules(given.sharding),
        "memory": given.memory if given.memory is None else given.memory.split(","),
        "offload": given.offload and [name for name in given.offload if name != "none"],
        **{
            name: getattr(given, name) for name in ("shards", "max_devices", "shard_optimizer", "schedule", "recompute")
        },
    }


def subject(given: argparse.Namespace, hollow: bool) -> Subject:
    _check_agreement(given)
    batch = None if given.batch_size is None else whole_number("--batch-size", given.batch_size)
    model, loss, shapes = given.model, given.loss, dict[str, list[int]]()
    if model in NAMES and not os.path.isfile(model):
        changes = dict(each.partition("=")[::2] for each in given.set)
        model, shapes = built_in(model, changes, batch or 1, given.length, hollow, dict(given.shape))
        loss = None if given.inference else loss or LOSS
    elif not os.path.exists(model) and not model.endswith(".onnx"):
        raise unknown("file or built-in model", model, NAMES)
    elif given.set or given.length is not None:
        raise Error("--set and --length are for built-in models. Give a file's sizes with --shape.")
    elif batch or loss in KINDS:
        source = Source(model, hollow=True)
        if loss in KINDS and loss not in source.names:
            source = Source(model := with_loss(model, loss), hollow=True)
            loss = LOSS
        shapes = {name: list(x) for name, x in sample_shapes(source, dict(given.shape), batch or 1).items()}
    chosen = {
        "loss": loss,
        "outputs": given.fetch,
        "trainable": given.trainable,
        **arrangement(given),
        "recompute": given.checkpoint or given.recompute,
        **{name: getattr(given, name) for name in _PASSED_ON},
    }
    return Subject(model, shapes | dict(given.shape), chosen)


def _count(text: str) -> int | str:
    """Anything but a number is for the session to accept or refuse."""
    return int(text) if re.fullmatch(r"\s*[+-]?[0-9]{1,18}\s*", text) else text.strip()


def _pair(text: str) -> tuple[str, str]:
    name, sign, rest = text.rpartition("=")
    if not sign:
        raise Error(f"{text!r} must be a name, '=' and a value.")
    return name.strip(), rest.strip()


def _rules(texts: list[str]) -> dict[str, Any]:
    rules: dict[str, Any] = {}
    for name, rule in map(_pair, texts):
        axis, colon, constraint = rule.partition(":")
        earlier = rules[name] if isinstance(rules.get(name), dict) else {}
        rules[name] = earlier | {axis.strip(): _count(constraint)} if colon else axis
    return rules


def _check_agreement(given: argparse.Namespace) -> None:
    conflicts = {
        "--inference and --loss": given.inference and given.loss,
        "--checkpoint and --recompute false": given.checkpoint and given.recompute is False,
    }
    for flags in filter(conflicts.__getitem__, conflicts):
        raise Error(f"{flags} contradict each other. Give one of them.")
