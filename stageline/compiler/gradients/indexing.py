"""Gathers and scatters. All sums over repeated indices are Puts, since ONNX Runtime's ScatterND loses updates."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from stageline.builder.tensor import Tensor
from stageline.compiler.gradients.reductions import nonzero, without_factor
from stageline.compiler.gradients.tables import GRADIENTS, Unsupported, decomposition, gradient, known
from stageline.compiler.simplify import expand, full
from stageline.ir.dtypes import INT64
from stageline.ir.operators import PUT, TAKE

GRADIENTS.update(
    {
        TAKE: lambda dy, y, x, indices, wrap: y.builder.call(PUT, dy, indices, size=x.shape[1]),
        PUT: lambda dy, y, updates, indices, size: y.builder.call(TAKE, dy, indices, wrap=1),
        "MaxUnpool": lambda dy, y, x, indices, shape=None, **_: _pick(dy, indices),
    }
)


def _pick(x: Tensor, positions: Tensor) -> Tensor:
    return x.reshape(x.value.size)[positions]


def add_at(updates: Tensor, positions: Tensor, like: Tensor) -> Tensor:
    """Zeros, with each update added at its position in the flattened tensor."""
    count = updates.value.size
    total = like.builder.call(PUT, updates.reshape(1, count, 1), positions.reshape(1, count), size=like.value.size)
    return total.reshape(like.shape)


def _positions(x: Tensor) -> Tensor:
    return x.op.Range(x.builder.constant(0, INT64), x.value.size, 1).reshape(x.shape)


@decomposition("GatherND")
def gather_nd(y: Tensor, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    if indices.shape[:batch_dims] != x.shape[:batch_dims]:
        raise Unsupported("its batch axes are broadcast")
    if indices.shape[-1] == 1:
        raise Unsupported("it picks nothing, or from what holds no numbers")
    end = batch_dims + indices.shape[-1]
    sizes = x.shape[batch_dims:end]
    strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    places = x.op.Where(indices < 0, indices + sizes, indices)
    outside = (places < 0) | (places >= sizes)  # on one axis, which must not pass for a place on another
    rows = x.op.Where(outside, math.prod(sizes), places * strides).sum(-1, keepdims=True)
    table = x.reshape(*x.shape[:batch_dims], math.prod(sizes), *x.shape[end:])
    return x.op.GatherND(table, rows, batch_dims=batch_dims)


@decomposition("OneHot")
def one_hot(y: Tensor, indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    hot = y.op.OneHot(indices.astype(INT64), known(depth)[0], np.array([0, 1]), axis=axis)
    return y.op.Where(hot == 1, values[1], values[0])


@decomposition("TensorScatter")
def tensor_scatter(
    y: Tensor, cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    places = y.builder.constant(np.arange(update.shape[axis]).reshape(-1, *[1] * (y.ndim - 1 - axis % y.ndim)))
    places = places if starts is None else places + starts.reshape(-1, *[1] * (y.ndim - 1))
    places = places % cache.shape[axis] if mode == "circular" else places
    return y.op.ScatterElements(cache, expand(places, update.shape), update, axis=axis)


@gradient("TopK")
def top_k(dys: Sequence[Tensor], ys: Sequence[Tensor], x: Tensor, k: Tensor, *, axis: int = -1, **_: Any) -> Tensor:
    return add_at(dys[0], x.op.GatherElements(_positions(x), ys[1], axis=axis), x)


@gradient("ScatterElements")
def scatter_elements(
    dy: Tensor, y: Tensor, x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> tuple[Tensor, None, Tensor]:
    return _scatter(dy, y, x, x.op.GatherElements(_positions(x), indices, axis=axis), updates, reduction)


@gradient("ScatterND")
def scatter_nd(
    dy: Tensor, y: Tensor, x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none"
) -> tuple[Tensor, None, Tensor]:
    return _scatter(dy, y, x, x.op.GatherND(_positions(x), indices), updates, reduction)


def _scatter(
    dy: Tensor, y: Tensor, x: Tensor, at: Tensor, updates: Tensor, reduction: str
) -> tuple[Tensor, None, Tensor]:
    op = x.op
    if reduction == "add":
        return dy, None, _pick(dy, at)
    if reduction == "none":  # ONNX forbids repeated indices here
        return op.Where(add_at(full(updates, 1), at, x) > 0, 0, dy), None, _pick(dy, at)
    if reduction == "mul":
        zeros = (x == 0).astype(x.dtype) + add_at((updates == 0).astype(x.dtype), at, x)
        flat = [each.reshape(each.value.size) for each in (nonzero(x), at, nonzero(updates))]
        scaled = dy * op.ScatterElements(*flat, reduction="mul").reshape(x.shape)
        return without_factor(x, scaled, zeros), None, without_factor(updates, _pick(scaled, at), _pick(zeros, at))
    stayed, won = (x == y).astype(x.dtype), (updates == _pick(y, at)).astype(x.dtype)
    share = dy / (stayed + add_at(won, at, x))
    return stayed * share, None, won * _pick(share, at)
