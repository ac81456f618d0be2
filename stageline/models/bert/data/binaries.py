"""Graphcore's two binary formats: rows of little-endian 32-bit integers, with no header."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from stageline.data.binary import damaged, opened
from stageline.models.bert.data.grids import BadRow, Grid, require, spread_labels
from stageline.models.bert.data.sequences import IGNORED, Sequences

_WORD = np.dtype("<i4")
_BATCH = 512
_DEEPEST = 16
# Graphcore's writer leaves out a masked token whose random word is [PAD]. A small vocabulary may draw that again.
_MISSING = 4


@dataclass(frozen=True)
class _Unpacked:
    """The masked tokens fill the first slots, and the others start at slot `mask_tokens`."""

    sequence_length: int
    mask_tokens: int

    @property
    def widths(self) -> list[int]:
        return [*[self.sequence_length] * 3, 1, 1, self.mask_tokens, 1]

    def grid(self, columns: list[np.ndarray]) -> Grid:
        tokens, positions, segments, masked, end, ids, random_next = columns
        require((masked >= 0) & (masked <= self.mask_tokens), f"it claims more than {self.mask_tokens} masked tokens")
        require((end > self.mask_tokens) & (end <= self.sequence_length), "its tokens do not end inside the row")
        slots = np.arange(self.sequence_length)
        real = (slots < masked) | ((slots >= self.mask_tokens) & (slots < end))
        return Grid(tokens, segments, positions, real.astype(_WORD), _labels(ids, len(slots)), random_next, _MISSING)


@dataclass(frozen=True)
class _Packed:
    """The masked tokens fill the first slots, and the [CLS] tokens and their labels run backwards from the end."""

    sequence_length: int
    mask_tokens: int
    depth: int

    @property
    def widths(self) -> list[int]:
        return [*[self.sequence_length] * 4, *[self.mask_tokens + self.depth - 1] * 2, *[self.depth] * 2]

    def grid(self, columns: list[np.ndarray]) -> Grid:
        tokens, owners, segments, positions, ids, weights, random_next, present = columns
        labels = _labels(np.where(weights != 0, ids, 0), self.sequence_length)
        matching = np.where(weights != 0, weights == owners[:, : ids.shape[1]], ids == 0)
        require(matching, "its masked-token weights do not match its input mask and labels")
        require((present == 1) | ((present == 0) & (random_next == 0)), "its next-sentence weights are not 0 or 1")
        random_next = np.where(present, random_next, IGNORED)[:, ::-1]
        return Grid(tokens, segments, positions, owners, labels, random_next, _MISSING)


_Layout = _Unpacked | _Packed


def read_binary(
    path: Path, sequence_length: int, mask_tokens: int | None, max_per_pack: int | None
) -> Iterator[tuple[Sequences, int]]:
    """The file's sequences, a batch at a time, with the length of the rows that held them."""
    layout = _recognise(path, sequence_length, mask_tokens, max_per_pack)
    size, offset = _row_bytes(layout), 0
    with opened(path) as file:
        while data := file.read(_BATCH * size):
            if len(data) % size:
                start = offset + len(data) - len(data) % size
                raise damaged(path, start, f"the file ends inside a row of {size} bytes. Is it truncated?")
            try:
                yield _decode(data, layout), sequence_length
            except BadRow as bad:
                raise damaged(path, offset + bad.row * size, f"this row is corrupt: {bad.cause}.") from None
            offset += len(data)


def _recognise(path: Path, sequence_length: int, mask_tokens: int | None, max_per_pack: int | None) -> _Layout:
    """The layout that makes sense of the first row. A row holds enough redundancy to tell them apart."""
    masks = [mask_tokens] if mask_tokens else range(1, sequence_length // 2 + 1)
    depths = dict.fromkeys([max_per_pack or 1, *range(1, _DEEPEST + 1)])
    layouts: list[_Layout] = [_Unpacked(sequence_length, m) for m in masks if m < sequence_length]
    layouts += [_Packed(sequence_length, m, d) for d in depths for m in masks if m + d <= sequence_length]
    with opened(path) as file:
        head = file.read(max(map(_row_bytes, layouts), default=0))

    # A truncated file must be recognised too, so layouts that do not divide its size are tried, but last.
    total = path.stat().st_size
    for layout in sorted(layouts, key=lambda layout: total % _row_bytes(layout) != 0):
        if _row_bytes(layout) <= total:
            with suppress(BadRow):
                _decode(head[: _row_bytes(layout)], layout)
                return layout
    sizes = f"sequence length {sequence_length}" + (f" and {mask_tokens} mask tokens" if mask_tokens else "")
    raise damaged(
        path,
        0,
        f"this is not text, a TFRecord file, or a row of either of Graphcore's binary formats with {sizes}. "
        "If it is in one of those two, give the sizes that it was made with.",
    )


def _row_bytes(layout: _Layout) -> int:
    return sum(layout.widths) * _WORD.itemsize


def _decode(data: bytes, layout: _Layout) -> Sequences:
    rows = np.frombuffer(data, _WORD).reshape(-1, sum(layout.widths))
    return layout.grid(np.split(rows, np.cumsum(layout.widths)[:-1], axis=1)).sequences()


def _labels(ids: np.ndarray, width: int) -> np.ndarray:
    """Both formats predict their first slots, and use label 0 for none."""
    return spread_labels(np.broadcast_to(np.arange(ids.shape[1]), ids.shape), ids, ids != 0, width)
