"""Which rows a node reads, as a condition that follows from the feeds alone.

A condition is kept as a function and its arguments, so that equal ones compare equal and unused ones make no nodes.
Each function gives one truth value for each row.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from stageline.compiler.graph.masks import may_hide
from stageline.ir.dtypes import FLOAT32, INT32
from stageline.ir.graph import Shape, Value
from stageline.ir.operators import PUT
from stageline.ir.slices import Stretch
from stageline.ops.helpers import counting, expand
from stageline.ops.tensor import Tensor

# A key is taken as hidden if its bias is this low, and the query has another key whose bias is not low at all.
HIDDEN, LOW = -9000.0, -1000.0

Evaluate = Callable[[Any], Tensor]  # of a value, a condition or a number


class Condition(NamedTuple):
    function: Callable[..., Tensor]  # takes an `Evaluate`, and then the arguments
    arguments: tuple[Any, ...]

    @property
    def is_for_keys(self) -> bool:
        """Whether it picks attention's keys, and so fails if a query attends to others after all."""
        return self.function in (seen_keys, up_to_last)


class Mask(NamedTuple):
    """What hides keys from an attention node's queries."""

    bias: Any  # as `mask_in` gives it
    causal: bool
    padded: Shape  # the rows of the batch, and the queries and keys in each


def _any(x: Tensor, axes: Any, keepdims: bool = False) -> Tensor:
    return x.astype(INT32).max(axes, keepdims=keepdims) > 0


def _at_least_one(x: Tensor) -> Tensor:
    """Kernels want a row to work on, and one too many does no harm."""
    flat = x.reshape(x.value.size)
    return flat | (~_any(flat, 0, keepdims=True) & (counting(x, flat.shape[0]) == 0))


def holds(of: Evaluate, mask: Value, wanted: bool, grid: Shape, rank: int) -> Tensor:
    """Where a mask that is the same all along a row is not zero, or is. It broadcasts to a tensor of this rank."""
    x = of(mask)
    x = x.astype(bool).reshape(*[*[1] * (rank - x.ndim), *x.shape][: len(grid)])
    return _at_least_one(expand(x if wanted else ~x, grid))


def every_row(of: Evaluate, count: Any) -> Tensor:
    return expand(of(1.0) > 0, [count])


def any_of(of: Evaluate, conditions: frozenset[Condition]) -> Tensor:
    return functools.reduce(operator.or_, map(of, conditions))


def heeded(of: Evaluate, labels: Value, ignore: int) -> Tensor:
    return _at_least_one(of(labels) != ignore)


def picked(of: Evaluate, indices: Value, size: Any) -> Tensor:
    """The entries that a Take looks up. An index out of range is left for the Take to report."""
    x = of(indices)
    x = x.op.Min(x.op.Max(x, -size), size - 1)
    counts = x.builder.call(PUT, expand(of(1.0), (*x.shape, 1)), x, size=size)
    return counts.reshape(counts.value.size) > 0


def before_slice(of: Evaluate, after: Condition | None, grid: Shape, taken: tuple[tuple[int, Stretch], ...]) -> Tensor:
    """The rows that a Slice takes from a `grid` of them, and that then meet the condition `after`."""
    shape = tuple(dict(taken)[axis].count if axis in dict(taken) else size for axis, size in enumerate(grid))
    x = expand(of(1.0), shape) if after is None else of(after).astype(FLOAT32).reshape(shape)
    for axis, (start, count, step) in taken:
        before, rest = x.shape[:axis], x.shape[axis + 1 :]
        places = expand(counting(x, count) * step + start, (math.prod(before), count))
        x = x.builder.call(PUT, x.reshape(*places.shape, math.prod(rest)), places, size=grid[axis])
        x = x.reshape(*before, grid[axis], *rest)
    return x.reshape(x.value.size) > 0


def mask_in(bias: Value, unknown: Collection[Value]) -> Any:
    """Attention's bias less what is learnt, which is taken to be moderate. None if the two cannot be told apart."""
    node = bias.producer
    if bias not in unknown:
        return bias
    if not may_hide(bias, LOW):
        return 0.0
    if not node or node.op not in ("Add", "Where", "Expand") or (node.op == "Where" and node.operands[0] in unknown):
        return None
    parts = [mask_in(x, unknown) for x in node.operands[: 1 if node.op == "Expand" else None]]
    if any(part is None for part in parts):
        return None
    rest = [part for part in parts if not isinstance(part, float)]
    return rest[0] if node.op != "Where" and len(rest) == 1 else Condition(_applied, (node.op, *parts))


def _applied(of: Evaluate, op: str, *parts: Any) -> Tensor:
    inputs = list(map(of, parts))
    return inputs[0].builder.call(op, *inputs)


def _biases(of: Evaluate, mask: Mask) -> Tensor:
    """[batch, heads, queries, keys], where any of these may be 1."""
    x = of(mask.bias)
    x = x.reshape(*[1] * (4 - x.ndim), *x.shape)
    if not mask.causal:
        return x
    queries, keys = (counting(x, size) for size in mask.padded[1:])
    return x.op.Where(queries[:, None] >= keys, x, -math.inf)


def visible(of: Evaluate, mask: Mask) -> Tensor:
    """The keys that some query sees, as [batch, keys]."""
    return expand(_any(~(_biases(of, mask) <= HIDDEN), [1, 2]), mask.padded[::2])


def seen_keys(of: Evaluate, mask: Mask) -> Tensor:
    return _at_least_one(visible(of, mask))


def up_to_last(of: Evaluate, queries: frozenset[Condition], grid: Shape) -> Tensor:
    """The keys that these queries see, if each sees only what comes before it."""
    live = any_of(of, queries).reshape(grid)
    places = counting(live, grid[1], INT32)
    return (places <= live.op.Where(live, places, -1).max(1, keepdims=True)).reshape(math.prod(grid))


def strays(of: Evaluate, queries: frozenset[Condition], keys: frozenset[Condition], mask: Mask) -> Tensor:
    """Whether a live query attends to a dead key. One that sees no key at all attends to the hidden ones."""
    biases, (batch, length, width) = _biases(of, mask), mask.padded
    straying = _any(~(biases.max(3) > LOW), 1)
    if Condition(seen_keys, (mask,)) not in keys:
        dead = ~any_of(of, keys).reshape(batch, 1, 1, width)
        straying |= _any(~(biases <= HIDDEN) & dead, [1, 3])
    return _any(straying & any_of(of, queries).reshape(batch, length), [0, 1])
