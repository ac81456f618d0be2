"""From start and end logits to answers."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from stageline.ir.errors import Error, whole_number
from stageline.ir.files import PathLike, atomic
from stageline.models.bert.squad_data.windows import Features, Window

PREDICTIONS = "predictions.json"


class Candidate(NamedTuple):
    """A possible answer. The probabilities of a question's candidates sum to 1."""

    text: str
    probability: float
    start_logit: float
    end_logit: float


class _Span(NamedTuple):
    text: str
    start_logit: float
    end_logit: float


def decode(
    features: Features,
    start_logits: ArrayLike,
    end_logits: ArrayLike,
    *,
    n_best: int = 20,
    max_answer: int = 30,
    allow_no_answer: bool | None = None,
) -> dict[str, list[Candidate]]:
    """For each question's id, its `n_best` different answers of at most `max_answer` tokens, the best first.

    With `allow_no_answer`, "" competes too, with the logits of [CLS]. By default it does if any question is marked
    unanswerable.
    """
    n_best, max_answer = whole_number("n_best", n_best), whole_number("max_answer", max_answer)
    starts, ends = _logits("start", start_logits, features), _logits("end", end_logits, features)
    if allow_no_answer is None:
        allow_no_answer = any(example.unanswerable for example in features.examples)
    rows: list[list[int]] = [[] for _ in features.examples]
    for row, window in enumerate(features.windows):
        rows[window.example].append(row)

    candidates = {}
    for example, own in zip(features.examples, rows, strict=True):
        spans: list[_Span] = []
        for row in own:
            spans += _spans(example.context, features.windows[row], starts[row], ends[row], n_best, max_answer)
        if allow_no_answer or not spans:
            # One window that sees an answer outweighs all those that do not.
            spans.append(min((_Span("", float(starts[row, 0]), float(ends[row, 0])) for row in own), key=_total))
        candidates[example.id] = _ranked(spans, n_best)
    return candidates


def best_answers(candidates: dict[str, list[Candidate]]) -> dict[str, str]:
    """For each question's id, the text of its best answer."""
    return {name: ranked[0].text for name, ranked in candidates.items()}


def write_predictions(candidates: dict[str, list[Candidate]], folder: PathLike) -> None:
    """Writes predictions.json and nbest_predictions.json, in the layout of Google's."""
    n_best = {name: [candidate._asdict() for candidate in ranked] for name, ranked in candidates.items()}
    for name, content in (f"nbest_{PREDICTIONS}", n_best), (PREDICTIONS, best_answers(candidates)):
        with atomic(Path(folder, name)) as scratch:
            scratch.write_text(json.dumps(content, indent=2) + "\n")


def _logits(which: str, values: ArrayLike, features: Features) -> np.ndarray:
    logits, shape = np.asarray(values), features.arrays["input_ids"].shape
    if logits.shape != shape:
        raise Error(f"The {which} logits have shape {list(logits.shape)}, but the windows have {list(shape)}.")
    if not np.isfinite(logits[features.arrays["attention_mask"] == 1]).all():
        raise Error(f"The {which} logits are not all finite. Did training diverge?")
    return logits


def _spans(
    context: str, window: Window, starts: np.ndarray, ends: np.ndarray, best: int, longest: int
) -> Iterator[_Span]:
    """The valid pairs among the window's best starts and best ends."""
    starts, ends = (logits[window.first : window.first + len(window.offsets)] for logits in (starts, ends))
    firsts, lasts = (np.argsort(-logits, kind="stable")[:best] for logits in (starts, ends))
    extents = lasts - firsts[:, None]
    valid = window.central[firsts, None] & (extents >= 0) & (extents < longest)
    for i, j in zip(*valid.nonzero(), strict=True):
        first, last = firsts[i], lasts[j]
        yield _Span(
            context[window.offsets[first, 0] : window.offsets[last, 1]], float(starts[first]), float(ends[last])
        )


def _total(span: _Span) -> float:
    return span.start_logit + span.end_logit


def _ranked(spans: list[_Span], count: int) -> list[Candidate]:
    distinct: dict[str, _Span] = {}
    for span in sorted(spans, key=_total, reverse=True):
        distinct.setdefault(span.text, span)
    kept = list(distinct.values())[:count]
    odds = np.exp([_total(span) - _total(kept[0]) for span in kept])
    shares = (odds / odds.sum()).tolist()
    return [Candidate(text, share, start, end) for (text, start, end), share in zip(kept, shares, strict=True)]
