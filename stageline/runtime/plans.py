"""The plans for one request: one for each shape of the feeds, and for each value of those feeds that decide a shape."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace

import numpy as np

from stageline.compiler.plan import Plan, Request
from stageline.compiler.planning.planner import compile_plan
from stageline.compiler.reading.importer import NeedsValues
from stageline.ir.errors import Error

_MOST_PLANS = 32


class Plans:
    def __init__(self, load: Callable[[Plan], None]) -> None:
        self._load = load
        self._plans: dict[Hashable, Plan] = {}  # the most recently used comes last
        self._deciding: list[str] = []
        self._last: tuple[Hashable, Plan | None] = None, None

    def again(self, wish: Hashable) -> Plan | None:
        """The last plan, if it was found for the same `wish`."""
        return self._last[1] if self._last[0] == wish and not self._deciding else None

    def find(self, request: Request, feeds: Mapping[str, np.ndarray] | None, wish: Hashable) -> Plan:
        """A plan that is ready to run. Without `feeds`, one that needs their values cannot be made."""
        while True:
            deciding = {name: feeds[name] for name in self._deciding} if feeds else {}
            varying = tuple(name for name, array in deciding.items() if _varies(array))
            if varying and request.optimizer:
                raise Error(f"The feed {varying[0]!r} decides a shape, so it must be the same in every micro-batch.")
            values = {name: array[0, ...].copy() for name, array in deciding.items() if name not in varying}
            contents = tuple((name, array.tobytes()) for name, array in values.items())
            structure = request.optimizer and request.optimizer.structure
            key = (tuple(request.shapes.values()), request.micro_batches, contents, structure)
            try:
                plan = self._plans.pop(key, None) or self._compile(replace(request, values=values, varying=varying))
            except NeedsValues as need:
                if not feeds:
                    raise
                self._deciding += need.feeds
            else:
                self._plans[key], self._last = plan, (wish, plan)
                return plan

    def _compile(self, request: Request) -> Plan:
        plan = compile_plan(request)
        self._load(plan)
        if len(self._plans) >= _MOST_PLANS:
            del self._plans[next(iter(self._plans))]
        return plan


def _varies(array: np.ndarray) -> bool:
    return any(each.tobytes() != array[:1].tobytes() for each in np.split(array, len(array))[1:])
