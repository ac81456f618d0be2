"""Exact match and F1, as SQuAD defines them."""

import re
import string
from collections import Counter
from collections.abc import Iterable, Mapping

from stageline.ir.errors import Error
from stageline.models.bert.squad_data.examples import Example

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def score(examples: Iterable[Example], predictions: Mapping[str, str]) -> dict[str, float]:
    """The "exact_match" and "f1", as percentages, each against a question's most favourable answer.

    A question with no prediction scores 0, an unanswerable one wants "", and one with no answers given does not count.
    """
    labelled = [example for example in examples if example.answers or example.unanswerable]
    if not labelled:
        raise Error("None of the questions has an answer to score against.")
    exact = f1 = 0.0
    for example in labelled:
        if example.id not in predictions:
            continue
        predicted, truths = _words(predictions[example.id]), [_words(answer.text) for answer in example.answers]
        if example.unanswerable:
            exact, f1 = exact + (not predicted), f1 + (not predicted)
        else:
            exact, f1 = exact + (predicted in truths), f1 + max(_f1(predicted, truth) for truth in truths)
    return {"exact_match": 100 * exact / len(labelled), "f1": 100 * f1 / len(labelled)}


def _words(text: str) -> list[str]:
    """The words of an answer, in lower case, without ASCII punctuation or articles."""
    return re.sub(r"\b(?:a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


def _f1(predicted: list[str], truth: list[str]) -> float:
    common = (Counter(predicted) & Counter(truth)).total()
    return 2 * common / (len(predicted) + len(truth)) if common else 0.0
