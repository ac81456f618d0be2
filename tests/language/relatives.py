"""Tiny random models of transformers', and the same sequences as it takes them and as we pack them."""

import json

import numpy as np
import torch
import transformers

from stageline.models import gpt, t5

TOKENS = 300
GPT = {"vocab_size": TOKENS, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 64}
GPT |= {"initializer_range": 0.2, "bos_token_id": 0, "eos_token_id": 0}
T5 = {"vocab_size": TOKENS, "d_model": 16, "d_kv": 6, "num_heads": 2, "d_ff": 24, "num_layers": 2}
T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 10, "decoder_start_token_id": 0}
GATED = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
LLAMA = {"vocab_size": TOKENS, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA |= {"num_key_value_heads": 2, "intermediate_size": 24, "max_position_embeddings": 64, "initializer_range": 0.2}
RAMP = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
RAMP |= {"original_max_position_embeddings": 32}
WINDOW = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}

# The family, transformers' class, its config, and whether the head has values of its own.
FORMS = {
    "gpt": (gpt, "GPT2LMHeadModel", GPT, False),
    "gpt untied": (
        gpt,
        "GPT2LMHeadModel",
        GPT | {"tie_word_embeddings": False, "n_inner": 20, "scale_attn_by_inverse_layer_idx": True},
        True,
    ),
    "gpt unscaled": (gpt, "GPT2LMHeadModel", GPT | {"scale_attn_weights": False, "activation_function": "relu"}, True),
    "llama": (gpt, "LlamaForCausalLM", LLAMA | {"tie_word_embeddings": True}, False),
    "llama 3": (
        gpt,
        "LlamaForCausalLM",
        LLAMA | {"rope_parameters": RAMP, "head_dim": 8, "attention_bias": True, "mlp_bias": True},
        True,
    ),
    "qwen2": (gpt, "Qwen2ForCausalLM", LLAMA | WINDOW | {"num_key_value_heads": 1}, True),
    "t5": (t5, "T5ForConditionalGeneration", T5, False),
    "t5 with its own head": (t5, "T5ForConditionalGeneration", T5, True),
    "t5 1.1": (t5, "T5ForConditionalGeneration", T5 | GATED | {"num_decoder_layers": 1}, True),
    "t5 1.1 tied": (t5, "T5ForConditionalGeneration", T5 | GATED | {"feed_forward_proj": "gated-silu"}, False),
    "mt5": (t5, "MT5ForConditionalGeneration", T5, True),
    "mt5 tied": (t5, "MT5ForConditionalGeneration", T5, False),
}


def saved(form, folder, dtype=torch.float32, **saving):
    """Writes a model in which no weight has a special value. Returns our family, and what transformers reads back."""
    family, name, settings, own_head = FORMS[form]
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**settings))
    if own_head:
        model.lm_head.weight = torch.nn.Parameter(0.3 * torch.randn(TOKENS, 16))
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.05 * torch.randn_like(weight)
    model.to(dtype).save_pretrained(folder, **saving)
    return family, theirs(folder)


def theirs(folder):
    kind = getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])
    model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"] and not report["mismatched_keys"]
    return model.eval()


def padded(sequences, value=0):
    longest = max(map(len, sequences))
    return np.array([[*each, *[value] * (longest - len(each))] for each in sequences])


def unpacked(rows, name, numbers):
    """Each packed sequence on its own."""
    pairs = zip(*(rows[key].reshape(-1, rows[key].shape[-1]) for key in (name, numbers)), strict=True)
    return [row[owners == number] for row, owners in pairs for number in range(1, owners.max() + 1)]


def their_loss(model, rows):
    """Transformers' loss for the sequences in our packed rows, one to a row. It shifts the labels itself."""
    sources = unpacked(rows, "input_ids", "sequence_ids")
    if "decoder_input_ids" in rows:
        labels = unpacked(rows, "labels", "decoder_sequence_ids")
    else:  # a sequence that the row's end cuts off has one more token to predict
        lasts = [each[-1:] for each in unpacked(rows, "labels", "sequence_ids")]
        labels = sources = [np.append(ids, last[last >= 0]) for ids, last in zip(sources, lasts, strict=True)]
    feeds = {"input_ids": padded(sources), "attention_mask": padded([0 * x + 1 for x in sources])}
    return model(**{name: torch.tensor(x) for name, x in (feeds | {"labels": padded(labels, -100)}).items()}).loss


def their_logits(model, feeds):
    with torch.no_grad():
        return model(**{name: torch.tensor(x) for name, x in feeds.items()}).logits.numpy()
