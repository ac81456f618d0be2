"""Bringing the rows of other tools' files to the canonical form.

The formats put a sequence's tokens in different places, but each says which sequence a token belongs to and where in
it. Sorting by the two undoes all of them.
"""

from typing import NamedTuple

import numpy as np

from stageline.models.bert.data.sequences import IGNORED, Sequences, spans


class BadRow(Exception):
    """A row that breaks its format. The reader that catches this knows the file and the offset."""

    def __init__(self, row: int, cause: str) -> None:
        self.row, self.cause = row, cause


def require(holds: np.ndarray, cause: str) -> None:
    """Raises BadRow for the first row in which `holds` is not true throughout."""
    if not holds.all():
        raise BadRow(int(holds.reshape(len(holds), -1).all(axis=1).argmin()), cause)


class Grid(NamedTuple):
    """Rows as they are stored. All but `random_next` are [rows, sequence length]."""

    tokens: np.ndarray
    segments: np.ndarray
    positions: np.ndarray  # within the token's own sequence
    owners: np.ndarray  # that sequence's number, from 1, or 0 for padding
    labels: np.ndarray
    random_next: np.ndarray  # [rows, depth], for sequence 1 first; IGNORED where there is no such sequence
    most_missing: int = 0  # tokens that the writer may have left out of a sequence. The rest close up.

    def sequences(self) -> Sequences:
        real, depth = self.owners != 0, self.random_next.shape[1]
        require((self.owners >= 0) & (self.owners <= depth), f"its input mask is not between 0 and {depth}")
        require(real.any(axis=1), "it holds no tokens")
        require(~real | _is_id(self.tokens), "it has a token id that is negative or too large")
        require(~real | (self.segments == 0) | (self.segments == 1), "it has a segment id other than 0 or 1")
        require((self.labels == IGNORED) | (real & _is_id(self.labels)), "it has a bad label, or one on padding")

        rows, columns = real.nonzero()
        keys = rows * depth + self.owners[real] - 1
        lengths = np.bincount(keys, minlength=len(real) * depth).reshape(-1, depth)
        present = lengths > 0
        labelled = (self.random_next == 0) | (self.random_next == 1)
        require(labelled == present, "its next-sentence labels are not a 0 or a 1 for each sequence")

        order = np.lexsort((self.positions[real], keys))
        at, lengths = (rows[order], columns[order]), lengths[present]
        # A token that was left out leaves a gap in the positions. Only a masked one can be, and never the first.
        positions, counted = self.positions[at], spans(np.zeros_like(lengths), lengths)
        steps = np.diff(positions, prepend=0)
        in_place = np.ones_like(real)
        in_place[at] = np.where(counted == 0, positions == 0, steps > 0) & (positions - counted <= self.most_missing)
        in_place[at] &= positions < real.shape[1]
        require(in_place, "the positions in one of its sequences are not 0, 1, 2 and so on")
        return Sequences(self.tokens[at], self.segments[at], self.labels[at], lengths, self.random_next[present])


def spread_labels(positions: np.ndarray, ids: np.ndarray, used: np.ndarray, width: int) -> np.ndarray:
    """A label for each token, from a list of predictions for each row."""
    require(~used | ((positions >= 0) & (positions < width)), "it predicts a token outside the row")
    labels = np.full((len(ids), width), IGNORED, np.int64)
    labels[used.nonzero()[0], positions[used]] = ids[used]
    require((labels != IGNORED).sum(axis=1) == used.sum(axis=1), "it predicts one token twice")
    return labels


def _is_id(values: np.ndarray) -> np.ndarray:
    return (values >= 0) & (values < 1 << 31)
