"""What the PopART examples check themselves against: Google's BERT in NumPy, on weights with TensorFlow's names."""

import numpy as np

# What makes Graphcore's BERT compute Google's.
GOOGLE = {"attention_bias": True, "projection_bias": True, "layer_norm_eps": 1e-12, "popart_dtype": "FLOAT"}
SMALL = {"vocab_length": 99, "hidden_size": 32, "attention_heads": 4, "max_positional_length": 40}


def random_weights(config):
    width, wide, words = config.hidden_size, config.ff_size, config.vocab_length
    tables = {"word": words, "position": config.max_positional_length, "token_type": 2}
    shapes = {f"bert/embeddings/{name}_embeddings": (rows, width) for name, rows in tables.items()}
    dense = dict.fromkeys(["bert/pooler/dense", "cls/predictions/transform/dense"], (width, width))
    norms = ["bert/embeddings", "cls/predictions/transform"]
    for layer in (f"bert/encoder/layer_{index}" for index in range(config.num_layers)):
        for part in ("self/query", "self/key", "self/value", "output/dense"):
            dense[f"{layer}/attention/{part}"] = width, width
        dense |= {f"{layer}/intermediate/dense": (width, wide), f"{layer}/output/dense": (wide, width)}
        norms += [f"{layer}/attention/output", f"{layer}/output"]
    for scope, shape in dense.items():
        shapes |= {f"{scope}/kernel": shape, f"{scope}/bias": shape[1:]}
    shapes |= {f"{scope}/LayerNorm/{name}": (width,) for scope in norms for name in ("gamma", "beta")}
    shapes |= {"cls/seq_relationship/output_weights": (2, width), "cls/seq_relationship/output_bias": (2,)}
    shapes["cls/predictions/output_bias"] = (words,)
    random = np.random.default_rng(0)
    return {name: np.float32(random.normal(name.endswith("gamma"), 0.2, shape)) for name, shape in shapes.items()}


def logits(weights, config, ids, positions, segments):
    """The masked-word and next-sentence logits at every token of one sequence that has no padding."""

    def dense(x, scope):
        return x @ weights[f"{scope}/kernel"] + weights[f"{scope}/bias"]

    def norm(x, scope):
        unit = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-12)
        return unit * weights[f"{scope}/LayerNorm/gamma"] + weights[f"{scope}/LayerNorm/beta"]

    def gelu(x):
        return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))

    tables = [weights[f"bert/embeddings/{name}_embeddings"] for name in ("word", "position", "token_type")]
    x = norm(np.float64(tables[0][ids]) + tables[1][positions] + tables[2][segments], "bert/embeddings")
    for layer in (f"bert/encoder/layer_{index}" for index in range(config.num_layers)):
        q, k, v = (
            dense(x, f"{layer}/attention/self/{part}").reshape(len(x), config.attention_heads, -1).swapaxes(0, 1)
            for part in ("query", "key", "value")
        )
        context = np.exp(log_softmax(q @ k.swapaxes(1, 2) / np.sqrt(q.shape[-1]))) @ v
        context = context.swapaxes(0, 1).reshape(x.shape)
        x = norm(x + dense(context, f"{layer}/attention/output/dense"), f"{layer}/attention/output")
        x = norm(x + dense(gelu(dense(x, f"{layer}/intermediate/dense")), f"{layer}/output/dense"), f"{layer}/output")
    words = norm(gelu(dense(x, "cls/predictions/transform/dense")), "cls/predictions/transform") @ tables[0].T
    order = np.tanh(dense(x, "bert/pooler/dense")) @ weights["cls/seq_relationship/output_weights"].T
    return words + weights["cls/predictions/output_bias"], order + weights["cls/seq_relationship/output_bias"]


def log_softmax(x):
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
