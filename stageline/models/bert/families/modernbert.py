"""ModernBERT."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from stageline.builder.initializers import Initializer, truncated_normal
from stageline.ir.errors import Error
from stageline.models.bert import config as bert
from stageline.models.design import PROJECTIONS, Design, LayerAttention, Shapes, gated_inner, rotary_frequencies
from stageline.models.weights import config_json as json
from stageline.models.weights.family import Family


@dataclass(frozen=True)
class Config(bert.Relative, model_types=("modernbert",)):
    """Norms first, a gated feed-forward layer, rotary positions, and a sliding window in most layers.

    The defaults are ModernBERT-base. `dropout` is that inside the feed-forward layers.
    """

    has_types = learnt_positions = False

    model_type: str = "modernbert"  # type: ignore[misc]
    vocab_size: int = 50368
    layers: int = 22
    intermediate_size: int = 1152
    max_positions: int = 8192
    norm_epsilon: float = 1e-5
    dropout: float = 0.0
    attention_dropout: float = 0.0
    embedding_dropout: float = 0.0
    local_span: int = 128  # a local layer sees half as many tokens on each side
    global_layers: tuple[int, ...] = ()  # if they are not every `global_every`-th from the first
    global_every: int = 3
    rope_base: float = 160000.0
    local_rope_base: float = 10000.0
    norm_bias: bool = False
    attention_bias: bool = False
    feed_forward_bias: bool = False
    transform_bias: bool = False  # of the masked-word head's dense layer
    decoder_bias: bool = True
    transform_activation: str = "gelu"

    usual_inner = staticmethod(gated_inner)

    def check_heads(self) -> None:
        super().check_heads()
        self.check_rotary(self.hidden_size // self.heads, self.rope_base, self.local_rope_base)

    @property
    def design(self) -> Design:
        biases = [*PROJECTIONS, "output"] if self.attention_bias else []
        biases += ["feed_forward"] if self.feed_forward_bias else []
        biases += ["norm"] if self.norm_bias else []
        drops = {"output_dropout": self.attention_dropout, "inner_dropout": self.dropout, "feed_forward_dropout": 0.0}
        return replace(super().design, norm_first=True, gated=True, biases=biases, **drops)  # type: ignore[arg-type]

    @property
    def head_activation(self) -> str:
        return self.transform_activation

    @property
    def first_dropout(self) -> float:
        return self.embedding_dropout

    def is_global(self, layer: int) -> bool:
        return layer in self.global_layers if self.global_layers else layer % self.global_every == 0

    def attention_in(self, layer: int) -> LayerAttention:
        base, window = (
            (self.rope_base, None) if self.is_global(layer) else (self.local_rope_base, self.local_span // 2 + 1)
        )
        return LayerAttention(window=window, frequencies=rotary_frequencies(self.hidden_size // self.heads, base))

    def weight_shapes(self) -> Shapes:
        """The embeddings' norm serves the first layer too, and there is one more after the last."""
        absent = set(self.design.norm_shapes(bert.LAYER.format(0) + "/attention/output/LayerNorm"))
        absent |= set() if self.transform_bias else {"cls/predictions/transform/dense/bias"}
        absent |= set() if self.decoder_bias else {"cls/predictions/output_bias"}
        shapes = super().weight_shapes() | self.design.norm_shapes(bert.FINAL_NORM)
        return {name: shape for name, shape in shapes.items() if name not in absent}

    def matrix_initializer(self, name: str) -> Initializer:
        """What is added to the residual stream starts smaller, the more layers add to it."""
        shrink = (2 * self.layers) ** 0.5 if name.endswith("/output/dense/kernel") else 1
        return truncated_normal(self.initializer_range / shrink)

    def transformers_class(self, weights: Collection[str]) -> tuple[str, str]:
        if "squad" in bert.heads_among(weights):
            raise Error("The ModernBERT of transformers has another head for SQuAD. Export this one as ONNX.")
        return self.class_for(weights, "ModernBert", "model.")


def sized_as(preset: bert.Config) -> Config:
    """With about as many weights as that BERT."""
    sizes = {name: getattr(preset, name) for name in ("vocab_size", "hidden_size", "layers", "heads")}
    return Config(**sizes, intermediate_size=Config.usual_inner(preset.hidden_size))


_FIELDS = {
    "model_type": "model_type",
    **json.USUAL_FIELDS,
    "hidden_activation": "activation",
    "norm_eps": "norm_epsilon",
    "mlp_dropout": "dropout",
    "attention_dropout": "attention_dropout",
    "embedding_dropout": "embedding_dropout",
    "local_attention": "local_span",
    "global_attn_every_n_layers": "global_every",
    "global_rope_theta": "rope_base",
    "local_rope_theta": "local_rope_base",
    "norm_bias": "norm_bias",
    "attention_bias": "attention_bias",
    "mlp_bias": "feed_forward_bias",
    "classifier_bias": "transform_bias",
    "decoder_bias": "decoder_bias",
    "classifier_activation": "transform_activation",
    **json.TOKEN_FIELDS,
}
_BASES = {json.GLOBAL: "rope_base", json.LOCAL: "local_rope_base"}


def _read_config(settings: dict[str, Any]) -> Config:
    fields = json.read_fields(settings, _FIELDS, {"causal_mask": False, "is_causal": False, "rope_scaling": None}, None)
    for key in ("hidden_activation", "classifier_activation"):
        fields[_FIELDS[key]] = json.read_activation(key, settings.get(key) or "gelu")
    by_layer = json.read_object(settings, "rope_parameters")
    for kind, name in _BASES.items():
        if base := json.read_rope(by_layer.get(kind)).get("rope_theta"):
            fields[name] = base
    config = Config(**fields)
    usual = [layer for layer in range(config.layers) if not config.is_global(layer)]
    local = json.local_layers(settings, config.layers, usual)
    if local == tuple(usual):
        return config
    return replace(config, global_layers=tuple(x for x in range(config.layers + 1) if x not in local))


def _write_config(config: Config) -> dict[str, Any]:
    settings = json.written(config, _FIELDS) | {"cls_token_id": config.start_token, "sep_token_id": config.end_token}
    settings["classifier_activation"] = json.activation_name(config.transform_activation)
    local = [layer for layer in range(config.layers) if not config.is_global(layer)]
    return settings | {"layer_types": json.layer_types(config.layers, local)}


FAMILY = Family(
    model_types=("modernbert",),
    read_config=_read_config,
    write_config=_write_config,
    names={
        "^bert/embeddings/word_embeddings": "model/embeddings/tok_embeddings/weight",
        "^bert/embeddings/LayerNorm": "model/embeddings/norm",
        f"^{bert.FINAL_NORM}": "model/final_norm",
        r"^bert/encoder/layer_(\d+)": r"model/layers/\1",
        "attention/self/[a-z]+": "attn/Wqkv",
        "attention/output/dense": "attn/Wo",
        "attention/output/LayerNorm": "attn_norm",
        "intermediate/(gate|dense)": "mlp/Wi",
        "output/dense": "mlp/Wo",
        "output/LayerNorm": "mlp_norm",
        "^cls/predictions/transform/dense": "head/dense",
        "^cls/predictions/transform/LayerNorm": "head/norm",
        "^cls/predictions(/decoder)?": "decoder",
        **bert.LEAVES,
    },
    spellings={r"^(embeddings|layers|final_norm)\.": r"model.\1."},
    table="model.embeddings.tok_embeddings.weight",
    head="decoder.weight",
)
