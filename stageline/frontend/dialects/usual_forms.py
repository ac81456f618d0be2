"""Nodes that ONNX cannot infer or run as they stand, in forms where it can. A rule gives None to decline."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from stageline.ir import protos
from stageline.ir.dtypes import FLOAT32, INT64, OBJECT
from stageline.ops.normalization import response_norm
from stageline.ops.rules import Rules
from stageline.ops.tensor import Tensor

rule = USUAL_FORMS = Rules()
_NARROW = tuple(map(np.dtype, ("int8", "uint8", "int16", "uint16", "uint32")))


def _rank(x: Tensor) -> int:
    """Of an opaque value too, where it is 0 if unknown."""
    return len(protos.type_proto(x.value).tensor_type.shape.dim)


@rule("STFT")
def real_signal(x: Tensor, *rest: Any, **attrs: Any) -> Tensor | None:
    return x.op.STFT(x.op.Unsqueeze(x, [2]), *rest, **attrs) if _rank(x) == 2 else None


@rule("Range")
def scalar_range(*ends: Tensor, **_: Any) -> Tensor | None:
    return ends[0].op.Range(*(x.reshape([]) for x in ends)) if any(map(_rank, ends)) else None


@rule("Pad")
def pad_on_axes(*inputs: Any, **attrs: Any) -> Tensor | None:
    if len(inputs) < 4 or inputs[3] is None or inputs[3].dtype in (INT64, OBJECT):
        return None
    return inputs[0].op.Pad(*inputs[:3], inputs[3].astype(INT64), **attrs)


def with_hidden_size(op: str, x: Tensor, *rest: Any, **attrs: Any) -> Any:
    """The attribute is optional, as the recurrent weights tell it too."""
    if "hidden_size" in attrs or rest[1].value.opaque:
        return None
    return x.builder.call(op, x, *rest, hidden_size=rest[1].shape[-1], outputs=2 + (op == "LSTM"), **attrs)


for _op in ("RNN", "GRU", "LSTM"):
    rule(_op)(functools.partial(with_hidden_size, _op))


@rule("OneHot")
def one_hot_of_any_type(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor | None:
    """ONNX Runtime has kernels for few of the combinations."""
    usual = indices.dtype == depth.dtype == INT64 and values.dtype in (FLOAT32, INT64)
    if usual or depth.value.const is None or indices.value.opaque or values.value.opaque:
        return None
    hot = indices.op.OneHot(indices.astype(INT64), depth.astype(INT64), np.array([0, 1]), axis=axis)
    return values.op.Gather(values, hot)


@rule("Sum")
def integer_sum(*terms: Tensor, **_: Any) -> Tensor | None:
    if terms[0].value.opaque or terms[0].dtype.kind not in "iu":
        return None
    return functools.reduce(operator.add, terms[1:], terms[0].op.Identity(terms[0]))


@rule("Gather")
def no_rows(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor | None:
    if x.value.opaque or indices.value.opaque or not -x.ndim <= axis < x.ndim:
        return None
    axis %= x.ndim
    others = *x.shape[:axis], *x.shape[axis + 1 :]
    if indices.value.size and 0 not in others:
        return None
    return x.builder.constant(np.zeros((*others[:axis], *indices.shape, *others[axis:]), x.dtype))


@rule("LRN")
def any_response_norm(x: Tensor, *, size: int, **attrs: Any) -> Tensor | None:
    """ONNX Runtime takes only images and odd sizes."""
    usual = x.value.opaque or (x.ndim == 4 and size % 2 and size <= 2 * x.shape[1] + 1)
    return None if usual else response_norm(x, size=size, **attrs)


def _padded(x: Tensor, pads: Sequence[int], value: float = 0) -> Tensor:
    return x.op.Pad(x, pads, value, list(range(2, x.ndim)))


@rule("Conv")
def cropping_convolution(x: Tensor, *rest: Any, pads: Sequence[int] = (), **attrs: Any) -> Tensor | None:
    if x.value.opaque or min(pads, default=0) >= 0:
        return None
    return x.op.Conv(_padded(x, [min(n, 0) for n in pads]), *rest, pads=[max(n, 0) for n in pads], **attrs)


def _widely_padded(op: str, x: Tensor, *, pads: Sequence[int] = (), **attrs: Any) -> Tensor | None:
    """ONNX Runtime takes only padding that is smaller than the kernel."""
    wide = any(n >= size for n, size in zip(pads, attrs["kernel_shape"] * 2, strict=False))
    if x.value.opaque or not wide or attrs.get("ceil_mode") or x.dtype.kind != "f":
        return None
    if op == "MaxPool":
        return x.op.MaxPool(_padded(x, pads, np.finfo(x.dtype).min), outputs=1, **attrs)
    means = x.op.AveragePool(_padded(x, pads), **attrs)
    if attrs.get("count_include_pad"):
        return means
    shares = x.op.AveragePool(_padded(x.builder.constant(np.ones((1, 1, *x.shape[2:]), x.dtype)), pads), **attrs)
    return means / x.op.Where(shares > 0, shares, 1)


for _op in ("MaxPool", "AveragePool"):
    rule(_op)(functools.partial(_widely_padded, _op))


@rule("TopK")
def narrow_top(x: Tensor, k: Tensor, **attrs: Any) -> tuple[Tensor, Tensor] | None:
    if x.dtype not in _NARROW or k.value.const is None:
        return None
    values, places = x.op.TopK(x.astype(INT64), k, **attrs)
    return values.astype(x.dtype), places


@rule("Pow")
def narrow_power(x: Tensor, y: Tensor, **_: Any) -> Tensor | None:
    if x.value.opaque or y.value.opaque or not (x.dtype in _NARROW or y.dtype in _NARROW):
        return None
    return x.op.Pow(*(each.astype(INT64) if each.dtype in _NARROW else each for each in (x, y))).astype(x.dtype)


@rule("Compress")
def fixed_compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor | None:
    if condition.value.const is None:
        return None
    return x.op.Gather(x.reshape(-1) if axis is None else x, np.flatnonzero(condition.value.const), axis=axis or 0)
