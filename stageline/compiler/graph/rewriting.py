"""What graph passes are made of: rewriting by rules, folding constants, merging equal nodes, dropping dead ones."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import helper
from onnx.reference import ReferenceEvaluator

from stageline.builder.emitter import Emitter
from stageline.builder.inference import frozen
from stageline.compiler.graph.shape_arithmetic import folded_sizes
from stageline.ir import protos
from stageline.ir.dtypes import OBJECT
from stageline.ir.errors import MISFITS, misfit
from stageline.ir.graph import Graph, Node, Role, Value, ancestors
from stageline.ir.limits import MOST_FOLDED, check_shape
from stageline.ir.operators import EFFECTS, RANDOM
from stageline.ir.sizes import fix, is_known, is_open
from stageline.ops.rules import Rules
from stageline.ops.tables import DEFINITIONS
from stageline.ops.tensor import Tensor, as_shape

_SMALL = 4096  # a fold may make this many elements out of fewer
_BOUNDLESS = ("Einsum", "StringConcat")  # as with a loop, the numbers of elements do not bound what they take

_COMPARED = 16  # elements


class Rewriter(Emitter):
    """An emitter that folds each new node if it can, and otherwise offers it to the rules.

    A rule takes the node's first output (for its type), its inputs and its attributes. It returns what replaces
    the outputs, or None to decline. The nodes that it makes are offered to the rules in turn. A result whose shape
    is not known is opaque.
    """

    def __init__(self, graph: Graph, *tables: Rules) -> None:
        super().__init__(graph)
        self._tables = tables

    def _append(self, node: Node) -> Sequence[Value]:
        if arrays := _fold(node, self.graph):
            pairs = zip(node.outputs, arrays, strict=True)
            return [_constant(value, array) for value, array in pairs]
        for value in node.outputs:
            if value.opaque or not is_known(value.shape):
                close_sizes_behind(node.operands)
                value.opaque = protos.type_proto(value).SerializeToString()
                value.dtype, value.shape = OBJECT, ()
        for value in node.outputs:
            check_shape(node, value.shape, self.graph.held_here)
        rules = [table[node.op] for table in self._tables if node.op in table and not node.is_dynamic]
        for rule in rules:
            arguments = [value and self.tensor(value) for value in (*(node.outputs[:1] or [None]), *node.inputs)]
            first_new = len(self.graph.nodes)
            try:
                with self.at(node.place, node.name):
                    results = rule(*arguments, **node.attrs)
                if results is not None:
                    return self._adopt(node, [results] if isinstance(results, Tensor) else results, first_new)
            except MISFITS as error:
                raise misfit(node, error) from error
        return super()._append(node)

    def _adopt(self, node: Node, results: Sequence[Tensor], first_new: int) -> list[Value]:
        """Checks a rule's results, and hands the old names on to those that it made."""
        new = self.graph.nodes[first_new:]
        values = [result.value for result in results[: len(node.outputs)]]
        for old, value in zip(node.outputs, values, strict=True):
            assert (old.dtype, old.shape) == (value.dtype, value.shape), f"{node} gave {old}, and its rewrite {value}"
            if value.producer in new:
                value.name = old.name
        return values


def _constant(like: Value, array: np.ndarray) -> Value:
    if array.dtype.hasobject and not like.dtype.hasobject and not is_open(array.flat):
        array = array.astype(like.dtype)
    return Value(like.name, like.dtype, array.shape, Role.CONSTANT, const=array)


def close_sizes_behind(values: Sequence[Value]) -> None:
    """For numbers that decide a shape or a loop's trips. If they follow from open sizes alone, those must be fixed."""
    for value in (x for x in values if len(x.shape) <= 1 and not x.opaque):
        roots = [x for x in ancestors([value]) if not x.producer]
        if all(x.const is not None for x in roots) and (sizes := [x.const for x in roots if x.holds_sizes]):
            fix(size for each in sizes for size in np.asarray(each).flat)


def defined(*ops: str) -> Rules:
    """Rules that replace these operators by their definitions."""
    return Rules({op: lambda _, *inputs, op=op, **attrs: DEFINITIONS[op](*inputs, **attrs) for op in ops})


def rewrite(graph: Graph, *tables: Rules, merge: bool = True) -> None:
    """No rule applies to any node, and every node is needed. With `merge`, no two nodes of one place are equal."""
    rewriter, replaced = Rewriter(graph, *tables), dict[Value, Value]()
    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        node.redirect(replaced)
        replaced.update(zip(node.outputs, rewriter._append(node), strict=True))
    graph.outputs = {name: replaced.get(value, value) for name, value in graph.outputs.items()}
    if merge:
        merge_equal_nodes(graph)
    drop_dead_nodes(graph)


def merge_equal_nodes(graph: Graph) -> None:
    """No two nodes of one stage and phase compute the same thing."""
    seen: dict[Hashable, Node] = {}
    replaced: dict[Value, Value] = {}
    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        node.redirect(replaced)
        inputs = tuple(map(_identity, node.inputs))
        key = (node.op, node.place, inputs, len(node.outputs), frozen(sorted(node.attrs.items())))
        twin = seen.setdefault(key, node) if is_pure(node) else node
        if twin is node:
            graph.nodes.append(node)
        replaced.update(zip(node.outputs, twin.outputs, strict=True))
    graph.outputs = {name: replaced.get(value, value) for name, value in graph.outputs.items()}


def _identity(x: Value | None) -> Hashable:
    """Small constants are equal by their content, and large ones if they are views of the same memory."""
    if x is None or x.const is None:
        return x
    if x.size <= _COMPARED:
        return frozen(x.const)
    return x.const.ctypes.data, x.const.dtype, x.const.shape, x.const.strides


def drop_dead_nodes(graph: Graph) -> None:
    """Every remaining node contributes to an output or an effect."""
    needed, kept = set(graph.outputs.values()), []
    for node in reversed(graph.nodes):
        if node.op in EFFECTS or not needed.isdisjoint(node.outputs):
            needed.update(node.operands)
            kept.append(node)
    graph.nodes = kept[::-1]


def is_pure(node: Node) -> bool:
    """Whether running the node twice is the same as running it once."""
    return node.op not in EFFECTS and not draws(node)


def draws(node: Node) -> list[tuple[str, bool]]:
    """The operators that take numbers from ONNX Runtime, in the node or its bodies, and whether each has a seed."""
    found = [(node.op, "seed" in node.attrs)] if _may_draw(node.op, node.inputs) else []
    for body in node.bodies:
        drawing = (x for x in protos.all_nodes(body.node) if _may_draw(x.op_type, x.input))
        found += [(x.op_type, any(each.name == "seed" for each in x.attribute)) for x in drawing]
    return found


def _may_draw(op: str, inputs: Sequence[Any]) -> bool:
    return op in RANDOM or (op == "Dropout" and any(inputs[2:]))


def clone(graph: Graph, node: Node, clones: dict[Value, Value], **changes: Any) -> Node:
    """A copy of `node` that reads the clones made so far. Its outputs join them."""
    copy = replace(node, **changes)
    copy.redirect(clones)
    copy.outputs = tuple(replace(value, name=graph.fresh_name(value.name), producer=copy) for value in node.outputs)
    clones.update(zip(node.outputs, copy.outputs, strict=True))
    return copy


def copied(graph: Graph) -> Graph:
    """A graph whose nodes and results are its own, under the same names."""
    twins: dict[Value, Value] = {}
    nodes = []
    for node in graph.nodes:
        nodes.append(twin := replace(node, attrs=dict(node.attrs)))
        twin.redirect(twins)
        twin.outputs = tuple(replace(value, producer=twin) for value in node.outputs)
        twins.update(zip(node.outputs, twin.outputs, strict=True))
    outputs = {name: twins.get(value, value) for name, value in graph.outputs.items()}
    return replace(graph, nodes=nodes, inputs=dict(graph.inputs), outputs=outputs, names=dict(graph.names))


def _fold(node: Node, graph: Graph) -> list[np.ndarray] | None:
    """The node's results, if they are known already and cheaper to keep than to compute."""
    operands = node.operands
    if node.op not in ("Shape", "Size") and any(value.const is None for value in operands):
        return None
    if any(value.opaque for value in operands) or any(value.opaque and value.dtype == OBJECT for value in node.outputs):
        return None
    if node.op == "Shape":
        return [as_shape(operands[0].shape[node.attrs.get("start") : node.attrs.get("end")])]
    if node.op == "Size":
        return [as_shape([operands[0].size]).reshape(())]
    if node.op == "Constant" and "value" in node.attrs:
        return [node.attrs["value"]]
    if node.bodies or node.op in _BOUNDLESS or "." in node.op or not is_pure(node):
        return None
    if node.op == "DequantizeLinear" and len(operands[0].shape) == 2 and operands[0].size > _SMALL:
        return None  # a product may take the matrix as it is
    static = [x for x in node.outputs if not x.opaque and all(isinstance(size, int) for size in x.shape)]
    if any(value.holds_sizes for value in operands):
        small = static == list(node.outputs[:1]) and len(node.outputs) == 1 and node.output.size <= _SMALL
        return None if not small or (array := folded_sizes(node)) is None else [array]
    most = max(_SMALL, sum(value.size for value in operands))
    if any(value.size > most for value in static):
        return None
    size = sum(value.nbytes if value in static else most * value.dtype.itemsize for value in node.outputs)
    if most > _SMALL and graph.folded + size > MOST_FOLDED:
        return None
    arrays = _evaluated(node, graph.opset, static)
    graph.folded += sum(array.nbytes for array in arrays or ())
    return arrays


def _evaluated(node: Node, opset: int, static: Sequence[Value]) -> list[np.ndarray] | None:
    operands = node.operands
    names = {value: str(number) for number, value in enumerate([*operands, *node.outputs])}
    inputs, outputs = ([protos.value_info(names[x], x) for x in side] for side in (set(operands), node.outputs))
    graph = helper.make_graph([protos.node_proto(node, opset, names.__getitem__)], "fold", inputs, outputs)
    try:
        with np.errstate(all="ignore"):
            results = ReferenceEvaluator(graph, opsets={"": opset}).run(None, {names[x]: x.const for x in operands})
        pairs = zip(results, node.outputs, strict=True)
        return [
            np.asarray(a, value.dtype).reshape(value.shape if value in static else np.shape(a)) for a, value in pairs
        ]
    except Exception:  # the reference lacks some cases; the backend will run the node, or say what is wrong with it
        return None
