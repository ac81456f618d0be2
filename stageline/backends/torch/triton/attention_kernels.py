"""Attention and its gradients, a block of queries and a block of keys at a time, so that no score reaches memory.

The forward kernel saves each query's greatest score and the reciprocal of its softmax's total. A logarithm of both
together would lose the total beside a bias such as float32's lowest number. Dropout's mask is the compiler's own hash.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from stageline.backends.torch.triton.expressions import open_stream, scramble

_LOG2_E = tl.constexpr(1.4426950408889634)


class Rows(NamedTuple):
    """A tensor shaped [batch, length, heads * WIDTH]. A tile of it is PADDED wide."""

    data: Any
    batch_stride: Any
    stride: Any
    WIDTH: Any
    PADDED: Any


class Scores(NamedTuple):
    """All but the queries and keys that decides the weights. What a node does not have is None."""

    heads: Any
    queries: Any
    keys: Any
    scale: Any
    bias: Any
    bias_batch_stride: Any
    bias_head_stride: Any
    bias_query_stride: Any  # None if all queries have one bias
    bias_key_stride: Any
    spans: Any  # for each token, an int64 whose halves are the first and the last place in its segment
    key: Any
    stream: Any  # the stream's number, then the least bits with which a weight is kept
    gain: Any  # of the weights that are kept
    numbers: Any
    CAUSAL: Any
    RAGGED: Any  # whether a block can reach beyond the queries or the keys


@triton.jit
def _block(length: tl.tensor, heads: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """This program's row of the batch, its head, and where its block starts."""
    blocks = tl.cdiv(length, SIZE)
    pair = tl.program_id(0) // blocks
    return (pair // heads).to(tl.int64), pair % heads, tl.program_id(0) % blocks * SIZE


@triton.jit
def _places(x: Rows, batch: tl.tensor, head: tl.tensor, at: tl.tensor) -> tl.tuple:
    columns = tl.arange(0, x.PADDED)[None, :]
    return x.data + batch * x.batch_stride + head * x.WIDTH + (at[:, None] * x.stride + columns), columns < x.WIDTH


@triton.jit
def _load(x: Rows, batch: tl.tensor, head: tl.tensor, at: tl.tensor, length: tl.tensor, s: Scores) -> tl.tensor:
    places, inside = _places(x, batch, head, at)
    return tl.load(places, inside & (at[:, None] < length), 0) if s.RAGGED or x.WIDTH != x.PADDED else tl.load(places)


@triton.jit
def _store(x: Rows, batch: tl.tensor, head: tl.tensor, at: tl.tensor, length: tl.tensor, tile: tl.tensor) -> None:
    places, inside = _places(x, batch, head, at)
    tl.store(places, tile, inside & (at[:, None] < length))


@triton.jit
def _entries(x: tl.tensor, at: tl.tensor, length: tl.tensor, s: Scores) -> tl.tensor:
    return tl.load(x + at, at < length, 0) if s.RAGGED else tl.load(x + at)


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """In float32, three products in TF32 come close to its full precision."""
    return tl.dot(a.to(b.dtype), b, total, input_precision="tf32x3" if b.dtype == tl.float32 else None)


@triton.jit
def _reach(s: Scores, batch: tl.tensor, at: tl.tensor, length: tl.tensor, others: tl.tensor) -> tl.tuple:
    """The range of the other side that shares a segment with any token of the block. The rest is skipped."""
    begin, end = tl.zeros([], tl.int32), tl.zeros([], tl.int32) + others
    if s.spans is not None:
        spans = tl.load(s.spans + batch * length + tl.minimum(at, length - 1))
        begin, end = tl.min(spans.to(tl.int32)), tl.max((spans >> 32).to(tl.int32)) + 1
    return begin, end


@triton.jit
def _scores(products: tl.tensor, s: Scores, batch: tl.tensor, head: tl.tensor, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    """i numbers the queries along one axis of the tile, and j the keys along the other."""
    x = products * s.scale
    if s.bias is not None:
        bias = s.bias + batch * s.bias_batch_stride + head.to(tl.int64) * s.bias_head_stride
        if s.bias_query_stride is None:
            x += tl.load(bias + j * s.bias_key_stride, j < s.keys if s.RAGGED else None).to(tl.float32)
        else:
            places = bias + i.to(tl.int64) * s.bias_query_stride + j * s.bias_key_stride
            x += tl.load(places, (i < s.queries) & (j < s.keys) if s.RAGGED else None).to(tl.float32)
    if s.spans is not None:
        spans = s.spans + batch * s.keys
        same = _entries(spans, i, s.keys, s).to(tl.int32) == _entries(spans, j, s.keys, s).to(tl.int32)
        x = tl.where(same, x, float("-inf"))
    if s.CAUSAL:
        x = tl.where(i >= j, x, float("-inf"))
    if s.RAGGED:
        x = tl.where((i < s.queries) & (j < s.keys), x, float("-inf"))
    return x


@triton.jit
def _draw(s: Scores, batch: tl.tensor, head: tl.tensor) -> tl.tuple:
    """What `_dropped` needs: the hash's start for this head, its salt, and the threshold."""
    start, salt, least = 0, 0, 0
    if s.key is not None:
        pair = batch * s.heads + head
        number = (pair if s.numbers is None else tl.load(s.numbers + pair)).to(tl.uint32)
        start, salt = open_stream(s.key, s.stream)
        start, least = start + (number * s.queries * s.keys).to(tl.uint32), tl.load(s.stream + 1)
    return start, salt, least


@triton.jit
def _dropped(x: tl.tensor, s: Scores, draw: tl.tuple, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    """The gain is left to the caller, who has fewer numbers to multiply."""
    if s.key is not None:
        start, salt, least = draw
        x = tl.where(scramble((i.to(tl.uint32) * s.keys + start).to(tl.uint32) + j.to(tl.uint32), salt) >= least, x, 0)
    return x


@triton.jit
def forward(
    q: Rows,
    k: Rows,
    v: Rows,
    y: Rows,
    tops: tl.tensor,
    shares: tl.tensor,
    s: Scores,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    batch, head, first = _block(s.queries, s.heads, BLOCK)
    i, draw = first + tl.arange(0, BLOCK), _draw(s, batch, head)
    queries = _load(q, batch, head, i, s.queries, s)
    begin, end = _reach(s, batch, i, s.queries, s.keys)
    if s.CAUSAL:
        end = tl.minimum(end, first + BLOCK)

    # The greatest score so far starts finite, so that a hidden key's weight is 0 and never NaN.
    top = tl.full([BLOCK], -3.4028234663852886e38, tl.float32)
    total, result = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK, v.PADDED], tl.float32)
    for start in range(begin // STEP * STEP, end, STEP):
        j = tl.multiple_of(start, STEP) + tl.arange(0, STEP)
        products = _product(queries, tl.trans(_load(k, batch, head, j, s.keys, s)), None)
        scores = _scores(products, s, batch, head, i[:, None], j[None, :])
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp2((scores - higher[:, None]) * _LOG2_E), tl.exp2((top - higher) * _LOG2_E)
        top, total = higher, total * fade + tl.sum(weights, 1)
        weights = _dropped(weights, s, draw, i[:, None], j[None, :])
        result = _product(weights, _load(v, batch, head, j, s.keys, s), result * fade[:, None])

    share = tl.where(total == 0, 0, 1 / total)  # a query that sees no key gives zeros
    _store(y, batch, head, i, s.queries, result * (share * s.gain)[:, None])
    saved = (batch * s.heads + head) * s.queries + i
    tl.store(tops + saved, top, i < s.queries)
    tl.store(shares + saved, share, i < s.queries)


@triton.jit
def queries_gradient(
    q: Rows,
    k: Rows,
    v: Rows,
    y: Rows,
    dy: Rows,
    dq: Rows,
    tops: tl.tensor,
    shares: tl.tensor,
    means: tl.tensor,
    s: Scores,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """It also leaves in `means` each query's weighted mean of its weights' gradients, less dropout's gain."""
    batch, head, first = _block(s.queries, s.heads, BLOCK)
    i, draw = first + tl.arange(0, BLOCK), _draw(s, batch, head)
    queries, d_results = _load(q, batch, head, i, s.queries, s), _load(dy, batch, head, i, s.queries, s)
    saved = (batch * s.heads + head) * s.queries
    top, share = _entries(tops + saved, i, s.queries, s), _entries(shares + saved, i, s.queries, s)
    mean = tl.sum(_load(y, batch, head, i, s.queries, s).to(tl.float32) * d_results.to(tl.float32), 1) / s.gain
    tl.store(means + saved + i, mean, i < s.queries)
    begin, end = _reach(s, batch, i, s.queries, s.keys)
    if s.CAUSAL:
        end = tl.minimum(end, first + BLOCK)

    result = tl.zeros([BLOCK, q.PADDED], tl.float32)
    for start in range(begin // STEP * STEP, end, STEP):
        j = tl.multiple_of(start, STEP) + tl.arange(0, STEP)
        keys = _load(k, batch, head, j, s.keys, s)
        products = _product(queries, tl.trans(keys), None)
        d_weights = _product(d_results, tl.trans(_load(v, batch, head, j, s.keys, s)), None)
        scores = _scores(products, s, batch, head, i[:, None], j[None, :])
        weights = tl.exp2((scores - top[:, None]) * _LOG2_E) * share[:, None]
        d_scores = weights * (_dropped(d_weights, s, draw, i[:, None], j[None, :]) - mean[:, None])
        result = _product(d_scores, keys, result)
    _store(dq, batch, head, i, s.queries, result * (s.scale * s.gain))


@triton.jit
def keys_gradient(
    q: Rows,
    k: Rows,
    v: Rows,
    dy: Rows,
    dk: Rows,
    dv: Rows,
    tops: tl.tensor,
    shares: tl.tensor,
    means: tl.tensor,
    s: Scores,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """And that of the values. Its tiles have a row for each key."""
    batch, head, first = _block(s.keys, s.heads, BLOCK)
    j, draw = first + tl.arange(0, BLOCK), _draw(s, batch, head)
    keys, values = _load(k, batch, head, j, s.keys, s), _load(v, batch, head, j, s.keys, s)
    saved = (batch * s.heads + head) * s.queries
    begin, end = _reach(s, batch, j, s.keys, s.queries)
    if s.CAUSAL:
        begin = tl.maximum(begin, first)

    d_keys, d_values = tl.zeros([BLOCK, k.PADDED], tl.float32), tl.zeros([BLOCK, v.PADDED], tl.float32)
    for start in range(begin // STEP * STEP, end, STEP):
        i = tl.multiple_of(start, STEP) + tl.arange(0, STEP)
        queries, d_results = _load(q, batch, head, i, s.queries, s), _load(dy, batch, head, i, s.queries, s)
        top, share = _entries(tops + saved, i, s.queries, s), _entries(shares + saved, i, s.queries, s)
        mean = _entries(means + saved, i, s.queries, s)
        products = _product(keys, tl.trans(queries), None)
        d_weights = _product(values, tl.trans(d_results), None)
        scores = _scores(products, s, batch, head, i[None, :], j[:, None])
        weights = tl.exp2((scores - top[None, :]) * _LOG2_E) * share[None, :]
        kept = _dropped(weights, s, draw, i[None, :], j[:, None])
        d_values = _product(kept, d_results, d_values)
        d_keys = _product(kept * d_weights - weights * mean[None, :], queries, d_keys)
    _store(dk, batch, head, j, s.keys, d_keys * (s.scale * s.gain))
    _store(dv, batch, head, j, s.keys, d_values * s.gain)
