"""Gathers and scatters. All sums over repeated indices are Puts, since ONNX Runtime's ScatterND loses updates."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from stageline.ir.dtypes import INT64
from stageline.ir.graph import Node, Value
from stageline.ir.operators import PUT, TAKE
from stageline.ir.parts import BROADCAST, PARTIAL
from stageline.ops.axes import Axis, aligned, all_but, mapped
from stageline.ops.helpers import expand, full, known, nonzero
from stageline.ops.reductions import without_factor
from stageline.ops.tables import (
    Types,
    Unsupported,
    axes_of,
    decomposition,
    definition,
    gradient,
    signature,
    simplification,
)
from stageline.ops.tensor import Tensor


@signature(TAKE)
def take_signature(x: Value, indices: Value, *, wrap: int) -> Types:
    """y[b, i] = x[b, indices[b, i]] for x of rank 3. With `wrap`, a negative index counts from the end."""
    return [(x.dtype, (*indices.shape, x.shape[2]))]


@definition(TAKE)
def take(x: Tensor, indices: Tensor, *, wrap: int) -> Tensor:
    if not wrap:  # ONNX always wraps, so move negative indices beyond its reach
        indices = x.op.Where(indices < 0, indices - x.shape[1], indices)
    if x.shape[0] == 1:
        return x.op.Gather(x, indices.reshape(indices.value.size), axis=1)
    return x.op.GatherElements(x, x.op.Expand(indices[..., None], [*indices.shape, x.shape[2]]), axis=1)


@gradient(TAKE)
def take_gradient(dy: Tensor, y: Tensor, x: Tensor, indices: Tensor, *, wrap: int) -> Tensor:
    return y.builder.call(PUT, dy, indices, size=x.shape[1])


@axes_of(TAKE)
def take_axes(node: Node, table: Value, indices: Value, **_: Any) -> Iterator[Axis]:
    yield Axis(table.shape[0], [0, 0], [0])
    yield Axis(indices.shape[1], [BROADCAST, 1], [1])
    yield Axis(table.shape[2], [2], [2])
    if table.dtype.kind != "b":
        yield Axis(table.shape[1], [1], [PARTIAL])


@signature(PUT)
def put_signature(updates: Value, indices: Value, *, size: int) -> Types:
    """The adjoint of `Take`: zeros, to which y[b, indices[b, i]] += updates[b, i]."""
    return [(updates.dtype, (updates.shape[0], size, updates.shape[2]))]


@definition(PUT)
def put(updates: Tensor, indices: Tensor, *, size: int) -> Tensor:
    op, (batch, _, width) = updates.op, updates.shape
    zeros = op.Expand(updates.builder.constant(0, updates.dtype), [batch, size, width])
    return op.ScatterElements(zeros, op.Expand(indices[..., None], updates.shape), updates, axis=1, reduction="add")


@gradient(PUT)
def put_gradient(dy: Tensor, y: Tensor, updates: Tensor, indices: Tensor, *, size: int) -> Tensor:
    return y.builder.call(TAKE, dy, indices, wrap=1)


@axes_of(PUT)
def put_axes(node: Node, updates: Value, indices: Value, *, size: int) -> Iterator[Axis]:
    yield Axis(updates.shape[0], [0, 0], [0])
    yield Axis(updates.shape[1], [1, 1], [PARTIAL])
    yield Axis(updates.shape[2], [2], [2])
    yield Axis(size, [], [1])


def _as_take(x: Tensor, indices: Tensor, axis: int, batch: int, y: Tensor) -> Tensor | None:
    """Picks along `axis`. `indices` holds `batch` rows: one for all of x's leading positions, or one for each."""
    if x.dtype.kind not in "biuf" or not y.value.size:
        return None
    table = x.reshape(math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))
    rows = indices.astype(INT64).reshape(batch, indices.value.size // batch)
    return x.builder.call(TAKE, table, expand(rows, (table.shape[0], rows.shape[1])), wrap=1).reshape(y.shape)


@simplification("Gather")
def gather(y: Tensor, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor | None:
    return _as_take(x, indices, axis % x.ndim, 1, y)


@axes_of("Gather")
def gather_axes(node: Node, x: Value, indices: Value, *, axis: int = 0) -> Iterator[Axis]:
    axis %= len(x.shape)
    for dim in all_but(x, axis):
        yield Axis(x.shape[dim], [dim], [dim if dim < axis else dim + len(indices.shape) - 1])
    for dim, size in enumerate(indices.shape):
        yield Axis(size, [BROADCAST, dim], [axis + dim])


@simplification("GatherElements")
def gather_elements(y: Tensor, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor | None:
    axis %= x.ndim
    x = x[tuple(slice(None if i == axis or size == x.shape[i] else size) for i, size in enumerate(indices.shape))]
    rows = indices.swapaxes(axis, -1)
    picked = _as_take(x.swapaxes(axis, -1), rows, x.ndim - 1, math.prod(rows.shape[:-1]), rows)
    return None if picked is None else picked.swapaxes(axis, -1)


@simplification("GatherND")
def gather_nd_on_one_axis(y: Tensor, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor | None:
    if indices.shape[-1] != 1 or indices.shape[:batch_dims] != x.shape[:batch_dims]:
        return None
    return _as_take(x, indices, batch_dims, math.prod(x.shape[:batch_dims]), y)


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


@axes_of("GatherND")
def gather_nd_axes(node: Node, x: Value, indices: Value, *, batch_dims: int = 0) -> Iterator[Axis]:
    for dim, size in enumerate(indices.shape[:-1]):
        yield Axis(size, [aligned(x, dim - len(x.shape)) if dim < batch_dims else BROADCAST, dim], [dim])
    for dim in range(batch_dims + indices.shape[-1] - len(x.shape), 0):
        yield Axis(x.shape[dim], [dim], [dim])


def _pick(x: Tensor, positions: Tensor) -> Tensor:
    return x.reshape(x.value.size)[positions]


def add_at(updates: Tensor, positions: Tensor, like: Tensor) -> Tensor:
    """Zeros, with each update added at its position in the flattened tensor."""
    count = updates.value.size
    total = like.builder.call(PUT, updates.reshape(1, count, 1), positions.reshape(1, count), size=like.value.size)
    return total.reshape(like.shape)


def _positions(x: Tensor) -> Tensor:
    return x.op.Range(x.builder.constant(0, INT64), x.value.size, 1).reshape(x.shape)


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
def top_k_gradient(
    dys: Sequence[Tensor], ys: Sequence[Tensor], x: Tensor, k: Tensor, *, axis: int = -1, **_: Any
) -> Tensor:
    return add_at(dys[0], x.op.GatherElements(_positions(x), ys[1], axis=axis), x)


@axes_of("TopK")
def top_k_axes(node: Node, x: Value, *_: Any, axis: int = -1, **__: Any) -> Iterable[Axis]:
    return mapped(node, all_but(x, axis), inputs=1)


@gradient("MaxUnpool")
def max_unpool_gradient(dy: Tensor, y: Tensor, x: Tensor, indices: Tensor, *_: Any, **__: Any) -> Tensor:
    return _pick(dy, indices)


@gradient("ScatterElements")
def scatter_elements_gradient(
    dy: Tensor, y: Tensor, x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> tuple[Tensor, None, Tensor]:
    return _scatter(dy, y, x, x.op.GatherElements(_positions(x), indices, axis=axis), updates, reduction)


@gradient("ScatterND")
def scatter_nd_gradient(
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
