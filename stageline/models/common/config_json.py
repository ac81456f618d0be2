"""Transformers' config.json."""

from contextlib import suppress
from typing import Any

# Transformers' names for our activations. The first for each is the one that we write.
ACTIVATION_NAMES = {
    **dict.fromkeys(["gelu", "gelu_python"], "gelu"),
    **dict.fromkeys(["gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_accurate", "gelu_python_tanh"], "gelu_tanh"),
    **dict.fromkeys(["silu", "swish"], "silu"),
    **{name: name for name in ("gelu_tanh", "relu", "tanh", "linear", "quick_gelu", "leaky_relu")},
}


def activation_name(activation: str) -> str:
    return next(theirs for theirs, ours in ACTIVATION_NAMES.items() if ours == activation)


def plain(value: Any) -> Any:
    """A value as it was meant: 768 for "768" or 768.0, False for "False", "gelu" for " GELU"."""
    if isinstance(value, str):
        value = value.strip().lower()
        value = {"true": True, "false": False, "null": None, "none": None}.get(value, value)
    if isinstance(value, str):
        with suppress(ValueError):
            value = float(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value
