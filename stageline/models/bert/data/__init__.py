"""Pretraining data for BERT: from text or stored examples to rows of a fixed shape."""

from stageline.models.bert.data.dataset import Dataset
from stageline.models.bert.data.opening import generated, open_dataset, read_texts
from stageline.models.bert.data.preparation import Summary, prepare, prepare_documents
from stageline.models.bert.data.vocabulary import Vocabulary

__all__ = [
    "Dataset",
    "Summary",
    "Vocabulary",
    "generated",
    "open_dataset",
    "prepare",
    "prepare_documents",
    "read_texts",
]
