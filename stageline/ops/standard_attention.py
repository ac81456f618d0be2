"""ONNX's own Attention and its rotary position embeddings, in parts that vendors' forms of them share."""

import functools
import math
import operator
from typing import Any, NamedTuple

import numpy as np

from stageline.ir.dtypes import BOOL
from stageline.ir.operators import ATTENTION
from stageline.ir.sizes import same
from stageline.ops.helpers import counting, expand
from stageline.ops.tables import decomposition
from stageline.ops.tensor import Tensor


def by_head(x: Tensor, heads: int) -> Tensor:
    """[batch, head, length, width], which a tensor of rank 4 is already."""
    return x if x.ndim == 4 else x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


def by_token(x: Tensor) -> Tensor:
    """Undoes `by_head`."""
    return x.swapaxes(1, 2).reshape(x.shape[0], x.shape[2], x.shape[1] * x.shape[3])


def hiding(bias: Tensor | None, *seen: Tensor) -> Tensor | None:
    """The bias that also hides each key for which one of the conditions is false."""
    if not seen:
        return bias
    return seen[0].op.Where(functools.reduce(operator.and_, seen), 0.0 if bias is None else bias, -math.inf)


class Spelt(NamedTuple):
    """Attention's steps, each [batch, head, queries, ...]. The first four are ONNX's `qk_matmul_output_mode`."""

    products: Tensor
    capped: Tensor
    scores: Tensor
    weights: Tensor
    result: Tensor


def spelt_out(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    scale: float | None,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
) -> Spelt:
    """All are by head. `sinks` has for each head the score of one more key, whose value is zero."""
    op = q.op
    shared = np.arange(q.shape[1]) // (q.shape[1] // k.shape[1])
    keys, values = (x if x.shape[1] == q.shape[1] else x[:, shared] for x in (k, v))
    products = q @ keys.swapaxes(2, 3) * (q.shape[3] ** -0.5 if scale is None else scale)
    capped = softcap * op.Tanh(products / softcap) if softcap else products
    scores = capped if bias is None else capped + bias.astype(q.dtype)
    if sinks is None:
        blind = scores.max(-1, keepdims=True) == -math.inf
        weights = op.Where(blind, 0, op.Softmax(op.Where(blind, 0, scores)))
    else:
        extra = expand(sinks[:, None, None], (*scores.shape[:3], 1))
        weights = op.Softmax(op.Concat(extra, scores, axis=3))[..., 1:]
    return Spelt(products, capped, scores, weights, weights @ values)


def fused(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float | None, causal: int = 0) -> Tensor:
    """The same result by our own operator, for which each key head is copied for all the heads that share it."""
    heads = q.shape[1]

    def rows(x: Tensor) -> Tensor:
        x = x.swapaxes(1, 2)[:, :, :, None]
        return expand(x, (*x.shape[:3], heads // x.shape[2], x.shape[4])).reshape(*x.shape[:2], -1)

    (result,) = q.builder.emit(
        ATTENTION, [*map(rows, (q, k, v)), bias], {"heads": heads, "causal": causal, "scale": scale}
    )
    return by_head(result, heads)


def fused_on_cache(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float | None) -> Tensor:
    """For a few queries and many keys, which are read where they lie.

    Each key head is an example of its own, whose queries are those of all the heads that share it.
    """
    (batch, heads, length, _), (groups, total) = q.shape, k.shape[1:3]
    examples, queries = batch * groups, heads // groups * length
    if bias is not None:
        bias = expand(bias, (batch, heads, length, total)).reshape(examples, 1, queries, total)
    inputs = [q.reshape(examples, queries, q.shape[3]), *(x.reshape(examples, total, x.shape[3]) for x in (k, v))]
    (result,) = q.builder.emit(ATTENTION, [*inputs, bias], {"heads": 1, "scale": scale})
    return result.reshape(batch, heads, length, v.shape[3])


class Standard:
    """The inputs of ONNX's Attention: by head, with the past before the new keys, and all masks as one bias."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None = None,
        past_k: Tensor | None = None,
        past_v: Tensor | None = None,
        lengths: Tensor | None = None,
        *,
        q_num_heads: int = 0,
        kv_num_heads: int = 0,
        left_window_size: int = -1,
        right_window_size: int = -1,
        **_: Any,
    ) -> None:
        self.q, self.k, self.v = by_head(q, q_num_heads), by_head(k, kv_num_heads), by_head(v, kv_num_heads)
        self.mask, self.lengths, self.window = mask, lengths, (left_window_size, right_window_size)
        self.past = 0 if past_k is None else past_k.shape[2]
        if self.past != 0:
            self.k, self.v = q.op.Concat(past_k, self.k, axis=2), q.op.Concat(past_v, self.v, axis=2)

    def bias(self, causal: int) -> Tensor | None:
        q, mask, total, (left, right) = self.q, self.mask, self.k.shape[2], self.window
        if mask is not None:
            mask = q.op.Where(mask, 0.0, -math.inf) if mask.dtype == BOOL else mask.astype(q.dtype)
            if mask.ndim and not same(mask.shape[-1], total):  # a short mask hides the keys after its end
                rest = expand(q.builder.constant(-math.inf, mask.dtype), (*mask.shape[:-1], total - mask.shape[-1]))
                mask = q.op.Concat(mask, rest, axis=-1)
        keys, places, seen = counting(q, total), counting(q, q.shape[2])[:, None], []
        if self.lengths is None:
            places = places + self.past
        else:  # the queries are the last of each row's real tokens
            ends = self.lengths[:, None, None, None]
            places = places + (ends - q.shape[2])
            seen.append(keys < ends)
        if causal or right >= 0:
            seen.append(keys <= places + (0 if causal else right))
        if left >= 0:
            seen.append(keys >= places - left)
        return hiding(mask, *seen)


@decomposition("Attention")
def standard_attention(y: Tensor, *inputs: Any, **attrs: Any) -> tuple[Tensor, ...]:
    x = Standard(*inputs, **attrs)
    steps = spelt_out(x.q, x.k, x.v, x.bias(attrs.get("is_causal", 0)), attrs.get("scale"), attrs.get("softcap", 0))
    result = steps.result if y.ndim == 4 else by_token(steps.result)
    return result, x.k, x.v, steps[attrs.get("qk_matmul_output_mode", 0)]


@decomposition("RotaryEmbedding")
def rotary_embedding(
    y: Tensor,
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    x = by_head(x, num_heads)
    width = rotary_embedding_dim or x.shape[3]
    cos, sin = ((table if positions is None else table[positions])[:, None, :, : width // 2] for table in (cos, sin))
    if interleaved:
        real, imaginary = x[..., 0:width:2, None], x[..., 1:width:2, None]
        cos, sin = cos[..., None], sin[..., None]
    else:
        real, imaginary = x[..., : width // 2], x[..., width // 2 : width]
    turned = x.op.Concat(cos * real - sin * imaginary, sin * real + cos * imaginary, axis=-1)
    turned = turned.reshape(*x.shape[:3], width)
    turned = turned if width == x.shape[3] else x.op.Concat(turned, x[..., width:], axis=3)
    return turned if y.ndim == 4 else by_token(turned)
