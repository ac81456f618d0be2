"""Gradient rules. Each is its formula: `rule(dy, y, *inputs, **attributes)` gives the gradient of each input.

For an operator with several outputs, `dy` and `y` are tuples. A rule may leave out trailing inputs, give None for
zero, and ignore broadcasting. What it reads of `y` and the inputs is what the forward pass saves.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from stageline.builder import definitions
from stageline.builder.definitions import GELU_CUBIC, GELU_SLOPE, Rules, gelu_gate, mean_from
from stageline.builder.tensor import Tensor
from stageline.compiler.simplify import expand, numbers
from stageline.compiler.views import slice_ranges
from stageline.ir.dtypes import INT32, INT64
from stageline.ir.operators import ATTENTION, ATTENTION_GRAD, CROSS_ENTROPY, DETACH, DROP, PUT, TAKE, TAP

gradient = GRADIENTS = Rules()

GRADIENTS.update(
    {
        "Add": lambda dy, y, a, b: (dy, dy),
        "Sub": lambda dy, y, a, b: (dy, -dy),
        "Mul": lambda dy, y, a, b: (dy * b, dy * a),
        "Div": lambda dy, y, a, b: (dy / b, -dy * y / b),
        "Neg": lambda dy, y, x: -dy,
        "Abs": lambda dy, y, x: dy * x.op.Sign(x),
        "Reciprocal": lambda dy, y, x: -dy * y * y,
        "Sqrt": lambda dy, y, x: dy * 0.5 / y,
        "Exp": lambda dy, y, x: dy * y,
        "Log": lambda dy, y, x: dy / x,
        "Sin": lambda dy, y, x: dy * x.op.Cos(x),
        "Cos": lambda dy, y, x: -dy * x.op.Sin(x),
        "Tanh": lambda dy, y, x: dy * (1 - y * y),
        "Sigmoid": lambda dy, y, x: dy * y * (1 - y),
        "Softplus": lambda dy, y, x: dy * x.op.Sigmoid(x),
        "Erf": lambda dy, y, x: dy * (2 / math.sqrt(math.pi)) * x.op.Exp(-x * x),
        "Relu": lambda dy, y, x: x.op.Where(y > 0, dy, 0),
        "LeakyRelu": lambda dy, y, x, alpha=0.01: x.op.Where(x > 0, dy, dy * alpha),
        "Where": lambda dy, y, chosen, a, b: (None, y.op.Where(chosen, dy, 0), y.op.Where(chosen, 0, dy)),
        "Cast": lambda dy, y, x, **_: dy.astype(x.dtype),
        "Reshape": lambda dy, y, x, shape, **_: dy.reshape(x.shape),
        "Transpose": lambda dy, y, x, perm: dy.transpose(np.argsort(perm).tolist()),
        DROP: lambda dy, y, x, key, **attrs: y.builder.call(DROP, dy, key, **attrs),
        TAKE: lambda dy, y, x, indices, wrap: y.builder.call(PUT, dy, indices, size=x.shape[1]),
    }
)


@gradient("Expand", "ReduceSum", TAP)
def passed_on(dy: Tensor, *_: Any, **__: Any) -> Tensor:
    return dy


@gradient("Floor", "Ceil", "Round", "Sign", DETACH)
def flat(*_: Any) -> None:
    return None


@gradient("Pow")
def power(dy: Tensor, y: Tensor, x: Tensor, exponent: Tensor) -> tuple[Tensor, Tensor]:
    n = exponent.astype(x.dtype)
    return y.op.Where(n == 0, 0, dy * n * x ** (n - 1)), y.op.Where(x == 0, 0, dy * y * x.op.Log(x)).astype(
        exponent.dtype
    )


@gradient("Max", "Min")
def extreme(dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
    share = y.op.Where(a == b, dy * 0.5, dy)
    return tuple(y.op.Where(x == y, share, 0) for x in (a, b))


@gradient("ReduceMax", "ReduceMin")
def reduce_extreme(dy: Tensor, y: Tensor, x: Tensor, axes: Tensor, **_: Any) -> Tensor:
    chosen = (x == y).astype(x.dtype)
    return chosen * (dy / chosen.sum(numbers(axes), keepdims=True))


@gradient("Clip")
def clip(dy: Tensor, y: Tensor, x: Tensor, *limits: Tensor | None) -> tuple[Tensor | None, ...]:
    clipped = y.op.Where(x == y, 0, dy)
    return y.op.Where(x == y, dy, 0), *(None if at is None else y.op.Where(y == at, clipped, 0) for at in limits)


@gradient("Gelu")
def gelu(dy: Tensor, y: Tensor, x: Tensor, *, approximate: str = "none") -> Tensor:
    gate = gelu_gate(x, approximate)
    if approximate == "tanh":
        slope = gate * (1 - gate) * (2 * GELU_SLOPE + 6 * GELU_SLOPE * GELU_CUBIC * (x * x))
    else:
        slope = x.op.Exp(-0.5 * x * x) * (2 * math.pi) ** -0.5
    return dy * (gate + x * slope)


@gradient("MatMul")
def matmul(dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    da = dy @ b.swapaxes(-1, -2)
    if b.ndim == 2:  # one product over all rows, rather than one for each batch entry and then their sum
        a, dy = (x.reshape(math.prod(x.shape[:-1]), x.shape[-1]) for x in (a, dy))
    return da, a.swapaxes(-1, -2) @ dy


@gradient("Softmax")
def softmax(dy: Tensor, y: Tensor, x: Tensor, *, axis: int = -1) -> Tensor:
    return y * (dy - (dy * y).sum(axis, keepdims=True))


@gradient("LogSoftmax")
def log_softmax(dy: Tensor, y: Tensor, x: Tensor, *, axis: int = -1) -> Tensor:
    return dy - y.op.Exp(y) * dy.sum(axis, keepdims=True)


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


@gradient(CROSS_ENTROPY)
def cross_entropy(
    dys: Sequence[Tensor], ys: Sequence[Tensor], logits: Tensor, labels: Tensor, *, ignore: int | None
) -> Tensor:
    op, (_, top, log_total), label = logits.op, ys, labels[..., None]
    dy = dys[0] if ignore is None else op.Where(label == ignore, 0, dys[0])
    chance = op.Exp(logits - top - log_total)
    return op.Where(label.astype(INT32) == np.arange(logits.shape[-1], dtype=INT32), chance - 1, chance) * dy


@gradient(ATTENTION)
def attention(dy: Tensor, y: Tensor, *inputs: Any, **attrs: Any) -> tuple[Tensor, ...]:
    gradients = y.builder.call(ATTENTION_GRAD, dy, *inputs, **attrs)
    bias = inputs[3] if len(inputs) > 3 else None
    if bias is None:
        return gradients
    return *gradients, definitions.AttentionParts(*inputs, **attrs).score_gradient(dy)


@gradient("Slice")
def slice_(dy: Tensor, y: Tensor, x: Tensor, *bounds: Tensor | None) -> Tensor:
    for axis, taken in slice_ranges(x.shape, *(None if bound is None else numbers(bound) for bound in bounds)).items():
        before, after = dy.shape[:axis], dy.shape[axis + 1 :]
        rows = dy.reshape(math.prod(before), len(taken), math.prod(after))
        indices = expand(y.builder.constant(np.array(taken, INT64)), rows.shape[:2])
        dy = y.builder.call(PUT, rows, indices, size=x.shape[axis]).reshape(*before, x.shape[axis], *after)
    return dy


@gradient("Concat")
def concat(dy: Tensor, y: Tensor, *parts: Tensor, axis: int) -> Any:
    return y.op.Split(dy, [part.shape[axis] for part in parts], axis=axis)
