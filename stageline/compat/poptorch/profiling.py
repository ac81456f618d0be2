"""`poptorch.profiling`. There is no Graphcore profiler to report to, so nothing is recorded."""

import contextlib
from typing import TypeVar

__all__ = ["Channel"]

_Object = TypeVar("_Object")


class Channel:
    def __init__(self, name: str) -> None:
        self.name = name

    def instrument(self, obj: _Object, *methods: str) -> _Object:
        return obj

    def tracepoint(self, name: str) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()
