"""How the shards of a mesh hold a tensor: along each axis it is split, broadcast, or a partial sum."""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any, Final, Literal

import numpy as np

from stageline.ir.sizes import fix, is_open

BROADCAST: Final = "broadcast"
PARTIAL: Final = "partial"


@dataclass(frozen=True)
class Split:
    """Each shard has room for `chunk` of the `size` positions along `dim`. What the last ones lack is padding."""

    dim: int
    size: int
    chunk: int

    def __post_init__(self) -> None:
        if is_open([self.size]):
            fix([self.size])

    @staticmethod
    def even(shape: tuple[int, ...], dim: int, shards: int) -> "Split":
        return Split(dim, shape[dim], -(-shape[dim] // shards))

    def __repr__(self) -> str:
        return f"split{self.dim}({self.size} by {self.chunk})"


Unsplit = Literal["broadcast", "partial"]
Sharing = Split | Unsplit
Constraint = int | Unsplit  # a sharing as a user gives it: a split is its dimension
Region = tuple[range, ...]
Index = tuple[Any, ...]


def local_shape(shape: tuple[int, ...], sharing: Sharing) -> tuple[int, ...]:
    return (*shape[: sharing.dim], sharing.chunk, *shape[sharing.dim + 1 :]) if isinstance(sharing, Split) else shape


@dataclass(frozen=True)
class Parts:
    """A tensor on a mesh. Shards are numbered with the last axis fastest, and a later axis splits an earlier's part."""

    whole: tuple[int, ...]
    mesh: tuple[int, ...] = ()
    sharings: tuple[Sharing, ...] = ()

    def __post_init__(self) -> None:
        if is_open(self.whole):
            fix(self.whole)

    def then(self, shards: int, sharing: Sharing) -> "Parts":
        return Parts(self.whole, (*self.mesh, shards), (*self.sharings, sharing))

    @property
    def shards(self) -> int:
        return math.prod(self.mesh)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of each shard's array."""
        return functools.reduce(local_shape, self.sharings, self.whole)

    def region(self, shard: int) -> Region:
        """The positions that a shard has, at the start of its array."""
        region = list(map(range, self.whole))
        for index, x in zip(coordinates(self.mesh, shard), self.sharings, strict=True):
            if isinstance(x, Split):
                region[x.dim] = region[x.dim][index * x.chunk : (index + 1) * x.chunk]
        return tuple(region)


def coordinates(mesh: tuple[int, ...], shard: int) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(shard, mesh))) if mesh else ()


@dataclass(frozen=True)
class Piece:
    """What one shard has and another needs, and where it is in the array of each."""

    source: int
    target: int
    taken: Index
    placed: Index


@functools.lru_cache(4096)
def pieces(source: Parts, target: Parts) -> list[Piece]:
    """All that must travel. Shards that have the same region take turns to supply it."""
    holders: dict[Region, list[int]] = {}
    for shard in range(source.shards):
        holders.setdefault(source.region(shard), []).append(shard)
    found = []
    for shard, (had, shards) in itertools.product(range(target.shards), holders.items()):
        needed = target.region(shard)
        common = tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(had, needed, strict=True))
        if all(common):
            found.append(Piece(shards[shard % len(shards)], shard, _within(common, had), _within(common, needed)))
    return found


def _within(inner: Region, outer: Region) -> Index:
    return *(slice(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True)), ...


@dataclass(frozen=True)
class Panels:
    """A weight that is stored in the order of a view of it, as a matrix whose columns are the view's last axis.

    With a `width`, that is cut into strips of so many columns, which follow one another.
    """

    width: int | None
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def packed(self, weight: np.ndarray) -> np.ndarray:
        """The same elements in the same shape, but in that order."""
        strips = self._viewed(np.ascontiguousarray(weight)).reshape(self._sizes)
        return strips.swapaxes(0, 1).reshape(weight.shape)

    def unpacked(self, stored: np.ndarray) -> np.ndarray:
        (rows, count, width), weight = self._sizes, np.empty(stored.shape, stored.dtype)
        self._viewed(weight)[...] = stored.reshape(count, rows, width).swapaxes(0, 1).reshape(self.shape)
        return weight

    @property
    def _sizes(self) -> tuple[int, int, int]:
        width = self.width or self.shape[-1]
        return math.prod(self.shape[:-1]), self.shape[-1] // width, width

    def _viewed(self, weight: np.ndarray) -> np.ndarray:
        return np.lib.stride_tricks.as_strided(weight, self.shape, [step * weight.itemsize for step in self.strides])
