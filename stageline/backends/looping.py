"""What backends share that run fused loops over views."""

import math
from typing import Any

import numpy as np

from stageline.builder.rules import Rules
from stageline.builder.tensor import Tensor
from stageline.compiler.fusion import REDUCTIONS, reduction_form
from stageline.compiler.simplify import full, made_by, numbers
from stageline.ir.graph import Node
from stageline.ir.operators import ACCUMULATE

rule = LOOP_RULES = Rules()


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


def is_settled(node: Node) -> bool:
    """Whether all but its first input are constants."""
    return all(x.const is not None for x in node.operands[1:])


def reduces_in_a_loop(node: Node) -> bool:
    x = node.operands[0]
    return is_settled(node) and math.prod(x.shape) > 0 and x.dtype.kind in "iuf"
