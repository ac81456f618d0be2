"""Values as people type them, in flags and in config files."""

from contextlib import suppress
from typing import Any

from stageline.ir.errors import Error

TRUTHS = {**dict.fromkeys(["true", "yes", "1", "1.0"], True), **dict.fromkeys(["false", "no", "0", "0.0"], False)}
_WORDS = {"true": True, "false": False, "null": None, "none": None}


def plain(value: Any) -> Any:
    """A value as it was meant: 768 for "768" or 768.0, False for "False", "gelu" for " GELU"."""
    if hasattr(value, "item"):  # a number of NumPy's or PyTorch's
        value = value.item()
    if isinstance(value, str):
        value = value.strip().lower()
        value = _WORDS.get(value, value)
    if isinstance(value, str):
        with suppress(ValueError):
            value = int(value) if value.isdecimal() else float(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def truth(name: str, value: Any) -> bool:
    spelling = str(value).strip().lower()
    if spelling not in TRUTHS:
        raise Error(f"{name} must be true or false, not {value!r}.")
    return TRUTHS[spelling]
