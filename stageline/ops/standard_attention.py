"""ONNX's own Attention, and its rotary position embeddings."""

import math

import numpy as np

from stageline.ir.dtypes import BOOL
from stageline.ops.helpers import counting
from stageline.ops.tables import Unsupported, decomposition
from stageline.ops.tensor import Tensor


def by_head(x: Tensor, heads: int) -> Tensor:
    """[batch, head, length, width], which a tensor of rank 4 is already."""
    return x if x.ndim == 4 else x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


def _like(x: Tensor, y: Tensor) -> Tensor:
    """Undoes `by_head`."""
    return x if y.ndim == 4 else x.swapaxes(1, 2).reshape(y.shape)


@decomposition("Attention")
def standard_attention(
    y: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_k: Tensor | None = None,
    past_v: Tensor | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    qk_matmul_output_mode: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    op = y.op
    q, k, v = by_head(q, q_num_heads), by_head(k, kv_num_heads), by_head(v, kv_num_heads)
    past = 0 if past_k is None else past_k.shape[2]
    if past:
        k, v = op.Concat(past_k, k, axis=2), op.Concat(past_v, v, axis=2)
    shared = np.arange(q.shape[1]) // (q.shape[1] // k.shape[1])
    keys, values = (x if x.shape[1] == q.shape[1] else x[:, shared] for x in (k, v))
    scores = q @ keys.swapaxes(2, 3) * (q.shape[3] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * op.Tanh(scores / softcap)
    if mask is not None:
        if mask.shape[-1:] != scores.shape[-1:]:
            raise Unsupported("its mask is shorter than its keys")
        scores = op.Where(mask, scores, -math.inf) if mask.dtype == BOOL else scores + mask.astype(q.dtype)
    if is_causal:
        rows, columns = (counting(y, x.shape[2]) for x in (q, k))
        scores = op.Where(rows[:, None] + past >= columns, scores, -math.inf)
    blind = scores.max(-1, keepdims=True) == -math.inf
    weights = op.Where(blind, 0, op.Softmax(op.Where(blind, 0, scores)))
    return _like(weights @ values, y), k, v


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
    return _like(turned if width == x.shape[3] else x.op.Concat(turned, x[..., width:], axis=3), y)
