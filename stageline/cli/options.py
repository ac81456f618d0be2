"""BERT's settings as flags."""

import argparse
from collections.abc import Sequence
from typing import Any

from stageline.ir.errors import unknown
from stageline.models.bert.graphcore import HARDWARE_KEYS, HARDWARE_SWITCHES
from stageline.models.bert.settings import FIELDS, flag

_GROUPS = {
    "preset": "model",
    "input_files": "data",
    "devices": "layout",
    "micro_batch_size": "batch",
    "optimizer": "optimizer",
    "checkpoint_dir": "run",
}


def _spelt(name: str) -> str:
    return f"-{name}" if len(name) == 1 else "--" + name.replace("_", "-")


def add_settings(parser: argparse.ArgumentParser, task: str) -> None:
    parser.add_argument("inputs", nargs="*", metavar="INPUT", help="files, folders or globs to train on")
    parser.add_argument("--config", metavar="FILE", help="a JSON config, as Graphcore's BERT takes; flags override it")
    parser.add_argument("--dry-run", action="store_true", help="print the settings, and stop before reading any data")
    parser.epilog = "A switch may be followed by true or false."
    group: Any = parser
    for name, field in FIELDS.items():
        group = parser.add_argument_group(_GROUPS[name]) if name in _GROUPS else group
        about = field.metadata["about"]
        about += "" if field.default in (None, (), False) else f" (default: {str(field.default).lower()})"
        shown = about if field.metadata["only"] in ("", task) else argparse.SUPPRESS
        flags = [_spelt(each) for each in (name, *field.metadata["aliases"]) if not each.endswith("_")]
        group.add_argument(
            *flags, dest=name, help=shown, **_arity(field.metadata["read"] is flag, field.metadata["many"])
        )
    for key in HARDWARE_KEYS:
        arity = _arity(key in HARDWARE_SWITCHES, key in ("available_memory_proportion", "custom_ops"))
        parser.add_argument(_spelt(key), dest=f"hardware {key}", help=argparse.SUPPRESS, **arity)


def _arity(switch: bool, many: bool) -> dict[str, Any]:
    return (
        {"nargs": "?", "const": True, "metavar": "BOOL"} if switch else {"nargs": "+" if many else None, "metavar": "X"}
    )


def parse(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> argparse.Namespace:
    """A switch takes the next word only if that is true or false, so `--resume corpus.txt` means what it says."""
    switches = {
        text
        for action in parser._actions
        if action.const is True and action.nargs == "?"
        for text in action.option_strings
    }
    following = [*arguments[1:], ""]
    words = [
        f"{word}=true" if word in switches and after.lower() not in ("true", "false") else word
        for word, after in zip(arguments, following, strict=False)
    ]
    parsed, left = parser.parse_known_intermixed_args(words)
    for word in left:
        raise unknown(
            "option", word.partition("=")[0], [text for action in parser._actions for text in action.option_strings]
        )
    return parsed


def settings_of(parsed: argparse.Namespace) -> tuple[dict[str, Any], list[str]]:
    """The settings that were given, and the flags that are for the IPU only."""
    given = {name: value for name, value in vars(parsed).items() if value is not None}
    settings = {name: value for name, value in given.items() if name in FIELDS}
    if parsed.inputs:
        settings["input_files"] = [*parsed.inputs, *settings.get("input_files", [])]
    return settings, [_spelt(name.split()[1]) for name in given if name.startswith("hardware ")]
