"""Layers: functions of tensors that make their weights with `Builder.parameter`, in a scope of their own.

Without `name`, layers are numbered afresh in each scope. So a scope that is opened again, like a name that is given
again, shares its weights. Images are [batch, channel, height, width].
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from stageline.builder.attending import Visibility, attend
from stageline.builder.builder import Builder
from stageline.builder.initializers import Initializer, glorot, normal, ones, zeros
from stageline.ir.errors import Error, unknown, whole_number
from stageline.ops.tensor import Tensor

Activation = str | Callable[[Tensor], Tensor] | None
Pair = int | Sequence[int]

_GLOROT, _NORMAL = glorot(), normal()

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": lambda x: x,
    "relu": lambda x: x.op.Relu(x),
    "leaky_relu": lambda x: x.op.LeakyRelu(x),
    "elu": lambda x: x.op.Elu(x),
    "gelu": lambda x: x.op.Gelu(x),
    "gelu_tanh": lambda x: x.op.Gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * x.op.Sigmoid(1.702 * x),
    "silu": lambda x: x * x.op.Sigmoid(x),
    "sigmoid": lambda x: x.op.Sigmoid(x),
    "tanh": lambda x: x.op.Tanh(x),
    "softplus": lambda x: x.op.Softplus(x),
    "softmax": lambda x: x.op.Softmax(x, axis=-1),
}


def activate(x: Tensor, activation: Activation) -> Tensor:
    if callable(activation):
        return activation(x)
    if activation not in (None, *ACTIVATIONS):
        raise unknown("activation", activation, ACTIVATIONS)
    return ACTIVATIONS[activation or "linear"](x)


def dense(
    x: Tensor,
    units: int,
    activation: Activation = None,
    *,
    bias: bool = True,
    init: Initializer = _GLOROT,
    name: str | None = None,
) -> Tensor:
    """Along the last axis. The weights are `kernel`, [inputs, units], and `bias`."""
    with _layer(x, "dense", name) as b:
        y = x @ b.parameter("kernel", [_size(x, -1), units], init, x.dtype)
        return activate(y + b.parameter("bias", [units], zeros, x.dtype) if bias else y, activation)


def conv2d(
    x: Tensor,
    filters: int,
    size: Pair,
    activation: Activation = None,
    *,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
    bias: bool = True,
    init: Initializer = _GLOROT,
    name: str | None = None,
) -> Tensor:
    """The weights are `kernel`, [filters, channels / groups, *size], and `bias`."""
    with _layer(x, "conv2d", name, rank=4) as b:
        if _size(x, 1) % whole_number("groups", groups) or whole_number("filters", filters) % groups:
            raise Error(f"{groups} groups cannot share out {_size(x, 1)} channels and {filters} filters.")
        window = _window(x, size, stride, padding, dilation)
        kernel = b.parameter("kernel", [filters, _size(x, 1) // groups, *window["kernel_shape"]], init, x.dtype)
        shift = b.parameter("bias", [filters], zeros, x.dtype) if bias else None
        return activate(b.op.Conv(x, kernel, shift, group=groups, **window), activation)


def max_pool(x: Tensor, size: Pair = 2, *, stride: Pair | None = None, padding: Pair | str = 0) -> Tensor:
    """`stride` defaults to `size`."""
    with _layer(x, "max_pool", rank=4) as b:
        return b.op.MaxPool(x, **_window(x, size, stride, padding))


def average_pool(x: Tensor, size: Pair = 2, *, stride: Pair | None = None, padding: Pair | str = 0) -> Tensor:
    """`stride` defaults to `size`. Padding does not count."""
    with _layer(x, "average_pool", rank=4) as b:
        return b.op.AveragePool(x, **_window(x, size, stride, padding))


def flatten(x: Tensor) -> Tensor:
    """One row for each example."""
    with _layer(x, "flatten") as b:
        return b.op.Flatten(x, axis=1)


def embedding(
    ids: Tensor,
    count: int,
    width: int,
    *,
    bag: str | None = None,
    mask: Tensor | None = None,
    init: Initializer = _NORMAL,
    name: str | None = None,
) -> Tensor:
    """Rows of the weight `table`. A `bag`, "sum" or "mean", joins those along the last axis where `mask` is not 0."""
    if bag not in (None, "sum", "mean"):
        raise unknown("bag", bag, ["sum", "mean"])
    with _layer(ids, "embedding", name) as b:
        rows = b.parameter("table", [count, width], init)[ids]
        shares = None if mask is None else mask.astype(rows.dtype)[..., None]
        rows = rows if shares is None else rows * shares
        if bag == "mean":
            return rows.mean(-2) if shares is None else rows.sum(-2) / b.op.Max(shares.sum(-2), 1e-30)
        return rows.sum(-2) if bag else rows


def batch_norm(x: Tensor, *, momentum: float = 0.9, epsilon: float = 1e-5, name: str | None = None) -> Tensor:
    """Over all axes but the second. The running `mean` and `variance` keep `momentum` of themselves in each batch."""
    with _layer(x, "batch_norm", name) as b:
        starts = {"gain": ones, "bias": zeros, "mean": zeros, "variance": ones}
        factors = [b.parameter(role, [_size(x, 1)], start, x.dtype) for role, start in starts.items()]
        return b.op.BatchNormalization(x, *factors, epsilon=epsilon, momentum=momentum, training_mode=1)[0]


def layer_norm(x: Tensor, *, epsilon: float = 1e-5, name: str | None = None) -> Tensor:
    with _layer(x, "layer_norm", name) as b:
        return b.op.LayerNormalization(x, *_gain_and_bias(b, x, -1), epsilon=epsilon)


def group_norm(x: Tensor, groups: int, *, epsilon: float = 1e-5, name: str | None = None) -> Tensor:
    with _layer(x, "group_norm", name) as b:
        if _size(x, 1) % whole_number("groups", groups):
            raise Error(f"{groups} groups cannot share out {_size(x, 1)} channels.")
        return b.op.GroupNormalization(x, *_gain_and_bias(b, x, 1), num_groups=groups, epsilon=epsilon)


def rms_norm(x: Tensor, *, epsilon: float = 1e-6, name: str | None = None) -> Tensor:
    with _layer(x, "rms_norm", name) as b:
        return b.op.RMSNormalization(x, b.parameter("gain", [_size(x, -1)], ones, x.dtype), epsilon=epsilon)


def dropout(x: Tensor, ratio: float) -> Tensor:
    """It drops in training alone."""
    if not isinstance(ratio, int | float | np.floating) or not 0 <= ratio < 1:
        raise Error(f"The dropout ratio must be at least 0 and below 1, not {ratio!r}.")
    return x.op.Dropout(x, float(ratio), True) if ratio else x


def attention(
    x: Tensor,
    heads: int,
    memory: Tensor | None = None,
    *,
    head_size: int | None = None,
    mask: Tensor | None = None,
    causal: bool = False,
    segments: Tensor | None = None,
    memory_segments: Tensor | None = None,
    score_bias: Tensor | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
    bias: bool = True,
    init: Initializer = _GLOROT,
    inits: Mapping[str, Initializer] | None = None,
    window: int | None = None,
    name: str | None = None,
) -> Tensor:
    """Multi-head attention of [batch, length, width] to itself, or to `memory`, with four dense layers.

    Keys are hidden where `mask`, [batch, keys], is 0. In packed rows `segments` and `memory_segments` number each
    position's sequence. `score_bias` broadcasts to [batch, heads, queries, keys]. `inits` takes the place of `init`
    for some of "query", "key", "value" and "output". With a `window`, keys so many places away or more are hidden.
    """
    starts = dict.fromkeys(("query", "key", "value", "output"), init)
    for part in set(inits or ()) - starts.keys():
        raise unknown("part of attention", part, starts)
    starts |= inits or {}
    with _layer(x, "attention", name, rank=3) as b:
        if head_size is None and _size(x, -1) % whole_number("heads", heads):
            raise Error(f"{heads} heads cannot share out a width of {_size(x, -1)}. Give head_size.")
        inner, source = heads * head_size if head_size else _size(x, -1), x if memory is None else memory
        inputs = {"query": x, "key": source, "value": source}
        q, k, v = (dense(each, inner, bias=bias, init=starts[part], name=part) for part, each in inputs.items())
        if (memory is None and memory_segments is not None) or (
            memory is not None and (segments is None) != (memory_segments is None)
        ):
            raise Error("Packed attention to a memory needs memory, segments and memory_segments together.")
        seen = Visibility(mask, segments, memory_segments, score_bias, causal, window)
        joined = attend(b, q, k, v, heads, seen, scale, dropout)
        return dense(joined, _size(x, -1), bias=bias, init=starts["output"], name="output")


@contextmanager
def _layer(x: Tensor, kind: str, name: str | None = None, rank: int | None = None) -> Iterator[Builder]:
    if not isinstance(x, Tensor) or not isinstance(b := x.builder, Builder):
        raise Error(f"{kind} takes a tensor of a builder, not {type(x).__name__}.")
    if rank not in (None, x.ndim):
        raise Error(f"{kind} takes a tensor with {rank} axes, not {x.value}.")
    with b.scope(b.numbered(kind) if name is None else name):
        yield b


def _size(x: Tensor, axis: int) -> int:
    if not -x.ndim <= axis < x.ndim or not isinstance(x.shape[axis], int):
        raise Error(f"The layer's weights depend on axis {axis} of {x.value}, which must have a fixed size.")
    return x.shape[axis]


def _gain_and_bias(b: Builder, x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    shape = [_size(x, axis)]
    return b.parameter("gain", shape, ones, x.dtype), b.parameter("bias", shape, zeros, x.dtype)


def _window(x: Tensor, size: Pair, stride: Pair | None, padding: Pair | str, dilation: Pair = 1) -> dict[str, Any]:
    """ONNX's attributes. "same" pads so that a stride of 1 keeps the size, with the odd pixel at the end."""

    def pair(label: str, given: Any, least: int = 1) -> np.ndarray:
        both = given if isinstance(given, Sequence) and len(given) == 2 else [given] * 2
        return np.array([whole_number(label, number, least) for number in both])

    kernel, gaps = pair("size", size), pair("dilation", dilation)
    reach = (kernel - 1) * gaps
    if isinstance(padding, str) and padding not in ("same", "valid"):
        raise unknown("padding", padding, ["same", "valid"])
    total = reach * (padding == "same") if isinstance(padding, str) else 2 * pair("padding", padding, 0)
    if any(isinstance(have, int) and have <= need for have, need in zip(x.shape[2:], reach - total, strict=True)):
        raise Error(f"A window of {(reach + 1).tolist()} does not fit in {x.value}.")
    pads, steps = [*total // 2, *total - total // 2], kernel if stride is None else pair("stride", stride)
    return {
        "kernel_shape": kernel.tolist(),
        "strides": steps,
        "pads": pads,
        "dilations": gaps if gaps.max() > 1 else None,
    }
