"""The operators of `ai.graphcore` as standard ones, from which their gradients follow."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stageline.builder import schemas
from stageline.frontend.dialects import graphcore_bert
from stageline.frontend.dialects.context import Context
from stageline.frontend.dialects.ctc import ctc_losses
from stageline.frontend.dialects.graphcore_indexing import INDEXING
from stageline.frontend.dialects.popart_files import GRAPHCORE
from stageline.ir.dtypes import BOOL, INT64, as_dtype, widened
from stageline.ir.errors import Error, unknown
from stageline.ir.operators import DETACH
from stageline.ops.helpers import expand
from stageline.ops.normalization import batch_moments
from stageline.ops.rules import Rules
from stageline.ops.tables import DEFINITIONS
from stageline.ops.tensor import Tensor

_OPERATORS = rule = Rules(
    {
        "Gelu": lambda x: x.op.Gelu(x, approximate="tanh"),
        "GeluErf": lambda x: x.op.Gelu(x),
        "Swish": lambda x: x * x.op.Sigmoid(x),
        "NearbyInt": lambda x: x.op.Round(x),
        "IncrementMod": lambda x, increment, modulus: x.op.Mod(
            x + np.array(increment, x.dtype), np.array(modulus, x.dtype), fmod=1
        ),
        "TensorRemap": lambda x, **_: x.op.Identity(x),
        "Abort": lambda x: x.op.Identity(x),  # a PopART session looks at the result
        "CopyVarUpdate": lambda weight, new: new.builder.call(DETACH, new.reshape(weight.shape)),  # and stores this one
        "PreventConstFolding": lambda x, **_: x.op.Identity(x),
        "Detach": lambda x, **_: x.builder.call(DETACH, x),
        "AttentionMask": graphcore_bert.attention_mask,
        "EmbeddingGather": graphcore_bert.embedding_gather,
        "Nop": lambda x: x.op.Identity(x),
        "PrintTensor": lambda x, **_: x.op.Identity(x),
        "Scale": lambda x, scale: _scaled(x, scale),
        "ScaledAdd": lambda a, b, scale0=1.0, scale1=1.0: _scaled(a, scale0) + _scaled(b, scale1),
        "Fmod": lambda a, b: a.op.Mod(a, b, fmod=1),
        "Remainder": lambda a, b: a % b,
        "BitwiseNot": lambda x: ~x,
        "BitwiseAnd": lambda a, b: a & b,
        "BitwiseOr": lambda a, b: a | b,
        "BitwiseXor": lambda a, b: a ^ b,
        "BitwiseXnor": lambda a, b: ~(a ^ b),
        "Reshape": lambda x, shape=(): x.reshape(shape),
        "Slice": lambda x, starts, ends, axes=None: x.op.Slice(x, starts, ends, axes or None),
        "Subsample": lambda x, strides: x[tuple(slice(None, None, step) for step in strides)],
        "Reverse": lambda x, dimensions: x.op.Slice(
            x, *([n] * len(dimensions) for n in (-1, -(2**62))), dimensions, [-1] * len(dimensions)
        ),
        "DepthToSpace": lambda x, blocksize, mode="DCR": x.op.DepthToSpace(x, blocksize=blocksize, mode=mode),
        "IdentityLoss": lambda x, reduction="Mean": _reduced(x, reduction),
        "L1": lambda x, reduction="Mean", **attrs: _reduced(abs(x), reduction) * attrs["lambda"],
    }
)


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x * factor if x.dtype.kind == "f" else (x.astype("float64") * factor).astype(x.dtype)


def _reduced(x: Tensor, reduction: str, count: Any = None) -> Tensor:
    if reduction not in (kinds := ("Sum", "Mean", "None")):
        raise unknown("reduction", reduction, kinds)
    return (
        x if reduction == "None" else x.sum() if reduction == "Sum" else x.mean() if count is None else x.sum() / count
    )


def _precisely(x: Tensor, precise: Tensor, smooth: Tensor) -> Tensor:
    """The value of `precise`, whose guards against rounding would spoil a gradient, with the gradient of `smooth`."""
    fixed = x.builder.call(DETACH, smooth)
    return x.builder.call(DETACH, precise) + x.op.Where(abs(fixed) < math.inf, smooth - fixed, 0)


@rule("Expm1")
def expm1(x: Tensor) -> Tensor:
    return _precisely(x, DEFINITIONS["Expm1"](x), x.op.Exp(x))


@rule("Log1p")
def log1p(x: Tensor) -> Tensor:
    return _precisely(x, DEFINITIONS["Log1p"](x), x.op.Log(1 + x))


@rule("Round")
def round_away_from_zero(x: Tensor) -> Tensor:
    is_tie = abs(x - x.op.Round(x)) == 0.5
    return x.op.Round(x.op.Where(is_tie, x + x.op.Sign(x) / 2, x))


@rule("Clip")
def clip(x: Tensor, low: Any = None, high: Any = None, **limits: float) -> Tensor:
    """PopART's gradient of the standard operator: none at a limit, and none for the limits."""
    given = (
        limits.get(name) if at is None else at.reshape([]).astype(x.dtype) for name, at in (("min", low), ("max", high))
    )
    bounds = [at if at is None or isinstance(at, Tensor) else x.builder.constant(at, x.dtype) for at in given]
    y, result = x.builder.call(DETACH, x.op.Clip(x, *bounds)), x
    for at in bounds:
        result = result if at is None else x.op.Where(y == at, y, result)
    return result


@rule("NormalizeImage")
def normalize_image(image: Tensor, offsets: Tensor, scales: Tensor, *, scale: float = 1.0) -> Tensor:
    """The three channels come last, and get a fourth of zeros."""
    if image.shape[-1:] != (3,):
        raise Error(f"The last axis of {image.value} must have the three channels.")
    y = (image.astype(offsets.dtype) * scale - offsets.reshape(3)) * scales.reshape(3)
    return y.op.Pad(y, [0, 1], 0, [-1])


@rule("Atan2")
def atan2(y: Tensor, x: Tensor) -> Tensor:
    """The larger of the two divides, so that the gradient is finite on both axes."""
    op, steep = y.op, abs(y) > abs(x)
    divisor = op.Where(steep, y, x)
    angle = op.Atan(op.Where(steep, x, y) / op.Where(divisor == 0, 1, divisor))
    half_turn = op.Where(
        1 / y.builder.call(DETACH, y) + y < 0, y.builder.constant(-math.pi, y.dtype), math.pi
    )  # -0 counts as below 0
    return op.Where(steep, half_turn / 2 - angle, angle + op.Where(x < 0, half_turn, 0))


@rule("GroupNormalization")
def group_norm(
    x: Tensor, gain: Tensor, shift: Tensor, *, num_groups: int, epsilon: float = 1e-5, strided: int = 0
) -> tuple[Tensor, ...]:
    """With `strided`, channel c is in group c mod `num_groups`."""
    batch, channels = x.shape[:2]
    if num_groups < 1 or channels % num_groups:
        raise Error(f"{num_groups} groups cannot share out the channels of {x.value}.")
    if x.ndim == 2 and num_groups == 1:
        y, *statistics = x.op.LayerNormalization(x, gain, shift, epsilon=epsilon, outputs=3)
        return y, *(each.reshape(-1) for each in statistics)
    rows = x.reshape(batch, channels // num_groups, num_groups, -1).swapaxes(1, 2) if strided else x
    flat = rows.reshape(batch * num_groups, -1)
    unit, *statistics = x.op.LayerNormalization(flat, np.ones(flat.shape[1]), epsilon=epsilon, outputs=3)
    unit = (unit.reshape(rows.shape).swapaxes(1, 2) if strided else unit).reshape(x.shape)
    by_channel = channels, *[1] * (x.ndim - 2)
    return unit * gain.reshape(by_channel) + shift.reshape(by_channel), *(each.reshape(-1) for each in statistics)


@rule("Nll")
def negative_log_likelihood(
    p: Tensor,
    label: Tensor,
    *,
    reduction: str = "Mean",
    ignoreIndex: int | None = None,
    inputIsLogProbability: int = 0,
    epsilon: float = 1e-7,
    takes_any_label: int = 0,
) -> Tensor:
    """Of a softmax, it is one cross-entropy, whose gradient does not vanish where the loss is cut off."""
    op, maker, labels = p.op, p.value.producer, label.astype(INT64).reshape(-1)
    if labels.value.size * p.shape[-1] != p.value.size:
        raise Error(f"Nll needs one label for each row of {p.value}, not {label.value}.")
    if ignoreIndex is not None and label.dtype.kind == "u":
        ignoreIndex %= 2 ** (8 * label.dtype.itemsize)
    while maker and maker.op in ("Reshape", "Identity") and maker.operands[0].shape[-1:] == p.shape[-1:]:
        maker = maker.operands[0].producer
    count = None if ignoreIndex is None else op.Max((labels != ignoreIndex).astype(p.dtype).sum(), 1)
    stray = None
    if takes_any_label:
        stray = (labels < 0) | (labels >= p.shape[-1])
        stray = stray if ignoreIndex is None else stray & (labels != ignoreIndex)
        ignoreIndex = -1 if ignoreIndex is None else ignoreIndex
        labels = op.Where(stray, ignoreIndex, labels)
    options = {"reduction": "none", "ignore_index": ignoreIndex}
    kind = "LogSoftmax" if inputIsLogProbability else "Softmax"
    if maker and maker.op == kind and maker.attrs.get("axis", -1) in (-1, len(maker.output.shape) - 1):
        logits = p.builder.tensor(maker.operands[0]).reshape(-1, p.shape[-1])
        losses = op.SoftmaxCrossEntropyLoss(logits, labels, **options)
        if not inputIsLogProbability:
            losses = _precisely(p, op.Min(losses, -math.log(epsilon)), losses)
    else:
        logs = p if inputIsLogProbability else op.Log(_precisely(p, op.Max(p, epsilon), p))
        losses = op.NegativeLogLikelihoodLoss(logs.reshape(-1, p.shape[-1]), labels, **options)
    if stray is not None and not inputIsLogProbability:
        losses = op.Where(stray, -math.log(epsilon), losses)
    return _reduced(losses.reshape(label.shape), reduction, count)


@rule("Ctc")
def ctc(
    log_chances: Tensor, *counted: Tensor, reduction: str = "Mean", blank: int = 0, zeroInfinity: int = 0, **_: Any
) -> Tensor:
    targets, frames, lengths = (x.astype(INT64) for x in counted)
    losses = ctc_losses(log_chances, targets, frames, lengths, blank, impossible=0 if zeroInfinity else math.inf)
    shares = losses / losses.op.Max(lengths, 1).astype(losses.dtype) if reduction == "Mean" else losses
    return _reduced(shares, reduction)


def _starts(x: Tensor, offset: Tensor, axes: Sequence[int], sizes: Sequence[int]) -> list[tuple[int, int, Tensor]]:
    if not len(axes) == len(sizes) == offset.value.size or not all(-x.ndim <= axis < x.ndim for axis in axes):
        raise Error(f"A window of {x.value} needs a size and an offset for each of the axes {list(axes)}.")
    flat = offset.astype(INT64).reshape(-1)
    return [(axis % x.ndim, size, flat[n]) for n, (axis, size) in enumerate(zip(axes, sizes, strict=True))]


@rule("DynamicSlice")
def dynamic_slice(x: Tensor, offset: Tensor, like: Any = None, *, axes: Any, sizes: Any, **_: Any) -> Tensor:
    """A window that reaches past the end goes on at the start."""
    for axis, size, start in _starts(x, offset, axes, sizes):
        if size > x.shape[axis]:
            raise Error(f"A window of {size} is larger than axis {axis} of {x.value}.")
        x = x.op.Gather(x, (start + np.arange(size)) % x.shape[axis], axis=axis)
    return x if like is None else x.reshape(like.shape)


def _window(x: Tensor, offset: Tensor, part: Any, axes: Any, sizes: Any) -> tuple[Tensor, Tensor]:
    """Where the window is, and `part` spread to x's shape with its elements there."""
    starts, inside = _starts(x, offset, axes, sizes), x.builder.constant(True)
    window = {axis: size for axis, size, _ in starts}
    part = None if part is None else part.reshape([window.get(axis, size) for axis, size in enumerate(x.shape)])
    for axis, size, start in starts:
        places = (np.arange(x.shape[axis]) - start) % x.shape[axis]
        inside = inside & (places < size).reshape(-1, *[1] * (x.ndim - 1 - axis))
        part = None if part is None else x.op.Gather(part, x.op.Min(places, size - 1), axis=axis)
    return inside, part


@rule("DynamicUpdate")
def dynamic_update(x: Tensor, offset: Tensor, part: Tensor, *, axes: Any, sizes: Any, **_: Any) -> Tensor:
    return x.op.Where(*_window(x, offset, part, axes, sizes), x)


@rule("DynamicAdd")
def dynamic_add(x: Tensor, offset: Tensor, part: Tensor, *, axes: Any, sizes: Any, **_: Any) -> Tensor:
    return x + x.op.Where(*_window(x, offset, part, axes, sizes), 0)


@rule("DynamicZero")
def dynamic_zero(x: Tensor, offset: Tensor, *, axes: Any, sizes: Any, **_: Any) -> Tensor:
    return x.op.Where(_window(x, offset, None, axes, sizes)[0], 0, x)


@rule("Sort")
def sort(x: Tensor, *, axis: int = -1, descending: int = 0, stable: int = 0) -> tuple[Tensor, ...]:
    return x.op.TopK(x, [x.shape[axis]], axis=axis, largest=descending)


@rule("LSTM")
def lstm(x: Tensor, kernels: Tensor, *optional: Any, outputFullSequence: int = 1) -> tuple[Tensor, Tensor]:
    """Its four gates are the forget, input, candidate and output gates, each over [x, h]."""
    op, (biases, state, lengths), width = x.op, [*optional, None, None, None][:3], x.shape[2]
    order, hidden = [1, 3, 0, 2], kernels.shape[2]
    rows = kernels[order].swapaxes(1, 2).reshape(1, 4 * hidden, -1)
    if biases is not None:
        biases = op.Concat(biases[order].reshape(1, -1), np.zeros((1, 4 * hidden)), axis=1)
    starts = [] if state is None else [state[:1], state[1:]]
    counts = None if lengths is None else lengths.astype("int32")
    y, last, cell = op.LSTM(
        x, rows[..., :width], rows[..., width:], biases, counts, *starts, hidden_size=hidden, outputs=3
    )
    return y[:, 0] if outputFullSequence else last[0], cell[0]


def batch_norm(
    context: Context,
    x: Tensor,
    *factors: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    biased: int = 0,
    **_: Any,
) -> tuple[Tensor, ...]:
    """With several outputs it uses the batch's statistics, in any session. Those follow the new running ones.

    Without `spatial`, each element of a sample has statistics of its own.
    """
    rows, (gain, shift, *running) = x if spatial else x.op.Flatten(x), factors
    if any(each.value.size != rows.shape[1] for each in factors):
        raise Error(f"A batch norm of {x.value} needs {rows.shape[1]} elements in each of its other inputs.")
    if not x.value.size:
        return x.op.Identity(x), *running, *running
    by_channel = rows.shape[1], *[1] * (rows.ndim - 2)
    mean, variance = batch_moments(rows) if context.outputs > 1 else (each.reshape(by_channel) for each in running)
    factor = gain.reshape(by_channel) / x.op.Sqrt(variance + epsilon)
    y = ((rows - mean) * factor + shift.reshape(by_channel)).reshape(x.shape)
    if context.outputs == 1:
        return (y,)
    count = rows.value.size // rows.shape[1]
    variance = variance if biased or count < 2 else variance * (count / (count - 1))
    saved = [x.builder.call(DETACH, each.reshape(running[0].shape)) for each in (mean, variance)]
    for old, new in zip(running, saved, strict=True):
        context.follow(old, new, momentum)
    return y, *(old * momentum + new * (1 - momentum) for old, new in zip(running, saved, strict=True)), *saved


def across_replicas(context: Context, x: Tensor, *, op: Any = None, **_: Any) -> Tensor:
    if context.replicas > 1:
        raise Error("ReplicatedAllReduce is not supported with several replicas, which share only their gradients.")
    return x * x if op == "SquareAdd" else x.op.Identity(x)


def initial(context: Context, *, shape: Sequence[int], data_type: int, **_: Any) -> Tensor:
    """Zeros serve where the operator leaves the content open."""
    return expand(context.builder.constant(0, widened(as_dtype(data_type))), shape)


def shaped_dropout(context: Context, x: Tensor, *, shape: Sequence[int] = (), ratio: float = 0.5, **_: Any) -> Tensor:
    return x * context.dropout(expand(x.builder.constant(1, x.dtype), shape), ratio)


OPERATORS = Rules({f"{GRAPHCORE}.{name}": each for name, each in (_OPERATORS | INDEXING).items()})
IN_CONTEXT: dict[str, Callable[..., Any]] = {
    f"{GRAPHCORE}.Attention": graphcore_bert.attention,
    f"{GRAPHCORE}.ReplicatedAllReduce": across_replicas,
    f"{GRAPHCORE}.BatchNormalization": batch_norm,
    f"{GRAPHCORE}.Init": initial,
    f"{GRAPHCORE}.ShapedDropout": shaped_dropout,
}


def conformed(op: str, inputs: list[Any], opset: int) -> list[Any]:
    """PopART takes any integer for an index and any number for a truth, and has one type where ONNX has several."""
    name = op.rpartition(".")[2]
    formals = schemas.formal_types(name, opset) if name in schemas.operator_names() and "." not in op else []
    if not formals or not all(x is None or (isinstance(x, Tensor) and not x.value.opaque) for x in inputs):
        return inputs
    if op in ("And", "Or", "Xor", "Not"):
        return [x.astype(BOOL) for x in inputs]
    if op == "Loop":
        inputs = [*(x if x is None else x.reshape([]) for x in inputs[:2]), *inputs[2:]]
    if op == "TopK":
        inputs = [*inputs[:1], *(k.reshape(-1) for k in inputs[1:])]
    kinds = [formals[min(position, len(formals) - 1)] for position in range(len(inputs))]

    def cast(x: Tensor, variable: str, allowed: frozenset[str]) -> Tensor:
        alike = [y.dtype for y, (other, _) in zip(inputs, kinds, strict=True) if y is not None and other == variable]
        if (op in ("Loop", "Scan") and variable == "V") or not all(each.kind in "biu" for each in alike):
            return x
        fitting = (
            t for t in (np.result_type(*alike), INT64, as_dtype("int32"), BOOL) if schemas.type_name(t) in allowed
        )
        return x.astype(next(fitting, x.dtype))

    return [None if x is None else cast(x, *kind) for x, kind in zip(inputs, kinds, strict=True)]
