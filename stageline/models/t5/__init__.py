"""T5, in its first form and in the gated one of 1.1, mT5 and Flan-T5. docs/gpt-t5.md is the manual."""

from stageline.models.t5.config import PRESETS, Config
from stageline.models.t5.finetuning import finetune
from stageline.models.t5.network import inference_model, training_model
from stageline.models.t5.rows import PairRows
from stageline.models.t5.weights import CONVERTER
from stageline.train.callbacks import Listener

export, load = CONVERTER.export, CONVERTER.load
save_huggingface, to_huggingface = CONVERTER.save_huggingface, CONVERTER.to_huggingface

__all__ = [
    "PRESETS",
    "Config",
    "Listener",
    "PairRows",
    "export",
    "finetune",
    "inference_model",
    "load",
    "save_huggingface",
    "to_huggingface",
    "training_model",
]
