"""GPT-2's config and weights, as transformers has them."""

from typing import Any

from stageline.data.values import truth
from stageline.models.gpt import llama
from stageline.models.gpt.config import Config
from stageline.models.gpt.network import inference_model
from stageline.models.weights.config_json import read_activation, read_fields, written
from stageline.models.weights.converter import Converter
from stageline.models.weights.family import Family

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


def _read_config(settings: dict[str, Any]) -> Config:
    fields = read_fields(settings, {**_FIELDS, "max_position_embeddings": "max_positions"}, _FIXED, _HARMLESS)
    fields["activation"] = read_activation("activation_function", fields.get("activation", "gelu_new"))
    fields["tied"] = truth("tie_word_embeddings", fields.get("tied", True))
    return Config(**fields)


_GPT2 = Family(
    model_types=("gpt2",),
    read_config=_read_config,
    write_config=lambda config: {"model_type": "gpt2", **written(config, _FIELDS)},
    names={
        "^head/table": "lm_head/weight",
        "^tokens": "transformer/wte",
        "^positions": "transformer/wpe",
        "^final_norm": "transformer/ln_f",
        r"^layer(\d+)": r"transformer/h/\1",
        "attention/(query|key|value)": "attn/c_attn",
        "attention/output": "attn/c_proj",
        "attention_norm": "ln_1",
        "feed_forward_norm": "ln_2",
        "/up/": "/mlp/c_fc/",
        "/down/": "/mlp/c_proj/",
        "(table|kernel|gain)$": "weight",
    },
    # Older files hold the causal mask, and those of the model without its head have no prefix.
    spellings={r"^(?!transformer\.|lm_head\.weight)": "transformer.", r".*\.attn\.(masked_)?bias$": ""},
    table="transformer.wte.weight",
    head="lm_head.weight",
    transposes=False,
)

CONVERTER = Converter(Config, [_GPT2, llama.FAMILY], inference_model)
