"""Llama, and the decoders that are built as it is, such as SmolLM2 and Qwen2."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stageline.builder.initializers import Initializer, normal
from stageline.ir.errors import Error
from stageline.models.architecture import Token
from stageline.models.design import PROJECTIONS, Design, LayerAttention, gated_inner, rotary_frequencies
from stageline.models.gpt import config as gpt
from stageline.models.weights import config_json as json
from stageline.models.weights.family import Family


@dataclass(frozen=True)
class Config(gpt.Config, model_types=("llama", "qwen2")):
    """RMS norms, a gated feed-forward layer, rotary positions and grouped heads. The defaults are transformers'."""

    learnt_positions = False

    model_type: str = "llama"  # type: ignore[misc]
    vocab_size: int = 32000
    hidden_size: int = 4096
    layers: int = 32
    heads: int = 32
    intermediate_size: int = 11008
    max_positions: int = 2048
    activation: str = "silu"
    norm_epsilon: float = 1e-6
    dropout: float = 0.0
    attention_dropout: float = 0.0
    embedding_dropout: float = 0.0
    tied: bool = False
    key_heads: Token = None  # as many as `heads`, unless given
    head_size: Token = None
    attention_bias: bool = False  # Qwen2's queries, keys and values have one in any case
    feed_forward_bias: bool = False
    rope_base: float = 10000.0
    rope_factor: float = 1.0  # by which the slow frequencies are divided
    # In Llama 3, a frequency is slow if it turns fewer times in the original context than the first of these, and fast
    # if more than the second. The third is that context's length.
    rope_ramp: tuple[float, ...] = ()
    window: Token = None
    local_layers: tuple[int, ...] = ()  # those that have the window
    other_end_tokens: tuple[int, ...] = ()

    usual_inner = staticmethod(gated_inner)

    def check_heads(self) -> None:
        if not self.head_size:
            super().check_heads()
        if self.key_heads == 0 or self.heads % (self.key_heads or 1):
            raise Error(f"heads ({self.heads}) must be a multiple of key_heads ({self.key_heads}).")
        self.check_rotary(self.head_size or self.hidden_size // self.heads, self.rope_base, self.rope_factor)

    @property
    def design(self) -> Design:
        biases = list(PROJECTIONS) if self.model_type == "qwen2" else []
        biases += [*PROJECTIONS, "output"] if self.attention_bias else []
        biases += ["feed_forward"] if self.feed_forward_bias else []
        sizes: dict[str, Any] = {"key_heads": self.key_heads, "head_size": self.head_size}
        return replace(super().design, gated=True, rms=True, biases=biases, **sizes)

    def attention_in(self, layer: int) -> LayerAttention:
        frequencies = rotary_frequencies(self.head_size or self.hidden_size // self.heads, self.rope_base)
        kept: Any = 0
        if self.rope_ramp:
            low, high, length = self.rope_ramp
            kept = np.clip((length * frequencies / (2 * math.pi) - low) / (high - low), 0, 1)
        frequencies = kept * frequencies + (1 - kept) * frequencies / self.rope_factor
        return LayerAttention(window=self.window if layer in self.local_layers else None, frequencies=frequencies)

    def matrix_initializer(self, name: str) -> Initializer:
        return normal(self.initializer_range)

    def transformers_class(self, weights: Collection[str]) -> tuple[str, str]:
        return f"{self.model_type.title()}ForCausalLM", ""


def sized_as(preset: gpt.Config) -> Config:
    """With about as many weights as that GPT-2."""
    sizes = {name: getattr(preset, name) for name in ("vocab_size", "hidden_size", "layers", "heads", "max_positions")}
    return Config(**sizes, intermediate_size=Config.usual_inner(preset.hidden_size), tied=True)


_FIELDS = {
    "model_type": "model_type",
    **json.USUAL_FIELDS,
    "num_key_value_heads": "key_heads",
    "head_dim": "head_size",
    "hidden_act": "activation",
    "rms_norm_eps": "norm_epsilon",
    "attention_dropout": "attention_dropout",
    "attention_bias": "attention_bias",
    "mlp_bias": "feed_forward_bias",
    **json.TOKEN_FIELDS,
}
_FIXED = {"rope_interleaved": False, "use_mrope": False, "partial_rotary_factor": 1, "is_encoder_decoder": False}
_READ_HERE = ("rope_theta", "rope_scaling", "rope_parameters", "layer_types", "sliding_window", "use_sliding_window")
_HARMLESS = ("max_window_layers", "pretraining_tp", "is_llama_config", "unsloth_version", "unsloth_fixed")
_QWEN2: dict[str, Any] = {"vocab_size": 151936, "intermediate_size": 22016, "max_positions": 32768}
_RAMP = ("low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


def _read_config(settings: dict[str, Any]) -> Config:
    fields = json.read_fields(settings, _FIELDS, _FIXED, (*_READ_HERE, *_HARMLESS))
    fields["activation"] = json.read_activation("hidden_act", fields.get("activation", "silu"))
    if isinstance(ends := fields.get("end_token"), list):
        fields |= {"end_token": next(iter(ends), None), "other_end_tokens": ends[1:]}
    rope = json.read_rope(settings.get("rope_scaling") or settings.get("rope_parameters"), ("linear", "llama3"))
    fields["rope_base"] = rope.get("rope_theta") or settings.get("rope_theta") or Config.rope_base
    if rope["rope_type"] != "default":
        fields["rope_factor"] = rope.get("factor")
    if rope["rope_type"] == "llama3":
        fields["rope_ramp"] = [rope.get(key) for key in _RAMP]
    if fields["model_type"] != "qwen2":
        return Config(**fields)
    unread: dict[str, Any] = {"attention_bias": False, "feed_forward_bias": False}
    config = Config(**_QWEN2 | fields | unread)
    if not settings.get("use_sliding_window"):
        return config
    usual = range(json.whole(settings, "max_window_layers", 28), config.layers)
    local = json.local_layers(settings, config.layers, usual)
    return replace(config, window=settings.get("sliding_window", 4096), local_layers=local)


def _write_config(config: Config) -> dict[str, Any]:
    """With the rotary settings under their older keys, which every version of transformers reads."""
    settings = json.written(config, _FIELDS) | {"rope_theta": config.rope_base}
    settings |= {"num_key_value_heads": config.key_heads or config.heads}
    if not config.head_size:
        settings.pop("head_dim", None)
    if config.other_end_tokens:
        settings["eos_token_id"] = [config.end_token, *config.other_end_tokens]
    if config.rope_ramp or config.rope_factor != 1:
        kind = {"rope_type": "llama3" if config.rope_ramp else "linear", "factor": config.rope_factor}
        settings["rope_scaling"] = kind | dict(zip(_RAMP, config.rope_ramp, strict=False))
    if config.window and config.local_layers:
        if config.model_type != "qwen2":
            raise Error("The Llama of transformers has no sliding window.")
        settings |= {"use_sliding_window": True, "sliding_window": config.window}
        settings["layer_types"] = json.layer_types(config.layers, config.local_layers)
    return settings


FAMILY = Family(
    model_types=("llama", "qwen2"),
    read_config=_read_config,
    write_config=_write_config,
    names={
        "^tokens/table": "model/embed_tokens/weight",
        "^head/table": "lm_head/weight",
        "^final_norm": "model/norm",
        r"^layer(\d+)": r"model/layers/\1",
        "attention/(q|k|v|o)[a-z]+": r"self_attn/\1_proj",
        "/(gate|up|down)/": r"/mlp/\1_proj/",
        "attention_norm": "input_layernorm",
        "feed_forward_norm": "post_attention_layernorm",
        "(kernel|gain)$": "weight",
    },
    spellings={r".*\.inv_freq$": "", r"^(embed_tokens|layers|norm)\.": r"model.\1."},
    table="model.embed_tokens.weight",
    head="lm_head.weight",
)
