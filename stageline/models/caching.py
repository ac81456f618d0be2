"""Attention that keeps earlier tokens' keys and values, in inputs and outputs that are named as Optimum names them."""

import numpy as np
import onnx

from stageline.builder.attending import Visibility
from stageline.builder.builder import Builder
from stageline.models.design import Design
from stageline.ops.tensor import Tensor

PARTS = ("key", "value")


def cache_inputs(b: Builder, design: Design, layers: int, stack: str, length: str) -> list[list[Tensor]]:
    shape = ("batch", design.key_heads or design.heads, length, design.head_size or design.width // design.heads)
    return [[b.input(f"past_key_values.{n}.{stack}{part}", "float32", shape) for part in PARTS] for n in range(layers)]


def for_each_query(mask: Tensor, queries: Tensor) -> Tensor:
    """A mask of keys as ONNX Runtime takes it: [batch, 1, queries, keys]."""
    op = mask.op
    return op.Expand(mask.astype("bool")[:, None, None, :], op.Concat([1, 1], op.Shape(queries)[1:2], [1], axis=0))


class Cache:
    """Each call of `attend` is the next layer's, and adds to `present`."""

    def __init__(self, b: Builder, design: Design, layers: int, stack: str = "") -> None:
        self.past, self.stack = cache_inputs(b, design, layers, stack, "past_length"), stack
        self.present: dict[str, Tensor] = {}
        self.length = b.op.Shape(self.past[0][0])[2]
        self._masks: dict[int | None, Tensor | None] = {}  # by window

    def attend(
        self,
        b: Builder,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        heads: int,
        seen: Visibility,
        scale: float | None,
        dropout: float,
    ) -> Tensor:
        layer = len(self.present) // 2
        if seen.window not in self._masks:
            self._masks[seen.window] = self._mask(q, seen)
        how = {"q_num_heads": heads, "kv_num_heads": self.past[layer][0].shape[1], "is_causal": 1}
        how |= {} if scale is None else {"scale": float(scale)}
        result, *present = b.op.Attention(q, k, v, self._masks[seen.window], *self.past[layer], outputs=3, **how)
        self.present |= {f"present.{layer}.{self.stack}{part}": x for part, x in zip(PARTS, present, strict=True)}
        return result

    def _mask(self, q: Tensor, seen: Visibility) -> Tensor | None:
        if seen.mask is None:
            return seen.score_bias
        op, mask = q.op, for_each_query(seen.mask, q)
        if seen.window:
            keys, queries = (op.Range(0, op.Shape(x)[1], 1) for x in (seen.mask, q))
            mask &= queries[:, None] + self.length - keys < seen.window
        return op.Where(mask, 0.0, -np.inf)

    def declared(self, model: onnx.ModelProto) -> onnx.ModelProto:
        """The model, with names for the sizes of what it presents."""
        batch, heads, _, size = self.past[0][0].shape
        shape = onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [batch, heads, "total_length", size])
        for output in (output for output in model.graph.output if output.name in self.present):
            output.type.CopyFrom(shape)
        return model
