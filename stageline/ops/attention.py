"""Our own attention, to which the importer brings what exporters spell out."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from stageline.ir.dtypes import FLOAT32, INT64, UINT32, is_float, widened
from stageline.ir.errors import Error, whole_number
from stageline.ir.graph import Node, Shape, Value
from stageline.ir.operators import ATTENTION, ATTENTION_GRAD, DROP, PUT, TAKE, agree, stretches
from stageline.ir.parts import BROADCAST
from stageline.ir.sizes import capacity
from stageline.ops.axes import Axis, aligned
from stageline.ops.helpers import counting
from stageline.ops.tables import Types, axes_of, definition, gradient, multiply_adds_of, signature
from stageline.ops.tensor import Tensor


@signature(ATTENTION)
def attention_signature(
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None = None,
    segments: Value | None = None,
    key: Value | None = None,
    numbers: Value | None = None,
    query_places: Value | None = None,
    key_places: Value | None = None,
    *,
    heads: int,
    padded: Shape | None = None,
    saves: int = 0,
    causal: int = 0,
    window: int = 0,
    ratio: float = 0.0,
    scale: float | None = None,
    **_: Any,
) -> Types:
    """See `Builder.attention`. It drops out only once the compiler gives it a `key` and a `stream`.

    In a shard, `numbers`, [batch, heads], says which of the whole tensor's rows and heads these are. For a backend
    whose gradient needs them, it `saves` so many numbers for each softmax, such as the logarithm of its total.

    Packed, q, k and v are one row of live tokens. Their `places` count through a batch that is `padded` to so many
    rows, queries and keys. The bias and dropout's mask are those of the padded batch. If they are `filled`, the last
    place may repeat. Such copies are no keys, have their original's result, and have no gradient.
    """
    whole_number("heads", heads)
    whole_number("window", window, least=0, most=2**31 - 1)
    if causal not in (0, 1) or isinstance(causal, float) or not 0 <= ratio < 1 or not math.isfinite(scale or 0):
        raise Error("causal must be 0 or 1, the dropout ratio at least 0 and below 1, and the scale finite.")
    if not (is_float(q.dtype) and q.dtype == k.dtype == v.dtype):
        raise Error("Queries, keys and values must have one float type.")
    if any(len(x.shape) != 3 or not isinstance(x.shape[2], int) or x.shape[2] % heads for x in (q, k, v)):
        raise Error(
            f"Queries, keys and values must be [batch, length, width], with a fixed width that {heads} divides."
        )
    if not (agree(q.shape[::2], k.shape[::2]) and agree(k.shape[:2], v.shape[:2])):
        raise Error("Keys must have the batch and width of the queries, and the batch and length of the values.")
    batch, queries, keys = padded or (*q.shape[:2], k.shape[1])
    scores = (batch, heads, queries, keys)
    if bias and not (bias.dtype in (q.dtype, widened(q.dtype)) and stretches(bias.shape, scores)):
        raise Error(f"The bias must have the queries' type and broadcast to the scores, {list(scores)}.")
    if segments and not (segments.dtype.kind in "iu" and all(agree(segments.shape, x.shape[:2]) for x in (q, k))):
        raise Error("Segments must be integers shaped [batch, length], and queries and keys equally long.")
    saved: Types = [(FLOAT32, scores[:3])] * saves
    return [(q.dtype, (*q.shape[:2], v.shape[2])), *saved]


@signature(ATTENTION_GRAD)
def attention_grad_signature(dy: Value, q: Value, k: Value, v: Value, *rest: Value | None, **_: Any) -> Types:
    """The gradients of attention's queries, keys and values. It reads its inputs, and last whatever it saves."""
    return [(x.dtype, x.shape) for x in (q, k, v)]


class AttentionInputs(NamedTuple):
    """As `attention_signature` describes them. One that is left out is None."""

    q: Any
    k: Any
    v: Any
    bias: Any = None
    segments: Any = None
    key: Any = None
    numbers: Any = None
    query_places: Any = None
    key_places: Any = None


def attention_inputs(node: Node) -> AttentionInputs:
    """Of attention, or of its gradient, less what that takes before and after them."""
    inputs = node.inputs[node.op == ATTENTION_GRAD :]
    return AttentionInputs(*inputs[: len(AttentionInputs._fields)])


QUERIES, KEYS = 0, 1


class AttentionParts:
    """The intermediate tensors that attention and its gradients share, each [batch, heads, length, ...]."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bias: Tensor | None = None,
        segments: Tensor | None = None,
        key: Tensor | None = None,
        numbers: Tensor | None = None,
        query_places: Tensor | None = None,
        key_places: Tensor | None = None,
        *,
        heads: int,
        padded: tuple[int, ...] = (),
        filled: int = 0,
        causal: int = 0,
        window: int = 0,
        scale: float | None = None,
        ratio: float = 0.0,
        stream: int = 0,
    ) -> None:
        op = q.op
        self.heads, self.key, self.numbers, self.ratio, self.stream = heads, key, numbers, ratio, stream
        self.scale = attention_scale(q.shape[2], heads, scale)
        self.places, self.padded, self.filled = (query_places, key_places), padded, filled
        self.q, self.k, self.v = self.split(q), self.split(k, KEYS), self.split(v, KEYS)
        scores = self.q @ self.k.swapaxes(2, 3) * self.scale
        if window:
            bias = within_window(bias, self.q.swapaxes(1, 2), self.k.swapaxes(1, 2), window)
        if bias is not None:
            scores = scores + bias
        if segments is not None:
            scores = op.Where(segments[:, None, :, None] == segments[:, None, None, :], scores, -math.inf)
        if causal:
            zero, one = q.builder.constant(0), q.builder.constant(1)
            rows, columns = (op.Range(zero, op.Shape(x)[2], one) for x in (self.q, self.k))
            scores = op.Where(rows[:, None] >= columns, scores, -math.inf)
        self.weights = op.Softmax(scores)
        if bias is not None:  # only a bias can hide every key from a query
            self.weights = op.Where(scores.max(-1, keepdims=True) == -math.inf, 0, self.weights)

    def split(self, x: Tensor, side: int = QUERIES) -> Tensor:
        if self.padded:
            batch, length = self.padded[0], self.padded[1 + side]
            x = x.builder.call(PUT, self.real(x, side), self.places[side], size=batch * length)
            x = x.reshape(batch, length, x.shape[2])
        return x.reshape(0, 0, self.heads, x.shape[2] // self.heads).swapaxes(1, 2)

    def join(self, x: Tensor, side: int = QUERIES) -> Tensor:
        x = x.swapaxes(1, 2).reshape(0, 0, self.heads * x.shape[3])
        return x.builder.call(TAKE, x.reshape(1, -1, x.shape[2]), self.places[side], wrap=0) if self.padded else x

    def real(self, x: Tensor, side: int) -> Tensor:
        places = self.places[side]
        return without_filling(x, places) if self.filled and places is not None else x

    def drop(self, x: Tensor) -> Tensor:
        if self.key is None:
            return x
        numbers, (queries, keys) = self.numbers, x.shape[2:]
        if numbers is not None:
            rows = numbers[:, :, None] * queries + counting(x, queries, UINT32)
            numbers = rows[..., None] * keys + counting(x, keys, UINT32)
        return x.builder.call(DROP, x, self.key, numbers, ratio=self.ratio, stream=self.stream)

    def score_gradient(self, dy: Tensor) -> Tensor:
        d_weights = self.drop(self.split(dy) @ self.v.swapaxes(2, 3))
        return self.weights * (d_weights - (d_weights * self.weights).sum(-1, keepdims=True))


def real_count(places: Tensor) -> Tensor:
    """How many of these rising places there are, less the repeats of the last."""
    return (places < places.max(1, keepdims=True)).astype(INT64).sum(1, keepdims=True) + 1


def without_filling(rows: Tensor, places: Tensor) -> Tensor:
    """`rows`, [1, count, width], with zeros for the repeats of the last place."""
    return rows.op.Where((counting(places, places.shape[1]) < real_count(places))[..., None], rows, 0)


def within_window(bias: Tensor | None, q: Tensor, k: Tensor, window: int) -> Tensor:
    """The bias that also hides the keys outside each query's window. The second axis of q and k is the length."""
    op, zero, one = q.op, q.builder.constant(0), q.builder.constant(1)
    rows, columns = (op.Range(zero, op.Shape(x)[1], one) for x in (q, k))
    inside = q.builder.constant(0, q.dtype) if bias is None else bias
    return op.Where(abs(rows[:, None] - columns) < window, inside, -math.inf)


def attention_scale(width: int, heads: int, scale: float | None) -> float:
    return max(width // heads, 1) ** -0.5 if scale is None else scale


@definition(ATTENTION)
def attention(*inputs: Any, **attrs: Any) -> Tensor:
    parts = AttentionParts(*inputs, **attrs)
    return parts.join(parts.drop(parts.weights) @ parts.v)


@definition(ATTENTION_GRAD)
def attention_grad(dy: Tensor, *inputs: Any, **attrs: Any) -> tuple[Tensor, ...]:
    parts = AttentionParts(*inputs, **attrs)
    d_scores = parts.score_gradient(dy) * parts.scale
    dv = parts.drop(parts.weights).swapaxes(2, 3) @ parts.split(dy)
    gradients = (d_scores @ parts.k, QUERIES), (d_scores.swapaxes(2, 3) @ parts.q, KEYS), (dv, KEYS)
    return tuple(parts.real(parts.join(x, side), side) for x, side in gradients)


@gradient(ATTENTION)
def attention_gradient(dy: Tensor, y: Tensor, *inputs: Any, **attrs: Any) -> tuple[Tensor, ...]:
    gradients = y.builder.call(ATTENTION_GRAD, dy, *inputs, **attrs)
    bias = AttentionInputs(*inputs).bias
    if bias is None:
        return gradients
    return *gradients, AttentionParts(*inputs, **attrs).score_gradient(dy)


@axes_of(ATTENTION, ATTENTION_GRAD)
def attention_axes(node: Node, *_: Any, heads: int, **__: Any) -> Iterator[Axis]:
    bias, dy = attention_inputs(node).bias, node.op == ATTENTION_GRAD
    by_row = AttentionInputs(0, 0, 0, aligned(bias, -4), segments=0, key=BROADCAST, numbers=0)
    by_head = AttentionInputs(2, 2, 2, aligned(bias, -3), segments=BROADCAST, key=BROADCAST, numbers=1)
    for size, dims in ((node.output.shape[0], by_row), (heads, by_head)):
        yield Axis(size, [dims.q] * dy + [dim for dim in dims if dim is not None], [dims.q] * len(node.outputs))


@multiply_adds_of(ATTENTION, ATTENTION_GRAD)
def attention_multiply_adds(node: Node) -> float:
    q, k, v = (x.shape[2] for x in attention_inputs(node)[:3])
    return score_count(node) / node.attrs["heads"] * (q + v if node.op == ATTENTION else q + 2 * k + 2 * v)


def score_count(node: Node) -> float:
    """Causal attention skips most of one half, and a window all beyond it. What packing skips is not counted."""
    q, k = attention_inputs(node)[:2]
    batch, queries, keys = map(capacity, node.attrs.get("padded") or (*q.shape[:2], k.shape[1]))
    seen = min(1, (1 + 64 / max(keys, 1)) / 2) if node.attrs.get("causal") else 1
    if window := node.attrs.get("window"):
        seen = min(seen, (window * (1 if node.attrs.get("causal") else 2) + 64) / max(keys, 1))
    return batch * node.attrs["heads"] * queries * keys * seen
