"""From BERT's settings to the things that they describe. The layout, the batch and the optimizer are any family's."""

from typing import Any

from stageline.ir.errors import Error
from stageline.models.bert.config import PRESETS, Config, weight_shapes
from stageline.models.bert.data import Vocabulary
from stageline.models.bert.families import modernbert
from stageline.models.bert.settings import ACTIVATIONS, Settings
from stageline.models.training import recipe


def model_config(s: Settings, stored: Config | None, vocab_size: int, vocabulary: Vocabulary | None = None) -> Config:
    modern = s.architecture == "modern"
    if stored and s.architecture and stored.model_type != ("modernbert" if modern else "bert"):
        raise Error(f"The architecture is {s.architecture}, but the weights are those of a {stored.model_type}.")
    presets = {name: modernbert.sized_as(preset) for name, preset in PRESETS.items()} if modern else PRESETS
    usual = None if stored else max(presets["tiny"].max_positions, s.sequence_length or 0)
    own: dict[str, Any] = {"max_positions": s.max_positional_length or usual, "relu_leak": s.relu_leak}
    own["activation"] = s.activation_type and ACTIVATIONS[s.activation_type]
    if isinstance(stored or presets["tiny"], modernbert.Config):
        own["embedding_dropout"] = 0.0 if s.no_dropout else s.dropout_prob
    if modern and vocabulary and not stored:
        own |= {"pad_token": vocabulary.pad, "start_token": vocabulary.cls, "end_token": vocabulary.sep}
    return recipe.model_config(s, presets, stored, vocab_size, **own)


def trainable(s: Settings, config: Config) -> list[str]:
    def frozen(name: str) -> bool:
        return (
            name in config.fixed_weights
            or (not s.update_embedding_dict and name.endswith("word_embeddings"))
            or (not s.attention_bias and "/attention/" in name and name.endswith("/bias"))
            or (not s.projection_bias and name == "cls/predictions/output_bias")
        )

    return [name for name in weight_shapes(config) if not frozen(name)]
