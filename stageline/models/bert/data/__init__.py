"""Pretraining data for BERT: from text or stored examples to rows of a fixed shape."""

from stageline.models.bert.data.dataset import Dataset
from stageline.models.bert.data.opening import generated, input_kind, open_dataset, read_texts
from stageline.models.bert.data.preparation import Summary, prepare, prepare_documents
from stageline.models.bert.data.sequences import IGNORED
from stageline.models.bert.data.vocabulary import Vocabulary

__all__ = [
    "IGNORED",
    "Dataset",
    "Summary",
    "Vocabulary",
    "generated",
    "input_kind",
    "open_dataset",
    "prepare",
    "prepare_documents",
    "read_texts",
]
