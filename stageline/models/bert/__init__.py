"""BERT: its graphs, weights, data and training."""

from stageline.models.bert.config import PRESETS, Config
from stageline.models.bert.graphs import inference_model, pretraining_model, squad_model

__all__ = ["PRESETS", "Config", "inference_model", "pretraining_model", "squad_model"]
