"""ONNX Runtime's operators for decoders. As in `microsoft.py`, a form that a rule does not cover runs as it is."""

from typing import Any, NamedTuple

from stageline.ir.dtypes import INT64
from stageline.ir.operators import MICROSOFT
from stageline.ops.helpers import counting, expand, numbers
from stageline.ops.rules import Rules
from stageline.ops.standard_attention import (
    by_head,
    by_token,
    fused,
    fused_on_cache,
    hiding,
    rotary_embedding,
    spelt_out,
)
from stageline.ops.tensor import Tensor

rule = FOR_DECODERS = Rules()


@rule(f"{MICROSOFT}.RotaryEmbedding")
def rotary(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, **attrs: Any) -> Tensor | None:
    if attrs.get("is_packed_batching"):
        return None
    if positions.ndim < 2:  # that of the first token
        positions = positions.reshape(1, 1) + counting(x, x.shape[-2])
    width = attrs.get("rotary_embedding_dim") or 2 * cos.shape[1]
    how = {"interleaved": attrs.get("interleaved", 0), "num_heads": attrs.get("num_heads") or x.shape[-1] // width}
    return rotary_embedding(x, x, cos, sin, positions, rotary_embedding_dim=width, **how)


class _Inputs(NamedTuple):
    """Of GroupQueryAttention. One that is left out is None."""

    q: Any  # or all three, side by side
    k: Any = None
    v: Any = None
    past_k: Any = None
    past_v: Any = None
    last: Any = None  # the place of each row's last real token
    total: Any = None  # the longest row's tokens, past and new
    cos: Any = None
    sin: Any = None
    positions: Any = None
    bias: Any = None
    sinks: Any = None
    k_scale: Any = None  # of a quantised cache
    v_scale: Any = None
    q_gain: Any = None
    k_gain: Any = None
    new: Any = None  # how many of each row's new tokens are real


@rule(f"{MICROSOFT}.GroupQueryAttention")
def group_query_attention(*inputs: Any, **attrs: Any) -> tuple[Tensor | None, ...] | None:
    """Rows are padded on the right, both in the cache and among the new tokens."""
    x = _Inputs(*inputs)
    if x.total.value.const is None or x.k_scale is not None or attrs.get("sliding_window_cache"):
        return None
    op, length, total = x.q.op, x.q.shape[1], numbers(x.total)[0]
    if x.k is not None and x.k.shape[1] != length:
        return None
    ends = x.last.astype(INT64).reshape(-1, 1) + 1
    is_first = total == length and (x.past_k is None or x.past_k.shape[2] == 0)
    starts = op.Max(ends - (length if x.new is None else x.new.astype(INT64).reshape(-1, 1)), 0)
    places = counting(x.q, length)[None] if is_first else starts + counting(x.q, length)

    q, k, v = _projections(x, places if x.positions is None else x.positions, attrs)
    if not is_first:
        k, v = _appended(x.past_k, k, starts, total), _appended(x.past_v, v, starts, total)
    keys, values = (each if each.shape[2] == total else each[:, :, :total] for each in (k, v))

    columns, rows = counting(q, total), places[:, None, :, None]
    seen, causal = [columns < ends[:, None, None]], attrs.get("causal", 1)
    if (window := attrs.get("local_window_size", -1)) > 0:
        seen.append(columns > rows - window)
    earlier = [columns <= rows] if causal else []

    scale, softcap, wanted = attrs.get("scale") or None, attrs.get("softcap", 0.0), attrs.get("qk_output", 0)
    sinks = q.builder.constant([0], q.dtype) if x.sinks is None and attrs.get("smooth_softmax", 0) > 0 else x.sinks
    if softcap or wanted or sinks is not None:
        steps = spelt_out(q, keys, values, hiding(x.bias, *seen, *earlier), scale, softcap, sinks)
        return by_token(steps.result), k, v, steps.weights if wanted == 2 else None
    if is_first:
        return by_token(fused(q, keys, values, hiding(x.bias, *seen), scale, causal)), k, v
    return by_token(fused_on_cache(q, keys, values, hiding(x.bias, *seen, *earlier), scale)), k, v


def _projections(x: _Inputs, positions: Tensor, attrs: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values by head, with the first two normalised and turned if the node says so."""
    heads, groups, q, k, v = attrs["num_heads"], attrs["kv_num_heads"], x.q, x.k, x.v
    if k is None:
        size = q.shape[2] // (heads + 2 * groups)
        q, k, v = q.op.Split(q, [heads * size, groups * size, groups * size], axis=2)

    def prepared(each: Tensor, gain: Tensor | None, name: str) -> Tensor:
        if gain is not None:
            epsilon = attrs.get(f"{name}_norm_epsilon", attrs.get("qk_norm_epsilon", 1e-6))
            each = each.op.RMSNormalization(each, gain, epsilon=epsilon)
        if not attrs.get("do_rotary"):
            return each
        how = {"interleaved": attrs.get("rotary_interleaved", 0), "rotary_embedding_dim": 2 * x.cos.shape[1]}
        return rotary_embedding(each, each, x.cos, x.sin, positions, **how)

    return prepared(by_head(q, heads), x.q_gain, "q"), prepared(by_head(k, groups), x.k_gain, "k"), by_head(v, groups)


def _appended(past: Tensor | None, new: Tensor, starts: Tensor, total: int) -> Tensor:
    """The cache with each row's new tokens from its own start on, and zeros after them."""
    op, (batch, heads, length, size) = new.op, new.shape
    before = 0 if past is None else past.shape[2]
    zeros = expand(new.builder.constant(0, new.dtype), (batch, heads, 1, size))
    joined = op.Concat(*([] if before == 0 else [past]), new, zeros, axis=2)
    places = counting(new, room := max(before, total))
    origins = op.Where(places < starts, places, op.Min(places - starts, length) + before)
    return op.GatherND(joined, expand(origins[:, None, :, None], (batch, heads, room, 1)), batch_dims=2)
