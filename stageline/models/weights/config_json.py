"""Transformers' config.json."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from stageline.data.text import read_json_object
from stageline.data.values import plain
from stageline.ir.errors import Error, unknown, whole_number

# Transformers' names for our activations. The first for each is the one that we write.
ACTIVATION_NAMES = {
    **dict.fromkeys(["gelu", "gelu_python"], "gelu"),
    **dict.fromkeys(["gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_accurate", "gelu_python_tanh"], "gelu_tanh"),
    **dict.fromkeys(["silu", "swish"], "silu"),
    **{name: name for name in ("gelu_tanh", "relu", "tanh", "linear", "quick_gelu", "leaky_relu")},
}

# Keys that do not bear on the logits: bookkeeping, ways of running, other heads, and the settings of generation.
_HARMLESS = """
    architectures model_type transformers_version dtype torch_dtype tokenizer_class finetuning_task prefix
    task_specific_params transformers.js_config use_cache output_past output_attentions output_hidden_states
    return_dict torchscript use_bfloat16 tf_legacy_loss gradient_checkpointing chunk_size_feed_forward
    attn_implementation id2label label2id num_labels problem_type classifier_dropout sep_token_id bos_token_id
    max_length min_length max_new_tokens do_sample early_stopping num_beams num_beam_groups diversity_penalty
    temperature top_k top_p typical_p repetition_penalty length_penalty no_repeat_ngram_size
    encoder_no_repeat_ngram_size bad_words_ids num_return_sequences output_scores return_dict_in_generate
    forced_bos_token_id forced_eos_token_id remove_invalid_values exponential_decay_length_penalty suppress_tokens
    begin_suppress_tokens
""".split()  # noqa: SIM905
# The one value of each that we implement.
_FIXED = {"pruned_heads": {}, "is_decoder": False, "add_cross_attention": False, "tie_encoder_decoder": False}
USUAL_FIELDS = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "num_hidden_layers": "layers",
    "num_attention_heads": "heads",
    "intermediate_size": "intermediate_size",
    "max_position_embeddings": "max_positions",
    "initializer_range": "initializer_range",
    "tie_word_embeddings": "tied",
}
TOKEN_FIELDS = {"bos_token_id": "start_token", "eos_token_id": "end_token", "pad_token_id": "pad_token"}
GLOBAL, LOCAL = "full_attention", "sliding_attention"
_TRANSFORMERS_NAMES = {"num_hidden_layers": "layers", "num_attention_heads": "heads", "hidden_size": "hidden_size"}


def read_settings(path: Path) -> dict[str, Any]:
    return {key: plain(value) for key, value in read_json_object(path).items()}


def read_fields(
    settings: Mapping[str, Any], fields: Mapping[str, str], fixed: Mapping[str, Any], others: Collection[str] | None
) -> dict[str, Any]:
    """The values of the keys in `fields`, under our names. Whatever we do not implement is refused.

    `fixed` gives the only value that a key may have. `others` are keys that the caller reads, or that are harmless.
    With None, any other key is let through, as fine-tuned models of that family bring many.
    """
    fields, fixed = {**fields, **_TRANSFORMERS_NAMES}, {**_FIXED, **fixed}
    values: dict[str, Any] = {}
    for key, value in settings.items():
        if value is None or key.startswith("_"):
            continue
        if key in fields:
            if values.setdefault(fields[key], value) is not value and values[fields[key]] != value:
                raise Error(f"{key} is {value!r}, but another key makes it {values[fields[key]]!r}.")
        elif key in fixed:
            if value != fixed[key]:
                raise Error(f"{key} is {value!r}, which Stageline does not implement.")
        elif others is not None and key not in others and key not in _HARMLESS:
            raise Error(f"Stageline does not implement {key!r}. If it does not change the model, remove it.")
    return values


def written(config: Any, fields: Mapping[str, str]) -> dict[str, Any]:
    """The keys in `fields`, with the config's values."""
    values = vars(config) | {"activation": activation_name(config.activation)}
    return {key: values[name] for key, name in fields.items()}


def whole(settings: Mapping[str, Any], key: str, default: int) -> int:
    return default if settings.get(key) is None else whole_number(key, settings[key], least=0)


def read_object(settings: Mapping[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(value := settings.get(key) or {}, dict):
        raise Error(f"{key} must be an object, not {value!r}.")
    return value


def read_rope(given: Any, kinds: Collection[str] = ()) -> dict[str, Any]:
    """The settings of rotary positions, with a `rope_type` that is the default or one of these `kinds`."""
    rope = read_object({"rope_parameters": given}, "rope_parameters")
    if (kind := rope.get("rope_type") or rope.get("type") or "default") not in ("default", *kinds):
        raise Error(f"rope_type is {kind!r}, which Stageline does not implement.")
    if rope.get("partial_rotary_factor") not in (None, 1):
        raise Error("Stageline does not implement a partial_rotary_factor.")
    return rope | {"rope_type": kind}


def local_layers(settings: Mapping[str, Any], layers: int, usual: Iterable[int]) -> tuple[int, ...]:
    """Those that have a sliding window."""
    if (kinds := settings.get("layer_types")) is None:
        return tuple(usual)
    if not isinstance(kinds, list) or len(kinds) != layers or not all(kind in (GLOBAL, LOCAL) for kind in kinds):
        raise Error(f"layer_types must have {GLOBAL!r} or {LOCAL!r} for each of the {layers} layers.")
    return tuple(layer for layer, kind in enumerate(kinds) if kind == LOCAL)


def layer_types(layers: int, local: Collection[int]) -> list[str]:
    return [LOCAL if layer in local else GLOBAL for layer in range(layers)]


def read_activation(key: str, name: Any) -> str:
    if not isinstance(name, str) or name not in ACTIVATION_NAMES:
        raise unknown(key, name, ACTIVATION_NAMES)
    return ACTIVATION_NAMES[name]


def activation_name(activation: str) -> str:
    return next(theirs for theirs, ours in ACTIVATION_NAMES.items() if ours == activation)
