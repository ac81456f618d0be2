"""What programs ask about the hardware and the log."""

from typing import Any

from stageline.compat.poptorch.errors import UsageError

_LEVELS = ("TRACE", "DEBUG_IR", "DEBUG", "INFO", "WARN", "ERR", "OFF")


def ipuHardwareIsAvailable(num_ipus: int = 1) -> bool:
    return False


def ipuHardwareVersion() -> int:
    """PopTorch's answer when there is none."""
    return 0


def setLogLevel(level: Any) -> None:
    if not isinstance(level, int) and level not in _LEVELS:
        raise UsageError(f"The log level must be a number or one of {', '.join(_LEVELS)}, not {level!r}.")
