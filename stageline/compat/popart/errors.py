"""PopART's exception classes. Whatever Stageline refuses reaches a program as a `popart_exception`."""

import functools
import inspect
import logging
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from stageline.ir.errors import Error, unknown

T = TypeVar("T")
_LEVELS = {"TRACE": 5, "DEBUG": 10, "INFO": 20, "WARN": 30, "ERR": 40, "ERROR": 40, "CRITICAL": 50, "OFF": 60}


class popart_exception(Error):
    pass


class popart_runtime_error(popart_exception):
    pass


class popart_internal_exception(popart_exception):
    pass


class OutOfMemoryException(popart_exception):
    def getSummaryReport(self) -> str:
        return str(self)

    def getProfilePath(self) -> str:
        return ""


class poplibs_exception(Error):
    pass


class poplar_exception(Error):
    pass


class poplar_runtime_error(poplar_exception):
    pass


class poplar_application_runtime_error(poplar_runtime_error):
    pass


class poplar_system_runtime_error(poplar_runtime_error):
    pass


class poplar_recoverable_runtime_error(poplar_system_runtime_error):
    pass


class poplar_unrecoverable_runtime_error(poplar_system_runtime_error):
    pass


class poplar_unknown_runtime_error(poplar_system_runtime_error):
    pass


def refusal(message: str, advice: object = "", kind: type[Exception] = popart_exception) -> Exception:
    """Programs match on the message, so it is PopART's. What we have to add goes in a note."""
    error = kind(message)
    if advice:
        error.add_note(str(advice))
    return error


def runtime_refusal(message: str, advice: object = "") -> Exception:
    return refusal(message, advice, popart_runtime_error)


def spaced(items: Iterable[object]) -> str:
    """A list as PopART's messages show it."""
    return f"[{' '.join(map(str, items))}]"


def also_spelt(**spellings: str) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Lets a function take each of these keywords for the parameter that it names."""

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> T:
            return function(*arguments, **{spellings.get(name, name): value for name, value in keywords.items()})

        return call

    return decorate


def translated(function: Callable[..., T]) -> Callable[..., T]:
    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> T:
        try:
            return function(*arguments, **keywords)
        except (popart_exception, poplar_exception):
            raise
        except Error as error:
            raise popart_exception(str(error)) from None

    return call


def translating(kind: type[T]) -> type[T]:
    """For each of a class's public methods."""
    for name, member in list(vars(kind).items()):
        if inspect.isfunction(member) and (name == "__init__" or not name.startswith("_")):
            setattr(kind, name, translated(member))
    return kind


class Logger:
    def __init__(self, name: str = "all") -> None:
        self._logger = logging.getLogger("popart" if name == "all" else f"popart.{name}")
        self.debug, self.info, self.warn = self._logger.debug, self._logger.info, self._logger.warning
        self.error, self.critical = self._logger.error, self._logger.critical

    @translated
    def setLevel(self, level: str) -> None:
        if str(level).upper() not in _LEVELS:
            raise unknown("logging level", level, _LEVELS)
        self._logger.setLevel(_LEVELS[level.upper()])


getLogger = Logger
