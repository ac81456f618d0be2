"""BERT's two exercises, drawn afresh for each epoch: does B follow A, and which tokens were hidden?"""

from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

import numpy as np

from stageline.ir.errors import Error
from stageline.models.bert.data.sequences import IGNORED, Sequences, spans, starts_of
from stageline.models.bert.data.vocabulary import Vocabulary

FRAME = 3  # [CLS] and two [SEP]s

_MASKED, _REPLACED = 0.8, 0.1


@dataclass(frozen=True)
class Objective:
    """The defaults are those of BERT's paper."""

    mask_rate: float = 0.15
    whole_words: bool = False  # a word's pieces are predicted together
    next_sentence: bool = True  # or else a sequence is `[CLS] text [SEP]`
    whole_documents: bool = False  # a document is cut only where it is longer than a row

    def __post_init__(self) -> None:
        if isinstance(self.mask_rate, bool) or not isinstance(self.mask_rate, Real) or not 0 < self.mask_rate < 1:
            raise Error(f"mask_rate must be above 0 and below 1, not {self.mask_rate!r}.")

    @property
    def frame(self) -> int:
        return FRAME if self.next_sentence else FRAME - 1

    @property
    def key(self) -> str:
        """For a fingerprint. Stored runs hold those, so the paper's adds nothing."""
        return "" if self == Objective() else repr(self)


class Passages(NamedTuple):
    """Stretches of text, end to end. Each will become a sequence."""

    tokens: np.ndarray
    lengths: np.ndarray
    tails: np.ndarray  # how many of its last tokens would make a good B
    documents: np.ndarray


def prediction_counts(sequence_length: int, mask_tokens: int | None, objective: Objective) -> np.ndarray:
    """[length]: how many tokens are predicted in a sequence of that length."""
    lengths = np.arange(sequence_length + 1)
    counts = np.rint(objective.mask_rate * lengths).astype(np.int64)
    if objective.key:
        counts = np.minimum(counts, np.maximum(lengths - objective.frame, 0))
    return counts.clip(max=min(mask_tokens or sequence_length, sequence_length))


def exercises(
    passages: Passages, counts: np.ndarray, vocabulary: Vocabulary, objective: Objective, rng: np.random.Generator
) -> Sequences:
    """A sequence for each passage, with its frame. Every token of the text is in exactly one of them."""
    donors, tails = np.arange(len(passages.lengths)), np.zeros_like(passages.lengths)
    if objective.next_sentence:
        tails, donors = _trade_tails(passages, rng)
    heads, lengths = passages.lengths - tails, passages.lengths + objective.frame
    source, start = starts_of(passages.lengths), starts_of(lengths)
    in_a, in_b = spans(start + 1, heads), spans(start + heads + 2, tails)

    tokens = np.full(lengths.sum(), vocabulary.sep, np.int32)
    tokens[start] = vocabulary.cls
    tokens[in_a] = passages.tokens[spans(source, heads)]
    tokens[in_b] = passages.tokens[spans((source + heads)[donors], tails)]
    segments = np.zeros(len(tokens), np.uint8)
    segments[in_b] = segments[start + lengths - 1] = objective.next_sentence

    if objective.whole_words:
        begins = ~vocabulary.continues_a_word[tokens]
        begins[start + 1] = begins[(start + heads + 2)[tails > 0]] = True
        text = np.sort(np.concatenate([in_a, in_b]))
        predicted = text[_choose_words(begins[text], passages.lengths, counts[lengths], rng)]
    else:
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


def _choose_words(begins: np.ndarray, sizes: np.ndarray, counts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Which tokens are predicted. Each sequence takes its words in a random order, and skips any that is too long.

    `begins` says of each token whether it begins a word.
    """
    firsts = np.flatnonzero(begins)
    pieces = np.diff(firsts, append=len(begins))
    words = np.add.reduceat(begins, starts_of(sizes), dtype=np.int64)
    order = np.argsort(np.repeat(np.arange(len(sizes)), words) + rng.random(len(firsts)))
    taken, left, starts = np.zeros(len(firsts), bool), counts.copy(), starts_of(words)
    for turn in range(words.max()):
        if not (open_ := np.flatnonzero((turn < words) & (left > 0))).size:
            break
        word = order[starts[open_] + turn]
        taken[word] = fits = pieces[word] <= left[open_]
        left[open_] -= pieces[word] * fits
    return np.repeat(taken, pieces)
