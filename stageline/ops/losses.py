"""Cross-entropy, and the standard losses that are made of it."""

from collections.abc import Iterable, Sequence
from typing import Any

from stageline.ir.dtypes import INT32, INT64
from stageline.ir.graph import Node, Value
from stageline.ir.operators import CROSS_ENTROPY, TAKE, agree
from stageline.ops.axes import Axis
from stageline.ops.helpers import counting
from stageline.ops.tables import Types, axes_of, definition, gradient, signature, simplification
from stageline.ops.tensor import Tensor


@signature(CROSS_ENTROPY)
def cross_entropy_signature(logits: Value, labels: Value, *, ignore: int | None) -> Types:
    """The loss (0 where the label is `ignore`), largest logit and log-sum-exp less that, each with a last axis of 1."""
    assert agree(logits.shape[:-1], labels.shape), (logits, labels)
    return [(logits.dtype, (*labels.shape, 1))] * 3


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


@gradient(CROSS_ENTROPY)
def cross_entropy_gradient(
    dys: Sequence[Tensor], ys: Sequence[Tensor], logits: Tensor, labels: Tensor, *, ignore: int | None
) -> Tensor:
    op, (_, top, log_total), label = logits.op, ys, labels[..., None]
    dy = dys[0] if ignore is None else op.Where(label == ignore, 0, dys[0])
    chance = op.Exp(logits - top - log_total)
    return op.Where(label.astype(INT32) == counting(logits, logits.shape[-1], INT32), chance - 1, chance) * dy


@axes_of(CROSS_ENTROPY)
def cross_entropy_axes(node: Node, logits: Value, labels: Value, **_: Any) -> Iterable[Axis]:
    return (Axis(size, [dim, dim], [dim] * 3) for dim, size in enumerate(labels.shape))


@simplification("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(
    y: Tensor, scores: Tensor, labels: Tensor, weights: Tensor | None = None, **attrs: Any
) -> tuple[Tensor, Tensor]:
    labels, ignore = labels.astype(INT64), attrs.get("ignore_index")
    logits = _classes_last(scores)
    alike = labels if labels.shape == logits.shape[:-1] else labels.reshape(logits.shape[:-1])  # as n and n // 2 * 2
    losses, *_ = y.builder.call(CROSS_ENTROPY, logits, alike, ignore=ignore)
    return _reduce_losses(losses.reshape(labels.shape), labels, weights, **attrs), y.op.LogSoftmax(scores, axis=1)


@simplification("NegativeLogLikelihoodLoss")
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
