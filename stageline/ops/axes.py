"""What an operator does to each of its axes: it maps it, reduces it or mixes it.

A mapped axis runs through the inputs and the outputs, and each position along it is computed on its own.
A reduced axis runs through the inputs alone. An axis that an operator's description leaves out is mixed.
Sharding, the skipping of padding, selections and weighted losses all read this one description.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from stageline.ir.graph import Node, Value
from stageline.ir.parts import BROADCAST, Constraint
from stageline.ops.tables import AXES, Unsupported


@dataclass(frozen=True)
class Axis:
    """One of a node's loops, of `size` steps, and the dimension of each input and output that it runs along.

    A step may be several positions, as a head is. An input without the axis has BROADCAST, or is left off the end.
    Where the axis is reduced, an output has PARTIAL for a sum, and BROADCAST for the largest or the least.
    An output that is left off the end mixes the axis.
    """

    size: int
    inputs: Sequence[Constraint]
    outputs: Sequence[Constraint]

    def in_input(self, node: Node, position: int) -> int | None:
        """The dimension of that input, counted from the first."""
        x, dim = node.inputs[position], self.inputs[position] if position < len(self.inputs) else None
        return dim % len(x.shape) if x and isinstance(dim, int) else None

    def in_output(self, node: Node) -> int | None:
        """The dimension of the first output, if the axis is mapped."""
        return self.outputs[0] % len(node.output.shape) if isinstance(self.outputs[0], int) else None


def described_axes(node: Node) -> list[Axis] | None:
    """None if the operator has no description, or if its axes are chosen as the model runs."""
    if node.op not in AXES or node.is_dynamic:
        return None
    try:
        return list(AXES[node.op](node, *node.inputs, **node.attrs))
    except Unsupported:
        return None


def axis_through(node: Node, position: int, dim: int) -> Axis | None:
    """The axis that runs along this dimension of this input."""
    return next((axis for axis in described_axes(node) or () if axis.in_input(node, position) == dim), None)


def aligned(x: Value | None, dim: int) -> Constraint:
    """Dimension `dim`, counted from the end, unless x is broadcast along it."""
    return dim if x and -dim <= len(x.shape) and x.shape[dim] != 1 else BROADCAST


def mapped(node: Node, dims: Iterable[int], inputs: int | None = None) -> Iterator[Axis]:
    """Axes that so many inputs, which broadcast, and all outputs have alike."""
    shape = node.output.shape
    for dim in (dim - len(shape) for dim in dims):
        yield Axis(shape[dim], [aligned(x, dim) for x in node.inputs[:inputs]], [dim] * len(node.outputs))


def all_but(x: Value, *dims: int) -> list[int]:
    return [dim for dim in range(len(x.shape)) if dim not in {each % len(x.shape) for each in dims}]


def settled(*values: Value | None) -> None:
    """For inputs that choose axes."""
    if any(x and x.const is None and x.size for x in values):
        raise Unsupported("its axes are computed as the model runs")
