"""Names that Python 3.8 and NumPy 1 had. Each is restored with its old meaning, and a note says so on its first use."""

import collections
import collections.abc
import functools
import sys
import typing
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np

from stageline.compat.launching.notes import note_once

_NUMPY: dict[str, Any] = {
    **{kind.__name__: kind for kind in (float, int, complex, object, str)},
    **dict.fromkeys(("Inf", "Infinity", "infty", "PINF"), np.inf),
    **dict.fromkeys(("NaN", "NAN"), np.nan),
    "NINF": -np.inf,
    "float_": np.float64,
    "complex_": np.complex128,
    "string_": np.bytes_,
    "unicode_": np.str_,
    "product": np.prod,
    "cumproduct": np.cumprod,
    "alltrue": np.all,
    "sometrue": np.any,
    "round_": np.round,
    "asscalar": np.ndarray.item,
}
_COLLECTIONS = {name: getattr(collections.abc, name) for name in collections.abc.__all__ if name != "ByteString"}


@functools.cache
def restore() -> None:
    _add(np, _NUMPY)
    _add(collections, _COLLECTIONS)
    _add_field_types()


def _add(module: ModuleType, names: Mapping[str, Any]) -> None:
    earlier = vars(module).get("__getattr__")

    def look_up(name: str) -> Any:
        if name in names and not _is_a_library_probing(sys._getframe(1)):
            note_once(f"{module.__name__}.{name} no longer exists, and is restored for this program.")
            return names[name]
        if earlier:
            return earlier(name)
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

    vars(module)["__getattr__"] = look_up


def _is_a_library_probing(frame: Any) -> bool:
    """An installed library may ask by `hasattr`, to tell which NumPy it has. It gets the true answer."""
    return "hasattr" in frame.f_code.co_names and "site-packages" in frame.f_code.co_filename


class _FieldTypes:
    def __get__(self, instance: Any, owner: type) -> dict[str, Any]:
        note_once("NamedTuple._field_types no longer exists, and is restored for this program.")
        return next(vars(base)["__annotations__"] for base in owner.__mro__ if "_fields" in vars(base))


def _add_field_types() -> None:
    maker: Any = typing.NamedTupleMeta  # type: ignore[attr-defined]
    make = maker.__new__

    def make_with_types(*arguments: Any, **keywords: Any) -> Any:
        made = make(*arguments, **keywords)
        made._field_types = _FieldTypes()
        return made

    maker.__new__ = make_with_types
