"""T5's config and weights, as transformers has them."""

import re
from typing import Any

from stageline.data.values import truth
from stageline.ir.errors import Error
from stageline.models.t5.config import MODEL_TYPES, Config
from stageline.models.t5.network import inference_model
from stageline.models.weights.config_json import activation_name, read_activation, read_fields
from stageline.models.weights.converter import HEAD, Converter, Entry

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
_PROJECTIONS = {"q": "query", "k": "key", "v": "value", "o": "output"}


def _read_config(settings: dict[str, Any], own_head: bool) -> Config:
    """Transformers 4 has one switch for tying the head and scaling its input. Transformers 5 always writes that the
    head is tied, says apart whether to scale, which mT5 never does, and unties a head that has values of its own.
    """
    if (model_type := settings.get("model_type", "t5")) not in MODEL_TYPES:
        raise Error(f"model_type is {model_type!r}, not 't5' or 'mt5'.")
    others = ("feed_forward_proj", "n_positions")
    fields = read_fields(settings, {**_FIELDS, "head_dim": "head_size"}, {"is_encoder_decoder": True}, others)
    tied, multilingual = truth("tie_word_embeddings", fields.get("tied", True)), model_type == "mt5"
    form = str(settings.get("feed_forward_proj") or ("gated-gelu" if multilingual else "relu"))
    activation = read_activation(
        "feed_forward_proj", "gelu_new" if form == "gated-gelu" else form.removeprefix("gated-")
    )
    if "activation" in fields:
        activation = read_activation("dense_act_fn", fields["activation"])
    defaults = {"gated": form.startswith("gated-"), "scale_outputs": tied and not multilingual}
    fields = defaults | (_MT5_DEFAULTS if multilingual else {}) | fields
    fields |= {"activation": activation, "tied": tied and not own_head}
    return Config(**fields, attention_dropout=fields.get("dropout", Config.dropout))


def _write_config(config: Config) -> dict[str, Any]:
    activation = activation_name(config.activation)
    usual = config.gated and config.activation == "gelu_tanh"
    return {
        "architectures": [f"{config.model_type.upper()}ForConditionalGeneration"],
        "is_encoder_decoder": True,
        **{key: getattr(config, field) for key, field in _FIELDS.items()},
        "feed_forward_proj": "gated-gelu" if usual else "gated-" * config.gated + activation,
        "dense_act_fn": activation,
    }


def _entries(c: Config) -> dict[str, Entry]:
    width, inner, attended = c.hidden_size, c.intermediate_size, c.heads * c.head_size
    entries = {"shared.weight": Entry(("tokens/table",), (c.vocab_size, width))}

    def add(theirs: str, ours: str, *shape: int) -> None:
        entries[f"{theirs}.weight"] = Entry((ours,), shape, transposed=ours.endswith("kernel"))

    for stack, layers in (("encoder", c.layers), ("decoder", c.decoder_layers)):
        attentions = {"SelfAttention": "attention"} | (
            {"EncDecAttention": "cross_attention"} if stack == "decoder" else {}
        )
        for i in range(layers):
            theirs, ours = f"{stack}.block.{i}.layer", f"{stack}/layer{i}"
            for j, (module, name) in enumerate(attentions.items()):
                add(f"{theirs}.{j}.layer_norm", f"{ours}/{name}_norm/gain", width)
                for letter, part in _PROJECTIONS.items():
                    shape = (attended, width) if part == "output" else (width, attended)
                    add(f"{theirs}.{j}.{module}.{letter}", f"{ours}/{name}/{part}/kernel", *shape)
            theirs = f"{theirs}.{len(attentions)}"
            add(f"{theirs}.layer_norm", f"{ours}/feed_forward_norm/gain", width)
            for module, name in ({"wi_0": "gate", "wi_1": "up"} if c.gated else {"wi": "up"}).items():
                add(f"{theirs}.DenseReluDense.{module}", f"{ours}/{name}/kernel", width, inner)
            add(f"{theirs}.DenseReluDense.wo", f"{ours}/down/kernel", inner, width)
        bias = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias"
        add(bias, f"{stack}/position_bias", c.buckets, c.heads)
        add(f"{stack}.final_layer_norm", f"{stack}/final_norm/gain", width)
    return entries if c.tied else entries | {HEAD: Entry(("head/table",), (c.vocab_size, width))}


def _usual_name(key: str) -> str | None:
    """The first checkpoints have a position bias for cross-attention, which nothing ever read."""
    if key.endswith("EncDecAttention.relative_attention_bias.weight"):
        return None
    return re.sub(r"^(en|de)coder\.embed_tokens", "shared", key)


CONVERTER = Converter(Config, _read_config, _write_config, _entries, _usual_name, inference_model)
