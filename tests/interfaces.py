"""Describes the public functions and commands as plain data, and says what a change to them would break."""

import argparse
import ast
import enum
import importlib
import inspect
from contextlib import suppress
from unittest import mock

from stageline.cli import main

# Functions


def find(path):
    """The object at "module:name.member". A name that ends in "()" stands for an instance of it."""
    module, _, names = path.partition(":")
    found = importlib.import_module(module)
    for name in filter(None, names.split(".")):
        found = getattr(found, name.removesuffix("()"))
        found = found() if name.endswith("()") else found
    return found


def signature_of(function):
    """As text, without annotations and `self`. It is None for what a program only reads, such as an enumeration."""
    if not callable(function) or (inspect.isclass(function) and issubclass(function, enum.Enum | BaseException)):
        return None
    try:
        declared = inspect.signature(function).parameters.values()
    except ValueError:  # a built-in function may not tell
        return None
    parameters = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else _Text(each.default))
        for each in declared
        if each.name != "self"
    ]
    return str(inspect.Signature(parameters))


class _Text:
    """A default as Python that is the same in every process. "..." stands for one that cannot be written so."""

    def __init__(self, default):
        self.text = f"{type(default).__name__}.{default.name}" if isinstance(default, enum.Enum) else "..."
        with suppress(SyntaxError, ValueError):
            self.text = repr(ast.literal_eval(repr(default)))

    def __repr__(self):
        return self.text


def broken_calls(old, new):
    """Why a call that fits the signature `old` may fail with `new`, or mean something else there."""
    if old is None:
        return []
    if new is None:
        return ["it can no longer be called"]
    old, new = _Parameters(old), _Parameters(new)
    breaks = [f"it no longer takes {stars}" for stars in old.stars - new.stars]
    breaks += [f"{name} is no longer a keyword" for name in old.keywords if name not in new.keywords]

    # An argument that was only ever given by position may have another name now.
    now = {name: name for name in old.keywords}
    for place, name in enumerate(old.positional):
        if place >= len(new.positional) or now.setdefault(name, new.positional[place]) != new.positional[place]:
            breaks.append(f"{name} is no longer argument {place + 1}")
    if "*args" in old.stars and len(new.positional) > len(old.positional):
        breaks.append(f"{new.positional[-1]} takes what went to *args")

    for name, default in old.defaults.items():
        if default != "..." and new.defaults.get(now.get(name), default) != default:
            breaks.append(f"the default of {name} was {default}")
    always_given = {now.get(name) for name in old.required}
    return breaks + [f"{name} must now be given" for name in new.required if name not in always_given]


class _Parameters:
    def __init__(self, signature):
        parsed = ast.parse(f"def function{signature}: ...").body[0].args
        self.positional = [each.arg for each in parsed.posonlyargs + parsed.args]
        self.keywords = [each.arg for each in parsed.args + parsed.kwonlyargs]
        self.stars = {stars for stars, each in (("*args", parsed.vararg), ("**keywords", parsed.kwarg)) if each}
        defaults = [*zip(self.positional[::-1], parsed.defaults[::-1], strict=False)]
        defaults += zip((each.arg for each in parsed.kwonlyargs), parsed.kw_defaults, strict=True)
        self.defaults = {name: ast.unparse(default) for name, default in defaults if default}
        self.required = sorted({*self.positional, *self.keywords} - self.defaults.keys())


# Commands


def parser_of(command):
    """The parser that answers `stageline COMMAND --help`."""
    with mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help, suppress(SystemExit):
        main([*command.split(), "--help"])
    return print_help.call_args.args[0]


def flags_of(parser):
    """What each flag takes. Positional arguments are named by their place: "1", "2" and so on."""
    flags = {}
    positional = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        facts = {
            "words": 1 if action.nargs is None else action.nargs,
            "required": action.required if action.option_strings else action.nargs not in ("?", "*"),
            "repeats": isinstance(action, argparse._AppendAction),
            "choices": action.choices and list(action.choices),
            "default": None if action.default is argparse.SUPPRESS else action.default,
        }
        given = {name: fact for name, fact in facts.items() if fact or name == "words"}
        flags |= dict.fromkeys(action.option_strings or [str(positional.index(action) + 1)], given)
    return flags


# For each number of words, as argparse writes it, the others that allow for at least as much.
_WIDER = {0: ["?", "*"], 1: ["?", "+", "*"], "?": ["*"], "+": ["*"]}


def broken_commands(old, new):
    """Why a command line that fits the flags `old` may fail with `new`, or mean something else there."""
    breaks = [f"{flag} has gone" for flag in old if flag not in new]
    for flag, now in new.items():
        before = old.get(flag)
        is_alias = before is None and flag.startswith("-") and any(now is new.get(other) for other in old)
        if now.get("required") and not (before or {}).get("required") and not is_alias:
            breaks.append(f"{flag} must now be given")
        if before is None:
            continue
        if now["words"] not in (before["words"], *_WIDER.get(before["words"], ())):
            breaks.append(f"{flag} takes another number of words")
        if before.get("repeats") and not now.get("repeats"):
            breaks.append(f"{flag} can no longer be repeated")
        if "choices" in now and not ("choices" in before and set(before["choices"]) <= set(now["choices"])):
            breaks.append(f"{flag} has fewer choices")
        # A parser may leave its default to the library, and then has none.
        if "default" in before and now.get("default", before["default"]) != before["default"]:
            breaks.append(f"the default of {flag} was {before['default']}")
    return breaks
