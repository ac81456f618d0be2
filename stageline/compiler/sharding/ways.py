"""The ways in which shards can divide each operator's work. An operator with no row is run whole by all of them."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from stageline.builder.rules import Rules
from stageline.ir.dtypes import FLOAT64, is_addressable, is_float
from stageline.ir.graph import Node, Value
from stageline.ir.operators import (
    ATTENTION,
    ATTENTION_GRAD,
    CROSS_ENTROPY,
    DETACH,
    DROP,
    EXCHANGE,
    PUT,
    RANDOM_BITS,
    TAKE,
    TAP,
)
from stageline.ir.parts import BROADCAST, PARTIAL, Sharing, Split, Wish
from stageline.ir.sizes import is_open
from stageline.ir.slices import slice_ranges

ELEMENTWISE = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Abs", "Sign", "Max", "Min", "Clip", "Where", "Cast", "Identity"),
    *("Reciprocal", "Sqrt", "Exp", "Expm1", "Log", "Log1p", "Erf", "Sin", "Cos", "Floor", "Ceil", "Round", "IsNaN"),
    *("Relu", "LeakyRelu", "PRelu", "Elu", "Selu", "Celu", "Gelu", "Tanh", "Sigmoid", "HardSigmoid", "HardSwish"),
    *("Softplus", "Softsign", "Mish", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Not", "And", "Or"),
    *("Xor", "BitwiseNot", "BitwiseAnd", "BitwiseOr", "BitwiseXor", TAP, DETACH),
)
_BROADCASTS: Iterable[Wish] = itertools.repeat(BROADCAST)
# How many of an operator's first inputs may be partial sums, for a result that is one too.
_LINEAR = dict.fromkeys(("Neg", "Identity", "Reshape", "Transpose", "Slice", "ReduceSum", PUT, TAP, DETACH), 1)
_LINEAR |= dict.fromkeys(("Add", "Sub"), 2)


@dataclass(frozen=True)
class Signature:
    """How a node takes each of its inputs, and leaves each of its outputs."""

    inputs: tuple[Sharing, ...]
    outputs: tuple[Sharing, ...]

    @staticmethod
    def whole(node: Node) -> "Signature":
        return Way(1, [], [BROADCAST for _ in node.outputs]).signature(node, 1)

    @staticmethod
    def linear(node: Node) -> "Signature | None":
        count = int(node.output.dtype == FLOAT64 and is_float(node.operands[0].dtype)) if node.op == "Cast" else 0
        count = len(node.inputs) if node.op == "Concat" else count
        if not (count := _LINEAR.get(node.op, count)) or node.is_dynamic:
            return None
        return Way(1, [PARTIAL for _ in range(count)], [PARTIAL]).signature(node, 1)

    def pairs(self, node: Node) -> list[tuple[Value, Sharing]]:
        return [(x, sharing) for x, sharing in zip(node.inputs, self.inputs, strict=True) if x]

    @property
    def is_divided(self) -> bool:
        return any(isinstance(x, Split) for x in (*self.inputs, *self.outputs))


@dataclass(frozen=True)
class Way:
    """One of a node's loops, of `size` steps, and the dimension of each input and output that it runs along.

    A step may be several positions, as a head is. Inputs that are left out are broadcast.
    """

    size: int
    inputs: Iterable[Wish]
    outputs: Iterable[Wish]

    def signature(self, node: Node, steps: int) -> Signature:
        """When each shard takes so many steps."""

        def sharing(x: Value | None, dim: Wish) -> Sharing:
            if x is None or not isinstance(dim, int):
                return BROADCAST if isinstance(dim, int) else dim
            return Split(dim % len(x.shape), x.shape[dim], x.shape[dim] // self.size * steps)

        inputs = map(sharing, node.inputs, itertools.chain(self.inputs, _BROADCASTS))
        return Signature(tuple(inputs), tuple(map(sharing, node.outputs, self.outputs)))


way = WAYS = Rules()


def signatures(node: Node, shards: int, sharing_of: Callable[[Value], Sharing]) -> Iterator[Signature]:
    """For each way: with the chunks that its values have now, and with even ones. An open size is not divided."""
    divisible = all(x.size and is_addressable(x.dtype) for x in (*node.operands, *node.outputs))
    if node.op not in WAYS or node.is_dynamic or not divisible:
        return
    for each in (
        each for each in WAYS[node.op](node, *node.inputs, **node.attrs) if not is_open([each.size]) and each.size > 1
    ):
        steps = []
        units = each.signature(node, 1)
        for x, unit in (*units.pairs(node), *zip(node.outputs, units.outputs, strict=True)):
            now = sharing_of(x)
            if isinstance(unit, Split) and isinstance(now, Split) and now.dim == unit.dim:
                steps += [] if now.chunk % unit.chunk else [now.chunk // unit.chunk]
        yield from (each.signature(node, count) for count in dict.fromkeys([*steps, -(-each.size // shards)]))


def _aligned(x: Value | None, dim: int) -> Wish:
    """Dimension `dim`, counted from the end, unless x is broadcast along it."""
    return dim if x and -dim <= len(x.shape) and x.shape[dim] != 1 else BROADCAST


def _along(node: Node, dims: Iterable[int], inputs: int | None = None) -> Iterator[Way]:
    """Loops that so many inputs, which broadcast, and all outputs have alike."""
    shape = node.output.shape
    for dim in (dim - len(shape) for dim in dims):
        yield Way(shape[dim], [_aligned(x, dim) for x in node.inputs[:inputs]], [dim] * len(node.outputs))


def _others(x: Value, *dims: int) -> list[int]:
    return [dim for dim in range(len(x.shape)) if dim not in {each % len(x.shape) for each in dims}]


@way(*ELEMENTWISE)
def elementwise(node: Node, x: Value, *_: Any, **__: Any) -> Iterable[Way]:
    """Dividing integers, or reading text as numbers, might fail on padding."""
    traps = (node.op in ("Div", "Pow") and not is_float(x.dtype)) or (node.op == "Cast" and x.dtype.hasobject)
    return () if traps else _along(node, _others(node.output))


@way("Expand")
def expand(node: Node, *_: Any) -> Iterable[Way]:
    return _along(node, _others(node.output), inputs=1)


@way(DROP, RANDOM_BITS)
def random(node: Node, *_: Any, **__: Any) -> Iterator[Way]:
    key = int(node.op == DROP)
    for dim, size in enumerate(node.output.shape):
        yield Way(size, [BROADCAST if position == key else dim for position in range(len(node.inputs))], [dim])


@way("Softmax", "LogSoftmax", "Concat")
def across(node: Node, x: Value, *_: Any, axis: int = -1) -> Iterable[Way]:
    return _along(node, _others(x, axis))


@way("Split")
def blocks(node: Node, x: Value, *_: Any, axis: int = 0, **__: Any) -> Iterable[Way]:
    return _along(node, _others(x, axis), inputs=1)


@way("LayerNormalization", "RMSNormalization")
def normalization(node: Node, x: Value, *_: Any, axis: int = -1, **__: Any) -> Iterable[Way]:
    return _along(node, range(axis % len(x.shape)))


@way("Slice")
def part(node: Node, x: Value, *bounds: Value | None) -> Iterable[Way]:
    if any(bound and bound.const is None for bound in bounds):
        return ()
    taken = slice_ranges(x.shape, bounds)
    return _along(node, _others(x, *(dim for dim in taken if taken[dim] != (0, x.shape[dim], 1))), inputs=1)


@way(EXCHANGE)
def exchange(node: Node, x: Value, *, source: Sharing, target: Sharing, **_: Any) -> Iterable[Way]:
    return _along(node, _others(x, *(each.dim for each in (source, target) if isinstance(each, Split))))


@way("Transpose")
def transpose(node: Node, x: Value, *, perm: tuple[int, ...]) -> Iterable[Way]:
    return (Way(x.shape[dim], [dim], [position]) for position, dim in enumerate(perm))


@way("Reshape")
def reshape(node: Node, x: Value, *_: Any, **__: Any) -> Iterator[Way]:
    """Two dimensions go together if as many elements come before each."""
    old, new = (
        {math.prod(shape[:dim]): dim for dim in range(len(shape)) if shape[dim] not in (0, 1)}
        for shape in (x.shape, node.output.shape)
    )
    for before in (each for each in old if each in new):
        sizes = x.shape[old[before]], node.output.shape[new[before]]
        if not is_open(sizes):
            yield Way(math.gcd(*sizes), [old[before]], [new[before]])


@way("ReduceSum", "ReduceMax", "ReduceMin")
def reduction(node: Node, x: Value, axes: Value | None = None, **attrs: Any) -> Iterator[Way]:
    if axes and axes.const is not None and attrs.get("keepdims", 1) and x.dtype.kind in "iuf":
        joined: Wish = PARTIAL if node.op == "ReduceSum" else BROADCAST
        yield from (Way(n, [dim], [dim if node.output.shape[dim] == n else joined]) for dim, n in enumerate(x.shape))


@way("ArgMax", "ArgMin")
def position(node: Node, x: Value, *, axis: int = 0, keepdims: int = 1, **_: Any) -> Iterable[Way]:
    return (Way(x.shape[d], [d], [d - (not keepdims and d > axis % len(x.shape))]) for d in _others(x, axis))


@way(CROSS_ENTROPY)
def cross_entropy(node: Node, logits: Value, labels: Value, **_: Any) -> Iterable[Way]:
    return (Way(size, [dim, dim], [dim] * 3) for dim, size in enumerate(labels.shape))


@way("MatMul")
def product(node: Node, a: Value, b: Value) -> Iterator[Way]:
    yield from _along(node, range(len(node.output.shape) - 2))
    yield Way(a.shape[-2], [-2, BROADCAST], [-2])
    yield Way(b.shape[-1], [BROADCAST, -1], [-1])
    yield Way(a.shape[-1], [-1, -2], [PARTIAL])


@way(TAKE)
def take(node: Node, table: Value, indices: Value, **_: Any) -> Iterator[Way]:
    yield Way(table.shape[0], [0, 0], [0])
    yield Way(indices.shape[1], [BROADCAST, 1], [1])
    yield Way(table.shape[2], [2], [2])
    if table.dtype.kind != "b":
        yield Way(table.shape[1], [1], [PARTIAL])


@way(PUT)
def put(node: Node, updates: Value, indices: Value, *, size: int) -> Iterator[Way]:
    yield Way(updates.shape[0], [0, 0], [0])
    yield Way(updates.shape[1], [1, 1], [PARTIAL])
    yield Way(updates.shape[2], [2], [2])
    yield Way(size, [], [1])


@way(ATTENTION, ATTENTION_GRAD)
def attention(node: Node, *inputs: Value | None, heads: int, **_: Any) -> Iterator[Way]:
    wide = 3 + (node.op == ATTENTION_GRAD)
    bias, count = inputs[wide] if len(inputs) > wide else None, len(node.outputs)
    yield Way(node.output.shape[0], [*[0] * wide, _aligned(bias, -4), 0, BROADCAST, 0], [0] * count)
    yield Way(heads, [*[2] * wide, _aligned(bias, -3), BROADCAST, BROADCAST, 1], [2] * count)


@way("Conv")
def convolution(node: Node, x: Value, kernel: Value, *bias: Any, group: int = 1, **_: Any) -> Iterator[Way]:
    yield Way(x.shape[0], [0], [0])
    if group == 1:
        yield Way(kernel.shape[0], [BROADCAST, 0, 0], [1])
        yield from [] if bias else [Way(x.shape[1], [1, 1], [PARTIAL])]


@way("ConvTranspose")
def by_image(node: Node, x: Value, *_: Any, **__: Any) -> Iterable[Way]:
    return _along(node, [0], inputs=1)


@way("MaxPool", "AveragePool", "LpPool", "GlobalMaxPool", "GlobalAveragePool")
def pooling(node: Node, x: Value, **_: Any) -> Iterable[Way]:
    return _along(node, [0, 1]) if len(node.outputs) == 1 else ()  # indices would count from the shard's start
