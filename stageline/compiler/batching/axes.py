"""What one node does to the batch's axis: it maps it, sums over it, or mixes the examples along it."""

import enum
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from stageline.builder.rules import Rules
from stageline.compiler.rows.following import STRETCHING, Digit
from stageline.compiler.sharding.ways import WAYS
from stageline.compiler.views import dense_strides
from stageline.ir.graph import Node, Value
from stageline.ir.operators import TAKE
from stageline.ir.parts import PARTIAL
from stageline.ir.slices import slice_ranges


class Fate(enum.Enum):
    UNKNOWN = "unknown"  # the result has the examples, but we cannot tell along which axis
    SUMMED = "summed"
    MIXED = "mixed"


Outcome = Digit | Fate

# A rule takes the node, the position of an input, and that input's digit of examples. It tells of the first result.
rule = _RULES = Rules()


def follow(node: Node, digits: Mapping[int, Digit]) -> Outcome | None:
    """`digits` says where some inputs have the examples. The answer is None for an operator with no description."""
    if node.is_dynamic or not all(x.size for x in (*node.operands[:1], node.output)):
        return Fate.UNKNOWN
    if not (apply := _RULES.get(node.op, _by_ways if node.op in WAYS else None)):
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


def _by_ways(node: Node, position: int, digit: Digit) -> Outcome | None:
    """Shards can divide the axes that an operator maps or sums over."""
    ways, rank = list(WAYS[node.op](node, *node.inputs, **node.attrs)), len(_input(node, position).shape)
    for way in ways:
        dim = next(itertools.islice(way.inputs, position, None), None)
        if isinstance(dim, int) and dim % rank == digit.axis:
            if isinstance(result := next(iter(way.outputs)), int):
                return digit._replace(axis=result % len(node.output.shape))
            return Fate.SUMMED if result == PARTIAL and node.op == "MatMul" else Fate.MIXED
    return Fate.MIXED if ways or len(node.outputs) != 2 else None


@rule(*STRETCHING)
def elementwise(node: Node, position: int, digit: Digit) -> Outcome:
    return digit._replace(axis=digit.axis + len(node.output.shape) - len(_input(node, position).shape))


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


@rule(*(f"Reduce{name}" for name in ("Sum", "Max", "Min", "Mean", "Prod", "L2", "LogSum", "LogSumExp")))
def reduction(node: Node, position: int, digit: Digit) -> Outcome:
    x, axes = [*node.inputs, None][:2]
    assert x
    if axes and axes.const is None:
        return Fate.UNKNOWN
    reduced = {axis % len(x.shape) for axis in np.ravel(np.asarray(axes.const)).tolist()} if axes else set()
    if digit.axis in reduced or not (reduced or node.attrs.get("noop_with_empty_axes")):
        return Fate.SUMMED if node.op == "ReduceSum" else Fate.MIXED
    gone = 0 if node.attrs.get("keepdims", 1) else sum(axis < digit.axis for axis in reduced)
    return digit._replace(axis=digit.axis - gone)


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


@rule("CumSum", "TopK", "LpNormalization", "Hardmax")
def along_one_axis(node: Node, position: int, digit: Digit) -> Outcome:
    axis: Any = node.operands[1].number if node.op == "CumSum" else node.attrs.get("axis", -1)
    return Fate.UNKNOWN if axis is None else Fate.MIXED if axis % len(node.output.shape) == digit.axis else digit


@rule("LSTM", "GRU", "RNN")
def recurrent(node: Node, position: int, digit: Digit) -> Outcome:
    batch_first = node.attrs.get("layout", 0)
    if position:
        return Fate.UNKNOWN
    return digit._replace(axis=0 if batch_first else 2) if digit.axis == (0 if batch_first else 1) else Fate.MIXED


@rule("Einsum")
def einsum(node: Node, position: int, digit: Digit) -> Outcome:
    equation = node.attrs["equation"]
    given, arrow, result = (equation if isinstance(equation, str) else equation.decode()).partition("->")
    if not arrow or "." in given:
        return Fate.UNKNOWN
    letter, result = given.replace(" ", "").split(",")[position][digit.axis], result.replace(" ", "")
    return digit._replace(axis=result.index(letter)) if letter in result else Fate.SUMMED
