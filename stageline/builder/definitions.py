"""What composite operators compute, in simpler standard ones.

A backend that has no kernel for an operator runs its definition. Files carry the definitions of our own operators
as functions, so attention's holds for symbolic shapes too.
"""

import math
from typing import Any

import numpy as np

from stageline.builder.rules import Rules
from stageline.builder.tensor import Tensor
from stageline.ir.dtypes import INT32, INT64, UINT32
from stageline.ir.limits import check_steps
from stageline.ir.operators import (
    ATTENTION,
    ATTENTION_GRAD,
    CHECKPOINT,
    CROSS_ENTROPY,
    DETACH,
    DROP,
    PUT,
    RANDOM_BITS,
    TAKE,
    TAP,
    WITH_GRADIENT,
)
from stageline.ir.sizes import Size, room

definition = DEFINITIONS = Rules()


@definition("Softmax")
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    powers = x.op.Exp(x - x.max(axis, keepdims=True))
    return powers * (1 / powers.sum(axis, keepdims=True))


@definition("LogSoftmax")
def log_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    shifted = x - x.max(axis, keepdims=True)
    return shifted - x.op.Log(x.op.Exp(shifted).sum(axis, keepdims=True))


def mean_from(x: Tensor, axis: int) -> Tensor:
    """The mean over `axis` and every axis after it."""
    return x.sum(range(axis % x.ndim, x.ndim), keepdims=True) / math.prod(x.shape[axis:])


@definition("LayerNormalization")
def layer_norm(
    x: Tensor, gain: Tensor, shift: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5, **_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    mean = mean_from(x, axis)
    centred = x - mean
    scale = 1 / x.op.Sqrt(mean_from(centred * centred, axis) + epsilon)
    y = centred * scale * gain
    return y if shift is None else y + shift, mean.astype("float32"), scale.astype("float32")


def inverse_rms(x: Tensor, axis: int, epsilon: float) -> Tensor:
    return 1 / x.op.Sqrt(mean_from(x * x, axis) + epsilon)


@definition("RMSNormalization")
def rms_norm(x: Tensor, gain: Tensor, *, axis: int = -1, epsilon: float = 1e-5, **_: Any) -> Tensor:
    return (x * inverse_rms(x, axis, epsilon)).astype(gain.dtype) * gain


GELU_SLOPE, GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def gelu_gate(x: Tensor, approximate: str) -> Tensor:
    """The share of x that GELU lets through."""
    if approximate == "tanh":
        return x.op.Sigmoid(x * (2 * GELU_SLOPE + 2 * GELU_SLOPE * GELU_CUBIC * (x * x)))
    return 0.5 + 0.5 * x.op.Erf(x * math.sqrt(0.5))


@definition("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return x * gelu_gate(x, approximate)


@definition("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return x.op.Where(x < 0, x * alpha, x)


@definition("Clip")
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    raised = x if low is None else x.op.Max(x, low.reshape([]))
    return raised if high is None else x.op.Min(raised, high.reshape([]))


def counting(beside: Tensor, count: Any, dtype: np.dtype = INT64) -> Tensor:
    """0, 1, 2 and so on. An open count takes the start of a constant that is long enough for any."""
    numbers = beside.builder.constant(np.arange(room(count), dtype=dtype))
    return numbers[:count] if isinstance(count, Size) else numbers


@definition("ArgMax")
def arg_max(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    size = x.shape[axis]
    numbers = counting(x, size, INT32).reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
    candidates = x.op.Where(x < x.max(axis, keepdims=True), -1 if select_last_index else size, numbers)
    return (candidates.max if select_last_index else candidates.min)(axis, keepdims=bool(keepdims)).astype(INT64)


@definition(TAP, DETACH, CHECKPOINT)
def identity(x: Tensor, **_: Any) -> Tensor:
    return x


@definition(WITH_GRADIENT)
def results_alone(*inputs: Tensor, results: int, **_: Any) -> tuple[Tensor, ...]:
    return inputs[:results]


@definition("Log1p")
def log1p(x: Tensor) -> Tensor:
    """The factor makes up for the rounding of 1 + x."""
    u = 1 + x
    return x.op.Where((u == 1) | (u == math.inf), x, x.op.Log(u) * (x / (u - 1)))


@definition("Expm1")
def expm1(x: Tensor) -> Tensor:
    u = x.op.Exp(x)
    return x.op.Where(u == 1, x, x.op.Where(abs(x) < 1, (u - 1) * (x / x.op.Log(u)), u - 1))


def response_norm(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    """ONNX's LRN. Beyond the channels, a wider window would only add zeros."""
    before, after = (min(reach, x.shape[1]) for reach in ((size - 1) // 2, size // 2))
    check_steps(before + after, "channels")
    squares = x.op.Pad(x * x, [before, after], None, [1])
    total = x.op.Sum(*(squares[:, first : first + x.shape[1]] for first in range(before + after + 1)))
    return x * (bias + alpha / size * total) ** -beta


@definition(CROSS_ENTROPY)
def cross_entropy(logits: Tensor, labels: Tensor, *, ignore: int | None) -> tuple[Tensor, Tensor, Tensor]:
    top = logits.max(-1, keepdims=True)
    log_total = logits.op.Log(logits.op.Exp(logits - top).sum(-1, keepdims=True))
    rows = logits.reshape(labels.value.size, logits.shape[-1], 1)
    picked = logits.builder.call(TAKE, rows, heeded(labels, ignore).reshape(rows.shape[0], 1), wrap=0)
    loss = log_total - (picked.reshape(top.shape) - top)
    return loss if ignore is None else logits.op.Where(labels[..., None] == ignore, 0, loss), top, log_total


def heeded(labels: Tensor, ignore: int | None) -> Tensor:
    """The labels, with class 0 standing in for the ignored ones."""
    return labels if ignore is None else labels.op.Where(labels == ignore, 0, labels)


@definition(TAKE)
def take(x: Tensor, indices: Tensor, *, wrap: int) -> Tensor:
    if not wrap:  # ONNX always wraps, so move negative indices beyond its reach
        indices = x.op.Where(indices < 0, indices - x.shape[1], indices)
    if x.shape[0] == 1:
        return x.op.Gather(x, indices.reshape(indices.value.size), axis=1)
    return x.op.GatherElements(x, x.op.Expand(indices[..., None], [*indices.shape, x.shape[2]]), axis=1)


@definition(PUT)
def put(updates: Tensor, indices: Tensor, *, size: int) -> Tensor:
    op, (batch, _, width) = updates.op, updates.shape
    zeros = op.Expand(updates.builder.constant(0, updates.dtype), [batch, size, width])
    return op.ScatterElements(zeros, op.Expand(indices[..., None], updates.shape), updates, axis=1, reduction="add")


def scramble(bits: Tensor, salt: Tensor) -> Tensor:
    """Two rounds of xor-shift and multiply. `random_bits` in the native backend's prelude.h is the same hash."""
    bits = (bits ^ bits.op.BitShift(bits, 16, direction="RIGHT")) * 0x21F0AAAD ^ salt
    bits = (bits ^ bits.op.BitShift(bits, 15, direction="RIGHT")) * 0x735A2D97
    return bits ^ bits.op.BitShift(bits, 15, direction="RIGHT")


@definition(RANDOM_BITS)
def random_bits(key: Tensor, numbers: Tensor | None = None, *, shape: tuple[int, ...], stream: int) -> Tensor:
    start, salt = scramble(key[0] + stream, key[1]), scramble(key[1] + stream, key[0])
    if numbers is None:
        ends = (key.builder.constant(end, INT64) for end in (0, math.prod(shape), 1))
        numbers = key.op.Range(*ends).astype(UINT32).reshape(shape)
    return scramble(numbers + start, salt)


def drop_threshold(ratio: float) -> int:
    """An element is kept if its random bits are at least this."""
    return min(round(ratio * 2**32), 2**32 - 1)


def kept(key: Tensor, shape: tuple[int, ...], ratio: float, stream: int, numbers: Tensor | None = None) -> Tensor:
    return key.builder.call(RANDOM_BITS, key, numbers, shape=shape, stream=stream) >= drop_threshold(ratio)


@definition(DROP)
def drop(x: Tensor, key: Tensor, numbers: Tensor | None = None, *, ratio: float, stream: int) -> Tensor:
    return x.op.Where(kept(key, x.shape, ratio, stream, numbers), x * (1 / (1 - ratio)), 0)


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
        causal: int = 0,
        scale: float | None = None,
        ratio: float = 0.0,
        stream: int = 0,
    ) -> None:
        op = q.op
        self.heads, self.key, self.numbers, self.ratio, self.stream = heads, key, numbers, ratio, stream
        self.scale = attention_scale(q.shape[2], heads, scale)
        self.places, self.padded = (query_places, key_places), padded
        self.q, self.k, self.v = self.split(q), self.split(k, KEYS), self.split(v, KEYS)
        scores = self.q @ self.k.swapaxes(2, 3) * self.scale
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
            x = x.builder.call(PUT, x, self.places[side], size=batch * length).reshape(batch, length, x.shape[2])
        return x.reshape(0, 0, self.heads, x.shape[2] // self.heads).swapaxes(1, 2)

    def join(self, x: Tensor, side: int = QUERIES) -> Tensor:
        x = x.swapaxes(1, 2).reshape(0, 0, self.heads * x.shape[3])
        return x.builder.call(TAKE, x.reshape(1, -1, x.shape[2]), self.places[side], wrap=0) if self.padded else x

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
    return parts.join(d_scores @ parts.k), parts.join(d_scores.swapaxes(2, 3) @ parts.q, KEYS), parts.join(dv, KEYS)
