"""The levels of PopTorch's and PopART's logs. Neither log exists here, so a level is only checked."""

from typing import Any

from stageline.compat.poptorch.errors import UsageError

_LEVELS = ("TRACE", "TRACE_ALL", "DEBUG_IR", "DEBUG", "INFO", "WARN", "ERR", "OFF")


def setLogLevel(level: Any) -> None:
    if not isinstance(level, int) and level not in _LEVELS:
        raise UsageError(f"Unknown log level: {level}. It must be a number or one of {', '.join(_LEVELS)}.")


setPopartLogLevel = setLogLevel
