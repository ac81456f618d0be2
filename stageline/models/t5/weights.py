"""T5's config and weights, as transformers has them."""

from typing import Any

from stageline.data.values import truth
from stageline.models.t5.config import MODEL_TYPES, Config
from stageline.models.t5.network import inference_model
from stageline.models.weights.config_json import activation_name, read_activation, read_fields
from stageline.models.weights.converter import Converter
from stageline.models.weights.family import Family

_FIELDS = {
    "model_type": "model_type",
    "vocab_size": "vocab_size",
    "d_model": "hidden_size",
    "num_layers": "layers",
    "num_decoder_layers": "decoder_layers",
    "num_heads": "heads",
    "d_kv": "head_size",
    "d_ff": "intermediate_size",
    "dense_act_fn": "activation",
    "is_gated_act": "gated",
    "tie_word_embeddings": "tied",
    "scale_decoder_outputs": "scale_outputs",
    "relative_attention_num_buckets": "buckets",
    "relative_attention_max_distance": "max_distance",
    "layer_norm_epsilon": "norm_epsilon",
    "dropout_rate": "dropout",
    "initializer_factor": "initializer_factor",
    "decoder_start_token_id": "start_token",
    "eos_token_id": "end_token",
    "pad_token_id": "pad_token",
}
_MT5_DEFAULTS = {"vocab_size": 250112, "intermediate_size": 1024, "layers": 8, "heads": 6}


def _read_config(settings: dict[str, Any]) -> Config:
    """Transformers 4 has one switch for tying the head and scaling its input. Transformers 5 always writes that the
    head is tied, says apart whether to scale, which mT5 never does, and unties a head that has values of its own.
    """
    others = ("feed_forward_proj", "n_positions")
    fields = read_fields(settings, {**_FIELDS, "head_dim": "head_size"}, {"is_encoder_decoder": True}, others)
    tied, multilingual = truth("tie_word_embeddings", fields.get("tied", True)), settings.get("model_type") == "mt5"
    form = str(settings.get("feed_forward_proj") or ("gated-gelu" if multilingual else "relu"))
    activation = read_activation(
        "feed_forward_proj", "gelu_new" if form == "gated-gelu" else form.removeprefix("gated-")
    )
    if "activation" in fields:
        activation = read_activation("dense_act_fn", fields["activation"])
    defaults = {"gated": form.startswith("gated-"), "scale_outputs": tied and not multilingual}
    fields = defaults | (_MT5_DEFAULTS if multilingual else {}) | fields
    fields |= {"activation": activation, "tied": tied}
    return Config(**fields, attention_dropout=fields.get("dropout", Config.dropout))


def _write_config(config: Config) -> dict[str, Any]:
    activation = activation_name(config.activation)
    usual = config.gated and config.activation == "gelu_tanh"
    return {
        "is_encoder_decoder": True,
        **{key: getattr(config, field) for key, field in _FIELDS.items()},
        "feed_forward_proj": "gated-gelu" if usual else "gated-" * config.gated + activation,
        "dense_act_fn": activation,
    }


_T5 = Family(
    model_types=MODEL_TYPES,
    read_config=_read_config,
    write_config=_write_config,
    names={
        "^tokens/table": "shared/weight",
        "^head/table": "lm_head/weight",
        "position_bias": "block/0/layer/0/SelfAttention/relative_attention_bias/weight",
        "final_norm": "final_layer_norm",
        r"layer(\d+)/attention": r"block/\1/layer/0/SelfAttention",
        r"layer(\d+)/cross_attention": r"block/\1/layer/1/EncDecAttention",
        r"^encoder/layer(\d+)": r"encoder/block/\1/layer/1",
        r"^decoder/layer(\d+)": r"decoder/block/\1/layer/2",
        "(SelfAttention|EncDecAttention|feed_forward)_norm": "layer_norm",
        "/(q|k|v|o)(uery|ey|alue|utput)/": r"/\1/",
        "/gate/": "/DenseReluDense/wi_0/",
        "/up/": "/DenseReluDense/wi/",
        "/down/": "/DenseReluDense/wo/",
        "(kernel|gain)$": "weight",
    },
    names_if_gated={"/wi/": "/wi_1/"},
    # The first checkpoints have a position bias for cross-attention, which nothing ever read.
    spellings={r".*EncDecAttention\.relative_attention_bias\.weight$": "", r"^(en|de)coder\.embed_tokens": "shared"},
    table="shared.weight",
    head="lm_head.weight",
)

CONVERTER = Converter(Config, [_T5], inference_model)
