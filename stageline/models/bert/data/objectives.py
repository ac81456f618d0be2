"""BERT's two exercises, drawn afresh for each epoch: does B follow A, and which tokens were hidden?"""

from typing import NamedTuple

import numpy as np

from stageline.models.bert.data.sequences import IGNORED, Sequences, spans, starts_of
from stageline.models.bert.data.vocabulary import Vocabulary

FRAME = 3  # [CLS] and two [SEP]s

_PREDICTED, _MASKED, _REPLACED = 0.15, 0.8, 0.1


class Passages(NamedTuple):
    """Stretches of text, end to end. Each will become a sequence."""

    tokens: np.ndarray
    lengths: np.ndarray
    tails: np.ndarray  # how many of its last tokens would make a good B
    documents: np.ndarray


def prediction_counts(sequence_length: int, mask_tokens: int | None) -> np.ndarray:
    """[length]: how many tokens are predicted in a sequence of that length."""
    counts = np.rint(_PREDICTED * np.arange(sequence_length + 1)).astype(np.int64)
    return counts.clip(max=min(mask_tokens or sequence_length, sequence_length))


def exercises(passages: Passages, counts: np.ndarray, vocabulary: Vocabulary, rng: np.random.Generator) -> Sequences:
    """A sequence for each passage, FRAME tokens longer. Every token of the text is in exactly one of them."""
    tails, donors = _trade_tails(passages, rng)
    heads, lengths = passages.lengths - tails, passages.lengths + FRAME
    source, start = starts_of(passages.lengths), starts_of(lengths)
    in_a, in_b = spans(start + 1, heads), spans(start + heads + 2, tails)

    tokens = np.full(lengths.sum(), vocabulary.sep, np.int32)
    tokens[start] = vocabulary.cls
    tokens[in_a] = passages.tokens[spans(source, heads)]
    tokens[in_b] = passages.tokens[spans((source + heads)[donors], tails)]
    segments = np.zeros(len(tokens), np.uint8)
    segments[in_b] = segments[start + lengths - 1] = 1

    owners, chosen = _choose(passages.lengths, counts[lengths], rng)
    predicted = start[owners] + chosen + np.where(chosen < heads[owners], 1, 2)
    labels = np.full(len(tokens), IGNORED, np.int32)
    labels[predicted] = tokens[predicted]
    fate = rng.random(len(predicted))
    replaced = predicted[fate < _REPLACED]
    tokens[replaced] = rng.choice(vocabulary.ordinary_ids, len(replaced))
    tokens[predicted[fate >= 1 - _MASKED]] = vocabulary.mask
    return Sequences(tokens, segments, labels, lengths, (donors != np.arange(len(donors))).astype(np.uint8))


def _trade_tails(passages: Passages, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The length of each passage's B, and the passage that gives it.

    Passages are coupled by the length of their tails, and half of the couples trade. So no text is lost to a random B,
    and every epoch has the same lengths, and therefore the same number of packs.
    """
    count = len(passages.lengths)
    order = np.argsort(passages.tails + rng.random(count))
    left, right = order[: count - count % 2].reshape(-1, 2).T
    # Tails that differ are evened out in every couple, so that a cut inside a sentence says nothing about the label.
    tails = passages.tails.copy()
    tails[left] = tails[right] = np.minimum(tails[left], tails[right])

    related = passages.documents[left] == passages.documents[right]
    trading = np.argsort(related + rng.random(len(left)))[: (len(left) + rng.integers(2)) // 2]
    donors = np.arange(count)
    donors[left[trading]], donors[right[trading]] = right[trading], left[trading]
    return tails, donors


def _choose(sizes: np.ndarray, counts: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """For each i, `counts[i]` different numbers below `sizes[i]`: a flat array of the i's, and one of the numbers."""
    lots = rng.random((len(sizes), sizes.max()), np.float32)
    lots[np.arange(sizes.max()) >= sizes[:, None]] = np.inf
    owners, ranks = (np.arange(counts.max()) < counts[:, None]).nonzero()
    return owners, lots.argsort(axis=1)[owners, ranks]
