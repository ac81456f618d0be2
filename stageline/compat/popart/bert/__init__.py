"""The interface of Graphcore's BERT application, over our BERT. docs/popart-bert.md is the manual."""

from stageline.compat.popart.bert.config import BertConfig, ExecutionMode
from stageline.compat.popart.bert.loading import load_initializers_from_tf, load_model_from_tf
from stageline.compat.popart.bert.model import Bert

__all__ = ["Bert", "BertConfig", "ExecutionMode", "load_initializers_from_tf", "load_model_from_tf"]
