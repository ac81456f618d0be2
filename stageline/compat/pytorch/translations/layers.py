"""Products, attention, pooling, convolution, sampling, embeddings and recurrences."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from stageline.compat.pytorch.translations.table import translates, with_slope, without_gradient


@translates(functional.scaled_dot_product_attention)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A query that sees no key gives zeros. The exporter's would give the mean of all values."""
    if enable_gqa:
        key, value = (_repeated(x, query.shape[-3] // x.shape[-3]) for x in (key, value))
    scores = query @ key.transpose(-2, -1) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        rows, columns = (torch.arange(x.shape[-2], device=x.device) for x in (query, key))
        scores = torch.where(rows[:, None] >= columns, scores, -math.inf)
    if attn_mask is not None and attn_mask.is_floating_point():
        # Filling what is minus infinity already keeps the NaN of such a query out of the gradient.
        scores, attn_mask = scores + attn_mask.to(scores.dtype), attn_mask != -math.inf
    if attn_mask is not None:
        scores = torch.where(attn_mask, scores, -math.inf)
    weights = scores.softmax(-1)
    weights = weights if attn_mask is None else torch.where(weights.isnan(), 0, weights)
    return (functional.dropout(weights, dropout_p) if dropout_p else weights) @ value


def _repeated(heads: Tensor, times: int) -> Tensor:
    return heads.unsqueeze(-3).expand(*heads.shape[:-2], times, *heads.shape[-2:]).flatten(-4, -3)


def _for_each(axes: int, given: int | Sequence[int]) -> list[int]:
    sizes = list(given) if isinstance(given, Sequence) else [given]
    return sizes * axes if len(sizes) == 1 else sizes


def _with_divisor(pool: Any, axes: int) -> Any:
    """The exporter drops `divisor_override`. Zeros make every window whole, so that its mean tells its sum."""

    def average(
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Any:
        if divisor_override is None:
            return None
        window, steps, pads = (_for_each(axes, x) for x in (kernel_size, stride or kernel_size, padding))
        ends = [(pad, pad + (step - 1) * ceil_mode) for pad, step in zip(pads, steps, strict=True)]
        means = pool(functional.pad(input, [x for pair in reversed(ends) for x in pair]), window, steps)
        sizes = pool(input, window, steps, pads, ceil_mode).shape[-axes:]
        return means[(..., *map(slice, sizes))] * (math.prod(window) / divisor_override)

    return average


translates(functional.avg_pool2d)(_with_divisor(functional.avg_pool2d, 2))
translates(functional.avg_pool3d)(_with_divisor(functional.avg_pool3d, 3))


@translates(functional.adaptive_avg_pool3d)
def adaptive_avg_pool3d(input: Tensor, output_size: Any) -> Tensor:
    """Each plane, and then across the planes."""
    depth, *plane = _for_each(3, output_size)
    planes = functional.adaptive_avg_pool2d(input.flatten(0, -4), plane)  # type: ignore[arg-type]
    pooled = functional.adaptive_avg_pool2d(planes.flatten(2), (depth, None))
    return pooled.reshape(*input.shape[:-3], pooled.shape[1], *planes.shape[2:])


def _adaptive_max(axes: int) -> Any:
    """One axis at a time, from the last. The gradient thus goes to the first of equal elements, as PyTorch's does."""

    def pool(input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
        if return_indices:
            return None
        for axis, count in zip(range(-1, -axes - 1, -1), reversed(_for_each(axes, output_size)), strict=True):
            input = input if count is None else _window_maxima(input, axis, count)
        return input

    return pool


def _window_maxima(x: Tensor, axis: int, count: int) -> Tensor:
    size = x.shape[axis]
    bounds = [(size * at // count, (size * (at + 1) + count - 1) // count) for at in range(count)]
    windows = [x] if count == 1 else [x.narrow(axis, start, end - start) for start, end in bounds]
    return torch.cat([window.gather(axis, window.argmax(axis, keepdim=True)) for window in windows], axis)


translates(functional.adaptive_max_pool1d)(_adaptive_max(1))
translates(functional.adaptive_max_pool2d)(_adaptive_max(2))
translates(functional.adaptive_max_pool3d)(_adaptive_max(3))


@translates(functional.gumbel_softmax)
def gumbel_softmax(logits: Tensor, *, tau: float, hard: bool, eps: float, dim: int) -> Tensor:
    """A hard sample takes the soft one's gradient, by a `detach` that the exporter would lose."""
    uniform = torch.rand_like(logits).clamp(min=torch.finfo(logits.dtype).tiny)
    soft = ((logits - (-uniform.log()).log()) / tau).softmax(dim)
    if not hard:
        return soft
    return with_slope(torch.zeros_like(soft).scatter(dim, soft.argmax(dim, keepdim=True), 1.0), soft, 1)


@translates(torch.conv3d)
def conv3d(input: Tensor, weight: Tensor, bias: Tensor | None = None, *args: Any, **options: Any) -> Tensor | None:
    """The exporter makes up a bias of the wrong shape."""
    return torch.conv3d(input, weight, weight.new_zeros(len(weight)), *args, **options) if bias is None else None


@translates(functional.embedding)
def embedding(
    input: Tensor,
    weight: Tensor,
    *,
    padding_idx: int | None,
    max_norm: float | None,
    norm_type: float,
    scale_grad_by_freq: bool,
    sparse: bool,
) -> Tensor | None:
    """`max_norm` shortens the rows that are read. PyTorch also stores them so, which no ONNX model can."""
    if max_norm is None and not scale_grad_by_freq:
        return None
    rows = functional.embedding(input, weight, padding_idx)
    value, share = without_gradient(rows), torch.ones_like(input, dtype=weight.dtype)
    if max_norm is not None:
        size = torch.linalg.vector_norm(value, norm_type, -1, keepdim=True)
        value = torch.where(size > max_norm, value * (max_norm / (size + 1e-7)), value)
    if scale_grad_by_freq:
        share = 1 / weight.new_zeros(len(weight)).index_add(0, input.flatten(), share.flatten())[input]
    return with_slope(without_gradient(value), rows, share[..., None])


@translates(functional.embedding_bag)
def embedding_bag(
    ids: Tensor, table: Tensor, *, offsets: Any, mode: str, per_sample_weights: Any, **options: Any
) -> Tensor | None:
    """As one lookup and one sum. The exporter would write a loop over the bags."""
    if mode == "max" or options["max_norm"] is not None:
        return None
    counted = torch.ones_like(ids, dtype=table.dtype)
    if options["padding_idx"] is not None:
        counted = counted * (ids != options["padding_idx"] % table.shape[0])
    shares = counted if per_sample_weights is None else counted * per_sample_weights
    rows, counted = functional.embedding(ids, table) * shares[..., None], counted[..., None]
    if ids.ndim == 2:
        totals, counts = rows.sum(1), counted.sum(1)
    else:
        starts = ids.new_zeros(ids.shape[0] + 1).index_add(0, offsets, torch.ones_like(offsets, dtype=ids.dtype))
        bags, end = starts.cumsum(0)[:-1] - 1, -1 if options["include_last_offset"] else None
        totals, counts = (
            x.new_zeros(offsets.shape[0], x.shape[1]).index_add(0, bags, x)[:end] for x in (rows, counted)
        )
    return totals / counts.clamp(min=1) if mode == "mean" else totals


def _with_dropout(recurrence: Any) -> Any:
    """The exporter drops the dropout between a plain RNN's layers."""

    def run(input: Tensor, state: Tensor, weights: Any, biased: Any, layers: Any, dropout: Any, *flags: bool) -> Any:
        if isinstance(weights, Tensor) or not (dropout and flags[0]):  # a packed sequence has other arguments
            return None
        count, last = len(weights) // layers, []
        for layer, start in enumerate(state.chunk(layers)):
            input = functional.dropout(input, dropout) if layer else input
            input, end = recurrence(input, start, weights[layer * count : (layer + 1) * count], biased, 1, 0.0, *flags)
            last.append(end)
        return input, torch.cat(last)

    return run


translates(torch.rnn_tanh)(_with_dropout(torch.rnn_tanh))
translates(torch.rnn_relu)(_with_dropout(torch.rnn_relu))


@translates(torch.addmv, Tensor.addmv)
def addmv(input: Tensor, mat: Tensor, vec: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor | None:
    """A term whose factor is 0 is left out, even if it is not finite."""
    if alpha and beta:
        return None
    return alpha * (mat @ vec) if alpha else beta * input.expand(len(mat)) if beta else mat.new_zeros(len(mat))


@translates(torch.cross, Tensor.cross)
def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor | None:
    """By default it is along the first axis of size 3. The exporter would take the last."""
    return torch.linalg.cross(input, other, dim=list(input.shape).index(3)) if dim is None else None


@translates(functional.fold)
def fold(input: Tensor, *args: Any, **options: Any) -> Tensor | None:
    """The exporter needs a batch."""
    return functional.fold(input[None], *args, **options)[0] if input.ndim == 2 else None
