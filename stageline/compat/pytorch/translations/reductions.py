"""Deviations, norms, distances and extremes: their gradients at zero and at ties are PyTorch's."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from stageline.compat.pytorch.translations.table import power, translates, with_slope, without_gradient

_MOST_SUBTRACTED = 25  # for more points than this, PyTorch's `cdist` takes a matrix product


@translates(torch.std, Tensor.std)
def std(input: Tensor, *args: Any, **options: Any) -> Tensor:
    """Less its largest element, a constant row is exactly zero. Less its mean, rounding would give it a gradient."""
    dim = args[0] if args and not isinstance(args[0], bool) else options.get("dim")
    shifted = input - without_gradient(input.amax(() if dim is None else dim, keepdim=True))
    return power(shifted.var(*args, **options), 0.5)


@translates(torch.std_mean)
def std_mean(input: Tensor, *args: Any, **options: Any) -> tuple[Tensor, Tensor]:
    return std(input, *args, **options), torch.var_mean(input, *args, **options)[1]


@translates(torch.linalg.vector_norm)
def vector_norm(x: Tensor, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    """The exporter's has no finite gradient at zero, but for the usual orders. And it keeps axes only if named."""
    if keepdim and dim is None and x.ndim:
        return _norm(x.to(dtype or x.dtype), ord, list(range(x.ndim)), True)
    if x.is_complex() or ord in (1, 2, math.inf) or ord <= 0:
        return None
    return power(power(x.to(dtype or x.dtype).abs(), ord).sum(dim, keepdim), 1 / ord)


def _norm(x: Tensor, p: float, dim: Any, keepdim: bool = False) -> Any:
    result = vector_norm(x, p, dim, keepdim)
    return torch.linalg.vector_norm(x, p, dim, keepdim) if result is None else result


@translates(torch.norm, Tensor.norm)
def norm(input: Tensor, p: Any = "fro", dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    return None if p == "nuc" else vector_norm(input, 2 if p in ("fro", None) else p, dim, keepdim, dtype=dtype)


@translates(torch.linalg.norm)
def linalg_norm(input: Tensor, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    axes = input.ndim if dim is None else 1 if isinstance(dim, int) else len(dim)
    return (
        vector_norm(input, 2 if ord is None else ord, dim, keepdim, dtype=dtype) if ord is None or axes == 1 else None
    )


@translates(functional.normalize)
def normalize(input: Tensor, *, p: float, dim: Any, eps: float) -> Tensor | None:
    size = vector_norm(input, p, dim, True)
    return None if size is None else input / size.clamp_min(eps)


@translates(torch.dist, Tensor.dist)
def dist(input: Tensor, other: Tensor, p: float = 2) -> Any:
    return vector_norm(input - other, p)


@translates(torch.pairwise_distance)
def pairwise_distance(x1: Tensor, x2: Tensor, p: float = 2, eps: float = 1e-6, keepdim: bool = False) -> Any:
    return vector_norm(x1 - x2 + eps, p, -1, keepdim)


@translates(torch.cdist)
def cdist(x1: Tensor, x2: Tensor, *, p: float, compute_mode: str) -> Any:
    if p == 2 and compute_mode != "donot_use_mm_for_euclid_dist":
        many = x1.shape[-2] > _MOST_SUBTRACTED or x2.shape[-2] > _MOST_SUBTRACTED
        if many or compute_mode == "use_mm_for_euclid_dist":
            squares = (x1 * x1).sum(-1)[..., None] + (x2 * x2).sum(-1)[..., None, :] - 2 * x1 @ x2.mT
            return power(squares.relu(), 0.5)
    return _norm(x1[..., None, :] - x2[..., None, :, :], p, -1)


@translates(torch.cosine_similarity)
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """PyTorch raises a small norm to `eps` without stopping the norm's gradient."""

    def unit(x: Tensor) -> Tensor:
        size = torch.linalg.vector_norm(x, 2, dim, keepdim=True)
        return x / with_slope(without_gradient(size.clamp_min(eps)), size, 1)

    first, second = map(unit, torch.broadcast_tensors(x1, x2))
    return (first * second).sum(dim)


def _first_extreme(name: str) -> Any:
    """Along an axis, the gradient goes to the index that is returned. The exporter's would be shared among ties."""

    def extreme(input: Tensor, dim: Any, keepdim: bool = False) -> Any:
        if not isinstance(dim, int) or not input.ndim or not input.requires_grad:
            return None
        indices = getattr(input, f"arg{name}")(dim, keepdim=True)
        pair = input.gather(dim, indices), indices
        return getattr(torch.return_types, name)([x if keepdim else x.squeeze(dim) for x in pair])

    return extreme


translates(torch.max, Tensor.max)(_first_extreme("max"))
translates(torch.min, Tensor.min)(_first_extreme("min"))


@translates(torch.sort, Tensor.sort)
def sort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool) -> Any:
    """The exporter refuses `stable`, though its sort always is."""
    return input.sort(dim, descending)


@translates(torch.scatter_reduce, Tensor.scatter_reduce, Tensor.scatter_reduce_)
def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor | None:
    """For a mean, the exporter would keep any one of the elements."""
    if reduce != "mean" or not input.is_floating_point():
        return None
    counts = torch.zeros_like(input).scatter_add(dim, index, torch.ones_like(src))
    if include_self:
        return input.scatter_add(dim, index, src) / (counts + 1)
    return torch.where(counts == 0, input, torch.zeros_like(input).scatter_add(dim, index, src) / counts.clamp(min=1))


@translates(torch.index_reduce, Tensor.index_reduce, Tensor.index_reduce_)
def index_reduce(input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **options: bool) -> Any:
    """The exporter has only the scatter."""
    index = index.long().reshape(-1, *[1] * (source.ndim - 1 - dim % source.ndim)).expand_as(source)
    result = scatter_reduce(input, dim, index, source, reduce, **options)
    if result is None and reduce != "mean":
        return input.scatter_reduce(dim, index, source, reduce, **options)
    return result


def _over_all_axes(name: str) -> Any:
    """The exporter needs to be told the axes."""

    def extreme(input: Tensor, *, keepdim: bool = False) -> Any:
        return getattr(input, name)(list(range(input.ndim)), keepdim)

    return extreme


translates(torch.amax, Tensor.amax)(_over_all_axes("amax"))
translates(torch.amin, Tensor.amin)(_over_all_axes("amin"))


@translates(torch.median, Tensor.median)
def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The lower of the middle two, or the first NaN. Over all axes, equal elements share the gradient."""
    x, axis = (input.reshape(-1), 0) if dim is None or not input.ndim else (input, dim)
    indices = x.sort(axis).indices.narrow(axis, (x.shape[axis] - 1) // 2, 1)
    if x.is_floating_point():
        indices = torch.where(x.isnan().any(axis, True), x.isnan().int().argmax(axis, True), indices)
    values = x.gather(axis, indices)
    if dim is not None:
        if not (keepdim and input.ndim):
            values, indices = values.squeeze(axis), indices.squeeze(axis)
        return torch.return_types.median((values, indices))
    if not input.requires_grad:
        return values[0]
    tied = x == values
    return with_slope(without_gradient(values[0]), torch.where(tied, x, 0).sum() / tied.sum().clamp(min=1), 1)


@translates(torch.cumprod, Tensor.cumprod)
def cumprod(input: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    """The exporter has none. Doubling strides needs no division, and so is right at zeros too."""
    x = input.to(dtype or (input.dtype if input.is_floating_point() else torch.int64), copy=True)
    size = int(x.shape[dim]) if x.ndim else 1
    for doubling in range((max(size, 1) - 1).bit_length()):
        stride = 2**doubling
        products = x.narrow(dim, stride, size - stride) * x.narrow(dim, 0, size - stride)
        x = torch.cat([x.narrow(dim, 0, stride), products], dim)
    return x
