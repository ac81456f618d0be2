"""Softmax, cross-entropy and the normalisation layers."""

import math
from collections.abc import Sequence
from typing import Any

from stageline.builder.definitions import counting, inverse_rms, mean_from, response_norm
from stageline.builder.tensor import Tensor
from stageline.compiler.gradients.reductions import nonzero, p_norm
from stageline.compiler.gradients.tables import decomposition, gradient
from stageline.compiler.simplify import expand, per_channel
from stageline.ir.dtypes import INT32
from stageline.ir.operators import CROSS_ENTROPY


@gradient("Softmax")
def softmax(dy: Tensor, y: Tensor, x: Tensor, *, axis: int = -1) -> Tensor:
    return y * (dy - (dy * y).sum(axis, keepdims=True))


@gradient("LogSoftmax")
def log_softmax(dy: Tensor, y: Tensor, x: Tensor, *, axis: int = -1) -> Tensor:
    return dy - y.op.Exp(y) * dy.sum(axis, keepdims=True)


@gradient(CROSS_ENTROPY)
def cross_entropy(
    dys: Sequence[Tensor], ys: Sequence[Tensor], logits: Tensor, labels: Tensor, *, ignore: int | None
) -> Tensor:
    op, (_, top, log_total), label = logits.op, ys, labels[..., None]
    dy = dys[0] if ignore is None else op.Where(label == ignore, 0, dys[0])
    chance = op.Exp(logits - top - log_total)
    return op.Where(label.astype(INT32) == counting(logits, logits.shape[-1], INT32), chance - 1, chance) * dy


@gradient("LayerNormalization")
def layer_norm(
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


@gradient("RMSNormalization")
def rms_norm(
    dy: Tensor, y: Tensor, x: Tensor, gain: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, Tensor]:
    scale = inverse_rms(x, axis, epsilon)
    unit, d_unit = x * scale, (dy * gain).astype(x.dtype)
    return (d_unit - unit * mean_from(d_unit * unit, axis)) * scale, dy * unit.astype(gain.dtype)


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


@decomposition("LRN")
def local_response_norm(y: Tensor, x: Tensor, **attrs: Any) -> Tensor:
    return response_norm(x, **attrs)
