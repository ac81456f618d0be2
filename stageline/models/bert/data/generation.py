"""Random text as a source of sequences, for benchmarks."""

import hashlib
import os

import numpy as np
from numpy.typing import ArrayLike

from stageline.data.text import read_lines
from stageline.ir.errors import Error
from stageline.ir.files import PathLike
from stageline.ir.limits import check_memory
from stageline.models.bert.data.objectives import Objective, Passages, exercises, prediction_counts
from stageline.models.bert.data.preparation import SHORTEST
from stageline.models.bert.data.sequences import Run, Sequences
from stageline.models.bert.data.tokenizer_options import SPECIAL_TOKENS
from stageline.models.bert.data.vocabulary import Vocabulary

_TOKEN_BYTES = 200  # that a vocabulary takes for each token


class RandomText:
    """Sequences of random tokens, which fill the row or have their lengths from a histogram."""

    def __init__(
        self,
        count: int,
        vocab_size: int,
        sequence_length: int,
        mask_tokens: int | None,
        histogram: ArrayLike | PathLike | None,
        objective: Objective,
    ) -> None:
        self._objective = objective
        check_memory(f"A vocabulary of {vocab_size:,} tokens", _TOKEN_BYTES * vocab_size)
        counts = _counts([1] if histogram is None else histogram)
        drawn = np.random.default_rng(0).choice(len(counts), count, p=counts / counts.sum()) + 1
        lengths = np.rint(drawn * sequence_length / len(counts)).astype(np.int64)
        self._lengths = lengths.clip(min=objective.frame + SHORTEST)
        self._vocabulary = Vocabulary([*SPECIAL_TOKENS, *map(str, range(len(SPECIAL_TOKENS), vocab_size))])

        self.sizes = [count]
        self.sequence_length = sequence_length
        self.most_predictions = prediction_counts(sequence_length, mask_tokens, objective)
        self.vocabulary: Vocabulary | None = None
        self.largest_token = vocab_size - 1
        self.fingerprint = f"{vocab_size} {hashlib.sha256(self._lengths.tobytes()).hexdigest()}" + objective.key

    def lengths(self, run: Run) -> np.ndarray:
        return self._lengths[run.start : run.stop]

    def draw(self, runs: list[Run], rng: np.random.Generator) -> Sequences:
        lengths = np.concatenate([self.lengths(run) for run in runs]) - self._objective.frame
        tokens = rng.choice(self._vocabulary.ordinary_ids, lengths.sum())
        passages = Passages(tokens, lengths, rng.integers(1, lengths), np.arange(len(lengths)))
        return exercises(passages, self.most_predictions, self._vocabulary, self._objective, rng)


def _read_counts(path: PathLike) -> list[float]:
    counts = []
    for place, line in read_lines(path):
        try:
            counts += [float(line)] if line.strip() else []
        except ValueError:
            counts.append(np.nan)
        if counts and not 0 <= counts[-1] < np.inf:
            raise Error(f"{path}, line {place}: a count must be a number, at least 0, not {line[:40]!r}.")
    return counts


def _counts(histogram: ArrayLike | PathLike) -> np.ndarray:
    """The number of sequences of length 1, 2 and so on, from a list or from a file with one on each line."""
    name, values = "The histogram", histogram
    if isinstance(histogram, str | os.PathLike):
        name, values = str(histogram), _read_counts(histogram)
    try:
        counts = np.asarray(values, np.float64)
    except (TypeError, ValueError) as error:
        raise Error(f"{name} must hold one count for each length ({error}).") from error
    if counts.ndim != 1 or not np.isfinite(sum(counts.tolist())) or (counts < 0).any() or not counts.any():
        raise Error(f"{name} must hold one count for each length: none negative, and not all zero.")
    return counts
