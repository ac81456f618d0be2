"""What backends share that run fused loops over views."""

import math
from typing import Any

import numpy as np

from stageline.compiler.lowering.fusion import REDUCTIONS, reduction_form
from stageline.compiler.training.autodiff import call_rule
from stageline.ir.dtypes import is_float
from stageline.ir.graph import Node
from stageline.ir.limits import MOST_AXES
from stageline.ir.operators import ACCUMULATE
from stageline.ir.sizes import capacity
from stageline.ops.helpers import counting, expand, full, made_by, numbers
from stageline.ops.rules import Rules
from stageline.ops.tables import DECOMPOSITIONS, Unsupported
from stageline.ops.tensor import Tensor

rule = LOOP_RULES = Rules()

_LONGEST_RANGE = 2**16  # that is kept as a constant
_MOVING = ("Pad", "GatherND")  # they compute nothing, so any type will do


@rule(*REDUCTIONS)
def reduce_in_a_loop_form(y: Tensor, x: Tensor, axes: Tensor | None = None, **_: Any) -> Tensor | None:
    """Any reduction is one over leading axes or over the last axis, of the right view."""
    assert y.value.producer
    op = y.value.producer.op
    if not x.value.size:
        return full(y, 0) if op == "ReduceSum" else None
    if axes is None or axes.value.const is None or x.shape == y.shape:
        return x if x.shape == y.shape else None
    if reduction_form(x.shape, y.shape):
        return None
    reduced = numbers(axes)
    kept = [axis for axis in range(x.ndim) if axis not in reduced and x.shape[axis] != 1]
    count = x.value.size // y.value.size
    if max(axis for axis in reduced if x.shape[axis] != 1) < min(kept):
        return x.builder.call(op, x.reshape(count, y.value.size), [0]).reshape(y.shape)
    rows = x.transpose(kept + [axis for axis in range(x.ndim) if axis not in kept])
    return x.builder.call(op, rows.reshape(*rows.shape[: len(kept)], count), [len(kept)]).reshape(y.shape)


@rule(ACCUMULATE)
def accumulate_through_views(_: None, target: Tensor, x: Tensor) -> tuple[()] | None:
    """Views the target instead, so that the kernel which makes x can add straight into it."""
    b = x.builder
    if view := made_by(x, "Transpose"):
        return b.call(ACCUMULATE, target.transpose(np.argsort(view.attrs["perm"]).tolist()), b.tensor(view.operands[0]))
    # A reshape of a transposed target might need a copy, and adding to a copy would be lost.
    if (view := made_by(x, "Reshape")) and not made_by(target, "Transpose"):
        return b.call(ACCUMULATE, target.reshape(view.operands[0].shape), b.tensor(view.operands[0]))
    return None


@rule("Range")
def counted(y: Tensor, start: Tensor, limit: Tensor, step: Tensor, **_: Any) -> Tensor | None:
    return counting(y, y.shape[0], y.dtype) * step + start if capacity(y.value.size) <= _LONGEST_RANGE else None


@rule("Tile")
def repeated(y: Tensor, x: Tensor, repeats: Tensor) -> Tensor | None:
    if repeats.value.const is None or not y.value.size or 2 * x.ndim > MOST_AXES:
        return None
    spread = [size for pair in zip(numbers(repeats), x.shape, strict=True) for size in pair]
    return expand(x.reshape([size for each in x.shape for size in (1, each)]), spread).reshape(y.shape)


def decomposed(y: Tensor, *inputs: Any, **attrs: Any) -> Any:
    """A rule that makes a node of others, as the backward pass does."""
    node = y.value.producer
    assert node
    takes = is_float(y.dtype) or (node.op in _MOVING and y.dtype.kind in "biu")
    if not takes or not all(x.size for x in (*node.operands[:1], *node.outputs)):
        return None
    try:
        results = call_rule(DECOMPOSITIONS[node.op], y, *inputs, **attrs)
    except Unsupported:
        return None
    return results if len(node.outputs) <= (1 if isinstance(results, Tensor) else len(results)) else None


rule(*_MOVING, "RotaryEmbedding", "Attention")(decomposed)


def is_settled(node: Node) -> bool:
    """Whether all but its first input are constants."""
    return all(x.const is not None for x in node.operands[1:])


def reduces_in_a_loop(node: Node) -> bool:
    x = node.operands[0]
    return is_settled(node) and math.prod(x.shape) > 0 and x.dtype.kind in "iuf"
