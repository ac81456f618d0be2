"""Following the examples from the feeds through a graph, to the nodes that sum over them or mix them.

A graph for one batch size has lost some of that. Its constants do not say which of them count examples, and an axis
of one example looks like any other. So where it can be, the model is traced as read for a multiple of the batch,
and each node is compared with its twin in the graph for the batch itself.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from stageline.compiler.batching.axes import Fate, Outcome, follow
from stageline.compiler.graph.following import Digit
from stageline.ir.dtypes import is_float
from stageline.ir.graph import Graph, Node, Role, Value, ancestors, descendants, viewed_through
from stageline.ir.operators import DETACH, TAP, VIEWS

ADDITIVE = (*VIEWS, "Add", "Sub", "Neg", "Concat", "ReduceSum", "Cast", TAP, DETACH)  # of sums, they make sums

Key = tuple[str, str, int, int]  # the user's node, the operator, which of those it is, and of how many


def keyed(graph: Graph) -> dict[Key, Node]:
    """The nodes that read an input, by what they have in common with their twins at other sizes."""
    varying, groups = descendants(graph.nodes, graph.inputs.values()), defaultdict(list)
    for node in (node for node in graph.nodes if not varying.isdisjoint(node.outputs)):
        groups[node.name, "Mul" if node.op == "Div" else node.op].append(node)  # the one may be spelt as the other
    return {(*kind, n, len(nodes)): node for kind, nodes in groups.items() for n, node in enumerate(nodes)}


def constant_operands(node: Node, varying: Collection[Value]) -> list[tuple[int, Value]]:
    """Those of one element that read no input, with their positions."""
    return [(n, x) for n, x in enumerate(node.inputs) if x and x not in varying and x.size == 1 and not x.opaque]


def exponent(node: Node, position: int) -> int:
    return -1 if node.op == "Div" and position == 1 else 1


@dataclass
class Trace:
    feeds: list[str]  # those that have examples
    sums: set[Key] = field(default_factory=set)
    # For each constant operand: 1 if the node multiplies by a count of examples, -1 if it divides by one, or else 0.
    counts: dict[Key, list[int]] = field(default_factory=dict)
    mixers: set[str] = field(default_factory=set)  # the user's nodes that let one example affect another
    obscure: set[str] = field(default_factory=set)  # those that depend on the batch in a way that we cannot follow
    pairs: bool = False  # whether some value has an element for each pair of examples
    lost: bool = False  # whether some value has the examples along an axis that is unknown
    guessed: bool = False  # whether some sum was taken to be over the examples, with their axis unknown
    refuted: bool = False  # whether a weight has the axis, which then is not the batch's


@dataclass
class Tracer:
    graph: Graph  # for `times` as many examples as `plain`
    plain: Graph
    times: int
    literal: bool  # whether the file may spell a count of examples as a plain number
    norms: Collection[str]  # batch norms, whose statistics are each micro-batch's own by definition
    selections: Collection[str]  # nodes that reorder the rows, and keep each apart

    def run(self, feeds: Mapping[str, Outcome]) -> Trace:
        self.trace, self.rows = Trace(list(feeds)), {self.graph.inputs[name]: x for name, x in feeds.items()}
        self.totals: dict[Value, set[int]] = {}  # with the numbers that, as a divisor, would make it a mean
        self.varying = descendants(self.graph.nodes, self.graph.inputs.values())
        self.inner = ancestors(x for node in self.graph.nodes if _is_inner(node) for x in node.operands)
        twins = keyed(self.plain) if self.times > 1 else {}
        keys = {node: key for key, node in keyed(self.graph).items()}
        for node in (node for node in self.graph.nodes if node in keys):
            twin = twins.get(keys[node])
            self.visit(node, keys[node], twin if twin and _is_alike(node, twin) else None)
        self.trace.lost = Fate.UNKNOWN in self.rows.values()
        return self.trace

    def visit(self, node: Node, key: Key, twin: Node | None) -> None:
        has_rows, has_totals = (any(x in known for x in node.operands) for known in (self.rows, self.totals))
        powers = self.powers(node, twin, has_totals and not has_rows)
        if has_rows:
            outcome = self.outcome(node, twin)
            placed = any(isinstance(self.rows.get(x), Digit) for x in node.operands)
            if (has_totals or any(x != 0 for x in powers)) and (placed or node.output.size > 1):
                self.trace.mixers.add(node.name)
            self.record(node, key, outcome)
        elif twin and self.sums_by_shape(node, twin):  # of weights or noise that were spread over the batch
            self.record(node, key, Fate.SUMMED)
        elif has_totals or any(x != 0 for x in powers):
            if None in powers or (twin and twin.output.shape != node.output.shape):
                self.trace.obscure.add(node.name)
                self.record(node, key, Fate.UNKNOWN)
                return
            if any(powers):
                self.trace.counts[key] = [power or 0 for power in powers]
            self.totals.update(dict.fromkeys(node.outputs, set() if any(powers) else self.passed_on(node)))

    def passed_on(self, node: Node) -> set[int]:
        """The divisors of the node's operands, if its result is still a sum."""
        totals = [self.totals[x] for x in node.operands if x in self.totals]
        scales = node.op in ("Mul", "Div") and len(totals) == 1 and (node.op == "Mul" or node.inputs[0] in self.totals)
        return set().union(*totals) if scales or node.op in ADDITIVE else set()

    def record(self, node: Node, key: Key, outcome: Outcome) -> None:
        if outcome is Fate.SUMMED:
            if node.name not in self.norms:
                self.trace.sums.add(key)
                self.totals[node.output] = self.divisors(node.operands[0]) if self.literal else set()
            return
        if outcome is Fate.MIXED:
            self.trace.mixers.add(node.name)
        self.rows[node.output] = outcome if isinstance(outcome, Digit) else Fate.UNKNOWN
        for y in node.outputs[1:]:
            self.rows[y] = _in_further_output(node, y, outcome) if isinstance(outcome, Digit) else Fate.UNKNOWN

    def outcome(self, node: Node, twin: Node | None) -> Outcome:
        if node.name in self.selections:
            return Fate.UNKNOWN
        if twin and twin.output.size and node.output.size >= self.times**2 * twin.output.size:
            self.trace.pairs = True
            return Fate.MIXED
        digits = {n: digit for n, x in enumerate(node.inputs) if x and isinstance(digit := self.rows.get(x), Digit)}
        if not digits:
            if twin:
                return Fate.SUMMED if self.sums_by_shape(node, twin) else Fate.UNKNOWN
            last = node.op == "ReduceSum" and not node.is_dynamic and node.output.size == 1
            self.trace.guessed |= (last := last and node.output not in self.inner)
            return Fate.SUMMED if last else Fate.UNKNOWN
        outcome = follow(node, digits) or self.undescribed(node, twin, digits)
        self.trace.refuted |= _meets_weight(node, outcome)
        return outcome

    def sums_by_shape(self, node: Node, twin: Node) -> bool:
        grows = node.op == "ReduceSum" and node.operands[0].size > twin.operands[0].size
        return grows and node.output.shape == twin.output.shape

    def undescribed(self, node: Node, twin: Node | None, digits: Mapping[int, Digit]) -> Outcome:
        """Such an operator is taken to treat each example alone, if its result has a row for each."""
        shape = node.output.shape
        if twin and shape == twin.output.shape:
            return Fate.MIXED
        for position, digit in digits.items():
            x = node.inputs[position]
            assert x
            if twin:
                axes = [axis for axis, size in enumerate(shape) if size != twin.output.shape[axis]]
            else:
                axes = [digit.axis] if len(shape) == len(x.shape) and not node.bodies else []
            if len(axes) == 1 and shape[axes[0]] == x.shape[digit.axis]:
                return digit._replace(axis=axes[0])
        return Fate.UNKNOWN

    def powers(self, node: Node, twin: Node | None, on_totals: bool) -> list[int | None]:
        """How the node's constants grow with the batch, as in `Trace.counts`. None is for any other way."""
        found: list[int | None] = []
        for position, x in constant_operands(node, self.varying):
            before = twin.inputs[position] if twin else None
            if node.name in self.norms or node.name in self.selections or not (on_totals or is_float(x.dtype)):
                found.append(0)
            elif before and before.number is not None and x.number != before.number and before.number == before.number:
                ratio = x.number / before.number if x.number and before.number else 0
                matching = (power for power in (1, -1) if math.isclose(ratio, self.times**power, rel_tol=1e-5))
                found.append(next((power * exponent(node, position) for power in matching), None))
            else:
                found.append(-1 if self.is_literal_count(node, position, x) else 0)
        return found

    def is_literal_count(self, node: Node, position: int, x: Value) -> bool:
        """Whether the node divides a sum by the number of its examples, rows or elements."""
        if node.op not in ("Mul", "Div") or not x.number or (node.op, position) == ("Div", 0):
            return False
        term = node.operands[1 - position]
        maker = viewed_through(term, ["Reshape"]).producer
        if maker and maker.name == node.name and maker.op == "ReduceSum" and maker.operands[0] in self.totals:
            return False  # the user's node is a mean over other axes
        divisor, counts = abs(x.number) ** -exponent(node, position), self.totals.get(term, ())
        return any(math.isclose(divisor, count, rel_tol=1e-6) for count in counts)

    def divisors(self, summand: Value) -> set[int]:
        """The numbers of a summand's examples, rows and elements."""
        sizes = list(summand.shape)
        if not isinstance(digit := self.rows.get(summand), Digit):
            return {count // self.times for count in _products(sizes) if count % self.times == 0} - {0}
        rows = sizes.pop(digit.axis) // self.times
        return {digit.size // self.times, *(rows * count for count in _products(sizes))}


def _products(sizes: Iterable[int]) -> set[int]:
    """Of every subset."""
    found = {1}
    for size in sizes:
        found |= {size * each for each in found}
    return found


def _is_alike(node: Node, twin: Node) -> bool:
    """Reshapes come and go with the sizes, so two with one key may have nothing in common."""
    static = not node.is_dynamic and not twin.is_dynamic and node.op == twin.op != "Reshape"
    return static and len(node.inputs) == len(twin.inputs) and len(node.output.shape) == len(twin.output.shape)


def _is_inner(node: Node) -> bool:
    """Whether what it reads cannot be a sum over the whole batch yet."""
    return node.op == "ReduceSum" or any(y.size > 1 or y.opaque for y in node.outputs)


def _in_further_output(node: Node, y: Value, digit: Digit) -> Outcome:
    if node.op in ("LSTM", "GRU", "RNN"):  # a last state has no axis of time
        return digit._replace(axis=max(digit.axis - 1, 0))
    first = node.output.shape
    return digit if len(y.shape) == len(first) and y.shape[digit.axis] == first[digit.axis] else Fate.UNKNOWN


def _meets_weight(node: Node, outcome: Outcome) -> bool:
    weights = [x for x in node.operands if viewed_through(x, ("Reshape", "Transpose")).role is Role.WEIGHT]
    if node.op == "MatMul" or not isinstance(outcome, Digit):
        return bool(weights) and outcome is Fate.SUMMED
    axis = outcome.axis - len(node.output.shape)
    spanning = (-axis <= len(x.shape) and x.shape[axis] != 1 for x in weights)
    return node.op in ("Add", "Sub", "Mul", "Div") and any(spanning)
