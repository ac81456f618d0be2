"""A decoder's graphs, for training and for inference. Their sizes are symbolic."""

import onnx

from stageline.builder.attending import Visibility
from stageline.builder.builder import Builder
from stageline.models.caching import Cache
from stageline.models.gpt.config import Config
from stageline.models.graphs import Devices, Weights, finish, scores, token_inputs
from stageline.models.transformer import Transformer
from stageline.ops.tensor import Tensor


def training_model(
    config: Config, weights: Weights | None = None, *, devices: Devices = 1, seed: int = 0
) -> onnx.ModelProto:
    """Predicting `labels`, the next tokens, in packed rows. Weights that are not given are drawn from `seed`."""
    b = Builder(seed=seed, weights=weights)
    decoder = _Decoder(b, config, devices)
    ids, positions, sequences, labels = token_inputs(b, "input_ids", "position_ids", "sequence_ids", "labels")
    logits = decoder.logits(ids, positions, Visibility(segments=sequences, causal=True))
    with decoder.stages.heads():
        return finish(b, config, scores(logits, labels))


def inference_model(config: Config, weights: Weights | None = None, *, devices: Devices = 1) -> onnx.ModelProto:
    """From `input_ids` and `attention_mask` to `logits`. Positions count from a row's first real token."""
    b = Builder(weights=weights)
    decoder = _Decoder(b, config.without_dropout(), devices)
    ids, mask = token_inputs(b, "input_ids", "attention_mask")
    with decoder.stages.embeddings():
        begun = (b.op.CumSum(mask, 1) > 0).astype("int64")
        positions = b.op.CumSum(begun, 1, exclusive=1)
    return finish(b, config, {"logits": decoder.logits(ids, positions, Visibility(mask=mask, causal=True))})


def cached_model(config: Config, weights: Weights | None = None) -> onnx.ModelProto:
    """For generation, with the inputs and outputs that Optimum gives a decoder. The mask covers the past too."""
    b = Builder(weights=weights)
    decoder = _Decoder(b, config.without_dropout())
    (ids,), (mask,) = token_inputs(b, "input_ids"), token_inputs(b, "attention_mask", length="total_length")
    (positions,) = token_inputs(b, "position_ids")
    cache = Cache(b, config.design, config.layers)
    decoder.attend = cache.attend
    logits = decoder.logits(ids, positions, Visibility(mask=mask, causal=True))
    return cache.declared(finish(b, config, {"logits": logits, **cache.present}))


class _Decoder(Transformer):
    config: Config

    def logits(self, ids: Tensor, positions: Tensor, seen: Visibility) -> Tensor:
        with self.stages.embeddings():
            x = self.look_up("tokens", ids)
            if "positions/table" in self.shapes:
                x += self.look_up("positions", positions)
            x = self.drop(x, self.config.embedding_dropout)
        x = self.stack(x, "layer{}", positions, seen)
        with self.stages.heads():
            x = self.norm(x, "final_norm")
            table = self.weight("tokens/table" if self.config.tied else "head/table")
            return self.b.op.MatMul(x, table.T, name="logits")
