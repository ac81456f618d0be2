"""The masks of a spelt-out attention, as the one bias that the fused operator takes.

A model hides a key by adding a very low number to its score, or by filling the score with one. Both give the same
weights. But a sum passes a gradient back to the score and a fill does not, and that shows in a row with every key
hidden, where hidden keys do get weight.
"""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stageline.ir.dtypes import FLOAT32, is_float
from stageline.ir.graph import Role, Value, ancestors
from stageline.ops.tensor import Tensor

_HIDING = -1e30  # adding this to a score gives what putting it in the score's place does
_LOWEST = float(np.finfo(FLOAT32).min)


@dataclass(frozen=True, eq=False)
class Fill:
    """Puts `low` in the place of each score that is not `seen`."""

    seen: Tensor
    low: float


Step = Fill | Tensor  # a tensor is added to the scores


def is_hiding(number: float | None) -> bool:
    return number is not None and number <= _HIDING


def as_bias(steps: Sequence[Step]) -> Tensor | None:
    """What the steps make of scores that are all zero."""
    bias = None
    for step in steps:
        if isinstance(step, Fill):
            bias = step.seen.op.Where(step.seen, 0.0 if bias is None else bias, np.float32(step.low))
        else:
            bias = step if bias is None else bias + step
    return bias


def without_leaks(q: Tensor, k: Tensor, steps: Sequence[Step]) -> tuple[Tensor, Tensor] | None:
    """Queries and keys, [batch, length, heads, size], that get no gradient through a filled score.

    A filled score does not depend on its query or its key, so either can be zeroed, which stops both gradients.
    None if that would also stop a gradient that should pass.
    """
    fills = [step for step in steps if isinstance(step, Fill)]
    leaking = [fill for fill in fills if not _is_weightless(fill, steps)]
    if not leaking:
        return q, k
    if all(_is_by_key(fill.seen) for fill in leaking):
        return q, _keys_where(_all([fill.seen for fill in leaking]), k)
    seen = _all([fill.seen for fill in fills])
    added = [step for step in steps if isinstance(step, Tensor) and may_hide(step.value)]
    if not added:  # so filled scores have weight only in a row that has no others
        return _queries_that_see(seen, q), k

    # A causal fill and then a mask for padding: in a row that sees only padding, the weight is shared by the padding,
    # which passes gradient, and by later keys, which must not. So padded keys, and the queries that see nothing else,
    # move to a second half of the features, where they meet only each other.
    if len(added) > 1 or not _is_by_key(added[0]) or not all(_overflows(fill, added[0], steps) for fill in leaking):
        return None
    real = added[0] > _HIDING
    usual = _queries_that_see(seen & real, q)
    queries, keys = [usual, _queries_that_see(seen, q) - usual], [_keys_where(real, k), _keys_where(~real, k)]
    return q.op.Concat(*queries, axis=3), q.op.Concat(*keys, axis=3)


def _with_four_axes(x: Tensor) -> Tensor:
    return x.reshape(*[1] * (4 - x.ndim), *x.shape)


def _is_by_key(mask: Tensor) -> bool:
    """Whether it is the same for all queries."""
    return mask.shape[-2:-1] in ((), (1,))


def _all(masks: Sequence[Tensor]) -> Tensor:
    return functools.reduce(operator.and_, masks)


def _queries_that_see(seen: Tensor, q: Tensor) -> Tensor:
    sighted = _with_four_axes(seen).astype(FLOAT32).max(3, keepdims=True) > 0
    return _zeroed(q, sighted.transpose(0, 2, 1, 3))


def _keys_where(seen: Tensor, k: Tensor) -> Tensor:
    return _zeroed(k, _with_four_axes(seen).transpose(0, 3, 1, 2))


def _zeroed(x: Tensor, kept: Tensor) -> Tensor:
    always = kept.value.const is not None and kept.value.const.all()
    return x if always else x.op.Where(kept, x, 0)


def _overflows(fill: Fill, added: Tensor, steps: Sequence[Step]) -> bool:
    """Whether a score that both hide becomes minus infinity."""
    return fill.low == _LOWEST and any(step is added for step in _after(fill, steps))


def _after(fill: Fill, steps: Sequence[Step]) -> Sequence[Step]:
    return steps[next(at for at, step in enumerate(steps) if step is fill) + 1 :]


def _is_weightless(fill: Fill, steps: Sequence[Step]) -> bool:
    """Whether each filled score ends as minus infinity: it is that, or a mask that is added later hides it again."""
    if fill.low == -math.inf:
        return True
    seen = fill.seen.value.const
    if seen is None or any(isinstance(step, Fill) for step in _after(fill, steps)):
        return False
    for added in (step for step in steps if isinstance(step, Tensor) and _overflows(fill, step, steps)):
        node = added.value.producer
        is_mask = node and node.op == "Where" and node.operands[2].number == _LOWEST
        if node and is_mask and (seen | ~_at_most(node.operands[0])).all():
            return True
    return False


def _at_most(mask: Value) -> np.ndarray:
    """False wherever the mask is false for all feeds."""
    node = mask.producer
    if mask.const is not None:
        return mask.const
    if node and node.op == "And":
        return _at_most(node.operands[0]) & _at_most(node.operands[1])
    return _at_most(node.operands[0]) if node and node.op == "Expand" else np.array(True)


def may_hide(bias: Value, low: float = _HIDING) -> bool:
    """Whether a bias may be a mask: it is fed, or made from a huge number. What is learnt is taken to be moderate."""

    def is_moderate(value: Value) -> bool:
        return not is_float(value.dtype) or bool(value.producer and value.producer.op == "MatMul")

    for value in (x for x in ancestors([bias], stop=is_moderate) if not is_moderate(x)):
        if value.role is Role.FEED or (value.producer and value.producer.op == "Log"):
            return True
        if value.const is not None and not value.holds_sizes and (np.abs(value.const) >= -low).any():
            return True
    return False
