"""A small random BERT, and the layouts that TensorFlow's Model Garden stores it in."""

import json

import numpy as np
from data.tensorflow_files import VALUE

from stageline.models.bert.config import Config, head_of, weight_shapes

# Eleven layers, so that ordering their numbers as text would show.
CONFIG = Config(13, hidden_size=8, layers=11, heads=2, intermediate_size=12, max_positions=9, activation="gelu_tanh")
TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cat", "sat", "on", "a", "mat", "##s", "."]


def random_weights(*heads, seed=0):
    rng = np.random.default_rng(seed)
    weights = {name: rng.normal(0, 0.5, shape).astype(np.float32) for name, shape in weight_shapes(CONFIG).items()}
    return {name: values for name, values in weights.items() if head_of(name) in (None, *heads)}


def write_google_config(folder, **changes):
    sizes = {"vocab_size": 13, "hidden_size": 8, "intermediate_size": 12, "max_position_embeddings": 9}
    settings = {**sizes, "num_hidden_layers": 11, "num_attention_heads": 2, "hidden_act": "gelu", **changes}
    (folder / "bert_config.json").write_text(json.dumps(settings))


def model_garden(weights, wrapper, numbered):
    """Tensors by key, and variable names by key. The first encoder numbers its parts; the second names them."""
    tensors, names = {}, {}

    def add(key, name, scope, leaves=("kernel", "bias"), shapes=(None, None)):
        for leaf, shape in zip(leaves, shapes, strict=True):
            tensors[f"{key}/{leaf}{VALUE}"] = weights[f"{scope}/{leaf}"].reshape(shape)
            names[f"{key}/{leaf}{VALUE}"] = f"{name}/{leaf}"

    def part(number, attribute):
        return wrapper + (f"layer_with_weights-{number}" if numbered else attribute)

    norm = ("gamma", "beta")
    for key, name, ours in [
        (part(0, "_embedding_layer"), "word_embeddings", "word"),
        (part(1, "_position_embedding_layer"), "position_embedding", "position"),
        (part(2, "_type_embedding_layer"), "type_embeddings", "token_type"),
    ]:
        tensors[f"{key}/embeddings{VALUE}"] = weights[f"bert/embeddings/{ours}_embeddings"]
        names[f"{key}/embeddings{VALUE}"] = f"{name}/embeddings"
    add(part(3, "_embedding_norm_layer"), "embeddings/layer_norm", "bert/embeddings/LayerNorm", norm)
    for i in range(CONFIG.layers):
        key, name, ours = part(4 + i, f"_transformer_layers/{i}"), f"transformer/layer_{i}", f"bert/encoder/layer_{i}"
        for each in ("query", "key", "value"):
            scopes = f"{key}/_attention_layer/_{each}_dense", f"{name}/self_attention/{each}"
            add(*scopes, f"{ours}/attention/self/{each}", shapes=[(8, 2, 4), (2, 4)])
        scopes = f"{key}/_attention_layer/_output_dense", f"{name}/self_attention/attention_output"
        add(*scopes, f"{ours}/attention/output/dense", shapes=[(2, 4, 8), None])
        scopes = f"{key}/_attention_layer_norm", f"{name}/self_attention_layer_norm"
        add(*scopes, f"{ours}/attention/output/LayerNorm", norm)
        add(f"{key}/_intermediate_dense", f"{name}/intermediate", f"{ours}/intermediate/dense")
        add(f"{key}/_output_dense", f"{name}/output", f"{ours}/output/dense")
        add(f"{key}/_output_layer_norm", f"{name}/output_layer_norm", f"{ours}/output/LayerNorm", norm)
    add(part(4 + CONFIG.layers, "_pooler_layer"), "pooler_transform", "bert/pooler/dense")
    if "cls/predictions/output_bias" in weights:
        transform = "cls/predictions/transform"
        add("masked_lm/dense", f"bert/{transform}/dense", f"{transform}/dense")
        add("masked_lm/layer_norm", f"bert/{transform}/LayerNorm", f"{transform}/LayerNorm", norm)
        tensors[f"masked_lm/output_bias.Sbias{VALUE}"] = weights["cls/predictions/output_bias"]
        names[f"masked_lm/output_bias.Sbias{VALUE}"] = "cls/predictions/output_bias/bias"
        # A shared variable is stored once, under its shortest path.
        words = f"{part(0, '_embedding_layer')}/embeddings{VALUE}"
        for mapping in (tensors, names):
            mapping[f"masked_lm/embedding_table{VALUE}"] = mapping.pop(words)
    return tensors, names
