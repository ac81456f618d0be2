"""BERT and its relatives: their graphs, weights, data and training. docs/bert.md is the manual."""

from stageline.models.bert import data, squad_data, weights
from stageline.models.bert.answering import squad
from stageline.models.bert.config import PRESETS, Config
from stageline.models.bert.conversion import export
from stageline.models.bert.families.distilbert import Config as DistilBertConfig
from stageline.models.bert.families.modernbert import Config as ModernBertConfig
from stageline.models.bert.families.roberta import Config as RobertaConfig
from stageline.models.bert.filling import fill_mask
from stageline.models.bert.graphs import inference_model, pretraining_model, squad_model
from stageline.models.bert.latency import warmup
from stageline.models.bert.pretraining import pretrain
from stageline.models.bert.weights import load
from stageline.train.callbacks import Listener

__all__ = [
    "PRESETS",
    "Config",
    "DistilBertConfig",
    "Listener",
    "ModernBertConfig",
    "RobertaConfig",
    "data",
    "export",
    "fill_mask",
    "inference_model",
    "load",
    "pretrain",
    "pretraining_model",
    "squad",
    "squad_data",
    "squad_model",
    "warmup",
    "weights",
]
