"""Which of a graph's values are sums over the examples, and which are arithmetic on such sums."""

import functools
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

from stageline.compiler.batching.axes import Fate, Outcome
from stageline.compiler.batching.tracing import Trace, Tracer, constant_operands, exponent, keyed
from stageline.compiler.graph.following import Digit
from stageline.compiler.graph.simplify import simplify
from stageline.compiler.importing.importer import import_model
from stageline.compiler.plan import Plan, Request
from stageline.frontend.source import Source
from stageline.ir import protos
from stageline.ir.errors import Error
from stageline.ir.graph import Graph, Node, Role, Shape, Value, descendants
from stageline.ir.sizes import example

_TIMES = 13  # how much larger the second reading's batch is. Few other sizes have this factor.
_SELECTIONS = ("NonZero", "Compress", "ScatterND", "ScatterElements")
_TRACES: WeakKeyDictionary[Source, dict[Hashable, Trace | None]] = WeakKeyDictionary()


@dataclass
class Sums:
    """A value that is in none of these is the same for any batch."""

    rows: set[Value] = field(default_factory=set)  # they depend on the examples, and not through sums alone
    sums: set[Value] = field(default_factory=set)  # a big batch's is the sum of its parts'
    # The nodes that compute from sums. Each has the positions of the constants that are sums too, as they count
    # examples (1), or else are the reciprocal of such a count (-1).
    arithmetic: dict[Node, dict[int, int]] = field(default_factory=dict)
    mixed: dict[Value, str] = field(default_factory=dict)  # with the user's node where examples affect each other


def find_sums(graph: Graph, request: Request) -> Iterator[Sums]:
    """For each axis that may be the batch's, the likeliest first. There is at least one."""
    finder = _Finder(graph, request)
    position = finder.declared_position()
    trace = finder.trace(position or 0)
    yield (first := finder.applied(finder.trace_as_one() if trace.refuted else trace))
    if position is None and finder.may_be_sequence_first(first):
        trace = finder.trace(1)
        if trace.sums and not (trace.refuted or trace.guessed):
            yield finder.applied(trace)


class _Finder:
    def __init__(self, graph: Graph, request: Request) -> None:
        self.graph, self.request, self.keys = graph, request, keyed(graph)
        self.shapes = {name: tuple(map(example, shape)) for name, shape in request.shapes.items()}
        # The feeds that have axes, with the sizes that the file declares.
        self.declared = {
            name: (None,) * len(shape) if request.source.feeds[name].opaque else request.source.feeds[name].shape
            for name, shape in self.shapes.items()
            if shape and all(shape) and not graph.inputs[name].opaque
        }
        self.norms, self.selections = self.named("BatchNormalization"), self.named(*_SELECTIONS)

    def named(self, *ops: str) -> set[str]:
        """What the graph may call the user's nodes that have one of these operators."""
        nodes = (x for x in self.request.source.nodes if any(y.op_type in ops for y in protos.all_nodes([x])))
        return {name for node in nodes for name in (node.name, *node.output) if name}

    def read(self, shapes: Mapping[str, Shape]) -> Graph:
        request, plan = replace(self.request, shapes=shapes, open=None, held_here=False), Plan(self.graph)
        import_model(plan, request)
        simplify(plan, request)
        return plan.graph

    @functools.cached_property
    def plain(self) -> Graph:
        """With no size open."""
        return self.read(self.shapes) if self.request.open else self.graph

    def declared_position(self) -> int | None:
        """Of the batch's axis. `fit` and `evaluate` cut the first, and otherwise the file may name one."""
        if self.request.totals:
            return 0
        named = (n for n in (0, 1) for shape in self.declared.values() if "batch" in str(shape[n : n + 1]).lower())
        return next(named, None)

    def may_be_sequence_first(self, first: Sums) -> bool:
        """Whether the feeds' shapes suggest it, or layers with weights come after the first axis has been mixed.

        If only the loss mixes that axis, it is the batch's.
        """
        if (leader := self.leader(1)) is None:
            return False
        have_first, have_second = (
            {name for name, shape in self.declared.items() if size in shape[:2]} for size in self.declared[leader][:2]
        )
        if have_first != have_second:
            return have_first < have_second
        nodes, feeds = self.graph.nodes, self.graph.inputs_with(Role.FEED)
        weights = descendants(nodes, self.graph.inputs_with(Role.WEIGHT)) - descendants(nodes, feeds)
        mixed = descendants(nodes, [*first.mixed, *first.sums])
        return any(x in weights and x.size > 1 for node in nodes if node.output in mixed for x in node.operands)

    def leader(self, position: int) -> str | None:
        """The feed whose axis at `position` the others are matched with."""

        def may_lead(name: str) -> bool:
            shape = self.declared[name]
            if len(shape) <= position:
                return False
            features = len(shape) == 2 and isinstance(shape[1], int) and self.graph.inputs[name].dtype.kind == "f"
            return not (position and features)

        names = list(filter(may_lead, self.declared))
        return next((x for x in names if not isinstance(self.declared[x][position], int)), next(iter(names), None))

    def axes(self, position: int) -> dict[str, int]:
        """The batch's axis in each feed that has one."""
        if (leader := self.leader(position)) is None:
            return {}
        label, size, found = self.declared[leader][position], self.shapes[leader][position], {}
        for name, declared in self.declared.items():
            axis = min(position, len(declared) - 1)
            if isinstance(label, str) and label in declared:
                found[name] = axis if declared[axis] == label else declared.index(label)
            elif isinstance(label, int) or not isinstance(declared[axis], int) or self.request.totals:
                fitting = [n for n in (axis, 0) if not position or self.shapes[name][n] == size]
                found |= {name: fitting[0]} if fitting else {}
        return found

    def trace(self, position: int) -> Trace:
        axes, leader = self.axes(position), self.leader(position)
        if leader is None:
            return self.trace_as_one()
        size, fixed = self.shapes[leader][position], isinstance(self.declared[leader][position], int)
        if not fixed and (trace := self.trace_for_any_size(axes)):
            return trace
        trace = self.trace_as_one() if size == 1 else self.trace_plain(axes, size)
        # A file that fixes its batch may rely on that anywhere. It is stretched only if the axis was lost without.
        stretched = self.trace_stretched(axes, literal=True) if fixed and trace.lost and not trace.mixers else None
        return stretched if stretched and (stretched.pairs or not stretched.mixers) else trace

    def trace_for_any_size(self, axes: Mapping[str, int]) -> Trace | None:
        """A trace holds no sizes, so later plans that have the same sums and products need not read the model again."""
        outline = frozenset(key for key in self.keys if key[1] in ("ReduceSum", "MatMul"))
        traces, key = (
            _TRACES.setdefault(self.request.source, {}),
            (tuple(axes.items()), self.request.loss, tuple(self.graph.outputs), outline),
        )
        if (trace := traces.get(key)) is None or not self.fits(trace):
            trace = traces[key] = self.trace_stretched(axes, literal=False)
        return trace

    def fits(self, trace: Trace) -> bool:
        return {*trace.sums, *trace.counts} <= self.keys.keys()

    def trace_plain(self, axes: Mapping[str, int], size: int) -> Trace:
        feeds: dict[str, Outcome] = dict.fromkeys(self.declared, Fate.UNKNOWN)
        feeds |= {name: Digit(axis, size) for name, axis in axes.items() if self.shapes[name][axis] == size}
        return Tracer(self.plain, self.plain, 1, True, self.norms, self.selections).run(feeds)

    def trace_stretched(self, axes: Mapping[str, int], literal: bool) -> Trace | None:
        """None if the model does not take a larger batch, or is another graph for it."""
        if not axes.keys().isdisjoint(self.request.values.known):
            return None
        shapes = {
            name: tuple(size * _TIMES if axis == axes.get(name) else size for axis, size in enumerate(shape))
            for name, shape in self.shapes.items()
        }
        try:
            stretched = self.read(shapes)
        except Error:
            return None
        feeds = {name: Digit(axis, _TIMES, self.shapes[name][axis]) for name, axis in axes.items()}
        trace = Tracer(stretched, self.plain, _TIMES, literal, self.norms, self.selections).run(feeds)
        return trace if trace.mixers or self.fits(trace) else None

    def trace_as_one(self) -> Trace:
        """The micro-batch is one example, so there is nothing to mix."""
        trace = self.trace_plain({}, 1)
        return replace(trace, mixers=set(), obscure=trace.obscure | trace.mixers, guessed=True)

    def applied(self, trace: Trace) -> Sums:
        """What the trace says of the graph that is being compiled."""
        graph, keys = self.graph, {node: key for key, node in self.keys.items()}
        varying, totals = descendants(graph.nodes, graph.inputs.values()), set[Value]()
        obscure = trace.obscure | {key[0] for key in (*trace.sums, *trace.counts) if key not in self.keys}
        opaque = (name for name in self.shapes if graph.inputs[name].opaque)
        found = Sums(rows={graph.inputs[name] for name in (*trace.feeds, *opaque)})
        for node in (node for node in graph.nodes if node in keys):
            mixers = [found.mixed[x] for x in node.operands if x in found.mixed]
            if mixers or node.name in trace.mixers:
                found.mixed.update(dict.fromkeys(node.outputs, [*mixers, node.name][0]))
            if keys[node] in trace.sums:
                found.sums.add(node.output)
                totals.add(node.output)
            elif node.name in obscure or not found.rows.isdisjoint(node.inputs):
                found.rows.update(node.outputs)
            elif keys[node] in trace.counts or not totals.isdisjoint(node.inputs):
                pairs = zip(constant_operands(node, varying), trace.counts.get(keys[node], ()), strict=False)
                found.arithmetic[node] = {n: power * exponent(node, n) for (n, _), power in pairs if power}
                totals.update(node.outputs)
        return found
