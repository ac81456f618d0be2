"""Softmax and the normalisation layers."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from stageline.ir.graph import Node, Value
from stageline.ir.limits import check_steps
from stageline.ops.axes import Axis, all_but, mapped
from stageline.ops.helpers import expand, mean_from, nonzero, per_channel
from stageline.ops.reductions import p_norm
from stageline.ops.tables import axes_of, decomposition, definition, gradient, simplification
from stageline.ops.tensor import Tensor


@definition("Softmax")
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    powers = x.op.Exp(x - x.max(axis, keepdims=True))
    return powers * (1 / powers.sum(axis, keepdims=True))


@gradient("Softmax")
def softmax_gradient(dy: Tensor, y: Tensor, x: Tensor, *, axis: int = -1) -> Tensor:
    return y * (dy - (dy * y).sum(axis, keepdims=True))


@definition("LogSoftmax")
def log_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    shifted = x - x.max(axis, keepdims=True)
    return shifted - x.op.Log(x.op.Exp(shifted).sum(axis, keepdims=True))


@gradient("LogSoftmax")
def log_softmax_gradient(dy: Tensor, y: Tensor, x: Tensor, *, axis: int = -1) -> Tensor:
    return dy - y.op.Exp(y) * dy.sum(axis, keepdims=True)


@axes_of("Softmax", "LogSoftmax", "Hardmax", "LpNormalization")
def softmax_axes(node: Node, x: Value, *, axis: int = -1, **_: Any) -> Iterable[Axis]:
    return mapped(node, all_but(x, axis))


@simplification("LayerNormalization")
def keep_statistics(y: Tensor, *inputs: Tensor, **attrs: Any) -> Any:
    """The gradient reuses the mean and the inverse deviation."""
    assert y.value.producer
    return None if len(y.value.producer.outputs) == 3 else y.op.LayerNormalization(*inputs, outputs=3, **attrs)


@definition("LayerNormalization")
def layer_norm(
    x: Tensor, gain: Tensor, shift: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5, **_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    mean = mean_from(x, axis)
    centred = x - mean
    scale = 1 / x.op.Sqrt(mean_from(centred * centred, axis) + epsilon)
    y = centred * scale * gain
    return y if shift is None else y + shift, mean.astype("float32"), scale.astype("float32")


@gradient("LayerNormalization")
def layer_norm_gradient(
    dys: Sequence[Tensor | None], ys: Sequence[Tensor], x: Tensor, gain: Tensor, *_: Any, axis: int = -1, **attrs: Any
) -> tuple[Tensor, Tensor, Tensor]:
    dy, d_mean, d_scale = dys
    dy = expand(x.builder.constant(0, x.dtype), x.shape) if dy is None else dy
    if x.dtype == ys[1].dtype:
        mean, scale = ys[1:]
    else:  # the saved statistics are float32
        mean = mean_from(x, axis)
        scale = 1 / x.op.Sqrt(mean_from((x - mean) * (x - mean), axis) + attrs.get("epsilon", 1e-5))
    unit, d_unit, count = (x - mean) * scale, dy * gain, math.prod(x.shape[axis:])
    dx = (d_unit - mean_from(d_unit, axis) - unit * mean_from(d_unit * unit, axis)) * scale
    if d_mean is not None:
        dx = dx + d_mean.astype(x.dtype) / count
    if d_scale is not None:
        dx = dx - unit * (d_scale.astype(x.dtype) * scale * scale / count)
    return dx, dy * unit, dy


@axes_of("LayerNormalization", "RMSNormalization")
def layer_norm_axes(node: Node, x: Value, *_: Any, axis: int = -1, **__: Any) -> Iterable[Axis]:
    return mapped(node, range(axis % len(x.shape)))


def inverse_rms(x: Tensor, axis: int, epsilon: float) -> Tensor:
    return 1 / x.op.Sqrt(mean_from(x * x, axis) + epsilon)


@definition("RMSNormalization")
def rms_norm(x: Tensor, gain: Tensor, *, axis: int = -1, epsilon: float = 1e-5, **_: Any) -> Tensor:
    return (x * inverse_rms(x, axis, epsilon)).astype(gain.dtype) * gain


@gradient("RMSNormalization")
def rms_norm_gradient(
    dy: Tensor, y: Tensor, x: Tensor, gain: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, Tensor]:
    scale = inverse_rms(x, axis, epsilon)
    unit, d_unit = x * scale, (dy * gain).astype(x.dtype)
    return (d_unit - unit * mean_from(d_unit * unit, axis)) * scale, dy * unit.astype(gain.dtype)


def batch_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the variance of each channel."""
    axes = [axis for axis in range(x.ndim) if axis != 1]
    mean = x.mean(axes, keepdims=True)
    return mean, ((x - mean) ** 2).mean(axes, keepdims=True)


@simplification("BatchNormalization")
def batch_norm(
    y: Tensor, x: Tensor, *factors: Tensor, epsilon: float = 1e-5, momentum: float = 0.9, training_mode: int = 0
) -> list[Tensor]:
    gain, shift, *running = factors
    moments = mean, variance = batch_moments(x) if training_mode else [per_channel(each, x) for each in running]
    result = (x - mean) * (per_channel(gain, x) / x.op.Sqrt(variance + epsilon)) + per_channel(shift, x)
    pairs = zip(running, moments, strict=True)
    return [result, *(old * momentum + new.reshape(old.shape).astype(old.dtype) * (1 - momentum) for old, new in pairs)]


@decomposition("GroupNormalization")
def group_norm(
    y: Tensor, x: Tensor, gain: Tensor, shift: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    groups = x.reshape(x.shape[0], num_groups, math.prod(x.shape[1:]) // num_groups)
    unit, *_ = x.op.LayerNormalization(
        groups, expand(x.builder.constant(1, x.dtype), groups.shape[-1:]), epsilon=epsilon, outputs=3
    )
    return unit.reshape(x.shape) * per_channel(gain, x) + per_channel(shift, x)


@decomposition("InstanceNormalization")
def instance_norm(y: Tensor, x: Tensor, gain: Tensor, shift: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return group_norm(y, x, gain, shift, num_groups=x.shape[1], epsilon=epsilon)


@decomposition("LpNormalization")
def lp_norm(y: Tensor, x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    return x / nonzero(p_norm(x, p, [axis]))


@decomposition("MeanVarianceNormalization")
def mean_variance_norm(y: Tensor, x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    centred = x - x.mean(axes, keepdims=True)
    return centred / (p_norm(centred, 2, axes) / math.sqrt(math.prod(x.shape[axis] for axis in axes)) + epsilon)


def response_norm(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    """ONNX's LRN. Beyond the channels, a wider window would only add zeros."""
    before, after = (min(reach, x.shape[1]) for reach in ((size - 1) // 2, size // 2))
    check_steps(before + after, "channels")
    squares = x.op.Pad(x * x, [before, after], None, [1])
    total = x.op.Sum(*(squares[:, first : first + x.shape[1]] for first in range(before + after + 1)))
    return x * (bias + alpha / size * total) ** -beta


@decomposition("LRN")
def local_response_norm(y: Tensor, x: Tensor, **attrs: Any) -> Tensor:
    return response_norm(x, **attrs)
