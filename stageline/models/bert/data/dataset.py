"""An endless stream of training rows, any of which can be had by its number.

Runs of neighbouring sequences are dealt into blocks, like cards, so that each block samples the whole corpus. An epoch
visits the blocks in a new order, and draws, shuffles and packs one at a time. A block keeps its lengths from epoch to
epoch, and so its number of rows: that is what leads from a row's number to its block without reading the others.
"""

import hashlib
import numbers
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from stageline.data import pack
from stageline.ir.errors import Error, whole_number
from stageline.models.bert.data.sequences import RowShape, Run, Sequences, SequenceSource, packed_rows, unpacked_rows

_BLOCK_TOKENS, _LEAST_BLOCK = 1 << 20, 4096  # enough sequences to pack and to shuffle well
_LONGEST_RUN, _LEAST_RUNS = 64, 256
_DEPTHS = (2, 3, 4, 6, 8, 12, 16)
_STREAM_VERSION = 1  # part of the fingerprint: raise it when the same data and options come to give other rows


@dataclass(frozen=True)
class Options:
    packed: bool
    max_per_pack: int | None
    seed: int
    shuffle: bool
    fixed: bool = False  # every epoch is the first


class _Block(NamedTuple):
    """A block as one epoch drew it. Row r holds the sequences `order[bounds[r] : bounds[r + 1]]`."""

    sequences: Sequences
    order: np.ndarray
    bounds: np.ndarray


def runs_of(source: SequenceSource, duplication_factor: int) -> list[np.ndarray]:
    """For each of the epochs that read the source once through, its runs, as rows of (shard, start, stop)."""
    if min(source.sizes) < duplication_factor:
        raise Error(
            f"The duplication factor is {duplication_factor}, but a file has only {min(source.sizes)} examples."
        )
    step = min(max(sum(source.sizes) // (_LEAST_RUNS * duplication_factor), 1), _LONGEST_RUN)
    parts = []
    for part in range(duplication_factor):
        runs = []
        for shard, size in enumerate(source.sizes):
            first, last = size * part // duplication_factor, size * (part + 1) // duplication_factor
            starts = np.arange(first, last, step)
            runs.append(np.stack([np.full_like(starts, shard), starts, np.minimum(starts + step, last)], axis=1))
        parts.append(np.concatenate(runs))
    return parts


class Dataset:
    """Rows for BERT's pretraining. `open_dataset` and `generated` make one."""

    def __init__(self, source: SequenceSource, parts: list[np.ndarray], options: Options) -> None:
        self._source, self._parts = source, parts
        self._blocks = [(part, runs) for part, all_runs in enumerate(parts) for runs in self._deal(all_runs, options)]
        self._latest: tuple[tuple[int, int], _Block] | None = None

        self.sequence_length = source.sequence_length
        self.packed = options.packed
        depth = min(options.max_per_pack or 0, self.sequence_length)
        self.max_per_pack = (depth or self._sufficient_depth()) if options.packed else 1
        self.predictions = _most_in_a_row(source.most_predictions, self.max_per_pack)
        self.vocabulary = source.vocabulary
        self.largest_token = source.largest_token
        self.sequences = sum(_size(runs) for runs in parts)
        self._options = replace(options, max_per_pack=self.max_per_pack)

    def rows(self, start: int, count: int) -> dict[str, np.ndarray]:
        """Rows `start` to `start + count`, as int64 arrays. A row depends only on the data, options and its number."""
        start, count = whole_number("The first row", start, least=0), whole_number("The number of rows", count)
        pad = self.vocabulary.pad if self.vocabulary else 0
        shape = RowShape(self.sequence_length, self.predictions, self.max_per_pack, pad)
        pieces = []
        while count:
            block, first = self._locate(start)
            bounds = block.bounds[first : first + count + 1]
            pieces.append(
                packed_rows(block.sequences.take(block.order[bounds[0] : bounds[-1]]), np.diff(bounds), shape)
            )
            start, count = start + len(bounds) - 1, count - (len(bounds) - 1)
        rows = {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
        return rows if self.packed else unpacked_rows(rows)

    def split(self, fraction: float, most: int = 2048) -> tuple["Dataset", "Dataset"]:
        """Rows to train on, and rows of the same shape to validate on: `fraction` of the sequences, or about `most`.

        These are taken evenly from all over the data, whatever the seed, and are the same in every epoch.
        """
        if not isinstance(fraction, numbers.Real) or not 0 < fraction < 1:
            raise Error(f"The fraction to hold out must be above 0 and below 1, not {fraction!r}.")
        share = min(fraction, whole_number("The most sequences to hold out", most) / self.sequences)
        if min(map(len, self._parts)) < 2:
            raise Error("There is too little data to hold any out: an epoch has only one sequence.")
        kept, held = [], []
        for runs in self._parts:
            count = min(max(round(share * len(runs)), 1), len(runs) - 1)
            chosen = ((np.arange(count) + 0.5) * len(runs) / count).astype(np.int64)
            kept.append(np.delete(runs, chosen, axis=0))
            held.append(runs[chosen])
        fixed = replace(self._options, seed=0, shuffle=True, fixed=True)
        return Dataset(self._source, kept, self._options), Dataset(self._source, [np.concatenate(held)], fixed)

    @property
    def rows_per_epoch(self) -> int:
        """With a duplication factor, the mean over the epochs that read the files once through."""
        return int(self._block_rows.sum()) // len(self._parts)

    @property
    def sequences_per_row(self) -> float:
        return self.sequences / int(self._block_rows.sum())

    @cached_property
    def efficiency(self) -> float:
        """The share of a row's places that hold real tokens."""
        tokens = sum(int(self._lengths(runs).sum()) for _, runs in self._blocks)
        return tokens / (int(self._block_rows.sum()) * self.sequence_length)

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two data sets only if they give the same rows."""
        source = self._source
        described = (_STREAM_VERSION, source.fingerprint, source.most_predictions.tolist(), self._options)
        digest = hashlib.sha256(repr(described).encode())
        for runs in self._parts:
            digest.update(runs.tobytes() + b"\n")
        return digest.hexdigest()[:32]

    def _deal(self, runs: np.ndarray, options: Options) -> list[np.ndarray]:
        count = -(-_size(runs) // max(_BLOCK_TOKENS // self._source.sequence_length, _LEAST_BLOCK))
        return [runs[first::count] for first in range(count)] if options.shuffle else np.array_split(runs, count)

    def _lengths(self, runs: np.ndarray) -> np.ndarray:
        return np.concatenate([self._source.lengths(Run(*run)) for run in runs.tolist()])

    def _pack(self, lengths: np.ndarray, depth: int) -> np.ndarray:
        return pack(lengths, self.sequence_length, depth, "lpfhp")

    def _sufficient_depth(self) -> int:
        """The least depth that packs nearly as well as any, since each further place costs a prediction or so."""
        lengths = self._lengths(self._blocks[0][1])
        rows = [self._pack(lengths, depth).max() + 1 for depth in _DEPTHS]
        return next(depth for depth, count in zip(_DEPTHS, rows, strict=True) if count <= 1.01 * min(rows))

    @cached_property
    def _block_rows(self) -> np.ndarray:
        if self.max_per_pack == 1:
            return np.array([_size(runs) for _, runs in self._blocks])
        return np.array([self._pack(self._lengths(runs), self.max_per_pack).max() + 1 for _, runs in self._blocks])

    def _locate(self, row: int) -> tuple[_Block, int]:
        """The block that holds a row, and the row's place in it."""
        lap, row = divmod(row, int(self._block_rows.sum()))
        lap = 0 if self._options.fixed else lap
        order = np.arange(len(self._blocks))
        if self._options.shuffle:
            parts = np.array([part for part, _ in self._blocks])
            order = np.argsort(parts + self._random(lap).random(len(parts)))
        bounds = np.cumsum([0, *self._block_rows[order]])
        place = int(bounds.searchsorted(row, "right")) - 1

        key, latest = (lap, int(order[place])), self._latest  # read once, as another thread may replace it
        if latest is None or latest[0] != key:
            self._latest = latest = key, self._draw(*key)
        return latest[1], row - int(bounds[place])

    def _draw(self, lap: int, block: int) -> _Block:
        rng = self._random(lap, block)
        sequences = self._source.draw([Run(*run) for run in self._blocks[block][1].tolist()], rng)
        count = len(sequences.lengths)
        order = rng.permutation(count) if self._options.shuffle else np.arange(count)
        packs = self._pack(sequences.lengths[order], self.max_per_pack)
        # The packer numbers its packs from long to short. Ordering them by their first sequences would still put the
        # deep ones early, so a shuffled block gets a permutation of its own.
        ranks = rng.permutation(packs.max() + 1) if self._options.shuffle else np.unique(packs, return_index=True)[1]
        places = ranks[packs]
        depths = np.unique(places, return_counts=True)[1]
        return _Block(sequences, order[np.argsort(places, kind="stable")], np.concatenate([[0], np.cumsum(depths)]))

    def _random(self, *key: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self._options.seed, spawn_key=key))


def _size(runs: np.ndarray) -> int:
    return int((runs[:, 2] - runs[:, 1]).sum())


def _most_in_a_row(by_length: np.ndarray, depth: int) -> int:
    """The most predictions that any `depth` sequences can bring to a row, so that no packing ever needs more."""
    steps = [n for n, (before, now) in enumerate(pairwise(np.maximum.accumulate(by_length)), 1) if now > before]
    most = np.zeros_like(by_length)  # [room]
    for _ in range(min(depth, len(by_length))):
        fewer = most.copy()
        for length in steps:
            most[length:] = np.maximum(most[length:], fewer[: len(most) - length] + by_length[length])
    return max(int(most[-1]), 1)
