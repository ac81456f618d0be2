"""The two passes of an update whose loss mixes examples. `compiler/batching/whole.py` has the method."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from stageline.compiler.batching.whole import ROWS, SHARES, Cut, cached_name
from stageline.compiler.plan import Plan, Request
from stageline.runtime.feeds import micro_batch, stacked
from stageline.runtime.outputs import Mode
from stageline.runtime.worker import Stopwatch


class WholeBatch:
    """`runner` makes a runner for a request and its modes."""

    def __init__(
        self, runner: Callable[..., Any], request: Request, modes: Mapping[str, Mode] | None, cut: Cut
    ) -> None:
        self._modes, self._tensors = modes, cut.tensors
        rehearsal = replace(request, outputs=cut.tensors, gradients=[], loss=None, totals=False, rehearses=True)
        self._first = runner(rehearsal, None)
        every = None if modes is None else dict.fromkeys(modes, 1)
        self._second = runner(replace(request, source=cut.source, reduction="mean"), every)

    def run(
        self, feeds: Mapping[str, Any], steps: int, accumulation: int, stopwatch: Stopwatch | None
    ) -> tuple[Plan, dict[str, Any]] | None:
        """As `Runner.run`. None, with no update made, if the micro-batches' rows differ in shape."""
        rows: dict[str, list[np.ndarray]] = {}
        for first in range(0, steps * accumulation, accumulation):
            own = {name: feed[first : first + accumulation] for name, feed in feeds.items()}
            if (cached := self._cached(own, accumulation)) is None:
                return None
            given = {name: x for name, x in (own | cached).items() if name in self._second.feeds}
            plan, outputs = self._second.run(given, 1, accumulation, stopwatch)
            for name, each in outputs.items():
                rows.setdefault(name, []).extend(micro_batch(each, micro) for micro in range(accumulation))
        return plan, {name: _in_mode(each, self._modes[name] if self._modes else 1) for name, each in rows.items()}

    def _cached(self, feeds: Mapping[str, Any], count: int) -> dict[str, np.ndarray] | None:
        """The second pass's further feeds."""
        _, found = self._first.run({name: feeds[name] for name in self._first.feeds}, 1, count)
        if any(len({each.shape[1:] for each in found[name]}) > 1 for name in self._tensors):
            return None
        sizes = [len(each) for each in found[self._tensors[0]]]
        is_own = np.repeat(np.arange(count), sizes) == np.arange(count)[:, None]
        whole = {cached_name(name): np.concatenate(found[name]) for name in self._tensors}
        return {
            **{name: np.broadcast_to(array, (count, *array.shape)) for name, array in whole.items()},
            ROWS: np.concatenate([np.arange(size) for size in sizes]) * is_own,
            SHARES: is_own * np.float32(count),  # the update takes the mean of the micro-batches' gradients
        }


def _in_mode(rows: list[np.ndarray], mode: Mode) -> Any:
    if isinstance(mode, str):
        return rows[-1] if mode == "final" else np.asarray(np.sum(rows, 0))
    return stacked(rows[mode - 1 :: mode])
