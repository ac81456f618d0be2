"""BERT's weights, in from TensorFlow, transformers and our own files, and out to transformers."""

from stageline.models.bert.weights.huggingface import from_huggingface, save_huggingface, to_huggingface
from stageline.models.bert.weights.pretrained import Pretrained, load

__all__ = ["Pretrained", "from_huggingface", "load", "save_huggingface", "to_huggingface"]
