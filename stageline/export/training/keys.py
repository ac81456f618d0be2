"""The key that an update's random numbers are drawn from, worked out in the graph."""

import itertools
from collections.abc import Callable

from stageline.ir.dtypes import UINT32
from stageline.ops.tensor import Tensor

_WORD = 2**32


def random_key(seed: Tensor, step: Tensor) -> Tensor:
    """The two words that `runtime.feeds.random_keys` has for a first micro-batch: those of NumPy's SeedSequence.

    That hashes the seed into a pool of four words, stirs the pool, stirs the step in, and hashes the pool again.
    """
    zero, hashed = seed.builder.constant(0, UINT32), _hash(0x43B0D7E5, 0x931E8875)
    pool = [hashed(word.astype(UINT32)) for word in (seed % _WORD, seed / _WORD, zero, zero)]
    for source, target in itertools.permutations(range(4), 2):
        pool[target] = _mixed(pool[target], hashed(pool[source]))
    pool = [_mixed(word, hashed(step.astype(UINT32))) for word in pool[:2]]
    drawn = _hash(0x8B51F9DD, 0x58F38DED)
    return seed.op.Concat(*(drawn(word)[None] for word in pool), axis=0)


def _hash(constant: int, factor: int) -> Callable[[Tensor], Tensor]:
    """Each call moves the constant on."""

    def hashed(word: Tensor) -> Tensor:
        nonlocal constant
        before, constant = constant, constant * factor % _WORD
        return _folded((word ^ before) * constant)

    return hashed


def _mixed(word: Tensor, other: Tensor) -> Tensor:
    return _folded(word * 0xCA01F9DD + other * (_WORD - 0x4973F715))


def _folded(word: Tensor) -> Tensor:
    return word ^ word.op.BitShift(word, 16, direction="RIGHT")
