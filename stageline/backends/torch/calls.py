"""An FX graph under construction. It holds no text from the model, and no constant but sizes and attributes."""

import functools
from collections.abc import Callable
from operator import getitem
from typing import Any

import numpy as np
import torch
from torch import fx

from stageline.ir.graph import Node, Value

FAULT = "fault"  # a device's record of the first index that was out of range: which lookup's, and what it was
Argument = Value | np.ndarray | str


class Calls:
    """`g.add(x, y)` appends a call of `aten.add`. Placeholders stand for the `arguments`, which calls write to."""

    def __init__(self, device: torch.device, lookup_number: Callable[[Node], int]) -> None:
        self.graph, self.device, self.lookup_number = fx.Graph(), device, lookup_number
        self.arguments: list[Argument] = []
        self._placeholders: dict[int, fx.Node] = {}
        self._end = self.graph.output(None)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return functools.partial(self._call, getattr(torch.ops.aten, name))

    def _call(self, operator: Any, *arguments: Any, **keywords: Any) -> Any:
        with self.graph.inserting_before(self._end):
            return self.graph.call_function(operator, arguments, keywords)

    def item(self, results: fx.Node, position: int) -> Any:
        with self.graph.inserting_before(self._end):
            return self.graph.call_function(getitem, (results, position))

    def argument(self, source: Argument) -> Any:
        if id(source) not in self._placeholders:
            last = next(reversed(self._placeholders.values()), None)
            with self.graph.inserting_after(last) if last else self.graph.inserting_before(None):
                self._placeholders[id(source)] = self.graph.placeholder(f"x{len(self.arguments)}")
            self.arguments.append(source)
        return self._placeholders[id(source)]

    def cast(self, x: Any, dtype: torch.dtype) -> Any:
        return self._to_copy(x, dtype=dtype)
