"""PyTorch functions that the exporter gets wrong or refuses, written with others that it gets right.

A translation has the function's own signature. It returns None where the exporter needs no help.
"""

import inspect
from typing import Any

from torch import Tensor

from stageline.compat.pytorch.translations import elementwise, layers, losses, reductions
from stageline.compat.pytorch.translations.table import TRANSLATIONS, without_gradient

__all__ = ["elementwise", "layers", "losses", "reductions", "translated", "without_gradient"]

_ALIASES = {"axis": "dim", "keepdims": "keepdim"}  # NumPy's words, which PyTorch takes too


def translated(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The call's result by its translation. None if there is none, or none that knows these arguments."""
    if not (translation := TRANSLATIONS.get(function)):
        return None
    kwargs = {_ALIASES.get(name, name): x for name, x in kwargs.items()}
    if not isinstance(out := kwargs.pop("out", None), Tensor | None):
        return None
    in_place = kwargs.pop("inplace", False) or function.__name__.endswith("_")
    try:
        bound = inspect.signature(translation).bind(*args, **kwargs)
    except TypeError:
        return None
    result = translation(*bound.args, **bound.kwargs)
    if out is not None:
        return out.copy_(result) if isinstance(result, Tensor) and result.shape == out.shape else None
    return bound.args[0].copy_(result) if in_place and result is not None else result
