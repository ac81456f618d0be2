"""What a mask selects, as in `x[mask]`, at a fixed size that has a gradient.

The data decides how many rows are selected, so they are opaque. Beside them we keep a stand-in with room for all rows:
the selected ones first, and then repeats of the first. Operators that treat each row alike are applied to the stand-in
too. Where the rows are reduced or scattered, the result is taken from the stand-in, and the opaque rows go unread.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stageline.ir.dtypes import BOOL, INT64, is_float
from stageline.ir.errors import Error
from stageline.ir.graph import Node, Place, Value
from stageline.ir.operators import ATTENTION
from stageline.ops.axes import axis_through
from stageline.ops.rules import Rules
from stageline.ops.tables import AXES
from stageline.ops.tensor import Tensor

# Applies the node to other inputs.
Apply = Callable[[list[Any]], Sequence[Tensor]]

_ON_SIZES = ("Gather", "Slice", "Concat", "Squeeze", "Unsqueeze", "Reshape", "Mul")
_SIZES_AT = {"Reshape": 1, "Expand": 1, "ConstantOfShape": 0, "Slice": 2}


@dataclass(frozen=True)
class Padded:
    """A stand-in for the rows, or for integers that count them. Of each `room` places, `count` are selected."""

    full: Tensor
    doubled: Tensor  # as if there were twice the room, which shows what depends on it. It is never computed
    count: Tensor
    room: int

    @property
    def axes(self) -> list[int]:
        return [axis for axis, size in enumerate(self.full.shape) if size != self.doubled.shape[axis]]

    @property
    def axis(self) -> int:
        return self.axes[0]

    @property
    def size(self) -> int:
        return self.full.shape[self.axis]

    @property
    def length(self) -> Tensor:
        return self.count if self.size == self.room else self.count * self.size / self.room

    def filled(self, filler: Any, x: Tensor | None = None) -> Tensor:
        """The stand-in, or an `x` of its shape, with the filler in place of the repeats."""
        places = np.arange(self.size).reshape(-1, *[1] * (self.full.ndim - self.axis - 1))
        return self.full.op.Where(self.length > places, self.full if x is None else x, filler)


class Selections:
    def __init__(self) -> None:
        self.padded: dict[Value, Padded] = {}

    def follow(
        self, op: str, inputs: list[Any], attrs: dict[str, Any], results: Sequence[Tensor], apply: Apply
    ) -> Sequence[Tensor]:
        """Gives the node's results their stand-ins. Returns the results, the first from stand-ins if it can be."""
        found = [None if x is None else self.padded.get(x.value) for x in inputs]
        if any(x is not None and x.value.opaque and not padded for x, padded in zip(inputs, found, strict=True)):
            return results
        try:
            if op in _ENDS and any(x and x.axes for x in found):
                given = [padded if padded and padded.axes else x for x, padded in zip(inputs, found, strict=True)]
                if (result := _ENDS[op](op, *given, **attrs)) is not None:
                    return [result, *results[1:]]
            made = _continued(op, inputs, found, attrs, apply) if any(found) else _begun(op, inputs, attrs, results[0])
        except Error:  # the node is valid only for the number of rows that are really selected
            return results
        self.padded.update((result.value, padded) for result, padded in zip(results, made, strict=False))
        return results


def _begun(op: str, inputs: list[Any], attrs: dict[str, Any], result: Tensor) -> list[Padded]:
    if op not in ("NonZero", "Compress", "ReduceSum") or result.value.const is not None or not inputs[0].value.size:
        return []
    x = inputs[0]
    if op == "ReduceSum":
        cast, shape = x.value.producer, result.shape
        counts = cast and cast.op == "Cast" and cast.operands[0].dtype == BOOL and result.dtype == INT64
        if not counts or result.value.size != 1:
            return []
        full, doubled = (x.builder.constant(np.full(shape, times * x.value.size, np.int64)) for times in (1, 2))
        return [Padded(full, doubled, result.reshape([]), x.value.size)]
    if op == "NonZero" and not x.ndim:
        return []
    mask = inputs[-1].reshape(-1).astype(BOOL)
    room, running = mask.shape[0], x.op.CumSum(mask.astype(INT64), 0)
    count, every = running[room - 1], np.arange(room)  # a sum would pass for a statistic of the micro-batch
    ranks = x.op.Where(mask, running - 1, room)
    places = x.op.ScatterElements(np.zeros(room + 1, np.int64), ranks, every)[:room]
    places = x.op.Where(count > every, places, places[:1])
    if op == "NonZero":
        steps = np.array([np.prod(x.shape[axis + 1 :]) for axis in range(x.ndim)], np.int64)[:, None]
        full, axis = x.op.Mod(places / steps, np.array(x.shape, np.int64)[:, None]), 1
    else:
        axis = attrs.get("axis", 0)
        full = x.op.Gather(x if "axis" in attrs else x.reshape(-1), places, axis=axis)
    return [Padded(full, x.op.Concat(full, full, axis=axis), count, room)]


def _continued(op: str, inputs: list[Any], found: list[Any], attrs: dict[str, Any], apply: Apply) -> list[Padded]:
    rows = [x for x in found if x and x.axes]
    if op == "Slice" and (first := _first_items(inputs, found)):
        return [first]
    known = all(x is None or x.value.const is not None for x in _either(inputs, found))
    on_sizes = known and not rows and op in _ON_SIZES
    if not on_sizes:  # a count that is used as a number must be the true one
        found = [x if x and (x.axes or _SIZES_AT.get(op) == place) else None for place, x in enumerate(found)]
    sources = [x for x in found if x]
    if not sources or not (op in ("Shape", "Size") or op in AXES):
        return []
    count, room = sources[0].count, sources[0].room
    if any(x.count.value is not count.value for x in sources):
        if on_sizes:
            return []
        # Two masks select equally many rows, or else one selects a single row, which its repeats broadcast.
        room = int(np.lcm.reduce([x.room for x in sources]))
        count = count.builder.call("Min" if op == "Slice" else "Max", *(x.count * (room // x.room) for x in sources))
    pairs = zip(apply(_either(inputs, found)), apply(_either(inputs, found, doubled=True)), strict=True)
    made = [Padded(full, doubled, count, room) for full, doubled in pairs]
    if any(x.full.value.opaque or x.doubled.value.opaque or x.full.ndim != x.doubled.ndim for x in made):
        return []
    if on_sizes or op in ("Shape", "Size"):
        return made if all(x.full.value.const is not None and not x.axes for x in made) else []
    # The doubled stand-ins have at least two rows, so the description cannot take their axis for a broadcast one.
    doubled = tuple(None if x is None else x.value for x in _either(inputs, found, doubled=True))
    node = Node(op, doubled, tuple(x.doubled.value for x in made), attrs, op, Place())
    return made if _keeps_rows(node, found, made) else []


def _first_items(inputs: list[Any], found: list[Any]) -> Padded | None:
    """A vector cut to a count, as `masked_scatter` cuts its source. It may be shorter than the room."""
    x, starts, ends, steps = inputs[0], inputs[1], found[2], inputs[4] if len(inputs) > 4 else None
    if not ends or ends.axes or found[0] or x.ndim != 1 or not x.value.size or starts.value.number != 0:
        return None
    room = ends.full.value.number
    if room < 1 or ends.doubled.value.number != 2 * room or (steps is not None and steps.value.number != 1):
        return None
    count, every = x.op.Min(ends.count * room / ends.room, x.value.size), np.arange(room)
    full = x.op.Gather(x, x.op.Where(count > every, every, 0))
    return Padded(full, x.op.Concat(full, full, axis=0), count, room)


def _either(inputs: list[Any], found: list[Any], doubled: bool = False) -> list[Any]:
    return [x if not y else y.doubled if doubled else y.full for x, y in zip(inputs, found, strict=True)]


def _keeps_rows(node: Node, found: list[Any], results: list[Padded]) -> bool:
    """Whether the node maps the axis of the rows, so that the selected ones still come first."""
    if any(len(x.axes) != 1 or x.doubled.shape[x.axis] != 2 * x.size for x in results):
        return False
    for position, x in enumerate(found):
        if x and x.axes:
            axis = axis_through(node, position, x.axis)
            if not axis or axis.in_output(node) != results[0].axis or len(axis.outputs) < len(results):
                return False
            if node.op == ATTENTION and x.axis:  # with twice the room, its heads would be wider
                return False
    # Without rows among its inputs, a node must make them from a count. A Reshape to one would reorder others.
    return node.op != "Reshape" or bool(found[0] and found[0].axes)


# A rule takes the operator, its inputs with stand-ins for opaque ones, and its attributes. It gives None to decline.
end = _ENDS = Rules()


@end("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin")
def reduced(op: str, x: Any, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor | None:
    if not isinstance(x, Padded) or isinstance(axes, Padded) or (axes is not None and axes.value.const is None):
        return None
    chosen = [] if axes is None else [axis % x.full.ndim for axis in axes.value.const.reshape(-1).tolist()]
    chosen = chosen or ([] if noop_with_empty_axes else list(range(x.full.ndim)))
    if x.axis not in chosen or not (op == "ReduceSum" or is_float(x.full.dtype)):
        return None
    if op in ("ReduceMax", "ReduceMin"):
        return x.full.builder.call(op, x.filled(np.inf if op == "ReduceMin" else -np.inf), chosen, keepdims=keepdims)
    total = x.full.op.ReduceSum(x.filled(0), chosen, keepdims=keepdims)
    others = int(np.prod([x.full.shape[axis] for axis in chosen if axis != x.axis]))
    count = (x.length > np.arange(x.size)).astype(total.dtype).sum() * others  # as a sum, it adds up over batches
    return total if op == "ReduceSum" else total / total.op.Max(count, 1)


@end("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss")
def scored(op: str, scores: Any, labels: Any, weights: Any = None, **attrs: Any) -> Tensor | None:
    by_row = all(isinstance(x, Padded) and x.axis == 0 for x in (scores, labels))
    if not by_row or isinstance(weights, Padded) or attrs.get("reduction") == "none":
        return None
    attrs = {"ignore_index": -100} | attrs
    return scores.full.builder.call(op, scores.full, labels.filled(attrs["ignore_index"]), weights, **attrs)


@end("ScatterND", "ScatterElements")
def scattered(op: str, data: Any, indices: Any, updates: Any, **attrs: Any) -> Tensor | None:
    """The repeats go to a spare row, which is then cut off."""
    if isinstance(data, Padded) or not (isinstance(indices, Padded) and isinstance(updates, Padded)):
        return None
    if indices.axis != updates.axis or indices.size != updates.size:
        return None
    b, axis = data.builder, attrs.get("axis", 0)
    size, depth = data.shape[axis], indices.full.shape[-1]
    sizes = np.array(data.shape[:depth] if op == "ScatterND" else size, np.int64)
    spare = np.array([size] + [0] * (depth - 1) if op == "ScatterND" else size, np.int64)
    places = indices.full.astype(INT64)
    # An index that was out of range must stay so.
    places = b.op.Where(places < 0, places + sizes, places + (places >= sizes).astype(INT64))
    grown = b.op.Concat(data, b.op.Slice(data, [0], [1], [axis]), axis=axis)
    return b.op.Slice(b.call(op, grown, indices.filled(spare, places), updates.full, **attrs), [0], [size], [axis])


@end("CastLike")
def cast_like(op: str, x: Any, other: Any, **_: Any) -> Tensor | None:
    return None if isinstance(x, Padded) else x.astype(other.full.dtype)
