"""Grouping a program's nodes into kernels.

A loop kernel walks one shape, its domain, as rows along the last axis. Its nodes map over the domain, map over one
value per row, or reduce: each row, each column, or everything.
"""

from __future__ import annotations

import enum
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from stageline.builder.emitter import Emitter
from stageline.compiler.plan import Kernel, Kind, Lowering, Plan, Program, Request
from stageline.compiler.views import View
from stageline.ir.graph import Graph, Node, Shape, Value, readers
from stageline.ir.operators import EFFECTS, EXCHANGE
from stageline.ir.sizes import capacity

REDUCTIONS = ("ReduceSum", "ReduceMax", "ReduceMin")
_MOST_NODES = 64  # in one loop: more only slows the C compiler and spills registers
_MOST_TERMS = 3  # results that are held for nothing but a loop that waits
_REACH = 400  # how many nodes back a merge may look, which keeps the pass linear


class Form(enum.Enum):
    MAP = "map"
    ROW = "row"
    COLUMN = "column"
    TOTAL = "total"


def reduction_form(shape: Shape, reduced: Shape) -> Form | None:
    """The loop form that reduces `shape` to `reduced`, of the same rank, if there is one."""
    if all(size == 1 for size in reduced) and (len(shape) == 1 or any(size != 1 for size in shape[:-1])):
        return Form.TOTAL
    if reduced == per_row(shape):
        return Form.ROW
    return Form.COLUMN if reduced == (1,) * (len(shape) - 1) + shape[-1:] else None


def form(node: Node) -> Form:
    found = reduction_form(node.operands[0].shape, node.output.shape) if node.op in REDUCTIONS else Form.MAP
    assert found, f"{node} has not been lowered"
    return found


def domain(node: Node) -> Shape:
    return node.operands[0].shape if node.op in REDUCTIONS or node.op in EFFECTS else node.output.shape


def widest_domain(nodes: Iterable[Node]) -> Shape:
    return max(map(domain, nodes), key=lambda shape: capacity(math.prod(shape)))


def per_row(shape: Shape) -> Shape:
    return (*shape[:-1], 1)


def fuse(plan: Plan, request: Request) -> None:
    """Each program is a list of kernels, and a table of the views through which they read."""
    for program in plan.programs:
        _resolve_views(plan.graph, program, request.lowering)
        program.kernels = _Merger(program, request.lowering).kernels()
        used = set(program.outputs)
        for kernel in reversed(program.kernels):
            made = dict.fromkeys(value for node in kernel.nodes for value in node.outputs)
            read = dict.fromkeys(value for node in kernel.nodes for value in node.operands)
            kernel.inputs = [value for value in read if value not in made]
            kernel.outputs = [value for value in made if value in used]
            if kernel.kind is Kind.TEMPLATE:  # it writes its results, wanted or not
                kernel.outputs = list(kernel.nodes[-1].outputs)
            used.update(program.base(value) for value in kernel.inputs)


def _kind(node: Node, lowering: Lowering) -> Kind:
    return Kind.EXCHANGE if node.op == EXCHANGE else lowering.kind(node)


def _resolve_views(graph: Graph, program: Program, lowering: Lowering) -> None:
    """View nodes become entries in `program.views`, with a copy wherever strides will not do."""
    graph_nodes, graph.nodes = graph.nodes, []
    b, views, leaving = Emitter(graph), program.views, set(program.outputs)
    copies: dict[Value, Value] = {}

    def dense(value: Value, node: Node) -> Value:
        if value not in copies:
            with b.at(node.place, node.name):
                copies[value] = b.op.Identity(b.tensor(value)).value
        return copies[value]

    for node in program.nodes:
        kind = _kind(node, lowering)
        if kind is Kind.VIEW:
            viewed = node.operands[0]
            view = program.view(viewed).through(node) or View.of(dense(viewed, node)).through(node)
            assert view
            if node.output not in leaving:
                views[node.output] = view
                continue
            # An output needs bytes of its own, so it is a copy of the view.
            stand_in = replace(node.output, name=graph.fresh_name(node.output.name))
            views[stand_in], node = view, replace(node, op="Identity", inputs=(stand_in,), attrs={})
        elif kind not in (Kind.LOOP, Kind.EXCHANGE):
            inputs = list(node.inputs)
            for position, value in enumerate(inputs):
                view = views.get(value) if value else None
                if value and view and not view.is_dense:
                    readable = kind is Kind.TEMPLATE and lowering.reads(node, position, view)
                    inputs[position] = value if readable else dense(value, node)
            node = replace(node, inputs=tuple(inputs))
        graph.nodes.append(node)
    program.nodes, graph.nodes = graph.nodes, graph_nodes


@dataclass(eq=False)
class _Group:
    kind: Kind
    nodes: list[Node]
    position: int
    domain: Shape = ()
    after: set[Node] = field(default_factory=set)  # the nodes that must run before it, or in it
    strictly_after: set[Node] = field(default_factory=set)  # those of them that cannot run in it


class _Merger:
    """Takes nodes in order, and merges each with the groups that it reads from or beside, where that makes no cycle."""

    def __init__(self, program: Program, lowering: Lowering) -> None:
        self.program, self.lowering = program, lowering
        self.order: list[_Group | None] = []  # always a valid running order; a merge leaves a hole
        self.group_of: dict[Node, _Group] = {}
        self.number = {node: number for number, node in enumerate(program.nodes)}
        self.maker = {value: node for node in program.nodes for value in node.outputs}
        self.reading = readers(program.nodes)
        self.shared = {view.base for view in program.views.values()} | set(program.outputs)
        self.read_so_far: dict[Value, list[tuple[Node, bool]]] = defaultdict(list)

    def kernels(self) -> list[Kernel]:
        for node in self.program.nodes:
            group = self.open(node)
            if group.kind is Kind.FOREIGN:
                previous = self.order[-2] if len(self.order) > 1 else None
                if previous and previous.kind is Kind.FOREIGN and group.strictly_after.isdisjoint(previous.nodes):
                    self.order.pop()
                    previous.nodes.append(node)
                    previous.after |= group.after
                    self.group_of[node] = previous
            elif group.kind is Kind.LOOP and not self.absorb(node):
                for other in self.neighbours(node):
                    self.merge_loops(self.group_of[other], self.group_of[node])
        return [Kernel(group.kind, group.nodes) for group in self.order if group]

    def neighbours(self, node: Node) -> list[Node]:
        """Those worth merging with, latest first: what it reads from, and what last read the same whole array."""
        group = self.group_of[node]
        arrays = [value for value in node.operands if value.shape == group.domain != ()]
        beside = {reader for value in arrays for reader, _ in self.read_so_far[value][-2:]}
        return sorted(group.after | beside, key=self.number.__getitem__, reverse=True)

    def open(self, node: Node) -> _Group:
        group = _Group(_kind(node, self.lowering), [node], len(self.order))
        if group.kind is Kind.LOOP:
            group.domain = domain(node)
        if node.op in EFFECTS:
            target = node.operands[0]
            for reader, direct in self.read_so_far[self.program.base(target)]:
                group.after.add(reader)
                if not direct or target in self.program.views:
                    group.strictly_after.add(reader)
        for value in node.operands:
            base = self.program.base(value)
            self.read_so_far[base].append((node, value is base))
            if maker := self.maker.get(base):
                group.after.add(maker)
                unfinished = self.group_of[maker].kind is Kind.LOOP and form(maker) in (Form.COLUMN, Form.TOTAL)
                if value is not base or unfinished:
                    group.strictly_after.add(maker)
        self.order.append(group)
        self.group_of[node] = group
        return group

    def absorb(self, node: Node) -> bool:
        """Hands the node to a template whose result only it reads."""
        for value in reversed(node.operands):
            maker = self.maker.get(value)
            if maker and value not in self.shared and len(self.reading[value]) == 1:
                template = self.group_of[maker]
                alone = template.kind is Kind.TEMPLATE and len(template.nodes) == 1
                absorbs = alone and self.lowering.absorbs(maker, node) and self.writable(maker, node)
                if absorbs or self.finishes(template, node):
                    return self.merge(template, self.group_of[node], template.domain)
        return False

    def finishes(self, group: _Group, node: Node) -> bool:
        dense = group.kind is Kind.TEMPLATE and all(self.program.view(x).is_dense for x in node.operands)
        return dense and self.lowering.finishes(group.nodes, node)

    def writable(self, maker: Node, node: Node) -> bool:
        """Whether the template can write where the node does: through any strides that its first input may have."""
        if node.op not in EFFECTS:
            return True
        view = self.program.view(node.operands[0])
        return view.is_dense or self.lowering.reads(maker, 0, view)

    def merge_loops(self, one: _Group, other: _Group) -> None:
        first, second = sorted((one, other), key=lambda group: group.position)
        if first is second or {first.kind, second.kind} != {Kind.LOOP} or len(one.nodes + other.nodes) > _MOST_NODES:
            return
        if not second.strictly_after.isdisjoint(first.nodes):
            return
        for wide, narrow in ((first, second), (second, first)):
            rowwise = len(wide.domain) > 1 and narrow.domain == per_row(wide.domain) and 0 not in wide.domain
            if wide.domain == narrow.domain or (rowwise and all(form(node) is Form.MAP for node in narrow.nodes)):
                self.merge(first, second, wide.domain)
                return

    def terms(self, group: _Group) -> int:
        """How many whole results of other kernels only this loop reads."""
        own, size = set(group.nodes), math.prod(group.domain)
        read = {x for node in group.nodes for x in node.operands if own.issuperset(self.reading[x])}
        arrays = {self.program.base(x) for x in read if x.size == size and size not in (0, 1)}
        return sum(x in self.maker and self.maker[x] not in own for x in arrays)

    def merge(self, first: _Group, second: _Group, shape: Shape) -> bool:
        """Groups in between move before the merged one, or after it if they depend on `first`."""
        start, end = first.position, second.position
        if end - start > _REACH:
            return False
        earlier, later, dependent = [], [], set(first.nodes)
        for group in filter(None, self.order[start + 1 : end]):
            if group.after.isdisjoint(dependent):
                earlier.append(group)
            elif not second.after.isdisjoint(group.nodes):
                return False
            else:
                later.append(group)
                dependent.update(group.nodes)
        # Hoisting a map over a product would only keep its result alive beside what that product reads.
        maps = first.kind is Kind.LOOP and all(x.op not in (*REDUCTIONS, *EFFECTS) for x in second.nodes)
        if maps and any(group.kind is Kind.TEMPLATE for group in later):
            return False
        # Nor does a long sum of products wait for the next one, or all of its terms would be held at once.
        if maps and any(group.kind is Kind.TEMPLATE for group in earlier) and self.terms(first) >= _MOST_TERMS:
            return False
        first.nodes = sorted(first.nodes + second.nodes, key=self.number.__getitem__)
        first.after |= second.after
        first.strictly_after |= second.strictly_after
        first.domain = shape
        self.group_of.update(dict.fromkeys(second.nodes, first))
        moved = [*earlier, first, *later]
        self.order[start : end + 1] = [None] * (end + 1 - start - len(moved)) + moved
        for position, group in enumerate(moved, end + 1 - len(moved)):
            group.position = position
        return True
