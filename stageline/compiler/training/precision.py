"""Mixed precision: products take and give a narrow type. Weights, sums and all other arithmetic stay float32.

The pass comes after the gradients are made and the graph is sharded, so neither has rules for narrow types.
"""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from stageline.builder.emitter import Emitter
from stageline.compiler.graph.rewriting import clone, drop_dead_nodes
from stageline.compiler.plan import Plan, Request
from stageline.compiler.training.autodiff import SEED
from stageline.ir.dtypes import FLOAT32, HALF_FLOATS
from stageline.ir.graph import Graph, Node, Place, Role, Value, descendants
from stageline.ir.operators import ATTENTION, ATTENTION_GRAD, CONVOLVE, CORRELATE, VIEWS

PRECISIONS = {dtype.name: dtype for dtype in (FLOAT32, *HALF_FLOATS)}
# How many of each one's first inputs are rounded, or None for all. Attention's bias is left as it is.
PRODUCTS = {"MatMul": None, "Einsum": None, "Conv": None, "ConvTranspose": None, ATTENTION: 3, ATTENTION_GRAD: 4}
PRODUCTS |= {CONVOLVE: None, CORRELATE: None}


def narrow(plan: Plan, request: Request) -> None:
    """Each product that a weight affects has its operands and results rounded. It is those that are stashed."""
    if request.precision != FLOAT32:
        _Narrowing(plan.graph, request.precision, request.lowering.takes_half_floats).run()


def _products(graph: Graph) -> set[Node]:
    """A product of feeds and constants, such as positions by frequencies, keeps all its digits."""
    learnt = (x for node in graph.nodes for x in node.operands if x.role is Role.WEIGHT or x.name == SEED)
    affected = descendants(graph.nodes, learnt)
    candidates = (x for x in graph.nodes if x.op in PRODUCTS and x.place.phase.repeats and not x.is_dynamic)
    return {node for node in candidates if node.output.dtype == FLOAT32 and node.output in affected}


def _is_view(node: Node) -> bool:
    return node.op in VIEWS and not node.is_dynamic and all(x.const is not None for x in node.operands[1:])


def _viewed(x: Value, stage: int) -> tuple[Value, list[Node]]:
    """What x is a view of within a stage, and the nodes that lead from there."""
    views: list[Node] = []
    while x.producer and _is_view(x.producer) and x.producer.stage == stage:
        views.insert(0, x.producer)
        x = x.producer.operands[0]
    return x, views


class _Narrowing:
    def __init__(self, graph: Graph, half: np.dtype, takes_half_floats: Callable[[Node], bool]) -> None:
        self.graph, self.b, self.half, self.takes_half_floats = graph, Emitter(graph), half, takes_half_floats
        self.products = _products(graph)
        others = (node for node in graph.nodes if node not in self.products and not _is_view(node))
        self.read_wide = {(_viewed(x, node.stage)[0], node.place) for node in others for x in node.operands}
        self.results: dict[Value, Value] = {}  # the narrow form of each product's
        self.copies: dict[tuple[Value, Place | int], Value] = {}
        self.cheap: dict[Value, bool] = {}  # widened results and their views, and whether a bias has been added
        self.remade: dict[Place, dict[Value, Value]] = defaultdict(dict)

    def run(self) -> None:
        nodes, self.graph.nodes = self.graph.nodes, []
        for node in nodes:
            if node in self.products:
                self.product(node)
                continue
            sources = [x for x in node.operands if x in self.cheap]
            biased = node.op == "Add" and any(x.role is Role.WEIGHT for x in node.operands)
            if sources and (biased or _is_view(node)):
                self.cheap[node.output] = biased or self.cheap[sources[0]]
            else:
                node.inputs = tuple(x and self.at_hand(x, node.place) for x in node.inputs)
            self.graph.nodes.append(node)
        drop_dead_nodes(self.graph)

    def product(self, node: Node) -> None:
        """A backend that cannot compute in the narrow type is given the rounded numbers as float32."""
        dtype, count = self.half if self.takes_half_floats(node) else FLOAT32, PRODUCTS[node.op] or len(node.inputs)
        inputs = [x and self.operand(x, node, dtype) for x in node.inputs[:count]]
        inputs += [x and self.at_hand(x, node.place) for x in node.inputs[count:]]
        with self.b.at(node.place, node.name):
            results = self.b.emit(node.op, [x and self.b.tensor(x) for x in inputs], node.attrs)
        for old, result in zip(node.outputs, results, strict=True):
            self.results[old], self.cheap[old] = self.cast(result.value, self.half, node.place, node), False
            old.producer = self.cast(self.results[old], FLOAT32, node.place, node).producer
            assert old.producer
            old.producer.outputs = (old,)

    def operand(self, x: Value, reader: Node, dtype: np.dtype) -> Value:
        """Views come after the casts, so that they stay strides, and all readers share one copy."""
        base, views = _viewed(x, reader.stage)
        found = self.b.tensor(self.cast(self.rounded(base, reader), dtype, reader.place, reader))
        with self.b.at(reader.place, reader.name):
            for view in views:
                found = self.b.call(view.op, found, *(x and self.b.tensor(x) for x in view.inputs[1:]), **view.attrs)
        return found.value

    def rounded(self, x: Value, reader: Node) -> Value:
        """A stage rounds a tensor once, as it is made. What it holds as float32 anyway, each phase rounds anew."""
        if x in self.results:
            return self.results[x]
        anew = x.is_variable or (x, reader.place) in self.read_wide
        key = x, reader.place if anew else reader.stage
        copy = self.copies.get(key)
        if copy is None or (copy.producer and copy.producer.place.phase > reader.place.phase):
            maker = x.producer if x.producer and x.producer.stage == reader.stage and not anew else reader
            copy = self.copies[key] = self.cast(self.at_hand(x, maker.place), self.half, maker.place, maker)
        return copy

    def at_hand(self, x: Value, place: Place) -> Value:
        """A product's result is widened again where it is read, and within a stage its bias is added again."""
        node, remade = x.producer, self.remade[place]
        if not node or x not in self.cheap or (self.cheap[x] and node.stage != place.stage):
            return x
        if x not in remade:
            inputs = tuple(each and self.at_hand(each, place) for each in node.inputs)
            if (node.place, node.inputs) == (place, inputs):
                return x
            self.graph.nodes.append(clone(self.graph, node, remade, place=place))
        return remade[x]

    def cast(self, x: Value, dtype: np.dtype, place: Place, origin: Node) -> Value:
        with self.b.at(place, origin.name):
            return x if x.dtype == dtype else self.b.tensor(x).astype(dtype).value
