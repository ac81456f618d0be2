"""Putting images' channels last, where a convolution is a product and a batch norm sums columns.

A convolution's result is turned back to ONNX's order by a Transpose, which is only a view. Each node that can work in
either order then moves that Transpose behind itself, until the next convolution cancels it. So elements are moved only
at the edges of a region.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from stageline.compiler.graph.rewriting import rewrite
from stageline.compiler.plan import Plan, Request
from stageline.ir.dtypes import FLOAT32
from stageline.ir.graph import Node, Value
from stageline.ir.operators import CONVOLVE, MAX_POOL, SUM_POOL, TAP
from stageline.ir.sizes import computed, is_open
from stageline.ops.convolution import swapped
from stageline.ops.elementwise import ELEMENTWISE
from stageline.ops.helpers import counting, made_by, numbers
from stageline.ops.resampling import resized
from stageline.ops.rules import Rules
from stageline.ops.tables import DECOMPOSITIONS, SIMPLIFY
from stageline.ops.tensor import Tensor

rule = _RULES = Rules()

_WINDOWED = ("Conv", "ConvTranspose", "MaxPool", "AveragePool")
_MOST_TAPS = 2**16


def put_channels_last(plan: Plan, request: Request) -> None:
    """If the backend has kernels for them, convolutions, pools and the nodes between them have their channels last."""
    sharded = any(size > 1 for mesh in plan.layout.meshes for size in mesh.values())
    if request.lowering.takes_channels_last and not sharded and any(x.op in _WINDOWED for x in plan.graph.nodes):
        rewrite(plan.graph, SIMPLIFY, _RULES)


def _order(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def _last(x: Tensor, rank: int | None = None) -> Tensor:
    """x, broadcast to this rank, with its channels last."""
    shape = (*[1] * ((rank or x.ndim) - x.ndim), *x.shape)
    order = _order(len(shape))
    if sum(size != 1 for size in shape[1:]) <= 1 and not _is_turned(x):
        return x.reshape([shape[axis] for axis in order])
    return x.reshape(shape).transpose(order)


def _first(x: Tensor) -> Tensor:
    return x.transpose(0, -1, *range(1, x.ndim - 1))


def _is_turned(x: Tensor | None) -> bool:
    """Whether it is a view of something whose channels are last."""
    turn = None if x is None else made_by(x, "Transpose")
    return bool(turn and len(perm := turn.attrs["perm"]) > 2 and list(np.argsort(perm)) == _order(len(perm)))


def _node(y: Tensor) -> Node:
    assert y.value.producer
    return y.value.producer


def _window(y: Tensor, x: Tensor, taps: Sequence[int], attrs: dict[str, Any]) -> dict[str, Any] | None:
    """The attributes of our own operators, or None for a form that they lack."""
    rank, padding = x.ndim - 2, attrs.get("auto_pad", "NOTSET")
    plain = x.dtype == FLOAT32 and 1 <= rank <= 3 and y.ndim == x.ndim and 0 not in (*x.shape, *y.shape, *taps)
    if not plain or is_open((x.shape[1], *taps)) or tuple(attrs.get("kernel_shape", taps)) != tuple(taps):
        return None
    strides, dilations = (tuple(attrs.get(name) or [1] * rank) for name in ("strides", "dilations"))
    pads = attrs.get("pads") or [0] * 2 * rank
    fits = len(taps) == len(strides) == len(dilations) == rank and len(pads) == 2 * rank
    if not fits or min(*strides, *dilations, *taps) < 1 or min(pads) < 0 or math.prod(taps) > _MOST_TAPS:
        return None
    before = tuple(pads[:rank])
    if padding.startswith("SAME") or attrs.get("output_shape"):
        image, grid = (y, x) if _node(y).op == "ConvTranspose" else (x, y)
        extra = attrs.get("output_padding") or [0] * rank
        reach = ((grid.shape[2 + n] - 1) * strides[n] + (taps[n] - 1) * dilations[n] + 1 for n in range(rank))
        totals = [span + more - size for span, more, size in zip(reach, extra, image.shape[2:], strict=True)]
        if any(total < -1 for total in totals):  # ONNX and ONNX Runtime disagree there
            return None
        before = tuple((computed(max, total, 0) + (padding != "SAME_UPPER")) // 2 for total in totals)
    return {"taps": tuple(taps), "strides": strides, "dilations": dilations, "before": before, "size": y.shape[2:]}


@rule("Conv", "ConvTranspose")
def convolution(y: Tensor, x: Tensor, w: Tensor, bias: Tensor | None = None, *, group: int = 1, **attrs: Any) -> Any:
    transposed, window = _node(y).op == "ConvTranspose", _window(y, x, w.shape[2:], attrs)
    if not window or is_open(w.shape) or group < 1 or w.shape[0] % group:
        return None
    if (w.shape[0], w.shape[1] * group) != ((x.shape[1], y.shape[1]) if transposed else (y.shape[1], x.shape[1])):
        return None
    if bias is not None and bias.shape != y.shape[1:2]:
        return None
    filters = w.transpose(*range(2, w.ndim), 1, 0)
    filters = swapped(filters, group) if transposed else filters
    result = x.builder.call(CONVOLVE, _last(x), filters, groups=group, transposed=int(transposed), **window)
    return _first(result if bias is None else result + bias)


@rule("MaxPool")
def max_pool(y: Tensor, x: Tensor, **attrs: Any) -> Tensor | None:
    window = _window(y, x, attrs["kernel_shape"], attrs)
    return _first(x.builder.call(MAX_POOL, _last(x), **window)) if window and len(_node(y).outputs) == 1 else None


@rule("AveragePool")
def average_pool(y: Tensor, x: Tensor, *, count_include_pad: int = 0, **attrs: Any) -> Tensor | None:
    if not (window := _window(y, x, attrs["kernel_shape"], attrs)):
        return None
    counts, rank = [], x.ndim - 2
    for axis, (size, before) in enumerate(zip(x.shape[2:], window["before"], strict=True)):
        starts = counting(x, y.shape[2 + axis])[:, None] * window["strides"][axis] - before
        points = starts + np.arange(window["taps"][axis]) * window["dilations"][axis]
        # With `ceil_mode` a window may reach beyond the padding, and that part never counts.
        padded = size + (attrs.get("pads") or [0] * 2 * rank)[rank + axis]
        counted = points < padded if count_include_pad else (points >= 0) & (points < size)
        if count_include_pad and attrs.get("auto_pad", "").startswith("SAME"):
            counted = points == points
        counts.append(counted.astype(x.dtype).sum(1).reshape(-1, *[1] * (rank - axis)))
    divisors = x.op.Max(functools.reduce(operator.mul, counts), np.float32(1))
    return _first(x.builder.call(SUM_POOL, _last(x), **window) / divisors)


@rule("GlobalAveragePool", "GlobalMaxPool")
def global_pool(y: Tensor, x: Tensor) -> Tensor | None:
    return DECOMPOSITIONS[_node(y).op](y, x) if _is_turned(x) and x.dtype == FLOAT32 and 0 not in x.shape else None


@rule(*sorted(ELEMENTWISE - {TAP}))
def elementwise(y: Tensor, *inputs: Tensor | None, **attrs: Any) -> Tensor | None:
    if not any(x is not None and x.shape == y.shape and _is_turned(x) for x in inputs):
        return None
    turned = [x if x is None or not x.ndim else _last(x, y.ndim) for x in inputs]
    return _finished(y, turned, attrs)


def _finished(y: Tensor, inputs: Sequence[Any], attrs: dict[str, Any]) -> Tensor | None:
    """The same operator on inputs whose channels are last. If those look turned too, it would go on for ever."""
    if any(isinstance(x, Tensor) and _is_turned(x) for x in inputs):
        return None
    return _first(y.builder.call(_node(y).op, *inputs, **attrs))


def _moved(axes: Sequence[int], rank: int) -> list[int]:
    return [_order(rank).index(axis % rank) for axis in axes]


def _constants(*values: Value | None) -> bool:
    return all(x is None or (x.const is not None and not x.holds_sizes) for x in values)


@rule("ReduceSum", "ReduceMax", "ReduceMin")
def reduction(y: Tensor, x: Tensor, axes: Tensor | None = None, **attrs: Any) -> Tensor | None:
    if not _is_turned(x) or axes is None or not _constants(axes.value):
        return None
    return _finished(y, [_last(x), sorted(_moved(numbers(axes), x.ndim))], attrs)


@rule("Concat")
def concat(y: Tensor, *parts: Tensor, axis: int) -> Tensor | None:
    if not any(map(_is_turned, parts)):
        return None
    return _finished(y, list(map(_last, parts)), {"axis": _moved([axis], y.ndim)[0]})


@rule("Slice")
def sliced(y: Tensor, x: Tensor, starts: Tensor, ends: Tensor, axes: Any = None, steps: Any = None) -> Tensor | None:
    if not _is_turned(x) or not _constants(*_node(y).inputs[1:]):
        return None
    moved = _moved(range(starts.value.size) if axes is None else numbers(axes), x.ndim)
    return _finished(y, [_last(x), starts, ends, np.array(moved, starts.dtype), steps], {})


@rule("Pad")
def padded(y: Tensor, x: Tensor, pads: Tensor, fill: Any = None, axes: Any = None, **attrs: Any) -> Tensor | None:
    if not _is_turned(x) or not _constants(pads.value, None if axes is None else axes.value):
        return None
    return _finished(y, [_last(x), pads, fill, _moved(range(x.ndim) if axes is None else numbers(axes), x.ndim)], attrs)


@rule("Resize")
def resize(y: Tensor, x: Tensor, *settings: Tensor | None, **attrs: Any) -> Tensor | None:
    if not _is_turned(x):
        return None
    result = resized(y, _last(x), _moved(range(x.ndim), x.ndim), *settings, **attrs)
    return None if result is None else _first(result)
