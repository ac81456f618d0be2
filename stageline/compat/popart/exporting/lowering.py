"""Rewrites of what PopART's opsets lack, into operators that they have."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from stageline.compiler.graph.rewriting import defined, rewrite
from stageline.ir.dtypes import is_float
from stageline.ir.graph import Graph, Role, ancestors
from stageline.ir.operators import ATTENTION, DROP, TAKE, TAP
from stageline.ops.attention import attention_scale
from stageline.ops.rules import Rules
from stageline.ops.tables import DECOMPOSITIONS, SIMPLIFY, Unsupported
from stageline.ops.tensor import Tensor

_SIMPLIFIED = (
    *("Identity", "Cast", "Expand", "CastLike", "ConstantOfShape", "Squeeze", "Unsqueeze", "Flatten", "Reshape"),
    *("Transpose", "Split", "Max", "Min", "Swish", "ReduceSum", "ReduceMax", "ReduceMin", "GatherND"),
    *("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"),
)

rule = _RULES = Rules(
    {
        "GreaterOrEqual": lambda y, a, b: (a > b) | (a == b) if is_float(a.dtype) else ~(a < b),
        "LessOrEqual": lambda y, a, b: (a < b) | (a == b) if is_float(a.dtype) else ~(a > b),
        "Max": lambda y, a, b: None if is_float(y.dtype) else y.op.Where(a > b, a, b),
        "Min": lambda y, a, b: None if is_float(y.dtype) else y.op.Where(a < b, a, b),
        "Relu": lambda y, x: None if is_float(y.dtype) else y.op.Max(x, 0),
        "Pow": lambda y, x, power: x ** power.astype(x.dtype) if is_float(x.dtype) and power.dtype != x.dtype else None,
        "Clip": lambda y, *inputs: None if is_float(y.dtype) else defined("Clip")["Clip"](y, *inputs),
        "HardSwish": lambda y, x: x * y.op.HardSigmoid(x, alpha=1 / 6, beta=0.5),
        "Celu": lambda y, x, alpha=1.0: y.op.Elu(x / alpha) * alpha,
        DROP: lambda y, x, *_, ratio, stream: y.op.Dropout(x, ratio, True),
    }
)


def lower(graph: Graph) -> None:
    """What is left is an operator of PopART's in a newer form, or else cannot be expressed there."""
    rewrite(graph, Rules({op: SIMPLIFY[op] for op in _SIMPLIFIED}), _RULES, defined("RMSNormalization", TAP))


@rule("Attention", "RotaryEmbedding", "Einsum", "Mish", "AffineGrid", "GridSample")
def decomposed(y: Tensor, *inputs: Any, **attrs: Any) -> Sequence[Tensor] | None:
    """As for the gradient. A case that this does not cover stays, to be refused."""
    node = y.value.producer
    assert node
    try:
        results = DECOMPOSITIONS[node.op](y, *inputs, **attrs)
    except (TypeError, Unsupported):  # the first for an input or attribute that the rule has not heard of
        return None
    results = [results] if isinstance(results, Tensor) else results
    return results if len(results) >= len(node.outputs) else None


@rule("Softmax", "LogSoftmax", "Hardmax")
def along_last_axis(y: Tensor, x: Tensor, *, axis: int = -1) -> Tensor | None:
    """Before opset 13 these work on `axis` and all later axes together."""
    assert y.value.producer
    if axis % x.ndim == x.ndim - 1:
        return None
    return x.builder.call(y.value.producer.op, x.swapaxes(axis, -1), axis=-1).swapaxes(axis, -1)


@rule("Trilu")
def triangle(y: Tensor, x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    above = x.builder.constant(np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None])
    kept = above >= (0 if k is None else k) if upper else above <= (0 if k is None else k)
    return x.op.Where(kept, x, 0)


@rule("Where")
def choose_truths(y: Tensor, condition: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    return (condition & a) | (~condition & b) if y.dtype.kind == "b" else None


@rule(TAKE)
def take(y: Tensor, x: Tensor, indices: Tensor, *, wrap: int) -> Tensor:
    """One Gather from all the batch's rows."""
    batch, size, width = x.shape
    rows = x.op.Where(indices < 0, indices + size, indices) if wrap else indices
    return x.op.Gather(x.reshape(batch * size, width), rows + np.arange(batch)[:, None] * size)


@rule(ATTENTION)
def attention(
    y: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None = None,
    segments: Tensor | None = None,
    *_: Any,
    heads: int,
    causal: int = 0,
    window: int = 0,
    scale: float | None = None,
    ratio: float = 0.0,
    stream: int = 0,
) -> Tensor:
    """In a form that the compiler recognises again. Masks are added, so that a stage's layers share them."""
    op = q.op

    def split(x: Tensor, *order: int) -> Tensor:
        return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).transpose(order)

    scores = split(q, 0, 2, 1, 3) @ split(k, 0, 2, 3, 1) * attention_scale(q.shape[2], heads, scale)
    if window:
        distances = abs(np.arange(q.shape[1])[:, None] - np.arange(k.shape[1]))
        bias = op.Where(q.builder.constant(distances < window), 0.0 if bias is None else bias, -math.inf)
    if bias is not None:
        scores = scores + bias
    seen = [] if segments is None else [segments[:, None, :, None] == segments[:, None, None, :]]
    if causal:
        rows, columns = (q.builder.constant(np.arange(x.shape[1], dtype=np.int32)) for x in (q, k))
        seen.append(rows[:, None] >= columns)
    for visible in seen:
        scores = scores + op.Where(visible, q.builder.constant(0, q.dtype), -math.inf)
    weights = op.Softmax(scores)
    if bias is not None and _may_hide_all(bias):
        weights = op.Where(op.IsNaN(weights), 0, weights)
    weights = op.Dropout(weights, ratio, True) if ratio else weights
    return (weights @ split(v, 0, 2, 1, 3)).swapaxes(1, 2).reshape(y.shape)


def _may_hide_all(bias: Tensor) -> bool:
    floats = (value for value in ancestors([bias.value]) if is_float(value.dtype))
    return any(x.role is Role.FEED or (x.const is not None and not np.isfinite(x.const).all()) for x in floats)
