"""The pass that runs a model on its live rows alone.

Rows are gathered before the first product that is worth it, and stay packed for as long as nodes treat each on its own.
Whoever reads the padded form gets zeros in the dead rows. The prelude works out which rows are live in a micro-batch,
and the host feeds their places. Their number is one more open size.

For some backends it is filled up with copies of the last live row. A copy is as finite as its original. It is dropped
where rows are put back in place, so its gradient is zero all the way.
"""

import functools
import math
from typing import Any

import numpy as np

from stageline.compiler.graph.following import Rows, packed_shape, row_count, stride_of
from stageline.compiler.graph.rewriting import Rewriter, clone, drop_dead_nodes, merge_equal_nodes
from stageline.compiler.lowering.cost import multiply_adds
from stageline.compiler.plan import Packing, Plan, Request
from stageline.compiler.rows.conditions import Condition, any_of, strays
from stageline.compiler.rows.liveness import SKIPPED, Live, Liveness, Packed, find_live_rows, verdict
from stageline.compiler.training.pieces import heads
from stageline.ir.dtypes import INT64, UINT32
from stageline.ir.graph import Graph, Node, Place, Role, Shape, Value, ancestors
from stageline.ir.operators import ATTENTION, DROP, MATRIX_PRODUCTS, PUT, TAKE
from stageline.ir.sizes import capacity, example, room
from stageline.ir.slices import slice_ranges
from stageline.ops.attention import AttentionInputs, without_filling
from stageline.ops.helpers import counting, expand
from stageline.ops.tables import SIMPLIFY
from stageline.ops.tensor import Tensor

_WORTHWHILE = 2**20  # multiply-adds of a product. A smaller one takes less time than finding its live rows.
_ON_A_GPU = 256  # times as many, for a backend that fills rows up

Conditions = frozenset[Condition]


def pack_rows(plan: Plan, request: Request) -> None:
    """If the request allows it, no product is computed for a row that no result reads."""
    if not request.packs:
        return
    liveness = find_live_rows(plan.graph, request.gradients)
    plan.padding = verdict(liveness, advising=request.padding != "skip")
    fills = request.lowering.fills_rows
    worthwhile = 0 if request.padding == "skip" else _WORTHWHILE * (_ON_A_GPU if fills else 1)
    packer = _Packer(plan, liveness, worthwhile, fills)
    small = all(multiply_adds(node) < packer.worthwhile for node in plan.graph.nodes if node.op in MATRIX_PRODUCTS)
    packer.run()
    if plan.padding == SKIPPED and (left := [node for node in liveness.masked if node not in packer.done]):
        reason = "the products are too small to gain" if small else f"nothing before {left[0].name} can leave it out"
        plan.padding = f"computed, as {reason}"
    if packer.sizes:
        _Prelude(plan, packer).add_outputs()


class _Packer:
    def __init__(self, plan: Plan, liveness: Liveness, worthwhile: int, fills: bool) -> None:
        assert plan.open
        self.fills = fills
        self.plan, self.axes, self.liveness, self.worthwhile = plan, plan.open, liveness, worthwhile
        self.b = Rewriter(plan.graph, SIMPLIFY)
        self.packed: dict[Value, tuple[Tensor, Live]] = {}  # results that now exist only in this form
        self.forms: dict[tuple[Any, ...], Tensor] = {}  # other forms of values, once they have been made
        self.sizes: dict[Conditions, Any] = {}  # how many rows meet them
        self.feeds: dict[tuple[Conditions, Conditions | None], Tensor] = {}
        self.done: set[Node] = set()
        # A product that is to be cut into pieces keeps its padded rows, as too few may be live for every piece.
        self.cut = {node for head in heads(plan.graph) for node in head.nodes} if plan.layout.pieces else set()

    def run(self) -> None:
        graph = self.plan.graph
        nodes, graph.nodes = graph.nodes, []
        for node in nodes:
            with self.b.at(node.place, node.name):
                if (packed := self.liveness.packed.get(node)) and self.gains(node):
                    self.packed[node.output] = self.emit(node, packed), packed.result
                    self.done.add(node)
                else:
                    node.inputs = tuple(x and self.padded(x).value for x in node.inputs)
                    graph.nodes.append(node)
        for name, value in graph.outputs.items():
            with self.b.at(value.producer.place if value.producer else Place(0), name):
                graph.outputs[name] = self.padded(value).value
        graph.nodes.sort(key=lambda node: node.stage)

    def gains(self, node: Node) -> bool:
        large = node.op in MATRIX_PRODUCTS and multiply_adds(node) >= self.worthwhile
        return node not in self.cut and (large or any(x in self.packed for x in node.operands))

    def emit(self, node: Node, packed: Packed) -> Tensor:
        """The same node, on packed rows."""
        live, attrs, shape = packed.result, node.attrs, node.output.shape
        if node.op == "Slice" and isinstance(wanted := packed.inputs[0], Live) and wanted.conditions != live.conditions:
            return self.sliced(node, wanted, live)
        inputs: list[Any] = []
        for position, x in enumerate(node.inputs):
            wanted = next(iter(packed.inputs[position:]), ())
            if x is None or not wanted:
                inputs.append(x and self.padded(x))
            else:
                inputs.append(self.rows_of(x, wanted) if isinstance(wanted, Live) else self.stretched(x, shape, live))
        if node.op == "Reshape":
            return inputs[0].reshape(self.shape(shape, live))
        if node.op == "Expand":
            return expand(inputs[0], self.shape(shape, live))
        if node.op == "Slice":  # its bounds may name an axis of rows, and take all of it
            ranges = slice_ranges(node.operands[0].shape, node.inputs[1:])
            chosen = [n for n, axis in enumerate(ranges) if axis not in {digit.axis for digit in live.rows}]
            bounds = [inputs[1], inputs[2], self.b.constant(list(ranges)), *inputs[4:]]
            inputs[1:] = [np.asarray(each.value.const)[chosen] for each in bounds]
            if not chosen:
                return inputs[0]
        if node.op == DROP:
            inputs.append(self.element_numbers(shape, live))
        if node.op == ATTENTION:
            return self.attention(node, packed, inputs)
        return self.b.emit(node.op, inputs, attrs, count=len(node.outputs))[0]

    def sliced(self, node: Node, before: Live, after: Live) -> Tensor:
        """A Slice that passes by dead rows only, so the packed rows stay what they are."""
        if self.sizes.setdefault(after.conditions, self.count(before)) == self.count(before):
            return self.rows_of(node.operands[0], before).reshape(self.shape(node.output.shape, after))
        whole = self.b.emit(node.op, [x and self.padded(x) for x in node.inputs], node.attrs)[0]
        return self.take(whole, after.rows, self.places(after), after)

    def attention(self, node: Node, packed: Packed, inputs: list[Any]) -> Tensor:
        assert packed.mask
        sides: Any = packed.inputs
        qkv = (x.reshape(1, -1, x.shape[2]) for x in inputs[:3])
        places = {"query_places": self.places(sides[0]), "key_places": self.places(sides[1])}
        named = AttentionInputs._make([*qkv, *AttentionInputs(*inputs)[3:]])._replace(**places)
        attrs: dict[str, Any] = node.attrs | {"padded": packed.mask.padded} | ({"filled": 1} if self.fills else {})
        y = self.b.call(ATTENTION, *named, **attrs)
        return y.reshape(self.shape(node.output.shape, packed.result))

    def element_numbers(self, shape: Shape, live: Live) -> Tensor:
        """Dropout's mask stays a function of each element's place in the padded tensor."""
        places, starts = self.places(live), self.b.constant(0, UINT32)
        for digit in live.rows:
            starts = starts[..., None] + counting(places, digit.size, UINT32) * stride_of(digit, shape)
        starts = self.b.call(TAKE, starts.reshape(1, -1, 1), places, wrap=0)
        numbers = starts + counting(places, math.prod(shape) // row_count(live.rows), UINT32)
        return numbers.reshape(self.shape(shape, live))

    def count(self, live: Live) -> Any:
        if live.conditions not in self.sizes:
            total = row_count(live.rows)
            self.sizes[live.conditions] = self.axes.open(f"live{len(self.sizes) or ''}", example(total), room(total))
        return self.sizes[live.conditions]

    def shape(self, padded: Shape, live: Live) -> Shape:
        return packed_shape(padded, live.rows, self.count(live))

    def places(self, live: Live, among: Live | None = None) -> Tensor:
        """The feed that says where the live rows are, among all or among other live ones."""
        key = live.conditions, among.conditions if among else None
        if key not in self.feeds:
            name = f"stageline/places{len(self.feeds)}"
            self.feeds[key] = self.b.declare(name, INT64, (1, self.count(live)), Role.FEED)
        return self.feeds[key]

    def rows_of(self, x: Value, live: Live) -> Tensor:
        """They are gathered where the value is made, so that only they cross a cut."""
        present, has = self.packed.get(x, (None, None))
        if present is not None and has == live:
            return present
        place = x.producer.place if x.producer else self.b.current_place
        if (key := (x, live, place)) not in self.forms:
            with self.b.at(place, x.producer.name if x.producer else x.name):
                if present is not None and has and has.rows == live.rows and has.conditions > live.conditions:
                    digit = has.rows[-1]._replace(size=self.count(has), step=_step_when_packed(has.rows))
                    self.forms[key] = self.take(present, (digit,), self.places(live, has), live)
                else:
                    self.forms[key] = self.take(self.padded(x), live.rows, self.places(live), live)
        return self.forms[key]

    def stretched(self, x: Value, shape: Shape, live: Live) -> Tensor:
        """An input that is the same for some of the rows, such as a table of positions, with a copy for each."""
        sizes = [*[1] * (len(shape) - len(x.shape)), *x.shape]
        for digit in live.rows:
            sizes[digit.axis] = shape[digit.axis]
        if (key := (x, live, tuple(sizes), self.b.current_place)) not in self.forms:
            self.forms[key] = self.take(expand(self.padded(x), sizes), live.rows, self.places(live), live)
        return self.forms[key]

    def take(self, x: Tensor, rows: Rows, places: Tensor, live: Live) -> Tensor:
        parts, order, at = _apart(x.shape, rows)
        others = [parts[axis] for axis in order[len(rows) :]]
        table = x.reshape(parts).transpose(order).reshape(1, row_count(rows), math.prod(others))
        taken = self.b.call(TAKE, table, places, wrap=0).reshape(self.count(live), *others)
        return taken.transpose(*range(1, at + 1), 0, *range(at + 1, taken.ndim)).reshape(
            packed_shape(x.shape, rows, self.count(live))
        )

    def padded(self, x: Value) -> Tensor:
        """The value in its own shape, with zeros for the rows that were not computed."""
        if x not in self.packed:
            return self.b.tensor(x)
        if (key := (x, self.b.current_place)) not in self.forms:
            present, live = self.packed[x]
            parts, order, at = _apart(x.shape, live.rows)
            others, count = [parts[axis] for axis in order[len(live.rows) :]], self.count(live)
            rows = present.reshape(*others[:at], count, *others[at:])
            rows = rows.transpose(at, *range(at), *range(at + 1, rows.ndim)).reshape(1, count, math.prod(others))
            rows = without_filling(rows, self.places(live)) if self.fills else rows
            table = self.b.call(PUT, rows, self.places(live), size=row_count(live.rows))
            whole = table.reshape([parts[axis] for axis in order]).transpose(np.argsort(order).tolist())
            self.forms[key] = whole.reshape(x.shape)
        return self.forms[key]


def _step_when_packed(rows: Rows) -> Any:
    """The last digit's step, less the other digits that lay below it in its axis."""
    last = rows[-1]
    below = (x.size for x in rows[:-1] if x.axis == last.axis and last.step % (x.step * x.size) == 0)
    return last.step // math.prod(below)


def _apart(shape: Shape, rows: Rows) -> tuple[list[Any], list[int], int]:
    """A shape in which each digit is an axis, and an order of those that has the digits first.

    The third result is how many of the other axes come before the last digit.
    """
    parts: list[Any] = []
    axes = {}
    for axis, size in enumerate(shape):
        for digit in sorted((x for x in rows if x.axis == axis), key=lambda x: -capacity(x.step)):
            parts += [size // (digit.step * digit.size), digit.size]
            axes[digit], size = len(parts) - 1, digit.step
        parts.append(size)
    first = [axes[digit] for digit in rows]
    others = [axis for axis in range(len(parts)) if axis not in first]
    return parts, first + others, sum(axis < first[-1] for axis in others)


class _Prelude:
    """Gives the prelude an output for each set of conditions, with a truth value for each row."""

    def __init__(self, plan: Plan, packer: _Packer) -> None:
        main = plan.graph
        plan.prelude = plan.prelude or Plan(Graph(main.opset, inputs=dict(main.inputs), devices=[0]))
        self.plan, self.packer, self.graph = plan, packer, plan.prelude.graph
        self.graph.names |= {name: 0 for name in main.names if name not in self.graph.names}
        self.b = Rewriter(self.graph, SIMPLIFY)
        self.clones: dict[Value, Value] = {}
        self.of = functools.cache(self.evaluate)

    def evaluate(self, item: Any) -> Tensor:
        if isinstance(item, Condition):
            return item.function(self.of, *item.arguments)
        if not isinstance(item, Value):
            return self.b.constant(item)
        needed = {x.producer for x in ancestors([item], stop=self.clones.__contains__) if x not in self.clones}
        for node in (node for node in self.plan.graph.nodes if node in needed):
            self.graph.nodes.append(clone(self.graph, node, self.clones, place=Place(0)))
        return self.b.tensor(self.clones.get(item, item))

    def add_outputs(self) -> None:
        packer = self.packer
        attention: Any = (packer.liveness.packed[node] for node in packer.done if node.op == ATTENTION)
        checks = {Condition(strays, (x.result.conditions, x.inputs[1].conditions, x.mask)) for x in attention}
        names = {each: f"stageline/live{number}" for number, each in enumerate(packer.sizes)}
        with self.b.at(Place(0), "live rows"):
            for conditions, name in names.items():
                # If any query attends to a key that was taken for dead, no key is skipped in the micro-batch.
                for_keys = any(condition.is_for_keys for condition in conditions)
                self.graph.outputs[name] = any_of(self.of, conditions | checks if for_keys else conditions).value
        for (conditions, among), feed in packer.feeds.items():
            axis = packer.sizes[conditions].axis
            others = (among and names[among]) or None
            self.plan.packings.append(Packing(feed.name, axis, names[conditions], others, packer.fills))
        merge_equal_nodes(self.graph)
        drop_dead_nodes(self.graph)
        drop_dead_nodes(self.plan.graph)
