"""What replicas or shards do together. Sums follow the members' order, so no transport or timing changes them."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from stageline.backends.base import Array
from stageline.compiler.plan import BUCKET
from stageline.ir.parts import BROADCAST, PARTIAL, Parts, Sharing, Split, pieces
from stageline.runtime.distributed.transport import Address, Link, Transport


@dataclass(frozen=True)
class Group:
    """Unless it `lends` them, what a member sends is a copy, so that it may write over its arrays at once."""

    transport: Transport
    members: Sequence[Address]
    me: int
    lends: bool = False

    @property
    def others(self) -> list[int]:
        return [(self.me + step) % len(self.members) for step in range(1, len(self.members))]

    def send(self, target: int, array: Array) -> None:
        self.transport.send(self._link(self.me, target), 0, array if self.lends else array.copy())

    def receive(self, source: int, into: Array) -> Array:
        self.transport.receive(self._link(source, self.me), 0, into)
        return into

    def _link(self, source: int, target: int) -> Link:
        return Link(self.members[source], self.members[target], self.members[source].device)


def share(group: Group, arrays: Sequence[Array], root: int | None) -> None:
    """Afterwards each member's arrays hold the sums of all, or else the root's."""
    if root is not None:
        for array in arrays:
            for target in group.others if group.me == root else ():
                group.send(target, array)
            if group.me != root:
                group.receive(root, array)
        return
    for slices in _buckets(arrays):
        bucket = slices[0] if len(slices) == 1 else np.concatenate(slices)
        _all_reduce(group, bucket, bucket)
        ends = itertools.accumulate(each.size for each in slices)
        for each, end in zip(slices if len(slices) > 1 else (), ends, strict=False):
            each[...] = bucket[end - each.size : end]


def exchange(group: Group, x: Array, y: Array, source: Sharing, target: Sharing) -> None:
    """Fills y, which is shared as `target`, from x. This is an all-reduce, reduce-scatter, all-gather or all-to-all."""
    if (source, target) == (PARTIAL, BROADCAST):
        return _all_reduce(group, x.reshape(-1), y.reshape(-1))
    whole = (*x.shape[: source.dim], source.size, *x.shape[source.dim + 1 :]) if isinstance(source, Split) else x.shape
    found = pieces(*(Parts(whole).then(len(group.members), sharing) for sharing in (source, target)))
    if target == PARTIAL or (isinstance(target, Split) and target.chunk * (group.me + 1) > target.size):
        y[...] = "" if y.dtype.hasobject else 0
    if source == PARTIAL:
        own = next((y[piece.placed] for piece in found if piece.target == group.me), None)
        return _reduce_scatter(group, {piece.target: x[piece.taken] for piece in found}, own)
    for piece in (piece for piece in found if piece.source == group.me):
        if piece.target == group.me:
            y[piece.placed] = x[piece.taken]
        elif target != PARTIAL:
            group.send(piece.target, x[piece.taken])
    for piece in found if target != PARTIAL else ():
        if piece.target == group.me != piece.source:
            group.receive(piece.source, y[piece.placed])
    return None


def _all_reduce(group: Group, x: Array, y: Array) -> None:
    """Each member adds up one part, and hands it to the others. x and y are flat, and may be one array."""
    terms, sums = (_parts(flat, len(group.members)) for flat in (x, y))
    _reduce_scatter(group, dict(enumerate(terms)), sums[group.me])
    for target in group.others:
        group.send(target, sums[group.me])
    for source in group.others:
        group.receive(source, sums[source])


def _reduce_scatter(group: Group, terms: dict[int, Array], out: Array | None) -> None:
    """`terms` has this member's term of each member's sum. Its own may be `out` itself."""
    for target in (target for target in group.others if target in terms):
        group.send(target, terms[target])
    if out is not None:
        each = (terms[n] if n == group.me else group.receive(n, np.empty_like(out)) for n in range(len(group.members)))
        total = next(each)
        with np.errstate(all="ignore"):
            for source, term in enumerate(each, start=1):
                total = np.add(total, term, out=out if source >= group.me else total)


def _buckets(arrays: Sequence[Array]) -> Iterator[list[Array]]:
    """A large array goes in slices, where it is. Small ones of one type go together."""
    small: list[Array] = []
    for flat in sorted((array.reshape(-1) for array in arrays), key=lambda flat: flat.dtype.str):
        if flat.nbytes >= BUCKET // 4:
            yield from ([each] for each in _parts(flat, -(-flat.nbytes // BUCKET)))
            continue
        if small and (small[0].dtype != flat.dtype or sum(each.nbytes for each in small) + flat.nbytes > BUCKET):
            yield small
            small = []
        small.append(flat)
    yield from [small] if small else []


def _parts(flat: Array, count: int) -> list[Array]:
    return [flat[flat.size * n // count : flat.size * (n + 1) // count] for n in range(count)]
