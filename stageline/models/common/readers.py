"""Readers of settings. Each takes a value as Python, JSON or a flag gives it, and its ValueError says what it wants."""

import math
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from stageline.ir.errors import Error
from stageline.ir.printing import parse_bytes

Reader = Callable[[Any], Any]

TRUTHS = {**dict.fromkeys(["true", "yes", "1", "1.0"], True), **dict.fromkeys(["false", "no", "0", "0.0"], False)}


def plain(value: Any) -> Any:
    """A value as it was meant: 768 for "768" or 768.0, False for "False", "gelu" for " GELU"."""
    if isinstance(value, str):
        value = value.strip().lower()
        value = {"true": True, "false": False, "null": None, "none": None}.get(value, value)
    if isinstance(value, str):
        with suppress(ValueError):
            value = float(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def flag(value: Any) -> bool:
    spelling = str(value).strip().lower()
    if spelling not in TRUTHS:
        raise ValueError("true or false")
    return TRUTHS[spelling]


def truth(name: str, value: Any) -> bool:
    """A `flag` outside the settings, whose error has to name it."""
    try:
        return flag(value)
    except ValueError as wanted:
        raise Error(f"{name} must be {wanted}, not {value!r}.") from None


def size(value: Any) -> int:
    try:
        return parse_bytes("size", value)
    except Error:
        raise ValueError("a size such as 900MB") from None


def number(value: Any) -> float:
    try:
        if not isinstance(value, bool) and 0 <= float(value) < math.inf:
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError("a number, at least 0")


def whole(least: int, bits: int = 40) -> Reader:
    def read(value: Any) -> int:
        try:
            if not isinstance(value, bool) and float(value).is_integer() and least <= float(value) <= 2**bits:
                return int(value) if isinstance(value, int) or str(value).isdigit() else int(float(value))
        except (TypeError, ValueError, OverflowError):
            pass
        large = isinstance(value := plain(value), int | float) and value > 2**bits
        raise ValueError(f"a whole number, at most 2^{bits}" if large else f"a whole number, at least {least}")

    return read


def text(value: Any) -> str:
    with suppress(TypeError, UnicodeError):
        if isinstance(name := os.fspath(value), str) and name and b"\0" not in os.fsencode(name):
            return name
    raise ValueError("a name or path")


def path(value: Any) -> str:
    """A run stores it so that it holds from any directory."""
    return text(value)


def path_or_name(value: Any) -> str:
    """A `path` if it exists, and otherwise a name on the hub."""
    return text(value)


def number_or(word: str) -> Reader:
    def read(value: Any) -> float | str:
        try:
            return word if str(value).strip().lower() == word else number(value)
        except ValueError as wanted:
            raise ValueError(f"{wanted}, or {word}") from None

    return read


def one_of(*choices: str) -> Reader:
    def read(value: Any) -> str:
        for choice in choices:
            if str(value).strip().lower() == choice.lower():
                return choice
        raise ValueError(f"one of {', '.join(choices)}")

    return read


def several(each: Reader) -> Reader:
    return lambda value: tuple(map(each, value if isinstance(value, list | tuple) else [value]))


def by_step(value: Any) -> dict[float, float]:
    """A piecewise schedule, from a dict, or from pairs written as `start:value`."""
    try:
        items = value.items() if isinstance(value, Mapping) else value.split() if isinstance(value, str) else value
        pairs = [item.split(":") if isinstance(item, str) else item for item in items]
        return {number(start): number(held) for start, held in pairs}
    except (TypeError, ValueError):
        raise ValueError("pairs such as 0:1e-3 500:1e-4") from None


count, index, paths = whole(1), whole(0), several(text)
