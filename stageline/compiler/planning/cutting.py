"""The dynamic programmes over cut points.

They take an array for each stage, whose entry [j, w] is about that stage if it has the w + 1 links before link j. An
entry is infinite if the stage cannot have them.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np

_MOST_BOUNDS = 40
_MOST_ENTRIES = 3_000_000  # that all of one search's programmes go through

Borders = tuple[int, ...]


@functools.lru_cache(8)
def starts(links: int, width: int) -> np.ndarray:
    """The first link of each entry. It is negative where there are too few links."""
    return np.arange(links + 1)[:, None] - np.arange(1, width + 1)


def cheapest(costs: Sequence[np.ndarray], join: Callable[..., np.ndarray]) -> Borders | None:
    """The borders for which the stages' costs, joined by `np.add` or by `np.maximum`, are least."""
    links, width = costs[0].shape[0] - 1, costs[0].shape[1]
    first, ends = np.maximum(starts(links, width), 0), np.arange(links + 1)
    best, choices = np.where(ends == 0, 0, np.inf), []
    for cost in costs:
        totals = join(best[first], cost)
        choices.append(totals.argmin(1))
        best = totals[ends, choices[-1]]
    if best[-1] == np.inf:
        return None
    borders = [links]
    for choice in reversed(choices):
        borders.append(borders[-1] - 1 - int(choice[borders[-1]]))
    return tuple(reversed(borders))


def picked(costs: Sequence[np.ndarray], borders: Borders) -> np.ndarray:
    return np.array([cost[j, j - i - 1] for cost, i, j in zip(costs, borders, borders[1:], strict=False)])


def fastest(loads: Sequence[np.ndarray], fills: Sequence[np.ndarray]) -> Borders | None:
    """The borders for which the greatest load plus the sum of the fills is least.

    The sum is minimised under one bound on the load after another, from the highest that could still pay.
    """

    def under(bound: float) -> Borders | None:
        return cheapest(
            [np.where(load <= bound, fill, np.inf) for load, fill in zip(loads, fills, strict=True)], np.add
        )

    def total(borders: Borders) -> float:
        return picked(loads, borders).max() + picked(fills, borders).sum()

    if (even := cheapest(loads, np.maximum)) is None:
        return None
    lowest = picked(loads, even).max()
    best = under(lowest) or even
    bound = np.finfo(float).max
    for _ in range(min(_MOST_BOUNDS, _MOST_ENTRIES // (len(loads) * loads[0].size))):
        if bound <= lowest or (found := under(bound)) is None:
            break
        best = min(best, found, key=total)
        bound = min(np.nextafter(picked(loads, found).max(), 0), total(best) - picked(fills, found).sum())
    return best
