"""Losses and metrics. Each takes a model's scores and the labels, and gives a mean."""

import functools
from collections.abc import Callable

from stageline.ir.dtypes import is_float
from stageline.ir.errors import Error
from stageline.ir.operators import agree
from stageline.ops.tensor import Tensor

IGNORED = -100


def cross_entropy(logits: Tensor, labels: Tensor, *, axis: int = -1, ignore_index: int = IGNORED) -> Tensor:
    """Labels are class numbers. Float labels are instead a probability for each class."""
    if is_float(labels.dtype):
        return -(_like(logits, labels) * logits.op.LogSoftmax(logits, axis=axis)).sum(axis).mean()
    rows = _class_rows(logits, labels, axis)
    return logits.op.SoftmaxCrossEntropyLoss(rows, labels.astype("int64").reshape(-1), ignore_index=ignore_index)


def negative_log_likelihood(logs: Tensor, labels: Tensor, *, axis: int = -1, ignore_index: int = IGNORED) -> Tensor:
    """`cross_entropy` for scores that are the logarithms of probabilities already."""
    if is_float(labels.dtype):
        return -(_like(logs, labels) * logs).sum(axis).mean()
    rows = _class_rows(logs, labels, axis)
    return logs.op.NegativeLogLikelihoodLoss(rows, labels.astype("int64").reshape(-1), ignore_index=ignore_index)


def binary_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return (logits.op.Softplus(logits) - logits * _like(logits, labels)).mean()


def mse(x: Tensor, targets: Tensor) -> Tensor:
    return ((x - _like(x, targets)) ** 2.0).mean()


def rmse(x: Tensor, targets: Tensor) -> Tensor:
    return x.op.Sqrt(mse(x, targets))


def mae(x: Tensor, targets: Tensor) -> Tensor:
    return abs(x - _like(x, targets)).mean()


def accuracy(scores: Tensor, labels: Tensor, *, axis: int = -1, ignore_index: int = IGNORED) -> Tensor:
    """How often the best score is the label's. Labels are as for `cross_entropy`."""
    best = functools.partial(scores.op.ArgMax, axis=axis, keepdims=0)
    labels = best(_like(scores, labels)) if is_float(labels.dtype) else labels.astype("int64")
    right = best(_class_rows(scores, labels, axis), axis=1) == labels.reshape(-1)
    counted = (labels.reshape(-1) != ignore_index).astype("float32")
    return (right.astype("float32") * counted).sum() / scores.op.Max(counted.sum(), 1)


def binary_accuracy(logits: Tensor, labels: Tensor) -> Tensor:
    return ((logits > 0) == (_like(logits, labels) > 0.5)).astype("float32").mean()


BY_NAME: dict[str, Callable[..., Tensor]] = {
    **{
        each.__name__: each for each in (cross_entropy, binary_cross_entropy, mse, rmse, mae, accuracy, binary_accuracy)
    },
    "l1": mae,
    "dense_cross_entropy": cross_entropy,
}


def _like(x: Tensor, labels: Tensor) -> Tensor:
    """The labels in the type and shape of x. They never broadcast, which would compare each with every example."""
    wanted, given = (tuple(size for size in each.shape if size != 1) for each in (x, labels))
    if not agree(wanted, given) and not agree(x.shape, labels.shape):
        raise Error(f"The labels {labels.value} do not have the shape of {x.value}.")
    return x.op.Reshape(labels.astype(x.dtype), x.op.Shape(x))


def _class_rows(scores: Tensor, labels: Tensor, axis: int) -> Tensor:
    if not -scores.ndim <= axis < scores.ndim or scores.shape[axis] == 1:
        raise Error(f"{scores.value} has no axis {axis} with several classes. Choose another, or binary_cross_entropy.")
    others = [each for each in range(scores.ndim) if each != axis % scores.ndim]
    wanted = tuple(scores.shape[each] for each in others)
    if not agree(labels.shape, wanted) and not agree(labels.shape, (*wanted, 1)):
        raise Error(f"The labels {labels.value} must have the shape of {scores.value} without its axis of classes.")
    return scores.op.Flatten(scores.transpose(*others, axis), axis=len(others))
