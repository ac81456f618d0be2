"""Options as text: a file of setters' calls, or JSON. Either can set options, and do nothing else."""

import ast
import importlib
import json
from collections.abc import Mapping
from typing import Any

import torch

from stageline.compat.poptorch import enums
from stageline.compat.poptorch.errors import ConfigFileError, UsageError
from stageline.data.text import read_lines
from stageline.ir.errors import Error
from stageline.ir.files import PathLike, as_path

_PACKAGE = "stageline.compat.poptorch"
_MODULES = ("enums", "options.hints", "options.options", "options.settings", "options.strategies")
_OF_OPTIONS = {f"{_PACKAGE}.{name}" for name in _MODULES}


def _names(options: object) -> dict[str, Any]:
    return {"options": options, "poptorch": importlib.import_module(_PACKAGE), "torch": torch}


def apply_json(options: object, text: str) -> None:
    """A list is a setter's arguments, and anything else its only one."""
    try:
        for name, given in json.loads(text).items():
            setter = _value(ast.parse(f"options.{name}", mode="eval").body, _names(options))
            setter(*map(_member, given if isinstance(given, list) else [given]))
    except (Error, SyntaxError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise ConfigFileError(f"The options {text} cannot be set: {error}") from None


def _member(given: Any) -> Any:
    """A string such as "OutputMode.All" stands for that member of an enumeration."""
    if not isinstance(given, str):
        return given
    kind, _, name = given.partition(".")
    return getattr(getattr(enums, kind, None), "__members__", {}).get(name, given)


def apply_file(options: object, path: PathLike) -> None:
    known = _names(options)
    for number, line in read_lines(as_path(path)):
        if (call := line.strip()) and not call.startswith("#"):
            try:
                _value(ast.parse(f"options.{call}", mode="eval").body, known)
            except (Error, SyntaxError, ValueError, TypeError, AttributeError, RecursionError) as error:
                cause = "it is not a setter's call." if isinstance(error, SyntaxError) else error
                raise ConfigFileError(f"{path}, line {number}: {cause}") from None


def _value(node: ast.expr, known: Mapping[str, Any]) -> Any:
    match node:
        case ast.Name(id=name) if name in known:
            return known[name]
        case ast.Attribute(value=owner, attr=name) if name == "_Popart" or not name.startswith("_"):
            found = getattr(_value(owner, known), name)
            if isinstance(found, torch.dtype) or getattr(found, "__module__", None) in _OF_OPTIONS:
                return found
        case ast.Call(func=function, args=arguments, keywords=keywords):
            named = {str(x.arg): _value(x.value, known) for x in keywords}
            function_value = int if ast.unparse(function) == "int" else _value(function, known)
            return function_value(*(_value(x, known) for x in arguments), **named)
        case ast.List(elts=items):
            return [_value(x, known) for x in items]
        case _:
            try:
                return ast.literal_eval(node)
            except ValueError:
                pass
    raise UsageError(f"{ast.unparse(node)} is not a literal, a type of PyTorch's or part of PopTorch's options.")
