"""Token files as an endless stream of rows for predicting the next token, any of which can be had by its number."""

import bisect
import hashlib
import itertools
import math
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from stageline.data.formats.megatron import TokenFile
from stageline.data.packing import IGNORED
from stageline.ir.errors import Error, whole_number

SPLIT = "up to three shares, for training, validation and testing, such as 969,30,1"
_ROUNDS = 6
_STREAM_VERSION = 1  # part of the fingerprint: raise it when the same files and options come to give other rows


class TokenRows:
    """Each file's tokens are cut into rows of `length`. An epoch visits every row once, in an order of its own.

    `split`, such as "969,30,1", shares out each file's sequences in those proportions, and `part` chooses a share.
    With `separate_documents`, a row is packed: no document sees or predicts another, and each has its own positions.
    """

    def __init__(
        self,
        files: Sequence[TokenFile],
        length: int,
        *,
        split: str | Sequence[float] = "1",
        part: int = 0,
        seed: int = 0,
        shuffle: bool = True,
        separate_documents: bool = True,
    ) -> None:
        if not isinstance(files, Sequence) or not all(isinstance(file, TokenFile) for file in files):
            raise Error(f"files must be a list of TokenFile, not {files!r}.")
        try:
            shares = read_split(split)
        except ValueError as error:
            raise Error(f"split must be {error}, not {split!r}.") from None
        if whole_number("part", part, least=0) >= len(shares):
            raise Error(f"The split {split!r} has no part {part}. Its parts count from 0.")
        self._files, self.length = list(files), whole_number("length", length)
        self._seed, self._shuffle = whole_number("seed", seed, least=0), bool(shuffle)
        self._separate = bool(separate_documents)
        edges = [sum(shares[:end]) / sum(shares) for end in (part, part + 1)]
        self._spans = [[file.start_of(round(edge * file.sequences)) for edge in edges] for file in files]
        self.tokens = sum(stop - start for start, stop in self._spans)
        # A row's last label is the next row's first token, so a span's last token needs no place.
        counts = (-(-max(stop - start - 1, 0) // self.length) for start, stop in self._spans)
        self._first_rows = [0, *itertools.accumulate(counts)]
        self.rows_per_epoch = self._first_rows[-1]

    @cached_property
    def fingerprint(self) -> str:
        """Differs if the options, the indices or a sample of the tokens do."""
        options = (_STREAM_VERSION, self.length, self._spans, self._seed, self._shuffle, self._separate)
        return hashlib.sha256(repr((options, [file.survey() for file in self._files])).encode()).hexdigest()[:32]

    def rows(self, start: int, count: int) -> dict[str, np.ndarray]:
        """Rows `start` to `start + count`, as int64 arrays. To resume, ask for the next number."""
        start, count = whole_number("The first row", start, least=0), whole_number("The number of rows", count)
        if not self.rows_per_epoch:
            raise Error(f"There are only {self.tokens} tokens in this part of the files, which is too few for a row.")
        ids, labels, positions, sequences = np.zeros((4, count, self.length), np.int64)
        labels[:] = IGNORED
        for row in range(count):
            file, first, stop = self._locate(start + row)
            tokens, size = file.read(first, stop), stop - first - 1
            starts = np.array([0, *(file.document_starts(first, stop) - first if self._separate else ())])
            ids[row, :size], labels[row, :size] = tokens[:-1], tokens[1:]
            labels[row, starts[1:] - 1] = IGNORED
            sequences[row, :size] = starts.searchsorted(np.arange(size), "right")
            positions[row, :size] = np.arange(size) - starts[sequences[row, :size] - 1]
        return {"input_ids": ids, "position_ids": positions, "sequence_ids": sequences, "labels": labels}

    def _locate(self, row: int) -> tuple[TokenFile, int, int]:
        epoch, row = divmod(row, self.rows_per_epoch)
        row = _permuted(row, self.rows_per_epoch, f"{self._seed} {epoch}") if self._shuffle else row
        number = bisect.bisect_right(self._first_rows, row) - 1
        start, stop = self._spans[number]
        start += (row - self._first_rows[number]) * self.length
        return self._files[number], start, min(start + self.length + 1, stop)


def read_split(split: Any) -> tuple[float, ...]:
    """The shares of "969,30,1", of "98/2" or of a list."""
    try:
        shares = tuple(map(float, re.split(r"[,/]", split) if isinstance(split, str) else split))
        if 1 <= len(shares) <= 3 and all(share >= 0 for share in shares) and 0 < sum(shares) < math.inf:
            return shares
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(SPLIT)


def _permuted(index: int, count: int, key: str) -> int:
    """The `index`-th number of a shuffled range(count), with no table: a Feistel cipher, run until it lands inside."""
    bits = max((count - 1).bit_length() + 1 >> 1, 3)
    mask = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & mask
        for turn in range(_ROUNDS):
            noise = hashlib.blake2s(f"{key} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(noise, "little") & mask)
        if (index := left << bits | right) < count:
            return index
