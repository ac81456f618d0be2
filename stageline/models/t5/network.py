"""T5, as in the paper, and its graphs for training and for inference. Their sizes are symbolic."""

import math
from typing import Any

import numpy as np
import onnx

from stageline.builder import layers
from stageline.builder.builder import Builder
from stageline.builder.initializers import Initializer, normal
from stageline.models.graphs import Devices, Stages, Weights, finish, scores, token_inputs
from stageline.models.t5.config import Config
from stageline.ops.tensor import Tensor

Visible = dict[str, Any]  # the arguments that tell attention which keys a query sees


def training_model(
    config: Config, weights: Weights | None = None, *, devices: Devices = 1, seed: int = 0
) -> onnx.ModelProto:
    """Predicting `labels` in packed rows. Weights that are not given are drawn from `seed`."""
    b = Builder(seed=seed, weights=weights)
    t5 = _T5(b, config, devices)
    ids, sources = token_inputs(b, "input_ids", "sequence_ids")
    previous, targets, labels = token_inputs(
        b, "decoder_input_ids", "decoder_sequence_ids", "labels", length="target_length"
    )
    memory = t5.encode(ids, {"segments": sources})
    logits = t5.decode(previous, {"segments": targets}, memory, {"segments": targets, "memory_segments": sources})
    with t5.stages.heads():
        return finish(b, config, scores(logits, labels))


def inference_model(config: Config, weights: Weights | None = None, *, devices: Devices = 1) -> onnx.ModelProto:
    """From `input_ids`, `attention_mask` and `decoder_input_ids` to `logits` and `encoder_last_hidden_state`."""
    b = Builder(weights=weights)
    t5 = _T5(b, config.without_dropout(), devices)
    ids, mask = token_inputs(b, "input_ids", "attention_mask")
    (previous,) = token_inputs(b, "decoder_input_ids", length="target_length")
    memory = t5.encode(ids, {"mask": mask})
    logits = t5.decode(previous, {}, memory, {"mask": mask})
    return finish(b, config, {"logits": logits, "encoder_last_hidden_state": memory}, logits="target_length")


class _T5:
    def __init__(self, b: Builder, config: Config, devices: Devices) -> None:
        # The head sees the targets alone, which are taken to be a third of all tokens.
        self.b, self.c, self.stages = b, config, Stages(b, config, devices, head_rows=2 / 3)

    def encode(self, ids: Tensor, visible: Visible) -> Tensor:
        x, bias = self.embed(ids, "encoder")
        for index in range(self.c.layers):
            with self.stages.layer(index), self.b.scope(f"encoder/layer{index}"):
                x = self.feed_forward(self.attend(x, "attention", score_bias=bias, **visible))
        with self.stages.layer(self.c.layers - 1):
            return self.drop(self.norm(x, "encoder/final"))

    def decode(self, ids: Tensor, visible: Visible, memory: Tensor, remembered: Visible) -> Tensor:
        b, c = self.b, self.c
        x, bias = self.embed(ids, "decoder")
        for index in range(c.decoder_layers):
            with self.stages.layer(c.layers + index), b.scope(f"decoder/layer{index}"):
                x = self.attend(x, "attention", score_bias=bias, causal=True, **visible)
                x = self.feed_forward(self.attend(x, "cross_attention", memory=memory, **remembered))
        with self.stages.heads():
            x = self.drop(self.norm(x, "decoder/final"))
            init = self.init(1 if c.scale_outputs else c.hidden_size)
            table = b.parameter("tokens/table" if c.tied else "head/table", [c.vocab_size, c.hidden_size], init)
            return b.op.MatMul(x * c.hidden_size**-0.5 if c.scale_outputs else x, table.T, name="logits")

    def embed(self, ids: Tensor, stack: str) -> tuple[Tensor, Tensor]:
        """The tokens, and the bias that all layers of the stack add to their scores.

        A packed sequence lies in one piece, so its distances are those of the row, and all rows share one bias.
        """
        b, c = self.b, self.c
        with self.stages.embeddings():
            x = layers.embedding(ids, c.vocab_size, c.hidden_size, init=self.init(1), name="tokens")
            places = b.op.Range(0, b.op.Shape(ids)[1], 1)
            offsets = b.op.Clip(places[None, :] - places[:, None], -c.max_distance, c.max_distance)
            buckets = b.constant(bucket_table(c, both_ways=stack == "encoder"))[offsets + c.max_distance]
            table = b.parameter(f"{stack}/position_bias", [c.buckets, c.heads], self.init(c.hidden_size))
            return self.drop(x), table[buckets].transpose(2, 0, 1)[None]

    def attend(self, x: Tensor, name: str, **options: Any) -> Tensor:
        c = self.c
        # The scores are not scaled: the queries start that much smaller instead.
        inits = {"query": self.init(c.hidden_size * c.head_size), "output": self.init(c.heads * c.head_size)}
        options |= {"init": self.init(c.hidden_size), "inits": inits, "dropout": c.attention_dropout}
        y = layers.attention(
            self.norm(x, name), c.heads, head_size=c.head_size, scale=1, bias=False, name=name, **options
        )
        return x + self.drop(y)

    def feed_forward(self, x: Tensor) -> Tensor:
        c, y = self.c, self.norm(x, "feed_forward")
        inner = layers.activate(self.dense(y, c.intermediate_size, "gate" if c.gated else "up"), c.activation)
        inner = inner * self.dense(y, c.intermediate_size, "up") if c.gated else inner
        return x + self.drop(self.dense(self.drop(inner), c.hidden_size, "down"))

    def dense(self, x: Tensor, units: int, name: str) -> Tensor:
        return layers.dense(x, units, bias=False, init=self.init(x.shape[-1]), name=name)

    def norm(self, x: Tensor, name: str) -> Tensor:
        return layers.rms_norm(x, epsilon=self.c.norm_epsilon, name=f"{name}_norm")

    def drop(self, x: Tensor) -> Tensor:
        return layers.dropout(x, self.c.dropout)

    def init(self, fan_in: int) -> Initializer:
        return normal(self.c.initializer_factor * fan_in**-0.5)


def bucket_table(c: Config, *, both_ways: bool) -> np.ndarray:
    """The bucket of each offset from a query to a key, from -max_distance to max_distance.

    Half of the buckets hold one distance each, and the rest grow geometrically. The arithmetic is in float32, as it
    was when the weights were trained, because some distances fall exactly on an edge.
    """
    offsets, count = np.arange(-c.max_distance, c.max_distance + 1), c.buckets // 2 if both_ways else c.buckets
    distances, exact = abs(offsets) if both_ways else np.maximum(-offsets, 0), count // 2
    ratios = np.maximum(distances, exact).astype(np.float32) / exact
    far = np.log(ratios, dtype=float).astype(np.float32) / math.log(c.max_distance / exact) * (count - exact)
    buckets = np.where(distances < exact, distances, np.minimum(exact + far.astype(np.int64), count - 1))
    return buckets + count * (both_ways & (offsets > 0))
