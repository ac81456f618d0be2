"""Pretraining data for BERT: from text or stored examples to rows of a fixed shape."""

from stageline.models.bert.data.dataset import Dataset
from stageline.models.bert.data.loading import load_vocabulary
from stageline.models.bert.data.objectives import Objective
from stageline.models.bert.data.opening import generated, open_dataset, read_texts
from stageline.models.bert.data.preparation import Summary, prepare, prepare_documents
from stageline.models.bert.data.vocabulary import Vocabulary

__all__ = [
    "Dataset",
    "Objective",
    "Summary",
    "Vocabulary",
    "generated",
    "load_vocabulary",
    "open_dataset",
    "prepare",
    "prepare_documents",
    "read_texts",
]
