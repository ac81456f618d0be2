"""Tokenised pairs as an endless stream of packed rows, any of which can be had by its number."""

import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from stageline.data.packing import IGNORED, pack
from stageline.ir.errors import Error, whole_number
from stageline.ir.limits import check_memory

_SHORTEST_ROW, _LONGEST_ROW = 128, 512  # of the lengths that are chosen for the caller
_STREAM_VERSION = 1  # part of the fingerprint: raise it when the same pairs and options come to give other rows


class PairRows:
    """A row has `length` places for inputs and `target_length` for their targets. Each epoch is packed anew.

    Inputs and targets end with their end token, which they keep if they are cut to fit; `cut` counts such pairs. By
    default rows are long enough for any text of up to 512 tokens, and in the proportion that fills both sides.
    """

    def __init__(
        self,
        pairs: Sequence[tuple[ArrayLike, ArrayLike]],
        length: int | None = None,
        target_length: int | None = None,
        *,
        start_token: int = 0,
        max_per_pack: int | None = None,
        seed: int = 0,
        shuffle: bool = True,
    ) -> None:
        if not len(pairs):
            raise Error("There are no pairs.")
        self._pairs = [_checked(pair, number) for number, pair in enumerate(pairs)]
        self._start, self._depth = whole_number("start_token", start_token, least=0), max_per_pack
        self._seed, self._shuffle = whole_number("seed", seed, least=0), bool(shuffle)
        lengths = np.array([[len(source), len(target)] for source, target in self._pairs])
        usual = _usual_lengths(lengths, packed=max_per_pack != 1)
        self.length = whole_number("length", usual[0] if length is None else length)
        self.target_length = whole_number("target_length", usual[1] if target_length is None else target_length)
        room = np.array([self.length, self.target_length])
        self.cut, lengths = int((lengths > room).any(1).sum()), np.minimum(lengths, room)
        # A pair counts as the larger of its two shares of a row, so packing by that one number overfills neither side.
        self._capacity = int(room.max())
        self._sizes = (-(-lengths * self._capacity // room)).max(1)
        self.rows_per_epoch = int(self._pack(self._sizes).max()) + 1
        self.efficiency = float(lengths.sum() / (self.rows_per_epoch * room.sum()))
        self._latest: tuple[int, list[np.ndarray]] | None = None

    @property
    def fingerprint(self) -> str:
        """Equal for two data sets only if they give the same rows."""
        options = (self.length, self.target_length, self._start, self._depth, self._seed, self._shuffle)
        digest = hashlib.sha256(repr((_STREAM_VERSION, options)).encode())
        for source, target in self._pairs:
            digest.update(f"{len(source)} {len(target)} ".encode() + source.tobytes() + target.tobytes())
        return digest.hexdigest()[:32]

    def rows(self, start: int, count: int) -> dict[str, np.ndarray]:
        """Rows `start` to `start + count`, as int64 arrays. A row's pairs are numbered from 1, and padding has 0."""
        start, count = whole_number("The first row", start, least=0), whole_number("The number of rows", count)
        check_memory(f"{count:,} rows", 8 * count * (2 * self.length + 3 * self.target_length))
        ids, sources = np.zeros((2, count, self.length), np.int64)
        previous, targets, labels = np.zeros((3, count, self.target_length), np.int64)
        labels[:] = IGNORED
        for row in range(count):
            epoch, place = divmod(start + row, self.rows_per_epoch)
            read = written = slice(0)
            for number, pair in enumerate(self._epoch(epoch)[place], 1):
                source, target = map(_fitted, self._pairs[pair], (self.length, self.target_length))
                read, written = (
                    slice(read.stop, read.stop + len(source)),
                    slice(written.stop, written.stop + len(target)),
                )
                ids[row, read], sources[row, read] = source, number
                labels[row, written], targets[row, written] = target, number
                previous[row, written] = np.append(self._start, target[:-1])
        decoder = {"decoder_input_ids": previous, "decoder_sequence_ids": targets, "labels": labels}
        return {"input_ids": ids, "sequence_ids": sources, **decoder}

    def _pack(self, sizes: np.ndarray) -> np.ndarray:
        return pack(sizes, self._capacity, self._depth, "lpfhp")

    def _epoch(self, epoch: int) -> list[np.ndarray]:
        """The pairs of each row."""
        latest = self._latest  # read once, as another thread may replace it
        if latest is None or latest[0] != epoch:
            random, count = np.random.default_rng([self._seed, epoch]), len(self._pairs)
            order = random.permutation(count) if self._shuffle else np.arange(count)
            packs = self._pack(self._sizes[order])
            rows = np.split(order[np.argsort(packs, kind="stable")], np.bincount(packs).cumsum()[:-1])
            turns = random.permutation(len(rows)) if self._shuffle else np.argsort([row[0] for row in rows])
            self._latest = latest = epoch, [rows[turn] for turn in turns]
        return latest[1]


def _checked(pair: tuple[ArrayLike, ArrayLike], number: int) -> tuple[np.ndarray, np.ndarray]:
    sides = [np.asarray(side) for side in pair]
    if len(sides) != 2 or any(x.ndim != 1 or not x.size or x.dtype.kind not in "iu" or x.min() < 0 for x in sides):
        raise Error(f"Pair {number} must be two lists of token ids, neither of them empty.")
    return sides[0].astype(np.int64), sides[1].astype(np.int64)


def _usual_lengths(lengths: np.ndarray, packed: bool) -> list[int]:
    longest, mean = np.minimum(lengths.max(0), _LONGEST_ROW), lengths.mean(0)
    if not packed:
        return longest.tolist()
    pairs_in_a_row = max(*(longest / mean), _SHORTEST_ROW / mean.max())
    return np.clip(np.round(pairs_in_a_row * mean), longest, _LONGEST_ROW).astype(int).tolist()


def _fitted(tokens: np.ndarray, room: int) -> np.ndarray:
    return tokens if len(tokens) <= room else np.append(tokens[: room - 1], tokens[-1])
