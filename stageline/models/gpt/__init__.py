"""GPT-2 and Llama: their graphs, weights and pretraining. docs/gpt-t5.md is the manual."""

from stageline.models.gpt.config import PRESETS, Config
from stageline.models.gpt.corpus import prepare
from stageline.models.gpt.llama import Config as LlamaConfig
from stageline.models.gpt.network import inference_model, training_model
from stageline.models.gpt.pretraining import pretrain
from stageline.models.gpt.weights import CONVERTER
from stageline.train.callbacks import Listener

export, load = CONVERTER.export, CONVERTER.load
save_huggingface, to_huggingface = CONVERTER.save_huggingface, CONVERTER.to_huggingface

__all__ = [
    "PRESETS",
    "Config",
    "Listener",
    "LlamaConfig",
    "export",
    "inference_model",
    "load",
    "prepare",
    "pretrain",
    "save_huggingface",
    "to_huggingface",
    "training_model",
]
