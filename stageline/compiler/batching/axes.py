"""What one node does to the batch's axis: it maps it, sums over it, or mixes the examples along it."""

import enum
from collections.abc import Mapping

import numpy as np

from stageline.compiler.graph.following import Digit
from stageline.compiler.views import dense_strides
from stageline.ir.graph import Node, Value
from stageline.ir.operators import TAKE
from stageline.ir.parts import PARTIAL
from stageline.ir.slices import slice_ranges
from stageline.ops.axes import axis_through, described_axes
from stageline.ops.rules import Rules
from stageline.ops.tables import AXES


class Fate(enum.Enum):
    UNKNOWN = "unknown"  # the result has the examples, but we cannot tell along which axis
    SUMMED = "summed"
    MIXED = "mixed"


Outcome = Digit | Fate

# An operator's own description says what it does to a whole axis. These rules are for examples that share one.
# A rule takes the node, the position of an input, and that input's digit of examples. It tells of the first result.
rule = _RULES = Rules()


def follow(node: Node, digits: Mapping[int, Digit]) -> Outcome | None:
    """`digits` says where some inputs have the examples. The answer is None for an operator with no description."""
    if node.is_dynamic or not all(x.size for x in (*node.operands[:1], node.output)):
        return Fate.UNKNOWN
    if not (apply := _RULES.get(node.op, _as_described if node.op in AXES else None)):
        return None
    outcomes = [apply(node, position, digit) for position, digit in digits.items()]
    kept = [each for each in outcomes if isinstance(each, Digit)]
    axes = {digit.axis for digit in kept} | {each for each in outcomes if each is Fate.SUMMED}
    if Fate.MIXED in outcomes or len(axes) > 1:
        return Fate.MIXED
    return kept[0] if kept else Fate.SUMMED if axes else outcomes[0]


def _input(node: Node, position: int) -> Value:
    value = node.inputs[position]
    assert value
    return value


def _as_described(node: Node, position: int, digit: Digit) -> Outcome:
    if described_axes(node) is None:
        return Fate.UNKNOWN
    if not (axis := axis_through(node, position, digit.axis)):
        return Fate.MIXED
    if (dim := axis.in_output(node)) is not None:
        return digit._replace(axis=dim)
    # A scatter or a convolution that adds up examples is no step towards their mean.
    return Fate.SUMMED if axis.outputs[0] == PARTIAL and node.op in ("ReduceSum", "MatMul", "Einsum") else Fate.MIXED


@rule("Reshape")
def reshape(node: Node, position: int, digit: Digit) -> Outcome:
    """The examples keep their distance in memory. If they are cut into groups, each group is one example."""
    shape = node.output.shape
    stride = digit.step * dense_strides(_input(node, position).shape)[digit.axis]
    span = stride * digit.size
    for axis, unit in enumerate(dense_strides(shape)):
        if unit < span and shape[axis] * unit % span == 0:
            if stride % unit == 0:
                return Digit(axis, digit.size, stride // unit)
            if unit % stride == 0 and span % unit == 0:
                return Digit(axis, span // unit)
    return Fate.UNKNOWN


@rule("Slice")
def part(node: Node, position: int, digit: Digit) -> Outcome:
    if any(bound.const is None for bound in node.operands[1:]):
        return Fate.UNKNOWN
    shape, block = node.operands[0].shape, digit.size * digit.step
    start, count, step = slice_ranges(shape, node.inputs[1:]).get(digit.axis, (0, shape[digit.axis], 1))
    if step > 0 and digit.step % step == 0 and start % block < step and count * step % block == 0:
        return digit._replace(step=digit.step // step)
    return Fate.MIXED


@rule("Concat")
def joined(node: Node, position: int, digit: Digit) -> Outcome:
    """Two views of each example may be stacked along the batch's axis, to go through a model together."""
    whole = all(x.shape[digit.axis] % (digit.size * digit.step) == 0 for x in node.operands)
    return digit if whole else Fate.UNKNOWN


@rule(TAKE)
def lookup(node: Node, position: int, digit: Digit) -> Outcome:
    """Computed indices into the examples are trusted to stay within their own, as flattened positions do."""
    if position == 1 or digit.axis != 1:
        return digit
    if (indices := node.operands[1].const) is None:
        return Fate.UNKNOWN
    owners = indices // digit.step % digit.size
    step = max(int(np.argmax(owners[0] != 0)), 1)
    in_order = (owners == np.arange(owners.shape[1]) // step % digit.size).all()
    return Digit(1, digit.size, step) if in_order and owners.shape[1] % (step * digit.size) == 0 else Fate.MIXED


@rule("Gather", "GatherND")
def other_lookup(node: Node, position: int, digit: Digit) -> Outcome:
    """As for a Take, computed indices are trusted."""
    outcome = _as_described(node, position, digit)
    return Fate.UNKNOWN if outcome is Fate.MIXED and node.operands[1].const is None else outcome
