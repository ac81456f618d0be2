"""What replicas do together. Sums are formed in the replicas' order, so no transport or timing changes them."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from stageline.compiler.plan import BUCKET
from stageline.runtime.transport import Address, Transport


def share(transport: Transport, me: Address, replicas: int, arrays: Sequence[np.ndarray], root: int | None) -> None:
    """Afterwards each replica's arrays hold the sums of all, or else the root's."""
    replica, device = me
    others = [(replica + step) % replicas for step in range(1, replicas)]

    def send(target: int, array: np.ndarray) -> None:
        transport.send(me, (target, device), device, target, array)

    def receive(source: int, into: np.ndarray) -> np.ndarray:
        transport.receive((source, device), device, replica, into)
        return into

    if root is not None:
        for array in arrays:
            for target in others if replica == root else ():
                send(target, array)
            if replica != root:
                receive(root, array)
        return
    for slices in _buckets(arrays):
        bucket = slices[0] if len(slices) == 1 else np.concatenate(slices)
        parts = np.array_split(bucket, replicas)  # each replica adds up one
        for target in others:
            send(target, parts[target])
        total = parts[0] if replica == 0 else receive(0, np.empty_like(parts[replica]))
        with np.errstate(all="ignore"):
            for source in range(1, replicas):
                term = parts[replica] if source == replica else receive(source, np.empty_like(total))
                total = np.add(total, term, out=parts[replica] if source >= replica else total)
        for target in others:
            send(target, total)
        for source in others:
            receive(source, parts[source])
        ends = itertools.accumulate(each.size for each in slices)
        for each, end in zip(slices if len(slices) > 1 else (), ends, strict=False):
            each[...] = bucket[end - each.size : end]


def _buckets(arrays: Sequence[np.ndarray]) -> Iterator[list[np.ndarray]]:
    """A large array goes in slices, where it is. Small ones of one type go together."""
    small: list[np.ndarray] = []
    for flat in sorted((array.reshape(-1) for array in arrays), key=lambda flat: flat.dtype.str):
        if flat.nbytes >= BUCKET // 4:
            yield from ([each] for each in np.array_split(flat, -(-flat.nbytes // BUCKET)))
            continue
        if small and (small[0].dtype != flat.dtype or sum(each.nbytes for each in small) + flat.nbytes > BUCKET):
            yield small
            small = []
        small.append(flat)
    yield from [small] if small else []
