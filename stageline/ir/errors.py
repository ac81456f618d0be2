"""The one exception that users see, and the helpers that word it."""

import difflib
import numbers
from collections.abc import Iterable
from importlib.util import find_spec


class Error(Exception):
    """A problem that the caller can mend: a bad model, feed, option or file."""

    def __str__(self) -> str:
        return printable(super().__str__())


class MissingExtra(Error, ImportError):
    """Also an ImportError, for programs that can do without a module."""


def missing_extra(purpose: str, needs: str, extra: str) -> Error:
    return MissingExtra(f"{purpose} needs {needs}: pip install 'stageline[{extra}]'.")


def require(purpose: str, extra: str, *modules: str) -> None:
    """Checks for modules that one of the extras installs, without waiting for them to load."""
    if missing := [name for name in modules if not find_spec(name)]:
        raise missing_extra(purpose, " and ".join(missing), extra)


# What a rule raises when it meets a node that makes no sense. Its caller says which node that was.
MISFITS = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    MemoryError,
    RecursionError,
    TypeError,
    ValueError,
)


def misfit(node: object, error: Exception) -> Error:
    if isinstance(error, MemoryError):
        return Error(f"There is not enough free memory to compile {node}.")
    return Error(f"{node} has inputs or attributes that do not fit it: {str(error) or type(error).__name__}")


def listed(names: Iterable[object], most: int = 8) -> str:
    """The first few names, quoted, and how many were left out."""
    names = list(names)
    shown = ", ".join(repr(name) for name in names[:most])
    return shown + (f" and {len(names) - most} more" if len(names) > most else "")


def unknown(kind: str, name: object, known: Iterable[str]) -> Error:
    """The error for a name that is not among `known`, with the nearest one or else the choices."""
    known = list(known)
    nearest = difflib.get_close_matches(str(name), known, n=1)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"The choices are {listed(known) or 'none'}."
    return Error(f"There is no {kind} named {name!r}. {hint}")


def whole_number(name: str, value: object, least: int = 1, most: int = 2**64 - 1) -> int:
    """`value` as an int, if it is a whole number from `least` to `most`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise Error(f"{name} must be a whole number, at least {least}, not {value!r}.")
    if int(value) > most:
        raise Error(f"{name} may be at most {most:,}, not {int(value):,}.")
    return int(value)


def as_names(argument: str, given: object) -> list[str]:
    """One name or several, as a list."""
    names = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if not all(isinstance(name, str) for name in names):
        raise Error(f"{argument} must be a name or a list of names, not {given!r}.")
    return list(map(str, names))


def printable(text: str) -> str:
    """Names come from users' files, and must not reach the terminal as control codes."""
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)
