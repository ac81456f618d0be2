"""The plans for one request, and when to compile another.

The first is for exactly the first shapes. Once an axis has had two sizes it is opened, and a plan then serves every
size up to a capacity. A feed whose content decides a shape needs a plan for each content.
"""

import functools
import math
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stageline.compiler.feed_values import FeedValues
from stageline.compiler.plan import Plan, Request
from stageline.compiler.planning.open_sizes import Axis, Shapes, StaysClosed, compile_open, sizes_of
from stageline.compiler.planning.planner import compile_plan
from stageline.ir.errors import Error, printable
from stageline.ir.limits import machine_memory

_MOST_PLANS = 32
_MOST_SHAPES = 1024  # whose plan and sizes are remembered
_PATIENCE = 4  # compiles that an open axis would have saved, before the user is told
_SPARE_SHARE = 1 / 16  # of the machine's memory. An arena that stays below it gets much room to grow.


class Plans:
    def __init__(self, load: Callable[[Plan], None]) -> None:
        self._load = load
        self._plans: dict[Hashable, Plan] = {}  # the most recently used comes last
        self._deciding: list[str] = []
        self._found: dict[Hashable, Plan] = {}  # for each query since the last compile
        self._seen: dict[Axis, tuple[int, int]] = {}  # the least and the greatest size
        self._closed: dict[Axis, str] = {}  # the axes that cannot be opened, and why
        self._forced = 0  # compiles, by those
        self._like: Plan | None = None  # another runner's, which stands in for an earlier one of these
        self.sizes = functools.lru_cache(_MOST_SHAPES)(sizes_of)

    def expect(self, shapes: Shapes, like: Plan) -> None:
        """Counts these shapes as seen, so that even the first plan is open. It is laid out `like` that one."""
        self._seen, self._like = self._seen_with([shapes]), like

    def again(self, query: Hashable) -> Plan | None:
        """The plan that was found for the same `query`, unless one has been compiled since."""
        return None if self._deciding else self._found.get(query)

    def find(
        self, request: Request, shapes: Sequence[Shapes], feeds: Mapping[str, Any] | None, query: Hashable, exact: bool
    ) -> Plan:
        """A plan that is ready to run micro-batches of all these shapes.

        Without `feeds`, one that needs their values cannot be made.
        """
        seen = self._seen_with(shapes)
        values = FeedValues(functools.partial(_content, feeds, bool(request.optimizer)) if feeds else None)
        values.look_up(self._deciding)
        kind = (request.micro_batches, request.optimizer and request.optimizer.structure)
        key = self._key((*kind, values.key), shapes, exact)
        plan = self._plans.pop(key, None)
        if plan is None:
            plan = self._compile(replace(request, values=values), shapes, seen, exact)
            self._deciding = [*values.known, *values.varying]
            key = (*kind, values.key), tuple(plan.shapes.items())
            self._found.clear()
        if len(self._plans) >= _MOST_PLANS:
            del self._plans[next(iter(self._plans))]
        if len(self._found) >= _MOST_SHAPES:
            self._found.clear()
        self._plans[key] = self._found[query] = plan
        self._seen = seen
        return plan

    def _key(self, kind: Hashable, shapes: Sequence[Shapes], exact: bool) -> Hashable:
        """Of the plan that is for exactly these shapes, or else of the latest that serves them."""
        if len(shapes) == 1 and (exact or (kind, shapes[0]) in self._plans):
            return kind, shapes[0]
        candidates: Any = reversed(self._plans.items())
        for key, plan in candidates:
            if key[0] == kind and all(self.sizes(plan.open, key[1], each) for each in shapes):
                return key
        return None

    def _seen_with(self, shapes: Sequence[Shapes]) -> dict[Axis, tuple[int, int]]:
        seen = dict(self._seen)
        for axis, size in (((name, n), x) for each in shapes for name, shape in each for n, x in enumerate(shape)):
            least, most = seen.get(axis, (size, size))
            seen[axis] = min(least, size), max(most, size)
        return seen

    def _compile(
        self, request: Request, shapes: Sequence[Shapes], seen: Mapping[Axis, tuple[int, int]], exact: bool
    ) -> Plan:
        largest = max(shapes, key=_elements)
        request = replace(request, shapes=dict(largest))
        changing = [(name, n) for name, shape in largest for n in range(len(shape)) if len(set(seen[name, n])) > 1]
        closed, greatest = dict(self._closed), {axis: seen[axis][1] for axis in changing}
        plan = None if exact else self._opened(request, shapes, greatest, closed)
        if plan is None:
            if len(shapes) > 1:
                raise Error(f"The micro-batches differ in shape, but {_reason(changing, closed)}. Pad them alike.")
            self._load(plan := compile_plan(request))
        self._closed = closed  # only now, since feeds that were refused have shown nothing
        self._forced += any(axis in self._closed for axis in changing)
        if self._forced == _PATIENCE:
            self._forced += 1
            advice = "Pad the batches to a few sizes."
            warnings.warn(
                printable(f"Each new size compiles again: {_reason(changing, closed)}. {advice}"), stacklevel=8
            )
        return plan

    def _opened(
        self, request: Request, shapes: Sequence[Shapes], greatest: Mapping[Axis, int], closed: dict[Axis, str]
    ) -> Plan | None:
        """It takes its layout from the latest plan, so the planner never meets an open size."""
        usable = {axis: size for axis, size in greatest.items() if axis not in closed}
        if not usable or any(0 in shape for each in shapes for _, shape in each):
            return None
        latest = next(reversed(self._plans.values()), self._like)
        for planned in (latest, None) if latest and len(shapes) > 1 else (latest,):
            planned = planned or compile_plan(request)
            for capacities in _capacities(request, planned, usable, shapes):
                try:
                    plan = compile_open(request, shapes, capacities, planned.layout, self._load, closed)
                except StaysClosed:
                    return None
                if plan:
                    return plan
        return None


def _reason(changing: Sequence[Axis], closed: Mapping[Axis, str]) -> str:
    for name, number in (axis for axis in changing if axis in closed):
        return f"axis {number} of {name!r} must be fixed for {closed[name, number]}"
    return "no one plan serves them all, as one is empty or they would not fit in the memory"


def _capacities(
    request: Request, planned: Plan, greatest: Mapping[Axis, int], shapes: Sequence[Shapes]
) -> Iterator[dict[Axis, int]]:
    """The roomiest first. The system provides only those pages of an arena that are used, so room costs little."""

    def elements(sizes: Mapping[Axis, int]) -> int:
        feeds = request.shapes.items()
        return _elements([(name, tuple(sizes.get((name, n), x) for n, x in enumerate(each))) for name, each in feeds])

    doubled = {axis: 1 << (size - 1).bit_length() for axis, size in greatest.items()}
    roomy = {axis: max(4 * size, 64) for axis, size in doubled.items()}
    present = {(name, n): max(dict(each)[name][n] for each in shapes) for name, n in greatest}
    before = [(name, planned.open.capacity.shape(x) if planned.open else x) for name, x in planned.shapes.items()]
    arena = sum(device.memory.arena for device in planned.devices) * planned.replicas
    spare = arena * elements(roomy) <= _SPARE_SHARE * machine_memory() * _elements(before)
    options = [*[roomy] * (spare and not request.target.is_limited), doubled, dict(greatest), present]
    yield from (option for number, option in enumerate(options) if option not in options[:number])


def _elements(shapes: Sequence[tuple[str, tuple[int, ...]]]) -> int:
    """Of the largest feed."""
    return max((math.prod(shape) for _, shape in shapes), default=1)


def _content(feeds: Mapping[str, Any], training: bool, name: str) -> np.ndarray | None:
    """The feed's value, if all micro-batches have the same."""
    first, *others = (np.asarray(each) for each in feeds[name])
    if all(each.shape == first.shape and each.tobytes() == first.tobytes() for each in others):
        return np.array(first)
    if training:
        raise Error(f"The feed {name!r} decides a shape, so it must be the same in every micro-batch.")
    return None
