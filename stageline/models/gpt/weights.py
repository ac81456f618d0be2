"""GPT-2's config and weights, as transformers has them."""

import re
from typing import Any

from stageline.data.values import truth
from stageline.ir.errors import Error
from stageline.models.gpt.config import Config
from stageline.models.gpt.network import inference_model
from stageline.models.weights.config_json import activation_name, read_activation, read_fields
from stageline.models.weights.converter import HEAD, Converter, Entry

_FIELDS = {
    "vocab_size": "vocab_size",
    "n_embd": "hidden_size",
    "n_layer": "layers",
    "n_head": "heads",
    "n_inner": "intermediate_size",
    "n_positions": "max_positions",
    "activation_function": "activation",
    "layer_norm_epsilon": "norm_epsilon",
    "resid_pdrop": "dropout",
    "attn_pdrop": "attention_dropout",
    "embd_pdrop": "embedding_dropout",
    "initializer_range": "initializer_range",
    "tie_word_embeddings": "tied",
    "scale_attn_weights": "scale_by_width",
    "scale_attn_by_inverse_layer_idx": "scale_by_layer",
    "bos_token_id": "start_token",
    "eos_token_id": "end_token",
    "pad_token_id": "pad_token",
}
_FIXED = {"is_encoder_decoder": False, "n_special": 0}
# Upcasting asks for float32, which is what we compute in. The rest are for other heads, or left from old releases.
_HARMLESS = """
    reorder_and_upcast_attn n_ctx predict_special_tokens decoder_start_token_id summary_type summary_use_proj
    summary_activation summary_proj_to_labels summary_first_dropout
""".split()  # noqa: SIM905


def _read_config(settings: dict[str, Any], own_head: bool) -> Config:
    if settings.get("model_type", "gpt2") != "gpt2":
        raise Error(f"model_type is {settings['model_type']!r}, not 'gpt2'.")
    fields = read_fields(settings, {**_FIELDS, "max_position_embeddings": "max_positions"}, _FIXED, _HARMLESS)
    fields["activation"] = read_activation("activation_function", fields.get("activation", "gelu_new"))
    fields["tied"] = truth("tie_word_embeddings", fields.get("tied", True)) and not own_head
    return Config(**fields)


def _write_config(config: Config) -> dict[str, Any]:
    settings = {key: getattr(config, field) for key, field in _FIELDS.items()}
    settings["activation_function"] = activation_name(config.activation)
    return {"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2", **settings}


def _entries(c: Config) -> dict[str, Entry]:
    width, inner = c.hidden_size, c.intermediate_size
    entries = {
        "transformer.wte.weight": Entry(("tokens/table",), (c.vocab_size, width)),
        "transformer.wpe.weight": Entry(("positions/table",), (c.max_positions, width)),
    }

    def add(theirs: str, ours: list[str], *shape: int) -> None:
        """A dense layer, or with one size a norm."""
        role = "kernel" if len(shape) == 2 else "gain"
        entries[f"transformer.{theirs}.weight"] = Entry(tuple(f"{name}/{role}" for name in ours), shape)
        entries[f"transformer.{theirs}.bias"] = Entry(tuple(f"{name}/bias" for name in ours), shape[-1:])

    for i in range(c.layers):
        add(f"h.{i}.ln_1", [f"layer{i}/attention_norm"], width)
        add(f"h.{i}.attn.c_attn", [f"layer{i}/attention/{part}" for part in ("query", "key", "value")], width, width)
        add(f"h.{i}.attn.c_proj", [f"layer{i}/attention/output"], width, width)
        add(f"h.{i}.ln_2", [f"layer{i}/feed_forward_norm"], width)
        add(f"h.{i}.mlp.c_fc", [f"layer{i}/up"], width, inner)
        add(f"h.{i}.mlp.c_proj", [f"layer{i}/down"], inner, width)
    add("ln_f", ["final_norm"], width)
    return entries if c.tied else entries | {HEAD: Entry(("head/table",), (c.vocab_size, width))}


def _usual_name(key: str) -> str | None:
    """Older files hold the causal mask, and those of the model without its head have no prefix."""
    if re.search(r"\.attn\.(masked_)?bias$", key):
        return None
    return key if key == HEAD else "transformer." + key.removeprefix("transformer.")


CONVERTER = Converter(Config, _read_config, _write_config, _entries, _usual_name, inference_model)
