"""Turning the prelude's word on which rows are live into the feeds and the sizes of a plan that skips the others."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stageline.compiler.plan import Plan
from stageline.ir.sizes import Sizes, serves
from stageline.runtime.worker import Streams


def with_live_rows(plan: Plan, streams: Streams, found: Mapping[str, Any], own: Sequence[int]) -> Streams:
    """`found` has the prelude's outputs for the micro-batches that this rank runs, which are its `own`."""
    assert plan.open
    count = len(streams.batches)
    feeds: dict[str, list[Any]] = {packing.feed: [None] * count for packing in plan.packings}
    sizes = list(streams.sizes)
    for micro in own:
        counts = {}
        for packing in plan.packings:
            live = found[packing.live][micro]
            (places,) = (live[found[packing.among][micro]] if packing.among else live).nonzero()
            if packing.filled:
                room = min(_rounded_up(len(places)), plan.open.capacity.axes[packing.axis])
                places = np.pad(places, (0, room - len(places)), "edge")
            feeds[packing.feed][micro], counts[packing.axis] = places[None], len(places)
        sizes[micro] = _extended(sizes[micro], tuple(counts.items()))
    return replace(streams, feeds={**streams.feeds, **feeds}, sizes=sizes)


def _rounded_up(count: int) -> int:
    """There are eight capacities to each doubling, so at most a ninth of many rows is filling."""
    step = max(1 << count.bit_length() >> 4, 16)
    return -(-count // step) * step


@functools.lru_cache(1024)
def _extended(given: Sizes, counts: tuple[tuple[int, int], ...]) -> Sizes:
    """Sizes that recur are one object, whose formulas have been worked out already."""
    sizes = Sizes(given.owner, given.axes | dict(counts))
    assert serves(sizes, ()), "the plan does not serve so many live rows"
    return sizes
