"""What the groups of options have in common: setters that chain, and the tables of hints and refusals."""

import copy
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from stageline.compat.poptorch.errors import UnknownOptionError, UnsupportedError
from stageline.ir.errors import unknown


class Settings:
    """A hint steers only the hardware. It is kept under the attribute that PopTorch reads it back by."""

    _HINTS: ClassVar[Mapping[str, tuple[str, Any]]] = {}  # by setter: the attribute and its default
    _REFUSED: ClassVar[Mapping[str, str]] = {}  # by setter: the reason

    def __init__(self, **own: Any) -> None:
        self.__dict__.update(copy.deepcopy(dict(self._HINTS.values())), **own)

    def __getattr__(self, name: str) -> Any:
        if name not in self._HINTS and name not in self._REFUSED:
            raise self._unknown(name)

        def setter(*args: Any, **kwargs: Any) -> "Settings":
            if name in self._REFUSED:
                raise UnsupportedError(f"The option {name} is not supported: {self._REFUSED[name]}.")
            return self._set(**{self._HINTS[name][0]: next(iter((*args, *kwargs.values())), True)})

        return setter

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.__dict__:
            raise self._unknown(name)
        self.__dict__[name] = value

    def _unknown(self, name: str) -> UnknownOptionError:
        known = [x for x in (*dir(self), *self._HINTS, *self._REFUSED) if not x.startswith("_")]
        return UnknownOptionError(str(unknown("option", name, known)))

    def _set(self, **values: Any) -> Self:
        for name, value in values.items():
            setattr(self, name, value)
        return self

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self.__dict__.items())})"
