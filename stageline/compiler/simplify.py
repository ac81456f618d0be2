"""Rewrites to a small set of canonical operators, so that gradients and backends have few cases to know."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from stageline.builder.definitions import heeded
from stageline.builder.rules import Rules
from stageline.builder.tensor import Tensor, as_shape
from stageline.compiler.plan import Plan, Request
from stageline.compiler.rewriting import rewrite
from stageline.ir.dtypes import INT64, is_float
from stageline.ir.graph import Node
from stageline.ir.operators import CROSS_ENTROPY, TAKE
from stageline.ir.sizes import capacity

rule = SIMPLIFY = Rules()


def simplify(plan: Plan, request: Request) -> None:
    """Shapes change by Reshape, Transpose, Slice and Expand only, gathers are Takes, and reductions keep their axes."""
    if not (request.optimizer or request.totals):
        rewrite(plan.graph, SIMPLIFY)
        return
    # The next passes look for sums and means over the batch, and must find the same nodes at any batch size.
    # So a sum over one example stays, and so do nodes that are equal only at this size.
    keeping = functools.partial(SIMPLIFY["ReduceSum"], keep=True)
    rewrite(plan.graph, Rules(SIMPLIFY | {"ReduceSum": keeping}), merge=False)


def made_by(x: Tensor, op: str) -> Node | None:
    producer = x.value.producer
    return producer if producer and producer.op == op and not producer.is_dynamic else None


def numbers(x: Tensor) -> list[int]:
    assert x.value.const is not None
    return x.value.const.reshape(-1).tolist()


def expand(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x.op.Expand(x, as_shape(shape))


def full(like: Tensor, content: Any) -> Tensor:
    return expand(like.builder.constant(content, like.dtype), like.shape)


@rule("Identity")
def identity(y: Tensor, x: Tensor) -> Tensor:
    return x


@rule("Cast", "Expand")
def unchanged(y: Tensor, x: Tensor, *_: Any, **__: Any) -> Tensor | None:
    return x if (x.dtype, x.shape) == (y.dtype, y.shape) else None


@rule("CastLike")
def cast_like(y: Tensor, x: Tensor, _: Tensor, **attrs: Any) -> Tensor:
    return x.op.Cast(x, to=y.dtype, **attrs)


@rule("ConstantOfShape")
def constant_of_shape(y: Tensor, _: Tensor, *, value: Any = 0) -> Tensor:
    return full(y, np.reshape(value, ()))


@rule("Squeeze", "Unsqueeze", "Flatten")
def as_reshape(y: Tensor, x: Tensor, *_: Any, **__: Any) -> Tensor:
    return x.reshape(y.shape)


@rule("Reshape")
def reshape(y: Tensor, x: Tensor, *_: Any, **__: Any) -> Tensor | None:
    if inner := made_by(x, "Reshape"):
        return x.builder.tensor(inner.operands[0]).reshape(y.shape)
    # Exporters swap the last two axes between joining the others and parting them again.
    swap = made_by(x, "Transpose")
    if swap and swap.attrs["perm"] == (0, 2, 1) and (joined := made_by(x.builder.tensor(swap.operands[0]), "Reshape")):
        source = x.builder.tensor(joined.operands[0])
        if source.shape[-2:] == joined.output.shape[1:] and y.shape == (*source.shape[:-2], *x.shape[1:]):
            return source.swapaxes(-1, -2)
    return x if x.shape == y.shape else None


@rule("Transpose")
def transpose(y: Tensor, x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor | None:
    if perm is None:
        return x.T
    if inner := made_by(x, "Transpose"):
        return x.builder.tensor(inner.operands[0]).transpose([inner.attrs["perm"][axis] for axis in perm])
    return x if list(perm) == sorted(perm) else None


@rule("Split")
def split(y: Tensor, x: Tensor, *_: Any, axis: int = 0, **__: Any) -> list[Tensor]:
    assert y.value.producer
    ends = itertools.accumulate((part.shape[axis] for part in y.value.producer.outputs), initial=0)
    return [x.op.Slice(x, [start], [end], [axis]) for start, end in itertools.pairwise(ends)]


@rule("Sum")
def sum_of_many(y: Tensor, *terms: Tensor) -> Tensor:
    return functools.reduce(operator.add, terms)


@rule("Mean")
def mean_of_many(y: Tensor, *terms: Tensor) -> Tensor:
    return y.op.Sum(*terms) / len(terms)


@rule("Max", "Min")
def extreme_of_many(y: Tensor, *terms: Tensor) -> Tensor | None:
    assert y.value.producer
    return None if len(terms) == 2 else functools.reduce(getattr(y.op, y.value.producer.op), terms)


@rule("Mul")
def product(y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    """Scalars are spelt as divisions, which is how a mean in the loss is recognised. A factor of 1 goes."""
    for x, other in ((a, b), (b, a)):
        inverse = made_by(other, "Reciprocal") or made_by(other, "Div")
        if (
            y.value.size == 1
            and y.dtype.kind == "f"
            and inverse
            and (inverse.op != "Div" or inverse.operands[0].number == 1)
        ):
            return (x / y.builder.tensor(inverse.operands[-1])).reshape(y.shape)
        if other.value.number == 1 and x.shape == y.shape and capacity(y.value.size) > 1:
            return x
    return None


@rule("Pow")
def small_power(y: Tensor, x: Tensor, exponent: Tensor) -> Tensor | None:
    power = exponent.value.number
    return functools.reduce(operator.mul, [x] * int(power)) if power in (1, 2, 3) and x.shape == y.shape else None


@rule("Swish")
def swish(y: Tensor, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x * x.op.Sigmoid(x * alpha)


@rule("Gemm")
def gemm(
    y: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor | None:
    if not is_float(y.dtype):
        return None
    product = (a.T if transA else a) @ (b.T if transB else b) * alpha
    return product if c is None or beta == 0 else product + c * beta


@rule("MatMul")
def vector_product(y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    if min(a.ndim, b.ndim) > 1:
        return None
    return ((a[None] if a.ndim == 1 else a) @ (b[:, None] if b.ndim == 1 else b)).reshape(y.shape)


def reduced_axes(x: Tensor, axes: Tensor | None, noop: int) -> list[int] | None:
    if axes is not None and axes.value.const is None and axes.value.size:
        return None
    given = numbers(axes) if axes is not None and axes.value.size else []
    return sorted({axis % x.ndim for axis in given}) if given or noop else list(range(x.ndim))


@rule("ReduceSum", "ReduceMax", "ReduceMin")
def reduce(
    y: Tensor,
    x: Tensor,
    axes: Tensor | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
    keep: bool = False,
) -> Tensor | None:
    chosen = reduced_axes(x, axes, noop_with_empty_axes)
    if chosen is None:
        return None
    if not chosen or (not keep and x.value.size != 1 and all(x.shape[axis] == 1 for axis in chosen)):
        return x.reshape(y.shape)
    if keepdims and axes is not None and numbers(axes) == chosen:
        return None
    assert y.value.producer
    return x.builder.call(y.value.producer.op, x, chosen, keepdims=1).reshape(y.shape)


@rule("ReduceMean")
def reduce_mean(y: Tensor, x: Tensor, axes: Tensor | None = None, **attrs: Any) -> Tensor | None:
    if not is_float(x.dtype) or not x.value.size:
        return None
    return x.op.ReduceSum(x, axes, **attrs) / (x.value.size // y.value.size)


@rule("ReduceSumSquare")
def reduce_sum_square(y: Tensor, x: Tensor, axes: Tensor | None = None, **attrs: Any) -> Tensor:
    return x.op.ReduceSum(x * x, axes, **attrs)


@rule("ReduceL1")
def reduce_l1(y: Tensor, x: Tensor, axes: Tensor | None = None, **attrs: Any) -> Tensor:
    return x.op.ReduceSum(abs(x), axes, **attrs)


@rule("LayerNormalization")
def keep_statistics(y: Tensor, *inputs: Tensor, **attrs: Any) -> Any:
    """The gradient reuses the mean and the inverse deviation."""
    assert y.value.producer
    return None if len(y.value.producer.outputs) == 3 else y.op.LayerNormalization(*inputs, outputs=3, **attrs)


def per_channel(factor: Tensor, x: Tensor) -> Tensor:
    """A vector, shaped to broadcast along axis 1 of x."""
    return factor.astype(x.dtype).reshape(-1, *[1] * (x.ndim - 2))


def batch_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the variance of each channel."""
    axes = [axis for axis in range(x.ndim) if axis != 1]
    mean = x.mean(axes, keepdims=True)
    return mean, ((x - mean) ** 2).mean(axes, keepdims=True)


@rule("BatchNormalization")
def batch_norm(
    y: Tensor, x: Tensor, *factors: Tensor, epsilon: float = 1e-5, momentum: float = 0.9, training_mode: int = 0
) -> list[Tensor]:
    gain, shift, *running = factors
    moments = mean, variance = batch_moments(x) if training_mode else [per_channel(each, x) for each in running]
    result = (x - mean) * (per_channel(gain, x) / x.op.Sqrt(variance + epsilon)) + per_channel(shift, x)
    pairs = zip(running, moments, strict=True)
    return [result, *(old * momentum + new.reshape(old.shape).astype(old.dtype) * (1 - momentum) for old, new in pairs)]


def take(x: Tensor, indices: Tensor, axis: int, batch: int, y: Tensor) -> Tensor | None:
    """Picks along `axis`. `indices` holds `batch` rows: one for all of x's leading positions, or one for each."""
    if x.dtype.kind not in "biuf" or not y.value.size:
        return None
    table = x.reshape(math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))
    rows = indices.astype(INT64).reshape(batch, indices.value.size // batch)
    return x.builder.call(TAKE, table, expand(rows, (table.shape[0], rows.shape[1])), wrap=1).reshape(y.shape)


@rule("Gather")
def gather(y: Tensor, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor | None:
    return take(x, indices, axis % x.ndim, 1, y)


@rule("GatherND")
def gather_nd(y: Tensor, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor | None:
    if indices.shape[-1] != 1 or indices.shape[:batch_dims] != x.shape[:batch_dims]:
        return None
    return take(x, indices, batch_dims, math.prod(x.shape[:batch_dims]), y)


@rule("GatherElements")
def gather_elements(y: Tensor, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor | None:
    axis %= x.ndim
    x = x[tuple(slice(None if i == axis or size == x.shape[i] else size) for i, size in enumerate(indices.shape))]
    rows = indices.swapaxes(axis, -1)
    picked = take(x.swapaxes(axis, -1), rows, x.ndim - 1, math.prod(rows.shape[:-1]), rows)
    return None if picked is None else picked.swapaxes(axis, -1)


@rule("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(
    y: Tensor, scores: Tensor, labels: Tensor, weights: Tensor | None = None, **attrs: Any
) -> tuple[Tensor, Tensor]:
    labels, ignore = labels.astype(INT64), attrs.get("ignore_index")
    losses, *_ = y.builder.call(CROSS_ENTROPY, _classes_last(scores), labels, ignore=ignore)
    return _reduce_losses(losses.reshape(labels.shape), labels, weights, **attrs), y.op.LogSoftmax(scores, axis=1)


@rule("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    y: Tensor, scores: Tensor, labels: Tensor, weights: Tensor | None = None, **attrs: Any
) -> Tensor:
    labels, ignore, count = labels.astype(INT64), attrs.get("ignore_index"), labels.value.size
    rows = _classes_last(scores).reshape(count, scores.shape[1], 1)
    losses = -y.builder.call(TAKE, rows, heeded(labels, ignore).reshape(count, 1), wrap=0).reshape(labels.shape)
    return _reduce_losses(
        losses if ignore is None else y.op.Where(labels == ignore, 0, losses), labels, weights, **attrs
    )


def _classes_last(scores: Tensor) -> Tensor:
    return scores.transpose(0, *range(2, scores.ndim), 1)


def _reduce_losses(
    losses: Tensor, labels: Tensor, weights: Tensor | None, *, reduction: str = "mean", ignore_index: int | None = None
) -> Tensor:
    """A mean over no labels at all is 0, not NaN."""
    shares = None if ignore_index is None else (labels != ignore_index).astype(losses.dtype)
    if weights is not None:
        by_class = weights[heeded(labels, ignore_index)]
        losses, shares = losses * by_class, by_class if shares is None else by_class * shares
    if reduction != "mean":
        return losses.sum() if reduction == "sum" else losses
    if shares is None:
        return losses.sum() / (labels.value.size or 1)
    return losses.sum() / losses.op.Max(shares.sum(), 1 if weights is None else 1e-20)
