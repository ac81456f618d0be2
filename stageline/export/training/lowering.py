"""Down to the standard operators that every recent runtime has, with sizes that are read from the feeds."""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx

from stageline.backends.looping import decomposed
from stageline.builder.emitter import Emitter
from stageline.compiler.graph.rewriting import defined, draws, drop_dead_nodes, merge_equal_nodes, rewrite
from stageline.export.downgrading import respell
from stageline.ir import protos
from stageline.ir.dtypes import FLOAT32, INT64
from stageline.ir.errors import Error, listed
from stageline.ir.graph import Graph, Node, Place, Role, Value, viewed_through
from stageline.ir.operators import ML, PUT, QUANTISED_PRODUCT
from stageline.ir.sizes import OpenAxes, Size
from stageline.ops.rules import Rules
from stageline.ops.tables import DECOMPOSITIONS, DEFINITIONS, SIGNATURES
from stageline.ops.tensor import Tensor, as_shape

OPSET = 21

rule = _RULES = Rules(defined(*(op for op in SIGNATURES if op in DEFINITIONS), "Log1p", "Expm1", "RMSNormalization"))
rule(*(op for op in DECOMPOSITIONS if not onnx.defs.has(op, OPSET)))(decomposed)

_OF_SIZES: dict[Callable[..., int], Callable[..., Tensor]] = {
    operator.floordiv: operator.floordiv,
    max: lambda a, b: a.op.Max(a, b),
    min: lambda a, b: a.op.Min(a, b),
}


@rule(PUT)
def padded(y: Tensor, rows: Tensor, indices: Tensor, *, size: int) -> Tensor:
    """The gradient of a slice needs no scatter, which runtimes are slow at."""
    places = viewed_through(indices.value, ["Expand"])
    if places.const is not None and not places.holds_sizes and places.size and places.shape[-1:] == rows.shape[1:2]:
        start, count = int(places.const.flat[0]), places.shape[-1]
        if start >= 0 and (places.const == np.arange(start, start + count)).all():
            return y.op.Pad(rows, as_shape([0, start, 0, 0, size - start - count, 0]))
    return DEFINITIONS[PUT](rows, indices, size=size)


@rule(QUANTISED_PRODUCT)
def in_integers(y: Tensor, *inputs: Tensor, **attrs: Any) -> Tensor | None:
    """The others wait for `_Spelling`, as their matrices would now be folded into floats."""
    return DEFINITIONS[QUANTISED_PRODUCT](*inputs, **attrs) if attrs["rounds"] else None


def lower(graph: Graph, axes: OpenAxes | None) -> None:
    """Every node is one of OPSET, and every constant is plain numbers. Feeds of sizes that it cannot serve fail."""
    rewrite(graph, _RULES)
    _Spelling(graph).run(axes)
    merge_equal_nodes(graph)
    drop_dead_nodes(graph)
    refused = defaultdict(list)
    for node in graph.nodes:
        for reason in _faults(node, graph.opset):
            refused[reason].append(node.name)
    if refused:
        lines = [f"  {reason}: {listed(dict.fromkeys(names), most=50)}" for reason, names in sorted(refused.items())]
        raise Error("\n".join([f"These nodes cannot be written in the standard operators of opset {OPSET}:", *lines]))


def requirements(axes: OpenAxes | None) -> list[str]:
    """What the feeds' sizes must satisfy."""
    return sorted(map(_spelt, _guards(axes))) if axes else []


def _guards(axes: OpenAxes) -> list[Size]:
    """Less those that hold for any sizes."""

    def is_natural(size: Any) -> bool:
        if not isinstance(size, Size):
            return size >= 0
        inner = (x for monomial in size.terms for n in monomial if n in axes.functions for x in axes.functions[n][1])
        return min(size.terms.values()) >= 0 and all(map(is_natural, inner))

    return sorted((guard for guard in axes.guards if not is_natural(guard)), key=str)


def _spelt(guard: Size) -> str:
    below = guard.like({monomial: -count for monomial, count in guard.terms.items() if count < 0})
    return f"{below} <= {guard + below}"


def _faults(node: Node, opset: int) -> Iterator[str]:
    inner = [protos.full_name(each) for body in node.bodies for each in protos.all_nodes(body.node)]
    unknown = [op for op in (node.op, *inner) if not op.startswith(f"{ML}.") and not onnx.defs.has(op, OPSET)]
    yield from unknown
    if any(op == "Dropout" for op, _ in draws(node)):  # ONNX Runtime's optimizer would delete it
        yield "Dropout, in a body or on a shape that the data decides"
    if not unknown and "." not in node.op:
        try:
            respell(node, opset, OPSET)
        except Error as error:
            yield f"{node.op}, as in that opset {str(error).removesuffix('.')}"


class _Spelling:
    """Adds nodes that must not be folded: the arithmetic of sizes, and the unpacking of quantised matrices."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.b = graph, Emitter(graph)
        self.size = functools.cache(self._size)
        self.dimensions = [(feed, *pair) for feed in graph.inputs_with(Role.FEED) for pair in enumerate(feed.shape)]

    def run(self, axes: OpenAxes | None) -> None:
        graph, replaced = self.graph, dict[Value, Value]()
        nodes, graph.nodes = graph.nodes, []
        with self.b.at(Place(0), "sizes"):
            for value in (*(x for node in nodes for x in node.operands), *graph.outputs.values()):
                if value.holds_sizes and value not in replaced:
                    replaced[value] = self.array(value).value
        for node in nodes:
            node.redirect(replaced)
            if node.op == QUANTISED_PRODUCT:
                with self.b.at(Place(0), node.name):
                    replaced[node.output] = _dequantising(*map(self.b.tensor, node.operands), **node.attrs).value
            else:
                graph.nodes.append(node)
        graph.outputs = {name: replaced.get(value, value) for name, value in graph.outputs.items()}
        if axes:
            self.check(axes)

    def array(self, value: Value) -> Tensor:
        items = np.asarray(value.const).ravel().tolist()
        parts = [self.size(x).astype(value.dtype) if isinstance(x, Size) else np.array([x], value.dtype) for x in items]
        joined = self.b.op.Concat(*parts, axis=0)
        return joined if len(value.shape) == 1 else joined.reshape(value.shape)

    def measured(self, feed: Value, number: int) -> Tensor:
        return self.b.op.Shape(self.b.tensor(feed), start=number, end=number + 1)

    def _size(self, size: Any) -> Tensor:
        """As a tensor of one element."""
        if not isinstance(size, Size):
            return self.b.constant([size], INT64)
        if size.axis is not None:
            return next(self.measured(feed, number) for feed, number, each in self.dimensions if each == size)
        terms = []
        for monomial, count in size.terms.items():
            factors = [self.factor(size.owner, number) for number in monomial]
            terms.append(functools.reduce(operator.mul, factors + [self.size(count)] * (count != 1 or not factors)))
        return functools.reduce(operator.add, terms)

    def factor(self, axes: OpenAxes, number: int) -> Tensor:
        if number in axes.names:
            return self.size(Size(axes, {(number,): 1}))
        function, arguments = axes.functions[number]
        return _OF_SIZES[function](*map(self.size, arguments))

    def check(self, axes: OpenAxes) -> None:
        """ONNX has no assertion. A lookup that is out of range stands in, and the runtime's error gives its name."""
        b, read = self.b, {x for node in self.graph.nodes for x in node.operands}
        with b.at(Place(0), "sizes"):
            faults = {f"needs {_spelt(x)}": self.size(x) < 0 for x in _guards(axes)}
            for feed, number, size in self.dimensions:
                is_first = next(x for x in self.dimensions if x[2] == size)[:2] == (feed, number)
                if isinstance(size, Size) and feed in read and not (is_first and size.axis is not None):
                    faults[f"needs axis {number} of {feed.name} to be {size}"] = self.measured(
                        feed, number
                    ) != self.size(size)
        zeros = []
        for message, fault in faults.items():
            with b.at(Place(0), message):
                zeros.append(b.op.Gather(np.zeros(1, INT64), fault.astype(INT64)))
        if zeros and (names := [name for name, x in self.graph.outputs.items() if not x.opaque]):
            with b.at(Place(0), "sizes"):  # the first output waits for them
                first = b.tensor(self.graph.outputs[names[0]])
                checked = b.op.Reshape(
                    first, b.op.Shape(first) + functools.reduce(operator.add, zeros)[0], allowzero=1
                ).value
            checked.shape, checked.opaque = first.shape, None
            self.graph.outputs[names[0]] = checked


def _dequantising(
    x: Tensor,
    codes: Tensor,
    *factors: Tensor,
    bits: int,
    block: tuple[int, int],
    columns: int,
    transposed: int,
    **_: Any,
) -> Tensor:
    """DequantizeLinear would be shorter, but ONNX Runtime joins it with the product and then rounds x as well."""
    op, rows = x.op, codes.shape[0]
    if bits < 8:
        codes = op.BitShift(codes[..., None], np.arange(0, 8, bits, dtype=np.uint8), direction="RIGHT") & 2**bits - 1
        codes = codes.reshape(rows, -1)[:, :columns]
    places = np.arange(rows) // block[0], np.arange(columns) // block[1]
    scales, zeros = (each if each.value.size == 1 else each[places[0]][:, places[1]] for each in factors)
    matrix = (codes.astype(FLOAT32) - zeros) * scales
    return x @ (matrix.T if transposed else matrix)
