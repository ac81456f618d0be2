"""T5, as in the paper, and its graphs for training and for inference. Their sizes are symbolic."""

import itertools
import math
from typing import Any

import numpy as np
import onnx

from stageline.builder.attending import Visibility
from stageline.builder.builder import Builder
from stageline.models.caching import PARTS, Cache, cache_inputs, for_each_query
from stageline.models.design import Names
from stageline.models.graphs import Devices, Weights, finish, scores, token_inputs
from stageline.models.t5.config import Config
from stageline.models.transformer import Transformer
from stageline.ops.tensor import Tensor

_HEAD_ROWS = 2 / 3  # the head sees the targets alone, which are taken to be a third of all tokens


def training_model(
    config: Config, weights: Weights | None = None, *, devices: Devices = 1, seed: int = 0
) -> onnx.ModelProto:
    """Predicting `labels` in packed rows. Weights that are not given are drawn from `seed`."""
    b = Builder(seed=seed, weights=weights)
    t5 = _T5(b, config, devices, _HEAD_ROWS)
    ids, sources = token_inputs(b, "input_ids", "sequence_ids")
    previous, targets, labels = token_inputs(
        b, "decoder_input_ids", "decoder_sequence_ids", "labels", length="target_length"
    )
    memory = t5.encode(ids, Visibility(segments=sources))
    remembered = Visibility(segments=targets, memory_segments=sources)
    logits = t5.decode(previous, Visibility(segments=targets, causal=True), (memory, remembered))
    with t5.stages.heads():
        return finish(b, config, scores(logits, labels))


def inference_model(config: Config, weights: Weights | None = None, *, devices: Devices = 1) -> onnx.ModelProto:
    """From `input_ids`, `attention_mask` and `decoder_input_ids` to `logits` and `encoder_last_hidden_state`."""
    b = Builder(weights=weights)
    t5 = _T5(b, config.without_dropout(), devices, _HEAD_ROWS)
    ids, mask = token_inputs(b, "input_ids", "attention_mask")
    (previous,) = token_inputs(b, "decoder_input_ids", length="target_length")
    memory = t5.encode(ids, Visibility(mask=mask))
    logits = t5.decode(previous, Visibility(causal=True), (memory, Visibility(mask=mask)))
    return finish(b, config, {"logits": logits, "encoder_last_hidden_state": memory}, logits="target_length")


def cached_models(config: Config, weights: Weights | None = None) -> tuple[onnx.ModelProto, onnx.ModelProto]:
    """For generation: the encoder, which gives each cross-attention's keys and values, and the decoder."""
    config, b = config.without_dropout(), Builder(weights=weights)
    t5 = _T5(b, config)
    ids, mask = token_inputs(b, "input_ids", "attention_mask")
    memory, outputs = t5.encode(ids, Visibility(mask=mask)), {}
    for layer, part in itertools.product(range(config.decoder_layers), PARTS):
        projected = t5.dense(memory, f"decoder/layer{layer}/cross_attention/{part}")
        outputs[f"present.{layer}.encoder.{part}"] = projected.reshape(0, 0, config.heads, -1).swapaxes(1, 2)
    encoder = b.model(outputs)

    b = Builder(weights=weights)
    t5 = _CachedT5(b, config)
    (ids,), (mask,) = token_inputs(b, "input_ids"), token_inputs(b, "encoder_attention_mask", length="source_length")
    logits = t5.decode(ids, Visibility(causal=True), (mask, Visibility(mask=mask)), t5.cache.length)
    return encoder, t5.cache.declared(finish(b, config, {"logits": logits, **t5.cache.present}))


class _T5(Transformer):
    config: Config

    def encode(self, ids: Tensor, seen: Visibility) -> Tensor:
        x, bias = self.embed(ids, "encoder")
        for index in range(self.config.layers):
            with self.stages.layer(index):
                x = self.layer(x, f"encoder/layer{index}", seen._replace(score_bias=bias), scale=1)
        with self.stages.layer(self.config.layers - 1):
            return self.drop(self.norm(x, "encoder/final_norm"), self.config.dropout)

    def decode(
        self, ids: Tensor, seen: Visibility, memory: tuple[Tensor, Visibility], past: Tensor | None = None
    ) -> Tensor:
        c = self.config
        x, bias = self.embed(ids, "decoder", past)
        for index in range(c.decoder_layers):
            with self.stages.layer(c.layers + index):
                x = self.layer(x, f"decoder/layer{index}", seen._replace(score_bias=bias), scale=1, memory=memory)
        with self.stages.heads():
            x = self.drop(self.norm(x, "decoder/final_norm"), c.dropout)
            table = self.weight("tokens/table" if c.tied else "head/table")
            return self.b.op.MatMul(x * c.hidden_size**-0.5 if c.scale_outputs else x, table.T, name="logits")

    def embed(self, ids: Tensor, stack: str, past: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The tokens, and the bias that all layers of the stack add to their scores. `past` counts cached tokens.

        A packed sequence lies in one piece, so its distances are those of the row, and all rows share one bias.
        """
        b, c = self.b, self.config
        with self.stages.embeddings():
            x = self.look_up("tokens", ids)
            places = b.op.Range(0, b.op.Shape(ids)[1], 1)
            keys = places if past is None else b.op.Range(0, past + b.op.Shape(ids)[1], 1) - past
            offsets = b.op.Clip(keys[None, :] - places[:, None], -c.max_distance, c.max_distance)
            buckets = b.constant(bucket_table(c, both_ways=stack == "encoder"))[offsets + c.max_distance]
            table = self.weight(f"{stack}/position_bias")
            return self.drop(x, c.dropout), table[buckets].transpose(2, 0, 1)[None]


class _CachedT5(_T5):
    def __init__(self, b: Builder, config: Config) -> None:
        super().__init__(b, config)
        self.cache = Cache(b, config.design, config.decoder_layers, "decoder.")
        self.remembered = iter(cache_inputs(b, config.design, config.decoder_layers, "encoder.", "source_length"))
        self.attend = self.cache.attend

    def attention(
        self, x: Tensor, source: Tensor, names: Names, seen: Visibility, scale: float | None, rotation: Any = None
    ) -> Tensor:
        if source is x:
            return super().attention(x, source, names, seen, scale)
        assert seen.mask is not None
        q = self.dense(x, f"{names.projections}/query").reshape(0, 0, self.config.heads, -1).swapaxes(1, 2)
        joined = self.b.op.Attention(q, *next(self.remembered), for_each_query(seen.mask, x), scale=float(scale or 1))
        return self.dense(joined.swapaxes(1, 2).reshape(0, 0, -1), names.output)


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
