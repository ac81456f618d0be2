"""Options as flags, and the parsing that all commands share."""

import argparse
import difflib
import json
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from stageline.data.values import TRUTHS
from stageline.ir.errors import Error
from stageline.train.display import say
from stageline.train.options.schema import GROUPS, Settings
from stageline.train.options.types import Flag, as_tuple

# Those of these that a command has come first in its help.
_COMMON = (
    *("--output", "--task", "--preset", "--weights", "--config", "--loss", "--lora", "--label-column", "--validation"),
    *("--validation-files", "--recipe", "--epochs", "--steps", "--batch-size", "--lr", "--devices", "--memory"),
    *("--target", "--resume"),
)
_FEW = 20  # so many flags need no such choice


def spelt(name: str) -> str:
    return f"-{name}" if len(name) == 1 else "--" + name.replace("_", "-")


def add_options(
    parser: argparse.ArgumentParser, kind: type[Settings], only: Collection[str] | None = None, task: str = ""
) -> None:
    """A flag for each option, or `only` for those."""
    groups = {name: parser.add_argument_group(name) for name in GROUPS}
    for name, option in kind.options().items():
        if only is not None and name not in only:
            continue
        about = option.about
        if option.default not in (None, (), False):
            about += f" (default: {' '.join(map(str, as_tuple(option.default))).lower()})"
        details = arity(option.kind == Flag, option.words == "many")
        details["metavar"] = option.accepts.metavar
        details["action"] = "append" if option.words == "repeated" else "store"
        details["help"] = about if option.only in ("", task) else argparse.SUPPRESS
        flags = [spelt(each) for each in (name, *option.aliases) if not each.endswith("_")]
        groups[option.group].add_argument(*flags, dest=name, **details)


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="a JSON file of settings; flags override it")
    parser.add_argument("--dry-run", action="store_true", help="print the settings, and stop before reading any data")
    parser.epilog = "A switch may be followed by true or false."


def add_texts(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="files of text or tables, folders or globs")
    parser.add_argument(
        "--text-field", "--text-column", default="text", metavar="NAME", help="the column that holds the text"
    )


def arity(switch: bool, many: bool) -> dict[str, Any]:
    return (
        {"nargs": "?", "const": True, "metavar": "BOOL"} if switch else {"nargs": "+" if many else None, "metavar": "X"}
    )


def parse(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> argparse.Namespace:
    """A switch takes the next word only if that says yes or no, so `--resume corpus.txt` means what it says."""
    _arrange_help(parser)
    switches = {
        text
        for action in parser._actions
        if action.const is True and action.nargs == "?"
        for text in action.option_strings
    }
    following = [*arguments[1:], ""]
    words = [
        f"{word}=true" if word in switches and not _answers(after) else word
        for word, after in zip(arguments, following, strict=False)
    ]
    parsed, left = parser.parse_known_intermixed_args(words)
    if left:
        raise _unknown_option(parser, left[0].partition("=")[0])
    return parsed


def _arrange_help(parser: argparse.ArgumentParser) -> None:
    """A long help opens with the arguments and the common flags. argparse has no public way to move a flag."""
    if len(parser._actions) <= _FEW:
        return
    positional = [action for action in parser._actions if not action.option_strings]
    names = [f"{action.metavar}{' ...' if action.nargs in ('*', '+') else ''}" for action in positional]
    parser.usage = f"%(prog)s {' '.join(names)} [options]"

    common = parser.add_argument_group("common options")
    for action in filter(None, map(parser._option_string_actions.get, _COMMON)):
        home = next(group for group in parser._action_groups if action in group._group_actions)
        home._group_actions.remove(action)
        common._group_actions.append(action)
    parser._action_groups.remove(common)
    parser._action_groups.insert(1, common)  # after the positional arguments


def _unknown_option(parser: argparse.ArgumentParser, word: str) -> Error:
    if not word.startswith("-"):
        return Error(f"{parser.prog} has no place for the argument {word!r}. See `{parser.prog} --help`.")
    flags = list(parser._option_string_actions)
    completions = sorted((each for each in flags if each.startswith(word)), key=len)
    nearest = completions or difflib.get_close_matches(word, flags, n=1)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"`{parser.prog} --help` lists them."
    return Error(f"There is no option named {word!r}. {hint}")


def _answers(word: str) -> bool:
    """A file may well be named 1 or no."""
    return word.lower() in ("true", "false") or (word.lower() in TRUTHS and not os.path.exists(word))


def given(parsed: argparse.Namespace, kind: type[Settings]) -> dict[str, Any]:
    """The options that the flags gave, as they were typed."""
    return {name: value for name in kind.options() if (value := getattr(parsed, name, None)) is not None}


def training_values(parsed: argparse.Namespace, kind: type[Settings]) -> dict[str, Any]:
    """What --config and the flags over it say of fine-tuning."""
    flags = kind.read(given(parsed, kind))
    if {"epochs", "training_steps"} <= flags.keys():
        raise Error("--epochs and --steps contradict each other. Give one of them.")
    kind.check_exclusive(flags)
    values = kind.layered(kind.read_file(parsed.config) if parsed.config else {}, flags)
    if not values.get("lora") and values.keys() & {"lora_rank", "lora_alpha"}:
        raise Error("--lora-rank and --lora-alpha need --lora, which says what matrices get adapters.")
    return values


def show(settings: Mapping[str, Any]) -> None:
    say("\n".join(f"{name}: {json.dumps(value)}" for name, value in settings.items() if value is not None))
