"""Pretraining examples in TFRecord files: Google's and MLPerf's, and Graphcore's packed ones."""

from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stageline.data.binary import damaged
from stageline.data.formats.tfrecord import Example, Place, placed_examples
from stageline.ir.errors import Error, listed
from stageline.models.bert.data.grids import BadRow, Grid, require, spread_labels
from stageline.models.bert.data.sequences import IGNORED, LONGEST_ROW, Sequences

# The features of each format, in groups that must be of one size.
_UNPACKED = (
    ("input_ids", "input_mask", "segment_ids"),
    ("masked_lm_positions", "masked_lm_ids", "masked_lm_weights"),
    ("next_sentence_labels",),
)
_PACKED = (
    ("packed_input_ids", "packed_input_mask", "packed_segment_ids", "packed_position_ids"),
    ("packed_masked_lm_positions", "packed_masked_lm_ids", "packed_masked_lm_mask"),
    ("packed_next_sentence_labels", "packed_next_sentence_mask"),
)
_BATCH = 512


class _Record(NamedTuple):
    number: int
    place: Place
    features: Example

    def refusal(self, cause: str) -> Error:
        """The error for a whole record with the wrong content."""
        return damaged(*self.place, f"record {self.number} is not a BERT pretraining example: {cause}.")


def read_tfrecord(path: Path) -> Iterator[tuple[Sequences, int]]:
    """The file's sequences, a batch at a time, with the length of the rows that held them."""
    for _, alike in groupby(_records(path), lambda record: [len(values) for values in record.features.values()]):
        while batch := list(islice(alike, _BATCH)):
            columns = {name: np.stack([record.features[name] for record in batch]) for name in batch[0].features}
            try:
                grid = _unpacked(columns) if "input_ids" in columns else _packed(columns)
                yield grid.sequences(), grid.tokens.shape[1]
            except BadRow as bad:
                raise batch[bad.row].refusal(bad.cause) from None


def _records(path: Path) -> Iterator[_Record]:
    for number, (place, example) in enumerate(placed_examples(path), 1):
        record = _Record(number, place, example)
        yield record._replace(features=_features(record))


def _features(record: _Record) -> Example:
    """Those of its format, in the order above."""
    example = record.features
    groups = _PACKED if "packed_input_ids" in example else _UNPACKED
    if missing := [name for group in groups for name in group if name not in example]:
        raise record.refusal(f"it lacks {listed(missing)}, and has {listed(sorted(example)) or 'nothing'}")
    for group in groups:
        if (size := len(example[group[0]])) > LONGEST_ROW:
            raise record.refusal(f"{group[0]!r} has {size:,} values, and the limit is {LONGEST_ROW:,}")
        if len({len(example[name]) for name in group}) > 1:
            raise record.refusal(f"{listed(group)} differ in size")
        for name in group:
            if example[name].dtype.kind not in ("if" if name.endswith(("_weights", "lm_mask", "ce_mask")) else "i"):
                raise record.refusal(f"{name!r} does not hold integers")
    if not len(example[groups[0][0]]) or not len(example[groups[2][0]]):
        raise record.refusal("it has no tokens, or no next-sentence label")
    return {name: example[name] for group in groups for name in group}


def _unpacked(columns: Example) -> Grid:
    tokens, mask, segments, predicted, ids, weights, random_next = columns.values()
    require((mask == 0) | (mask == 1), "its input mask is not 0 or 1")
    positions = np.broadcast_to(np.arange(tokens.shape[1]), tokens.shape)
    labels = spread_labels(predicted, ids, weights != 0, tokens.shape[1])
    return Grid(tokens, segments, positions, mask, labels, random_next)


def _packed(columns: Example) -> Grid:
    tokens, owners, segments, positions, predicted, ids, weights, random_next, present = columns.values()
    labels = spread_labels(predicted, ids, weights != 0, tokens.shape[1])
    random_next = np.where(present != 0, random_next, IGNORED)
    # Where the [CLS] tokens were moved to the end of the row, they run backwards, and so do their labels.
    moved = positions[:, :1] != 0
    return Grid(tokens, segments, positions, owners, labels, np.where(moved, random_next[:, ::-1], random_next))
