"""Attention and its gradients, a block of queries and a block of keys at a time, so that no score reaches memory.

The forward kernel saves each query's greatest score and the reciprocal of its softmax's total. A logarithm of both
together would lose the total beside a bias such as float32's lowest number. Dropout's mask is the compiler's own hash.

Packed tokens keep the programs of their padded batch. Each finds its row's tokens among them, and ends if it has none.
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

    batch: Any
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
    query_places: Any  # if packed: where each row of the batch starts and the last ends, and then each token's place
    key_places: Any
    CAUSAL: Any
    RAGGED: Any  # whether a block can reach beyond the queries or the keys
    IN_STEP: Any  # whether a query and a key of the same number have the same position


@triton.jit
def _block(length: tl.tensor, heads: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """This program's row of the batch, its head, and where its block starts."""
    blocks = tl.cdiv(length, SIZE)
    pair = tl.program_id(0) // blocks
    return (pair // heads).to(tl.int64), pair % heads, tl.program_id(0) % blocks * SIZE


@triton.jit
def _tokens(places: tl.tensor, batch: tl.tensor, length: tl.tensor) -> tl.tuple:
    """Where a row's tokens start, and how many it has."""
    start, count = tl.zeros([], tl.int32), tl.zeros([], tl.int32) + length
    if places is not None:
        start = tl.load(places + batch).to(tl.int32)
        count = tl.load(places + batch + 1).to(tl.int32) - start
    return start, count


@triton.jit
def _positions(
    places: tl.tensor, s: Scores, batch: tl.tensor, at: tl.tensor, tokens: tl.tuple, length: tl.tensor
) -> tl.tensor:
    """Those of a row's tokens in its padded form. Beyond its last token they are out of range."""
    if places is not None:
        found = tl.load(places + s.batch + 1 + tokens[0] + at, at < tokens[1], 0) - batch * length
        at = tl.where(at < tokens[1], found.to(tl.int32), length)
    return at


@triton.jit
def _addresses(x: Rows, batch: tl.tensor, head: tl.tensor, at: tl.tensor, tokens: tl.tuple) -> tl.tuple:
    """And which of them are inside."""
    start, columns = x.data + batch * x.batch_stride + head * x.WIDTH + tokens[0] * x.stride, tl.arange(0, x.PADDED)
    return start + (at[:, None] * x.stride + columns[None, :]), (columns[None, :] < x.WIDTH) & (at[:, None] < tokens[1])


@triton.jit
def _load(x: Rows, batch: tl.tensor, head: tl.tensor, at: tl.tensor, tokens: tl.tuple, s: Scores) -> tl.tensor:
    addresses, inside = _addresses(x, batch, head, at, tokens)
    return tl.load(addresses, inside, 0) if s.RAGGED or x.WIDTH != x.PADDED else tl.load(addresses)


@triton.jit
def _store(x: Rows, batch: tl.tensor, head: tl.tensor, at: tl.tensor, tokens: tl.tuple, tile: tl.tensor) -> None:
    addresses, inside = _addresses(x, batch, head, at, tokens)
    tl.store(addresses, tile, inside)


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
    """i has the queries' positions along one axis of the tile, and j the keys' along the other."""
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
    asking, asked = _tokens(s.query_places, batch, s.queries), _tokens(s.key_places, batch, s.keys)
    if first >= asking[1]:
        return
    i, draw = first + tl.arange(0, BLOCK), _draw(s, batch, head)
    here = _positions(s.query_places, s, batch, i, asking, s.queries)[:, None]
    queries = _load(q, batch, head, i, asking, s)
    begin, end = _reach(s, batch, i, s.queries, asked[1])
    if s.CAUSAL and s.IN_STEP:
        end = tl.minimum(end, first + BLOCK)

    # The greatest score so far starts finite, so that a hidden key's weight is 0 and never NaN.
    top = tl.full([BLOCK], -3.4028234663852886e38, tl.float32)
    total, result = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK, v.PADDED], tl.float32)
    for start in range(begin // STEP * STEP, end, STEP):
        j = tl.multiple_of(start, STEP) + tl.arange(0, STEP)
        there = _positions(s.key_places, s, batch, j, asked, s.keys)[None, :]
        products = _product(queries, tl.trans(_load(k, batch, head, j, asked, s)), None)
        scores = _scores(products, s, batch, head, here, there)
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp2((scores - higher[:, None]) * _LOG2_E), tl.exp2((top - higher) * _LOG2_E)
        top, total = higher, total * fade + tl.sum(weights, 1)
        weights = _dropped(weights, s, draw, here, there)
        result = _product(weights, _load(v, batch, head, j, asked, s), result * fade[:, None])

    share = tl.where(total == 0, 0, 1 / total)  # a query that sees no key gives zeros
    _store(y, batch, head, i, asking, result * (share * s.gain)[:, None])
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
    asking, asked = _tokens(s.query_places, batch, s.queries), _tokens(s.key_places, batch, s.keys)
    if first >= asking[1]:
        return
    i, draw = first + tl.arange(0, BLOCK), _draw(s, batch, head)
    here = _positions(s.query_places, s, batch, i, asking, s.queries)[:, None]
    queries, d_results = _load(q, batch, head, i, asking, s), _load(dy, batch, head, i, asking, s)
    saved = (batch * s.heads + head) * s.queries
    top, share = _entries(tops + saved, i, asking[1], s), _entries(shares + saved, i, asking[1], s)
    mean = tl.sum(_load(y, batch, head, i, asking, s).to(tl.float32) * d_results.to(tl.float32), 1) / s.gain
    tl.store(means + saved + i, mean, i < s.queries)
    begin, end = _reach(s, batch, i, s.queries, asked[1])
    if s.CAUSAL and s.IN_STEP:
        end = tl.minimum(end, first + BLOCK)

    result = tl.zeros([BLOCK, q.PADDED], tl.float32)
    for start in range(begin // STEP * STEP, end, STEP):
        j = tl.multiple_of(start, STEP) + tl.arange(0, STEP)
        there = _positions(s.key_places, s, batch, j, asked, s.keys)[None, :]
        keys = _load(k, batch, head, j, asked, s)
        products = _product(queries, tl.trans(keys), None)
        d_weights = _product(d_results, tl.trans(_load(v, batch, head, j, asked, s)), None)
        scores = _scores(products, s, batch, head, here, there)
        weights = tl.exp2((scores - top[:, None]) * _LOG2_E) * share[:, None]
        d_scores = weights * (_dropped(d_weights, s, draw, here, there) - mean[:, None])
        result = _product(d_scores, keys, result)
    _store(dq, batch, head, i, asking, result * (s.scale * s.gain))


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
    asking, asked = _tokens(s.query_places, batch, s.queries), _tokens(s.key_places, batch, s.keys)
    if first >= asked[1]:
        return
    j, draw = first + tl.arange(0, BLOCK), _draw(s, batch, head)
    here = _positions(s.key_places, s, batch, j, asked, s.keys)[:, None]
    keys, values = _load(k, batch, head, j, asked, s), _load(v, batch, head, j, asked, s)
    saved = (batch * s.heads + head) * s.queries
    begin, end = _reach(s, batch, j, s.keys, asking[1])
    if s.CAUSAL and s.IN_STEP:
        begin = tl.maximum(begin, first)

    d_keys, d_values = tl.zeros([BLOCK, k.PADDED], tl.float32), tl.zeros([BLOCK, v.PADDED], tl.float32)
    for start in range(begin // STEP * STEP, end, STEP):
        i = tl.multiple_of(start, STEP) + tl.arange(0, STEP)
        there = _positions(s.query_places, s, batch, i, asking, s.queries)[None, :]
        queries, d_results = _load(q, batch, head, i, asking, s), _load(dy, batch, head, i, asking, s)
        top, share = _entries(tops + saved, i, asking[1], s), _entries(shares + saved, i, asking[1], s)
        mean = _entries(means + saved, i, asking[1], s)
        products = _product(keys, tl.trans(queries), None)
        d_weights = _product(values, tl.trans(d_results), None)
        scores = _scores(products, s, batch, head, there, here)
        weights = tl.exp2((scores - top[None, :]) * _LOG2_E) * share[None, :]
        kept = _dropped(weights, s, draw, there, here)
        d_values = _product(kept, d_results, d_values)
        d_keys = _product(kept * d_weights - weights * mean[None, :], queries, d_keys)
    _store(dk, batch, head, j, asked, d_keys * (s.scale * s.gain))
    _store(dv, batch, head, j, asked, d_values * s.gain)


@triton.jit
def fill(
    x: tl.tensor,
    places: tl.tensor,
    batch: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    COPY: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Writes the packed rows that follow the real ones, which the other kernels leave out."""
    real, j = tl.load(places + batch).to(tl.int32), tl.arange(0, WIDTH)
    content = tl.load(x + (real - 1) * width + j, j < width) if COPY else tl.zeros([WIDTH], x.dtype.element_ty)
    for row in range(real + tl.program_id(0), count, tl.num_programs(0)):
        tl.store(x + row * width + j, content, j < width)
