"""GPT-2, as in the paper, and its graphs for training and for inference. Their sizes are symbolic."""

from typing import Any

import onnx

from stageline.builder import layers
from stageline.builder.builder import Builder
from stageline.builder.initializers import normal
from stageline.models.gpt.config import Config
from stageline.models.graphs import Devices, Stages, Weights, finish, scores, token_inputs
from stageline.ops.tensor import Tensor


def training_model(
    config: Config, weights: Weights | None = None, *, devices: Devices = 1, seed: int = 0
) -> onnx.ModelProto:
    """Predicting `labels`, the next tokens, in packed rows. Weights that are not given are drawn from `seed`."""
    b = Builder(seed=seed, weights=weights)
    stages = Stages(b, config, devices, head_rows=1)
    ids, positions, sequences, labels = token_inputs(b, "input_ids", "position_ids", "sequence_ids", "labels")
    logits = _gpt(b, config, stages, ids, positions, segments=sequences)
    with stages.heads():
        return finish(b, config, scores(logits, labels))


def inference_model(config: Config, weights: Weights | None = None, *, devices: Devices = 1) -> onnx.ModelProto:
    """From `input_ids` and `attention_mask` to `logits`. Positions count from a row's first real token."""
    b = Builder(weights=weights)
    stages = Stages(b, config, devices, head_rows=1)
    ids, mask = token_inputs(b, "input_ids", "attention_mask")
    with stages.embeddings():
        begun = (b.op.CumSum(mask, 1) > 0).astype("int64")
        positions = b.op.CumSum(begun, 1, exclusive=1)
    return finish(b, config, {"logits": _gpt(b, config.without_dropout(), stages, ids, positions, mask=mask)})


def _gpt(b: Builder, c: Config, stages: Stages, ids: Tensor, positions: Tensor, **visible: Any) -> Tensor:
    init = normal(c.initializer_range)
    with stages.embeddings():
        x = layers.embedding(ids, c.vocab_size, c.hidden_size, init=init, name="tokens")
        x += layers.embedding(positions, c.max_positions, c.hidden_size, init=init, name="positions")
        x = layers.dropout(x, c.embedding_dropout)
    for index in range(c.layers):
        with stages.layer(index), b.scope(f"layer{index}"):
            x = _layer(x, c, index, visible)
    with stages.heads():
        x = layers.layer_norm(x, epsilon=c.norm_epsilon, name="final_norm")
        table = b.parameter("tokens/table" if c.tied else "head/table", [c.vocab_size, c.hidden_size], init)
        return b.op.MatMul(x, table.T, name="logits")


def _layer(x: Tensor, c: Config, index: int, visible: dict[str, Any]) -> Tensor:
    # What is added to the residual stream starts smaller, the more layers add to it.
    init, residual = normal(c.initializer_range), normal(c.initializer_range / (2 * c.layers) ** 0.5)
    scale = ((c.heads / c.hidden_size) ** 0.5 if c.scale_by_width else 1) / (index + 1 if c.scale_by_layer else 1)

    y = layers.layer_norm(x, epsilon=c.norm_epsilon, name="attention_norm")
    options = {"init": init, "inits": {"output": residual}, "dropout": c.attention_dropout, **visible}
    y = layers.attention(y, c.heads, causal=True, scale=scale, **options)
    x += layers.dropout(y, c.dropout)

    y = layers.layer_norm(x, epsilon=c.norm_epsilon, name="feed_forward_norm")
    y = layers.dense(y, c.intermediate_size, c.activation, init=init, name="up")
    return x + layers.dropout(layers.dense(y, c.hidden_size, init=residual, name="down"), c.dropout)
