"""DistilBERT."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from stageline.models.architecture import Token
from stageline.models.bert import config as bert
from stageline.models.design import Design
from stageline.models.weights import config_json as json
from stageline.models.weights.family import Family


@dataclass(frozen=True)
class Config(bert.Relative, model_types=("distilbert",)):
    """BERT's layers, with no segments, no pooler, and no dropout after attention."""

    has_types = False

    model_type: str = "distilbert"  # type: ignore[misc]
    layers: int = 6
    pad_token: Token = 0
    sinusoidal: bool = False  # the position table holds waves, and is not trained

    @property
    def design(self) -> Design:
        return replace(super().design, output_dropout=0.0)

    @property
    def fixed_weights(self) -> tuple[str, ...]:
        return (bert.POSITIONS,) if self.sinusoidal else ()

    def transformers_class(self, weights: Collection[str]) -> tuple[str, str]:
        return self.class_for(weights, "DistilBert", "distilbert.")


_FIELDS = {
    "model_type": "model_type",
    "vocab_size": "vocab_size",
    "dim": "hidden_size",
    "n_layers": "layers",
    "n_heads": "heads",
    "hidden_dim": "intermediate_size",
    "max_position_embeddings": "max_positions",
    "sinusoidal_pos_embds": "sinusoidal",
    "activation": "activation",
    "dropout": "dropout",
    "attention_dropout": "attention_dropout",
    "initializer_range": "initializer_range",
    "tie_word_embeddings": "tied",
    **json.TOKEN_FIELDS,
}


def _read_config(settings: dict[str, Any]) -> Config:
    fields = json.read_fields(settings, _FIELDS, {}, None)
    fields["activation"] = json.read_activation("activation", fields.get("activation", "gelu"))
    fields.setdefault("intermediate_size", 3072)
    return Config(**fields)


FAMILY = Family(
    model_types=("distilbert",),
    read_config=_read_config,
    write_config=lambda config: json.written(config, _FIELDS),
    names={
        "^bert": "distilbert",
        r"encoder/layer_(\d+)": r"transformer/layer/\1",
        "self/(q|k|v)[a-z]+": r"\1_lin",
        "attention/output/dense": "attention/out_lin",
        "attention/output/LayerNorm": "sa_layer_norm",
        "intermediate/dense": "ffn/lin1",
        "output/dense": "ffn/lin2",
        "output/LayerNorm": "output_layer_norm",
        "^cls/predictions/transform/dense": "vocab_transform",
        "^cls/predictions/transform/LayerNorm": "vocab_layer_norm",
        "^cls/predictions(/decoder)?": "vocab_projector",
        "^cls/squad": "qa_outputs",
        **bert.LEAVES,
    },
    spellings={r".*\.position_ids$": "", r"^(embeddings|transformer)\.": r"distilbert.\1."},
    table="distilbert.embeddings.word_embeddings.weight",
    head="vocab_projector.weight",
)
