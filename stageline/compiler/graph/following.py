"""Following a tensor's rows back through the nodes that treat each row on its own.

A row is one token, or one example. Its number is spread over the tensor's axes as digits.
In [batch, heads, length, size] they are the batch and the length. In [length, batch * heads, size] one shares an axis.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from stageline.compiler.views import dense_strides
from stageline.ir.graph import Node, Shape
from stageline.ir.operators import ATTENTION, DROP, PUT, QUANTISED_PRODUCT, RANDOM_BITS, TAKE
from stageline.ir.sizes import capacity
from stageline.ops.axes import described_axes
from stageline.ops.elementwise import ELEMENTWISE
from stageline.ops.windows import POOLS

# Their attributes spell out sizes, or their kernels want whole images and sequences.
_NEVER_PACKED = (ATTENTION, PUT, RANDOM_BITS, "Conv", "ConvTranspose", "RNN", "GRU", "LSTM", *POOLS)


class Digit(NamedTuple):
    axis: int
    size: Any
    step: Any = 1  # between two of its values, in positions along the axis


Rows = tuple[Digit, ...]  # the digit that changes fastest comes last


def leading_rows(shape: Shape, axes: int) -> Rows:
    """A row for each position along the first so many axes."""
    return tuple(Digit(axis, size) for axis, size in enumerate(shape[:axes]) if size != 1)


def row_count(rows: Rows) -> Any:
    return math.prod(digit.size for digit in rows)


def packed_shape(shape: Shape, rows: Rows, count: Any) -> Shape:
    """With so many rows, all in the place of the last digit."""
    sizes = list(shape)
    for digit in rows:
        sizes[digit.axis] //= digit.size
    sizes[rows[-1].axis] *= count
    return tuple(sizes)


def rows_of_inputs(node: Node, rows: Rows) -> list[Rows] | None:
    """The digits that each input has of the first result's rows, or None if the node mixes those rows."""
    if node.is_dynamic or not all(x.size for x in (*node.operands, *node.outputs)):
        return None
    if node.op == "Reshape":
        found = _before_reshape(node.operands[0].shape, node.output.shape, rows)
        return (found and [found, ()]) or None
    rank, dims = len(node.output.shape), {digit.axis for digit in rows}
    if node.op in _NEVER_PACKED or (node.op == DROP and not _are_whole(node.output.shape, rows)):
        return None
    if node.op == QUANTISED_PRODUCT and node.attrs["rounds"] and not node.attrs["any_rows"]:
        return None
    if (node.op == TAKE and dims != {2}) or (node.op == "MatMul" and rank - 1 in dims):  # those would be a weight's
        return None
    axes = {axis.in_output(node): axis for axis in described_axes(node) or ()}
    if not dims <= axes.keys():
        return None
    inputs = []
    for position in range(len(node.inputs)):
        moved = ((digit, axes[digit.axis].in_input(node, position)) for digit in rows)
        inputs.append(tuple(digit._replace(axis=dim) for digit, dim in moved if dim is not None))
    broadcasts = node.op in ELEMENTWISE or node.op == "Expand"  # then an input may lack some of the digits
    return inputs if broadcasts or all(len(each) in (0, len(rows)) for each in inputs) else None


def stride_of(digit: Digit, shape: Shape) -> Any:
    return digit.step * dense_strides(shape)[digit.axis]


def _are_whole(shape: Shape, rows: Rows) -> bool:
    """Whether each row is one piece of memory."""
    stride = math.prod(shape) // row_count(rows)
    for digit in sorted(rows, key=lambda digit: capacity(stride_of(digit, shape))):
        if stride_of(digit, shape) != stride:
            return False
        stride *= digit.size
    return True


def _before_reshape(before: Shape, after: Shape, rows: Rows) -> Rows | None:
    """A digit keeps its stride in memory. It may have to be cut, where it runs over the end of an axis."""
    found: list[Digit] = []
    for digit in reversed(rows):
        size, stride = digit.size, stride_of(digit, after)
        while size != 1:
            places = ((axis, stride // unit) for axis, unit in enumerate(dense_strides(before)) if stride % unit == 0)
            axis, step = next(((a, s) for a, s in places if before[a] % s == 0 and before[a] != s), (None, None))
            if axis is None:
                return None
            left = before[axis] // step
            if (taken := size if left % size == 0 else left if size % left == 0 else None) is None:
                return None
            found.insert(0, Digit(axis, taken, step))
            size, stride = size // taken, stride * taken
    return _joined(found)


def _joined(digits: Iterable[Digit]) -> Rows:
    """Neighbours within one axis are one digit, so that equal rows are spelt alike."""
    rows: list[Digit] = []
    for digit in digits:
        if rows and rows[-1].axis == digit.axis and rows[-1].step == digit.step * digit.size:
            digit = digit._replace(size=rows.pop().size * digit.size)
        rows.append(digit)
    return tuple(rows)
