"""The positions that ONNX's Slice takes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from stageline.ir.graph import Shape, Value


class Stretch(NamedTuple):
    """As a `range`, but its start and count may be sizes that are open."""

    start: Any
    count: Any
    step: int = 1

    def positions(self) -> range:
        return range(self.start, self.start + self.count * self.step, self.step)


def slice_ranges(shape: Shape, bounds: Sequence[Value | None]) -> dict[int, Stretch]:
    """Along each axis that a Slice names, given its other inputs as constants."""
    numbers = [None if bound is None or bound.const is None else bound.const.tolist() for bound in bounds]
    starts, ends, axes, steps = [*numbers, None, None][:4]
    assert starts is not None and ends is not None
    ranges = {}
    for axis, start, end, step in zip(
        axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True
    ):
        size = shape[axis]
        start, end = (bound + size if bound < 0 else bound for bound in (start, end))
        last = size if step > 0 else size - 1
        start, end = min(max(start, 0), last), min(max(end, 0 if step > 0 else -1), last)
        count = max((end - start + step - (1 if step > 0 else -1)) // step, 0)
        ranges[axis % len(shape)] = Stretch(start, count, step)
    return ranges
