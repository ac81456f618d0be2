"""The types of options. Each takes a value as Python, JSON or a flag gives it, and pydantic checks it."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

from stageline.data.values import plain
from stageline.ir.printing import parse_bytes


class Accepts:
    """Annotates a type. `wanted` completes "It must be", `parse` comes before the checks, and `limits` are Field's."""

    def __init__(self, wanted: str, metavar: str = "X", parse: Callable[[Any], Any] = plain, **limits: Any) -> None:
        self.wanted, self.metavar, self.parse, self.limits = wanted, metavar, parse, limits

    def __get_pydantic_core_schema__(self, kind: Any, handler: Any) -> Any:
        from pydantic import BeforeValidator, Field  # a session can do without

        return handler.generate_schema(Annotated[kind, Field(**self.limits), BeforeValidator(self.parse)])


def whole(least: int, bits: int = 40) -> Accepts:
    return Accepts(f"a whole number, at least {least}", "N", strict=True, ge=least, le=2**bits)


def one_of(*choices: str) -> Accepts:
    pattern = f"^({'|'.join(map(re.escape, choices))})$"
    return Accepts(f"one of {', '.join(choices)}", "NAME", lambda value: str(value).strip().lower(), pattern=pattern)


def as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def _text(value: Any) -> Any:
    if not (spelt := os.fsencode(value)) or b"\0" in spelt or isinstance(value, bytes):
        raise ValueError
    return os.fspath(value)


def _name(metavar: str) -> Accepts:
    return Accepts("a name or path", metavar, _text)


def _sizes(value: Any) -> int | tuple[int, ...]:
    parts = value.split(",") if isinstance(value, str) else as_tuple(value)
    sizes = tuple(parse_bytes("size", part) for part in parts)
    return sizes[0] if len(sizes) == 1 else sizes


def _by_step(value: Any) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    pairs = value.split() if isinstance(value, str) else value
    return dict(pair.split(":") if isinstance(pair, str) else pair for pair in pairs)


def _assignment(text: str) -> tuple[str, str]:
    name, value = text.rsplit("=", 1)
    return name.strip(), value.strip()


def _mesh(value: Any) -> Any:
    return dict(map(_assignment, value.split(","))) if isinstance(value, str) else value


def _rules(value: Any) -> Any:
    """A rule such as heads=model is for a logical axis, and */kernel=model:1 is for a dimension of some tensors."""
    if isinstance(value, Mapping):
        return value
    rules: dict[str, Any] = {}
    for name, rule in map(_assignment, as_tuple(value)):
        axis, colon, constraint = rule.partition(":")
        earlier = rules[name] if isinstance(rules.get(name), dict) else {}
        rules[name] = earlier | {axis.strip(): plain(constraint)} if colon else axis
    return rules


PATH = _name("PATH")  # a run stores it so that it holds from any directory
PATH_OR_NAME = _name("PATH")  # likewise if it exists, and otherwise it is a name on the hub

Flag = Annotated[bool, Accepts("true or false", "BOOL")]
Count = Annotated[int, whole(1)]
Index = Annotated[int, whole(0)]
Period = Annotated[int, whole(-1)]
Counts = Annotated[tuple[Count, ...], Accepts("a whole number, at least 1", "N", as_tuple)]
CountOrAuto = Annotated[Count | Literal["auto"], Accepts("a whole number, at least 1, or auto", "N")]
Number = Annotated[float, Accepts("a number, at least 0", strict=True, ge=0, allow_inf_nan=False)]
Positive = Annotated[float, Accepts("a positive number", strict=True, gt=0, allow_inf_nan=False)]
Text = Annotated[str, _name("NAME")]
Path = Annotated[str, PATH]
PathOrName = Annotated[str, PATH_OR_NAME]
Paths = Annotated[tuple[Text, ...], Accepts("a name or path", "PATH", as_tuple)]
Names = Annotated[tuple[Text, ...], Accepts("a name", "NAME", as_tuple)]
Globs = Annotated[tuple[Text, ...], Accepts("a name or glob", "GLOB", as_tuple)]
Sizes = Annotated[int | tuple[int, ...], Accepts("a size such as 900MB", "SIZE", _sizes)]
ByStep = Annotated[dict[Number, Number], Accepts("pairs such as 0:1e-3 500:1e-4", "AT:X", _by_step)]
Mesh = Annotated[dict[str, Count], Accepts("axes and their sizes, such as data=2,model=4", "AXIS=N,...", _mesh)]
Rules = Annotated[dict[str, Any], Accepts("a name, '=' and a value, such as heads=model", "RULE", _rules)]
