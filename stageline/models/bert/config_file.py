"""Google's bert_config.json and transformers' config.json, which share their keys but not their "gelu"."""

import difflib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stageline.data.text import read_json_object
from stageline.data.values import plain
from stageline.ir.errors import Error
from stageline.ir.files import PathLike
from stageline.models.bert.config import LEAVES, Config
from stageline.models.weights.config_json import activation_name, read_activation
from stageline.models.weights.family import Family

FIELDS = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "num_hidden_layers": "layers",
    "num_attention_heads": "heads",
    "intermediate_size": "intermediate_size",
    "max_position_embeddings": "max_positions",
    "type_vocab_size": "type_vocab_size",
    "layer_norm_eps": "norm_epsilon",
    "hidden_dropout_prob": "dropout",
    "attention_probs_dropout_prob": "attention_dropout",
    "initializer_range": "initializer_range",
}

_TRANSFORMERS_LEAK = 0.01
_TRANSFORMERS_KEYS = ("model_type", "architectures", "transformers_version")

# Keys that make it another model when they are set to anything but BERT's own value.
_BERT_ONLY = {
    "model_type": ("bert", "another model type"),
    "position_embedding_type": ("absolute", "relative or computed positions"),
    "use_relative_position": (False, "relative positions"),
    "is_decoder": (False, "a decoder"),
    "add_cross_attention": (False, "a decoder"),
    "directionality": ("bidi", "attention in one direction"),
    "pruned_heads": ({}, "pruned attention heads"),
    "pre_layer_norm": (False, "norms before each block"),
    "norm_first": (False, "norms before each block"),
    "num_hidden_groups": (None, "ALBERT's shared layers"),
}


def read_config(path: PathLike, *, from_transformers: bool | None = None, sizes: Mapping[str, int] = {}) -> Config:
    """The config in a JSON file of Google's, of transformers' or of `Config.to_json`.

    `from_transformers` says whether the weights that go with it came from transformers, where that is known.
    `sizes` are Config fields to use where the file is silent.
    """
    settings = read_json_object(path)
    try:
        if "format_version" in settings:
            return Config.from_json(json.dumps(settings))
        settings = {key: plain(value) for key, value in settings.items()}
        return _config(settings, _gelu_is_erf(Path(path).name, settings, from_transformers), sizes)
    except Error as error:
        raise Error(f"{path}: {error}") from None


def transformers_settings(config: Config) -> dict[str, Any]:
    """The content of a config.json that means `config` to transformers."""
    if config.activation == "leaky_relu" and config.relu_leak != _TRANSFORMERS_LEAK:
        raise Error(f"The leaky_relu of transformers has the slope {_TRANSFORMERS_LEAK}, not {config.relu_leak}.")
    settings = {key: getattr(config, field) for key, field in FIELDS.items()}
    return {"model_type": "bert", "hidden_act": activation_name(config.activation), **settings}


BERT = Family(
    model_types=("bert",),
    read_config=lambda settings: _config(settings, True, {}),
    write_config=transformers_settings,
    names={r"layer_(\d+)": r"layer/\1", **LEAVES, "^cls/squad": "qa_outputs"},
    table="bert.embeddings.word_embeddings.weight",
    head="cls.predictions.decoder.weight",
)


def _config(settings: dict[str, Any], erf: bool, sizes: Mapping[str, int]) -> Config:
    _refuse_other_models(settings)
    _refuse_slips(settings)
    fields = {field: settings[key] for key, field in FIELDS.items() if settings.get(key) is not None}
    return Config(**{**sizes, **fields, **_activation(settings.get("hidden_act", "gelu"), erf)})


def _gelu_is_erf(file_name: str, settings: dict[str, Any], from_transformers: bool | None) -> bool:
    """Whoever runs the weights gives "gelu" its meaning: transformers the erf form, Google's code the tanh form."""
    if from_transformers:
        return True  # even with a copy of Google's file, as many converted models have
    if file_name.endswith("bert_config.json"):
        return False  # even with the model_type that people add to convert it
    if any(key in settings for key in _TRANSFORMERS_KEYS):
        return True
    return from_transformers is None and file_name == "config.json"


def _activation(name: Any, erf: bool) -> dict[str, Any]:
    activation = read_activation("hidden_act", name)
    if name == "leaky_relu":
        return {"activation": name, "relu_leak": _TRANSFORMERS_LEAK}
    return {"activation": "gelu_tanh" if name == "gelu" and not erf else activation}


def _refuse_other_models(settings: dict[str, Any]) -> None:
    for key, (expected, meaning) in _BERT_ONLY.items():
        if settings.get(key) and settings[key] != expected:
            raise Error(f"{key} is {settings[key]!r}, which means {meaning}. Only BERT's encoder is supported.")
    if settings.get("embedding_size") not in (None, settings.get("hidden_size")):
        raise Error("embedding_size differs from hidden_size, which means factored embeddings. BERT has none.")


def _refuse_slips(settings: dict[str, Any]) -> None:
    """Unknown keys are let through, since every project adds its own, unless one looks like a key that is missing."""
    missing = [key for key in (*FIELDS, "hidden_act") if key not in settings]
    for key in settings:
        if meant := difflib.get_close_matches(key.lower(), missing, n=1, cutoff=0.86):
            raise Error(f"There is no setting named {key!r}. Did you mean {meant[0]!r}?")
    if settings.get("num_attention_heads") is None and not settings.get("model_type"):
        raise Error("It has no num_attention_heads, so it is not a BERT config of Google's or of transformers'.")
