"""A session's plans: one for each shape of the feeds, and for each value of those feeds that decide a shape."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace

import numpy as np

from stageline.compiler.importer import NeedsValues
from stageline.compiler.optimizers import Optimizer, matching
from stageline.compiler.passes import compile_plan
from stageline.compiler.plan import Plan, Request
from stageline.ir.errors import Error, listed
from stageline.ir.graph import Shape
from stageline.runtime.feeds import check_shapes

_MOST_PLANS = 32


class Plans:
    def __init__(self, request: Request, load: Callable[[Plan], None]) -> None:
        self.request, self._load = request, load  # what every plan's request shares
        self._plans: dict[Hashable, Plan] = {}  # the most recently used comes last
        self._deciding: list[str] = []
        self.compiles = 0

    @property
    def latest(self) -> Plan | None:
        return next(reversed(self._plans.values()), None)

    def find(
        self, shapes: Mapping[str, Shape], optimizer: Optimizer | None, feeds: Mapping[str, np.ndarray] | None = None
    ) -> Plan:
        """A plan that is ready to run. Without `feeds`, one that needs their values cannot be made."""
        while True:
            values = {name: _common_value(name, feeds[name]) for name in self._deciding} if feeds else {}
            structure = optimizer and (optimizer.slots, tuple(optimizer.groups))
            key = (tuple(shapes.values()), tuple(array.tobytes() for array in values.values()), structure)
            try:
                plan = self._plans.pop(key, None) or self._compile(replace(self.ask(shapes, optimizer), values=values))
            except NeedsValues as need:
                if not feeds:
                    raise
                self._deciding += need.feeds
            else:
                self._plans[key] = plan
                return plan

    def ask(self, shapes: Mapping[str, Shape], optimizer: Optimizer | None) -> Request:
        source = self.request.source
        check_shapes(shapes, source.feeds)
        for glob in optimizer.groups if optimizer else ():
            if not matching(list(source.weights), glob):
                raise Error(f"The optimizer's group {glob!r} matches none of the weights: {listed(source.weights)}.")
        return replace(self.request, shapes=shapes, optimizer=optimizer, cuts=self.latest.cuts if self.latest else None)

    def _compile(self, request: Request) -> Plan:
        plan = compile_plan(request)
        self._load(plan)
        self.compiles += 1
        if len(self._plans) >= _MOST_PLANS:
            del self._plans[next(iter(self._plans))]
        return plan


def _common_value(name: str, array: np.ndarray) -> np.ndarray:
    if any(each.tobytes() != array[:1].tobytes() for each in np.split(array, len(array))[1:]):
        raise Error(f"The feed {name!r} decides a shape, so it must be the same in every micro-batch of a run.")
    return array[0, ...].copy()
