"""The fused operators that ONNX Runtime's optimizer writes, as the operators that they were fused from.

A rule takes the node's inputs and attributes. It gives None for a form that it does not cover, and fewer outputs than
the operator has if it cannot give them all. Such a node runs as it is, on ONNX Runtime, and has no gradient.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stageline.ir.operators import ATTENTION, MICROSOFT
from stageline.ops.rules import Rules
from stageline.ops.tensor import Tensor

_FUSED = rule = Rules()


def _padded(inputs: Sequence[Tensor | None], count: int) -> list[Any]:
    """The inputs, with None for the optional ones at the end that were left out."""
    return [*inputs, *[None] * (count - len(inputs))]


def _plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


@rule("Gelu", "BiasGelu")
def gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return x.op.Gelu(_plus(x, bias))


@rule("FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return x.op.Gelu(_plus(x, bias), approximate="tanh")


@rule("QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return x * x.op.Sigmoid(alpha * x)


@rule("FusedMatMul")
def matmul(a: Tensor, b: Tensor, *, alpha: float = 1.0, transA: int = 0, transB: int = 0, **rest: Any) -> Tensor | None:
    a, b = (x.swapaxes(-1, -2) if flip and x.ndim > 1 else x for x, flip in ((a, transA), (b, transB)))
    return None if any(rest.values()) else a @ b * alpha


@rule("SkipLayerNormalization")
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    gain: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    total = _plus(x, bias) + skip
    return *x.op.LayerNormalization(total, gain, shift, epsilon=epsilon, outputs=3), total


@rule("SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    x: Tensor, skip: Tensor, gain: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Tensor | None, ...]:
    total = _plus(x, bias) + skip
    return x.op.RMSNormalization(total, gain, epsilon=epsilon), None, None, total


@rule("EmbedLayerNormalization")
def embed(ids: Tensor, *inputs: Any, epsilon: float = 1e-12, **_: Any) -> tuple[Tensor, ...]:
    types, words, places, kinds, gain, shift, mask, positions = _padded(inputs, 8)
    total = words[ids] + places[np.arange(ids.shape[1]) if positions is None else positions]
    total = total if types is None else total + kinds[types]
    lengths = ids.builder.constant(np.zeros(ids.shape[0], np.int32)) if mask is None else mask.sum(1)
    return ids.op.LayerNormalization(total, gain, shift, epsilon=epsilon), lengths, total


@rule("Attention")
def attention(x: Tensor, kernel: Tensor, *inputs: Any, qkv_hidden_sizes: Any = None, **attrs: Any) -> Tensor | None:
    bias, mask, past, extra, *rest = _padded(inputs, 4)
    if mask is not None and mask.shape in ((1, 1), (x.shape[0], 1)):  # ONNX Runtime takes these for no mask
        mask = None
    parts = x.op.Split(_plus(x @ kernel, bias), qkv_hidden_sizes or [kernel.shape[1] // 3] * 3, axis=2)
    return multi_head_attention(*parts, None, mask, extra, past, *rest, **attrs)


@rule("MultiHeadAttention")
def multi_head_attention(*inputs: Any, **attrs: Any) -> Tensor | None:
    q, k, v, bias, mask, extra, *cached = _padded(inputs, 6)
    if any(x is not None for x in cached) or attrs.get("do_rotary") or any(x is None or x.ndim != 3 for x in (q, k, v)):
        return None
    if bias is not None:
        biases = q.op.Split(bias, [x.shape[2] for x in (q, k, v)])
        q, k, v = (x + own for x, own in zip((q, k, v), biases, strict=True))
    if mask is not None:
        if (seen := _keys_seen(mask, q.shape[0], q.shape[1], k.shape[1])) is None:
            return None
        hidden = q.op.Where(seen, 0, q.builder.constant(attrs.get("mask_filter_value", -1e4), q.dtype))
        extra = _plus(hidden.reshape(q.shape[0], 1, -1, k.shape[1]), extra)
    causal = attrs.get("unidirectional", 0)
    if causal and q.shape[1] != k.shape[1]:
        return None
    return q.builder.call(
        ATTENTION, q, k, v, extra, heads=attrs["num_heads"], causal=causal, scale=attrs.get("scale") or None
    )


def _keys_seen(mask: Tensor, batch: int, queries: int, keys: int) -> Tensor | None:
    """The mask's shape says what it holds."""
    places = np.arange(keys)
    if mask.shape == (batch,):  # where each row ends
        return mask[:, None] > places
    if mask.shape == (2 * batch,):  # the same, and then where each starts
        return (mask[:batch, None] > places) & (mask[batch:, None] <= places)
    return mask > 0 if mask.shape in ((batch, keys), (batch, 1, keys), (batch, queries, keys)) else None


FUSED = Rules({f"{MICROSOFT}.{name}": each for name, each in _FUSED.items()})


@FUSED("SimplifiedLayerNormalization")  # which the optimizer writes in the standard domain
def rms_norm(x: Tensor, gain: Tensor, **attrs: Any) -> Tensor:
    return x.op.RMSNormalization(x, gain, **attrs)
