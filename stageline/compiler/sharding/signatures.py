"""How shards can divide a node's work: along any axis that it maps or reduces. With none, all of them run it whole."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from stageline.ir.dtypes import FLOAT64, is_addressable, is_float
from stageline.ir.graph import Node, Value
from stageline.ir.operators import DETACH, PUT, TAP
from stageline.ir.parts import BROADCAST, PARTIAL, Constraint, Sharing, Split
from stageline.ir.sizes import is_open
from stageline.ops.axes import Axis, described_axes

# How many of an operator's first inputs may be partial sums, for a result that is one too.
_LINEAR = dict.fromkeys(("Neg", "Identity", "Reshape", "Transpose", "Slice", "ReduceSum", PUT, TAP, DETACH), 1)
_LINEAR |= dict.fromkeys(("Add", "Sub"), 2)
_UNCHECKED = ("Gather", "GatherND", "RNN", "GRU", "LSTM")  # nothing clears the padding of their indices or lengths


@dataclass(frozen=True)
class Signature:
    """How a node takes each of its inputs, and leaves each of its outputs."""

    inputs: tuple[Sharing, ...]
    outputs: tuple[Sharing, ...]

    @staticmethod
    def along(node: Node, axis: Axis, steps: int) -> "Signature":
        """When each shard takes so many steps of the axis."""

        def sharing(x: Value | None, dim: Constraint) -> Sharing:
            if x is None or not isinstance(dim, int):
                return BROADCAST if isinstance(dim, int) else dim
            return Split(dim % len(x.shape), x.shape[dim], x.shape[dim] // axis.size * steps)

        left_off: list[Constraint] = [BROADCAST for _ in node.inputs]
        inputs = map(sharing, node.inputs, [*axis.inputs, *left_off])
        return Signature(tuple(inputs), tuple(map(sharing, node.outputs, axis.outputs)))

    @staticmethod
    def whole(node: Node) -> "Signature":
        return Signature.along(node, Axis(1, [], [BROADCAST for _ in node.outputs]), 1)

    @staticmethod
    def linear(node: Node) -> "Signature | None":
        count = int(node.output.dtype == FLOAT64 and is_float(node.operands[0].dtype)) if node.op == "Cast" else 0
        count = len(node.inputs) if node.op == "Concat" else count
        if not (count := _LINEAR.get(node.op, count)) or node.is_dynamic:
            return None
        return Signature.along(node, Axis(1, [PARTIAL for _ in range(count)], [PARTIAL]), 1)

    def pairs(self, node: Node) -> list[tuple[Value, Sharing]]:
        return [(x, sharing) for x, sharing in zip(node.inputs, self.inputs, strict=True) if x]

    @property
    def is_divided(self) -> bool:
        return any(isinstance(x, Split) for x in (*self.inputs, *self.outputs))


def signatures(node: Node, shards: int, sharing_of: Callable[[Value], Sharing]) -> Iterator[Signature]:
    """For each axis: with the chunks that its values have now, and with even ones. An open size is not divided."""
    axes = described_axes(node) if _is_divisible(node) else None
    for axis in axes or ():
        if is_open([axis.size]) or axis.size <= 1 or len(axis.outputs) < len(node.outputs):
            continue
        steps = []
        units = Signature.along(node, axis, 1)
        for x, unit in (*units.pairs(node), *zip(node.outputs, units.outputs, strict=True)):
            now = sharing_of(x)
            if isinstance(unit, Split) and isinstance(now, Split) and now.dim == unit.dim:
                steps += [] if now.chunk % unit.chunk else [now.chunk // unit.chunk]
        yield from (Signature.along(node, axis, count) for count in dict.fromkeys([*steps, -(-axis.size // shards)]))


def _is_divisible(node: Node) -> bool:
    """A shard's padding may hold anything. Dividing integers by it, or reading it as text, might fail."""
    if node.op in _UNCHECKED or not all(x.size and is_addressable(x.dtype) for x in (*node.operands, *node.outputs)):
        return False
    if node.op in ("Div", "Mod", "Pow"):
        return is_float(node.operands[0].dtype)
    return not (node.op == "Cast" and node.operands[0].dtype.hasobject)
