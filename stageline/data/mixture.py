"""The least-squares problem behind NNLSHP: how often to repeat each way of filling a pack exactly.

There are 22,102 such recipes for 512 tokens at depth 3, and about a million at depth 4, but a solution uses at most
one per length. So rather than list them all, each round solves for a few, then adds those that would help most.
"""

import numpy as np
import scipy

Recipe = tuple[int, ...]  # lengths that sum to the capacity

_SHORT, _SHORT_WEIGHT = 8, 0.09  # a shortage of the shortest sequences costs only a little padding
_DEEPEST = 8  # deeper recipes gain almost nothing
_ROUNDS, _LEAST_GAIN = 50, 1e-3


def best_mixture(histogram: dict[int, int], capacity: int, depth: int) -> list[tuple[Recipe, int]]:
    """Recipes of at most `depth` lengths and how often to repeat each, to come closest to the histogram."""
    weights = np.where(np.arange(capacity + 1) <= _SHORT, _SHORT_WEIGHT, 1.0)
    wanted = np.zeros(capacity + 1)
    wanted[list(histogram)] = list(histogram.values())
    wanted *= weights

    mixture: dict[Recipe, float] = {}
    shortfall, misfit = wanted, np.inf
    for _ in range(_ROUNDS):
        recipes = sorted({*mixture, *_richest_recipes(weights * shortfall, min(depth, _DEEPEST))})
        matrix = np.stack([weights * np.bincount(recipe, minlength=capacity + 1) for recipe in recipes], axis=1)
        before = misfit
        repeats, misfit = scipy.optimize.nnls(matrix, wanted, maxiter=30 * len(recipes))
        mixture = {recipe: count for recipe, count in zip(recipes, repeats, strict=True) if count > 0}
        shortfall = wanted - matrix @ repeats
        if misfit < 1 or misfit > (1 - _LEAST_GAIN) * before:
            break
    return [(recipe, round(count)) for recipe, count in mixture.items()]


def _richest_recipes(worth: np.ndarray, depth: int) -> set[Recipe]:
    """For each length, the recipe with it that has the greatest sum of `worth[length]`. Length 0 is no sequence."""
    capacity = len(worth) - 1
    sizes = np.arange(capacity + 1)
    rest = sizes[:, None] - sizes  # [room, length]
    best = np.where(sizes == 0, 0.0, -np.inf)  # the worth of filling each room exactly, with the places so far
    choices = []
    for _ in range(depth - 1):
        options = np.where(rest >= 0, best[rest] + worth, -np.inf)
        choices.append(options.argmax(axis=1))
        best = options.max(axis=1)

    columns = [sizes[1:][np.isfinite(best[capacity - sizes[1:]])]]
    for choice in reversed(choices):
        columns.append(choice[capacity - sum(columns)])
    return {tuple(sorted(filter(None, lengths))) for lengths in np.stack(columns, axis=1).tolist()}
