"""Examples that another tool has already paired and masked, as a source of sequences.

Their files can only be read in order, so they are first copied to shards, one for each file, without their padding.
"""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from stageline.ir.errors import Error
from stageline.ir.files import atomic
from stageline.models.bert.data.sequences import IGNORED, Run, Sequences, starts_of
from stageline.models.bert.data.shards import Shards, ShardWriter
from stageline.models.bert.data.vocabulary import Vocabulary

EXAMPLES = "BERT examples"

_TYPES = {"tokens": "<i4", "segments": "|u1", "labels": "<i4", "offsets": "<i8", "random_next": "|u1"}
_GOOGLE_UNK = 100


def copy_examples(files: list[Path], read: Callable[[Path], Iterable[tuple[Sequences, int]]], folder: Path) -> None:
    """Writes shards, and notes what a row must be able to hold."""
    most_predictions = np.zeros(1, np.int64)
    row_length = largest_token = 0
    with atomic(folder) as scratch:
        writer = ShardWriter(scratch, EXAMPLES, _TYPES)
        for path in files:
            writer.append(offsets=[0])
            for batch, width in read(path):
                writer.append(offsets=writer.sizes["tokens"] + np.cumsum(batch.lengths), random_next=batch.random_next)
                writer.append(tokens=batch.tokens, segments=batch.segments, labels=batch.labels)
                predictions = np.add.reduceat(batch.labels != IGNORED, starts_of(batch.lengths), dtype=np.int64)
                most_predictions = _extended(most_predictions, int(batch.lengths.max()))
                np.maximum.at(most_predictions, batch.lengths, predictions)
                row_length = max(row_length, width)
                largest_token = max(largest_token, int(batch.tokens.max()), int(batch.labels.max()))
            if not writer.sizes["tokens"]:
                raise Error(f"{path} holds no examples.")
            writer.end_shard()
        writer.finish(row_length=row_length, largest_token=largest_token, most_predictions=most_predictions.tolist())


class Examples:
    """Stored sequences, the same in every epoch. Ids from `vocab_size` up become [UNK], and are not predicted."""

    def __init__(
        self, folder: Path, sequence_length: int | None, vocabulary: Vocabulary | None, vocab_size: int | None
    ) -> None:
        self._shards = Shards(folder, EXAMPLES)
        facts = self._shards.facts
        self.sizes = [len(self._shards.column(shard, "random_next")) for shard in range(self._shards.count)]
        self.sequence_length: int = sequence_length or facts["row_length"]
        self.most_predictions = _extended(np.array(facts["most_predictions"]), self.sequence_length)
        self.vocabulary = vocabulary
        self.largest_token: int = facts["largest_token"]

        self._unk = vocabulary.unk if vocabulary else _GOOGLE_UNK
        if vocab_size and self._unk < vocab_size <= self.largest_token:
            warnings.warn(
                f"The data has token ids up to {self.largest_token}, but the vocabulary's size is {vocab_size}. "
                f"Larger ids become [UNK] ({self._unk}), and are not predicted.",
                stacklevel=3,
            )
            self.largest_token = vocab_size - 1
        self.fingerprint = f"{self._shards.fingerprint} {self.largest_token} {self._unk}"

    def lengths(self, run: Run) -> np.ndarray:
        return np.diff(self._shards.column(run.shard, "offsets")[run.start : run.stop + 1])

    def draw(self, runs: list[Run], rng: np.random.Generator) -> Sequences:
        stored = Sequences.join(map(self._read, runs))
        tokens = np.where(stored.tokens > self.largest_token, self._unk, stored.tokens)
        return replace(
            stored, tokens=tokens, labels=np.where(stored.labels > self.largest_token, IGNORED, stored.labels)
        )

    def _read(self, run: Run) -> Sequences:
        def part(name: str, start: int, stop: int) -> np.ndarray:
            return self._shards.column(run.shard, name)[start:stop].copy()

        offsets = part("offsets", run.start, run.stop + 1)
        tokens, segments, labels = (part(name, offsets[0], offsets[-1]) for name in ("tokens", "segments", "labels"))
        return Sequences(tokens, segments, labels, np.diff(offsets), part("random_next", run.start, run.stop))


def _extended(by_length: np.ndarray, length: int) -> np.ndarray:
    return np.pad(by_length, (0, max(0, length + 1 - len(by_length))))
