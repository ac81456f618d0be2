"""Packing sequences into rows of a fixed capacity, by the histogram methods of Krell et al. (arXiv 2107.02027).

Sequences of one length are interchangeable, so each method plans on the histogram of lengths alone. Its cost depends
on the capacity, and hardly on the number of sequences.
"""

import bisect
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from stageline.ir.errors import Error, unknown, whole_number

Histogram = dict[int, int]  # how many sequences have each length

IGNORED = -100  # the label of a place in a row that is not scored

_LARGEST_FOR_NNLS = 1024  # its time grows with the cube of the capacity


class _Placement(NamedTuple):
    """Each of these packs takes `copies` sequences of this length."""

    length: int
    packs: range
    copies: int = 1


def pack(lengths: ArrayLike, capacity: int, max_per_pack: int | None = None, algorithm: str = "auto") -> np.ndarray:
    """Each sequence's pack number, dense from 0.

    No pack holds more than `capacity` tokens or `max_per_pack` sequences. The number of packs does not depend on the
    order of `lengths`. `algorithm` is "spfhp" (shortest pack first), "lpfhp" (longest pack first), "nnlshp"
    (non-negative least squares) or "auto": LPFHP, and NNLSHP too where it is quick and has something to gain.
    """
    if not isinstance(algorithm, str) or algorithm not in _ALGORITHMS:
        raise unknown("packing algorithm", algorithm, _ALGORITHMS)
    capacity = whole_number("capacity", capacity)
    depth = capacity if max_per_pack is None else whole_number("max_per_pack", max_per_pack)
    lengths = _checked(lengths, capacity)
    if not len(lengths):
        return np.zeros(0, np.int64)

    distinct, counts = np.unique(lengths, return_counts=True)
    plan = _ALGORITHMS[algorithm](dict(zip(distinct.tolist(), counts.tolist(), strict=True)), capacity, depth)
    slots = [np.arange(packs.start, packs.stop).repeat(n) for _, packs, n in sorted(plan, key=lambda p: p.length)]
    numbers = np.empty(len(lengths), np.int64)
    numbers[np.argsort(lengths, kind="stable")] = np.concatenate(slots)
    return numbers


def _checked(lengths: ArrayLike, capacity: int) -> np.ndarray:
    """The lengths in the narrowest type that holds them, which NumPy sorts in linear time."""
    try:
        array = np.asarray(lengths)
    except ValueError as error:
        raise Error("lengths must be a flat list of whole numbers, not a nested one.") from error
    if array.ndim != 1 or array.dtype.kind not in "iuf":
        raise Error(f"lengths must be a flat list of whole numbers, not {array.dtype} of shape {list(array.shape)}.")
    fits = (array >= 1) & (array <= capacity)
    if array.dtype.kind == "f":
        fits &= array == np.floor(array)
    if not fits.all():
        first = int(fits.argmin())
        raise Error(
            f"Sequence {first} has length {array[first]}, but a length must be a whole number "
            f"from 1 to the capacity, {capacity}."
        )
    return array.astype(np.min_scalar_type(int(array.max(initial=1))))


def _pack_count(plan: list[_Placement]) -> int:
    return max((placement.packs.stop for placement in plan), default=0)


class _OpenPacks:
    """The packs that can take more, in groups with the same room and the same number of free places."""

    def __init__(self) -> None:
        self.rooms: list[int] = []  # ascending
        self._groups: dict[int, list[tuple[range, int]]] = {}

    def add(self, packs: range, room: int, places: int) -> None:
        if packs and room and places:
            if room not in self._groups:
                bisect.insort(self.rooms, room)
            self._groups.setdefault(room, []).append((packs, places))

    def pop(self, index: int) -> tuple[range, int, int]:
        """Removes the newest group whose room is `rooms[index]`."""
        room = self.rooms[index]
        packs, places = self._groups[room].pop()
        if not self._groups[room]:
            del self._groups[room], self.rooms[index]
        return packs, room, places


def _spfhp(histogram: Histogram, capacity: int, depth: int) -> list[_Placement]:
    """From long to short, one sequence goes to each of the packs with the most room."""
    plan, open_packs, opened = [], _OpenPacks(), 0
    for length, count in sorted(histogram.items(), reverse=True):
        while count:
            if open_packs.rooms and open_packs.rooms[-1] >= length:
                packs, room, places = open_packs.pop(-1)
            else:
                packs, room, places = range(opened, opened + count), capacity, depth
                opened = packs.stop
            taken = packs[:count]
            plan.append(_Placement(length, taken))
            open_packs.add(packs[len(taken) :], room, places)
            open_packs.add(taken, room - length, places - 1)
            count -= len(taken)
    return plan


def _lpfhp(histogram: Histogram, capacity: int, depth: int, opened: int = 0) -> list[_Placement]:
    """From long to short, as many sequences as fit go to each of the packs that they fit most tightly."""
    plan, open_packs = [], _OpenPacks()
    for length, count in sorted(histogram.items(), reverse=True):
        while count:
            tightest = bisect.bisect_left(open_packs.rooms, length)
            if tightest < len(open_packs.rooms):
                packs, room, places = open_packs.pop(tightest)
            else:
                needed = max(1, count // min(capacity // length, depth))
                packs, room, places = range(opened, opened + needed), capacity, depth
                opened = packs.stop
            copies = min(room // length, places, count)
            taken = packs[: count // copies]
            plan.append(_Placement(length, taken, copies))
            open_packs.add(packs[len(taken) :], room, places)
            open_packs.add(taken, room - copies * length, places - copies)
            count -= copies * len(taken)
    return plan


def _nnlshp(histogram: Histogram, capacity: int, depth: int) -> list[_Placement]:
    """Repeats full packs in the mixture that best matches the histogram. LPFHP packs what the mixture leaves over."""
    if capacity > _LARGEST_FOR_NNLS:
        raise Error(f"NNLSHP is too slow for a capacity above {_LARGEST_FOR_NNLS}. Use 'lpfhp' for {capacity}.")
    from stageline.data.mixture import best_mixture  # SciPy's optimizers take half a second to import

    plan, left, opened = [], dict(histogram), 0
    for recipe, repeats in best_mixture(histogram, capacity, depth):
        filled = 0
        for length in recipe:
            # The mixture may ask for more sequences of a length than there are: those places stay padding.
            if count := min(repeats, left.get(length, 0)):
                plan.append(_Placement(length, range(opened, opened + count)))
                left[length] -= count
                filled = max(filled, count)
        opened += filled
    return plan + _lpfhp(left, capacity, depth, opened)


def _auto(histogram: Histogram, capacity: int, depth: int) -> list[_Placement]:
    plan = _lpfhp(histogram, capacity, depth)
    sequences, tokens = sum(histogram.values()), sum(length * count for length, count in histogram.items())
    wasteful = _pack_count(plan) > 1.01 * max(tokens / capacity, sequences / depth)
    # A mixture gains nothing on pairs, and on few sequences its rounding loses what it gains.
    if wasteful and depth > 2 and capacity <= 512 and sequences >= 20 * capacity:
        return min(plan, _nnlshp(histogram, capacity, depth), key=_pack_count)
    return plan


_ALGORITHMS: dict[str, Callable[[Histogram, int, int], list[_Placement]]] = {
    "auto": _auto,
    "spfhp": _spfhp,
    "lpfhp": _lpfhp,
    "nnlshp": _nnlshp,
}
