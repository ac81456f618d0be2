"""The one form that every kind of data is brought to, and the rows that are made of it."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import NamedTuple, Protocol

import numpy as np

from stageline.data.packing import IGNORED
from stageline.ir.errors import Error, whole_number
from stageline.models.bert.data.vocabulary import Vocabulary

_SHORTEST_ROW, LONGEST_ROW = 8, 1 << 14  # tokens


def row_length(value: int) -> int:
    if whole_number("sequence_length", value, least=_SHORTEST_ROW) > LONGEST_ROW:
        raise Error(f"sequence_length can be at most {LONGEST_ROW}, not {value}.")
    return int(value)


def spans(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`arange(start, start + length)` for each start and length, joined together."""
    return np.repeat(starts - starts_of(lengths), lengths) + np.arange(lengths.sum())


def starts_of(lengths: np.ndarray) -> np.ndarray:
    """Where each item starts, when items of these lengths lie end to end."""
    return np.cumsum(lengths) - lengths


@dataclass(frozen=True)
class Sequences:
    """Masked `[CLS] A [SEP] B [SEP]` sequences, end to end."""

    tokens: np.ndarray  # for each token: its id, as the model sees it
    segments: np.ndarray  # for each token: 0 in A, 1 in B
    labels: np.ndarray  # for each token: the id to predict, or IGNORED
    lengths: np.ndarray  # for each sequence
    random_next: np.ndarray  # for each sequence: 1 if B does not follow A

    @staticmethod
    def join(parts: Iterable["Sequences"]) -> "Sequences":
        parts = list(parts)
        return Sequences(*(np.concatenate([getattr(part, f.name) for part in parts]) for f in fields(Sequences)))

    def take(self, chosen: np.ndarray) -> "Sequences":
        lengths = self.lengths[chosen]
        at = spans(starts_of(self.lengths)[chosen], lengths)
        return Sequences(self.tokens[at], self.segments[at], self.labels[at], lengths, self.random_next[chosen])


class Run(NamedTuple):
    """Neighbouring sequences of one shard."""

    shard: int
    start: int
    stop: int


class SequenceSource(Protocol):
    """Numbered sequences, in shards. Each keeps its length, whatever else is drawn afresh."""

    sizes: list[int]  # the sequences in each shard
    sequence_length: int
    most_predictions: np.ndarray  # [length]: the most labels that a sequence of that length has
    vocabulary: Vocabulary | None
    largest_token: int
    fingerprint: str

    def lengths(self, run: Run) -> np.ndarray: ...

    def draw(self, runs: list[Run], rng: np.random.Generator) -> Sequences: ...


class RowShape(NamedTuple):
    """The places in a row for tokens, predictions and sequences, and the token that fills those left over."""

    tokens: int
    predictions: int
    sequences: int
    pad: int


def packed_rows(sequences: Sequences, depths: np.ndarray, shape: RowShape) -> dict[str, np.ndarray]:
    """Rows, of which each holds the next `depths[row]` sequences."""
    lengths = sequences.lengths
    filled = np.add.reduceat(lengths, starts_of(depths))
    numbers = spans(np.ones_like(depths), depths)
    labels = _padded(sequences.labels, filled, shape.tokens, IGNORED)
    predicted = labels != IGNORED
    predictions = predicted.sum(axis=1)
    offsets = starts_of(lengths) - np.repeat(starts_of(filled), depths)
    return {
        "input_ids": _padded(sequences.tokens, filled, shape.tokens, shape.pad),
        "token_type_ids": _padded(sequences.segments, filled, shape.tokens),
        "position_ids": _padded(spans(np.zeros_like(lengths), lengths), filled, shape.tokens),
        "sequence_ids": _padded(np.repeat(numbers, lengths), filled, shape.tokens),
        "mlm_positions": _padded(predicted.nonzero()[1], predictions, shape.predictions),
        "mlm_labels": _padded(labels[predicted], predictions, shape.predictions, IGNORED),
        "nsp_positions": _padded(offsets, depths, shape.sequences),
        "nsp_labels": _padded(sequences.random_next, depths, shape.sequences, IGNORED),
    }


def unpacked_rows(rows: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Packed rows of one sequence each, as the unpacked model takes them."""
    same = {name: rows[name] for name in ("input_ids", "token_type_ids", "mlm_positions", "mlm_labels")}
    return same | {"attention_mask": rows["sequence_ids"], "nsp_labels": rows["nsp_labels"][:, 0]}


def _padded(values: np.ndarray, counts: np.ndarray, width: int, filler: int = 0) -> np.ndarray:
    """A matrix, in which each row starts with the next `counts[row]` values."""
    matrix = np.full((len(counts), width), filler, np.int64)
    matrix[np.arange(width) < counts[:, None]] = values
    return matrix
