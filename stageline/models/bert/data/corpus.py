"""Prepared text as a source of sequences."""

from array import array
from bisect import bisect_left
from pathlib import Path
from random import Random

import numpy as np

from stageline.ir.errors import Error
from stageline.models.bert.data.loading import load_vocabulary
from stageline.models.bert.data.objectives import Objective, Passages, exercises, prediction_counts
from stageline.models.bert.data.preparation import CORPUS, SHORTEST
from stageline.models.bert.data.sequences import Run, Sequences
from stageline.models.bert.data.shards import Shards
from stageline.models.bert.data.vocabulary import Vocabulary

_AIMING_SHORT = 0.1


class Corpus:
    """Prepared folders, cut into passages. The cuts depend on the sequence length and the objective alone."""

    def __init__(
        self, folders: list[Path], sequence_length: int, mask_tokens: int | None, objective: Objective
    ) -> None:
        stores = [Shards(folder, CORPUS) for folder in folders]
        self._vocabulary = load_vocabulary(folders[0], bool(stores[0].facts.get("lower_case")))
        for store in stores:
            if store.facts.get("vocabulary") != self._vocabulary.fingerprint:
                raise Error(f"{store.folder} was prepared with another vocabulary than {folders[0] / 'vocab.txt'}.")
        self._objective, aiming_short = objective, 0 if objective.whole_documents else _AIMING_SHORT
        self._shards = [(store, shard) for store in stores for shard in range(store.count)]
        self._cuts = [
            _cut(store, shard, sequence_length - objective.frame, aiming_short) for store, shard in self._shards
        ]

        self.sizes = [len(cuts) - 1 for cuts in self._cuts]
        self.sequence_length = sequence_length
        self.most_predictions = prediction_counts(sequence_length, mask_tokens, objective)
        self.vocabulary: Vocabulary | None = self._vocabulary
        self.largest_token = len(self._vocabulary) - 1
        self.fingerprint = " ".join(store.fingerprint for store in stores) + objective.key

    def lengths(self, run: Run) -> np.ndarray:
        return np.diff(self._cuts[run.shard][run.start : run.stop + 1]).astype(np.int64) + self._objective.frame

    def draw(self, runs: list[Run], rng: np.random.Generator) -> Sequences:
        columns = zip(*(self._passages(run, rng) for run in runs), strict=True)
        passages = Passages(*map(np.concatenate, columns))
        return exercises(passages, self.most_predictions, self._vocabulary, self._objective, rng)

    def _passages(self, run: Run, rng: np.random.Generator) -> Passages:
        store, shard = self._shards[run.shard]
        cuts = self._cuts[run.shard][run.start : run.stop + 1].astype(np.int64)
        starts, stops = cuts[:-1], cuts[1:]

        # B starts at one of the passage's sentences, or anywhere in a passage that has only one.
        ends = store.column(shard, "sentences")
        first, last = ends.searchsorted(starts, "right"), ends.searchsorted(stops, "left")
        at_sentence = ends[rng.integers(first, np.maximum(last, first + 1))]
        middles = np.where(last > first, at_sentence, rng.integers(starts + 1, stops))

        documents = store.column(shard, "documents").searchsorted(starts, "right") * len(self._shards) + run.shard
        tokens = store.column(shard, "tokens")[cuts[0] : cuts[-1]].copy()
        if tokens.min() < 0 or tokens.max() > self.largest_token:
            raise Error(f"{store.folder}: shard {shard} has a token beyond its vocabulary. Prepare the text again.")
        return Passages(tokens, stops - starts, stops - middles, documents)


def _cut(store: Shards, shard: int, room: int, aiming_short: float) -> np.ndarray:
    """The offsets between passages of at most `room` tokens, from 0 to the shard's end.

    As in Google's recipe, a passage stays in one document and fills the room, unless it is among the share that aim at
    a shorter length and end with a sentence. What Google's would trim away starts the next passage.
    """
    sentences, documents = store.column(shard, "sentences"), store.column(shard, "documents")
    size = len(store.column(shard, "tokens"))
    if size >> 32 or not (_divides(sentences, size) and _divides(documents, size)):
        raise Error(f"{store.folder}: the sentences of shard {shard} do not match its tokens. Prepare the text again.")

    random, sentence_ends = Random(shard).random, sentences.data.cast("B").cast("q")
    cuts, start = array("I", [0]), 0
    for end in map(int, documents):
        while start < end:
            stop = min(start + room, end)
            if random() < aiming_short:
                aim = min(start + SHORTEST + int(random() * room), stop)
                stop = min(sentence_ends[bisect_left(sentence_ends, aim)], stop)
            start = stop if stop == end else min(stop, end - SHORTEST)
            cuts.append(start)
    return np.asarray(cuts)


def _divides(ends: np.ndarray, size: int) -> bool:
    inside = ends.dtype == np.int64 and ends.min() > 0 and ends.max() == size  # or the differences could overflow
    return bool(inside and np.diff(ends, prepend=0).min() >= SHORTEST)
