"""SQuAD, apart from the model: questions in, windows out; logits in, answers and their scores out."""

from stageline.models.bert.squad_data.decoding import Candidate, best_answers, decode, write_predictions
from stageline.models.bert.squad_data.examples import Answer, Example, read_examples
from stageline.models.bert.squad_data.scoring import score
from stageline.models.bert.squad_data.windows import Features, features

__all__ = [
    "Answer",
    "Candidate",
    "Example",
    "Features",
    "best_answers",
    "decode",
    "features",
    "read_examples",
    "score",
    "write_predictions",
]
