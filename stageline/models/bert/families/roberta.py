"""RoBERTa, and XLM-R and CamemBERT, which differ from it only in their tokenizers."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from stageline.ir.errors import Error
from stageline.models.architecture import Token
from stageline.models.bert import config as bert
from stageline.models.bert.config_file import BERT, FIELDS
from stageline.models.weights import config_json as json
from stageline.models.weights.family import Family

_CLASSES = {"roberta": "Roberta", "xlm-roberta": "XLMRoberta", "camembert": "Camembert"}


@dataclass(frozen=True)
class Config(bert.Relative, model_types=tuple(_CLASSES)):
    """BERT's layers, with no segments. The rows of the position table up to `pad_token` belong to no position."""

    offered_heads = ("pooler", "mlm", "squad")

    model_type: str = "roberta"  # type: ignore[misc]
    vocab_size: int = 50265
    pad_token: Token = 1
    start_token: Token = 0
    end_token: Token = 2

    @property
    def first_position(self) -> int:
        return (self.pad_token or 0) + 1

    @property
    def head_activation(self) -> str:
        return "gelu"

    def transformers_class(self, weights: Collection[str]) -> tuple[str, str]:
        return self.class_for(weights, _CLASSES[self.model_type], "roberta.")


_FIELDS = {"model_type": "model_type", **FIELDS, "hidden_act": "activation", "tie_word_embeddings": "tied"}
_FIELDS |= json.TOKEN_FIELDS


def _read_config(settings: dict[str, Any]) -> Config:
    fields = json.read_fields(settings, _FIELDS, {"position_embedding_type": "absolute"}, None)
    fields["activation"] = json.read_activation("hidden_act", fields.get("activation", "gelu"))
    rows, unused = json.whole(settings, "max_position_embeddings", 512), json.whole(settings, "pad_token_id", 1) + 1
    if rows <= unused:
        raise Error(f"max_position_embeddings is {rows}, and the first position is row {unused}.")
    fields["max_positions"] = rows - unused
    return Config(**fields)


def _write_config(config: Config) -> dict[str, Any]:
    return json.written(config, _FIELDS) | {"max_position_embeddings": config.max_positions + config.first_position}


FAMILY = Family(
    model_types=tuple(_CLASSES),
    read_config=_read_config,
    write_config=_write_config,
    names={
        "^bert": "roberta",
        "^cls/predictions/transform/LayerNorm": "lm_head/layer_norm",
        "^cls/predictions(/transform)?": "lm_head",
        **BERT.names,
    },
    spellings={
        r".*\.(position|token_type)_ids$": "",
        r"^(embeddings|encoder|pooler)\.": r"roberta.\1.",
    },
    table="roberta.embeddings.word_embeddings.weight",
    head="lm_head.decoder.weight",
    copies={"lm_head.bias": "lm_head.decoder.bias"},
)
