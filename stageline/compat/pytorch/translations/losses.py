"""Losses. Each mean is a sum over a count, so that the compiler weighs micro-batches as one batch."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import _reduction, functional

from stageline.compat.pytorch.translations.reductions import pairwise_distance
from stageline.compat.pytorch.translations.table import translates, with_slope, without_gradient
from stageline.frontend.dialects.popart_files import GRAPHCORE


def _chosen(reduction: str, size_average: bool | None = None, reduce: bool | None = None) -> str:
    """The reduction, which two older arguments override."""
    if size_average is None and reduce is None:
        return reduction
    return str(_reduction.legacy_get_string(size_average, reduce, emit_warning=False))


def _reduced(losses: Tensor, weight: Tensor | None = None, **how: Any) -> Tensor:
    losses, reduction = losses if weight is None else losses * weight, _chosen(**how)
    return losses.mean() if reduction == "mean" else losses.sum() if reduction == "sum" else losses


@translates(functional.cross_entropy)
def cross_entropy(
    input: Tensor, target: Tensor, *, weight: Tensor | None, ignore_index: int, label_smoothing: float, **how: Any
) -> Tensor | None:
    """The exporter drops the smoothing, takes probabilities for classes, and needs a batch."""
    if not (label_smoothing or target.is_floating_point() or input.ndim == 1):
        return None
    scores, labels = (
        (input[None], target.reshape(1, *target.shape[: target.is_floating_point()]))
        if input.ndim == 1
        else (input, target)
    )
    logs, share = scores.log_softmax(1), label_smoothing / scores.shape[1]
    weighted = logs if weight is None else logs * weight.reshape(-1, *[1] * (logs.ndim - 2))
    if labels.is_floating_point():
        losses = -(weighted * (labels * (1 - label_smoothing) + share)).sum(1)
    else:
        heeded, labels = labels != ignore_index, labels.long()
        losses = functional.nll_loss(weighted, labels, ignore_index=ignore_index, reduction="none")
        if label_smoothing:
            losses = losses * (1 - label_smoothing) - torch.where(heeded, weighted.sum(1), 0) * share
        if _chosen(**how) == "mean":
            counted = heeded.to(logs.dtype) if weight is None else weight[torch.where(heeded, labels, 0)] * heeded
            least = 1 if weight is None else torch.finfo(logs.dtype).tiny  # a mean over no labels is 0
            return losses.sum() / counted.sum().clamp(min=least)
    return _reduced(losses[0] if input.ndim == 1 else losses, **how)


@translates(functional.binary_cross_entropy_with_logits)
def binary_cross_entropy_with_logits(input: Tensor, target: Tensor, *, pos_weight: Tensor | None, **how: Any) -> Tensor:
    """The exporter takes the logarithm of a sigmoid, which is 0 for a confident score."""
    positive = target if pos_weight is None else target * pos_weight
    return _reduced(positive * functional.softplus(-input) + (1 - target) * functional.softplus(input), **how)


@translates(functional.multilabel_soft_margin_loss)
def multilabel_soft_margin_loss(input: Tensor, target: Tensor, *, weight: Tensor | None, **how: Any) -> Tensor:
    losses = binary_cross_entropy_with_logits(input, target, pos_weight=None, weight=weight, reduction="none")
    return _reduced(losses.mean(-1), **how)


@translates(functional.binary_cross_entropy)
def binary_cross_entropy(input: Tensor, target: Tensor, **how: Any) -> Tensor:
    """PyTorch bounds the gradient, which keeps it finite where a sigmoid has reached 0 or 1."""
    fixed = without_gradient(input)
    losses = functional.binary_cross_entropy(fixed, target, reduction="none")
    return _reduced(with_slope(losses, input, (fixed - target) / (fixed * (1 - fixed)).clamp(min=1e-12)), **how)


@translates(functional.gaussian_nll_loss)
def gaussian_nll_loss(
    input: Tensor, target: Tensor, var: Tensor | float, *, full: bool, eps: float, reduction: str
) -> Tensor:
    """PyTorch's own looks for negative variances, which the exporter cannot follow."""
    var = var if isinstance(var, Tensor) else torch.full_like(input, var)
    var = var[..., None] if var.ndim < input.ndim else var
    var = with_slope(without_gradient(var.clamp(min=eps)), var, 1)
    losses = 0.5 * (var.log() + (input - target) ** 2 / var)
    return _reduced(losses + 0.5 * math.log(2 * math.pi) if full else losses, reduction=reduction)


@translates(functional.triplet_margin_loss)
def triplet_margin_loss(
    anchor: Tensor, positive: Tensor, negative: Tensor, *, margin: float, p: float, eps: float, swap: bool, **how: Any
) -> Tensor | None:
    if (near := pairwise_distance(anchor, positive, p, eps)) is None:
        return None
    far = pairwise_distance(anchor, negative, p, eps)
    far = torch.minimum(far, pairwise_distance(positive, negative, p, eps)) if swap else far
    return _reduced((margin + near - far).clamp_min(0), **how)


@translates(functional.ctc_loss)
def ctc_loss(
    log_probs: Tensor, targets: Tensor, frames: Any, lengths: Any, *, blank: int, reduction: str, zero_infinity: bool
) -> Tensor:
    """The exporter has none, so it is the compiler's own operator."""
    frames, lengths = (torch.as_tensor(x).long().reshape(-1) for x in (frames, lengths))
    scores = log_probs if log_probs.ndim == 3 else log_probs[:, None]
    if log_probs.ndim == 2:
        targets = targets.reshape(1, -1)
    elif targets.ndim == 1:  # the rows' labels follow one another, and no row can have more than there are frames
        places = (lengths.cumsum(0) - lengths)[:, None] + torch.arange(min(len(targets), len(scores)))
        targets = targets[places.clamp(max=len(targets) - 1)]
    losses = torch.onnx.ops.symbolic(
        f"{GRAPHCORE}::Ctc",
        [scores, targets.long(), frames, lengths],
        {"blank": blank, "reduction": "None"},
        dtype=scores.dtype,
        shape=scores.shape[1:2],
        version=1,
    )
    # PyTorch's gradient has each class's chance added, which a log-softmax before it takes away again.
    counted = torch.arange(len(scores))[:, None] < frames
    losses = with_slope(losses, torch.where(counted, scores.exp().sum(2), 0).sum(0), 1)
    if zero_infinity:
        losses = torch.where(losses == math.inf, 0, losses)
    if reduction == "mean":
        losses = losses / lengths.clamp(min=1)
    return _reduced(losses if log_probs.ndim == 3 else losses[0], reduction=reduction)
