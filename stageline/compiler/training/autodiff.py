"""The reverse walk. It alone undoes broadcasts, sums fan-out, and places gradients in their node's stage."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from stageline.compiler.graph.quantisation import check_gradients_pass
from stageline.compiler.graph.rewriting import Rewriter, drop_dead_nodes
from stageline.compiler.importing.importer import LOSS
from stageline.compiler.plan import Plan, Request, grad
from stageline.compiler.training.means import setting
from stageline.ir import protos
from stageline.ir.dtypes import as_dtype, is_float
from stageline.ir.errors import MISFITS, Error, listed, misfit
from stageline.ir.graph import Graph, Node, Phase, Place, Role, Value
from stageline.ir.operators import ACCUMULATE, DETACH
from stageline.ops.helpers import expand, full
from stageline.ops.tables import DECOMPOSITIONS, GRADIENTS, SIMPLIFY, Unsupported
from stageline.ops.tensor import Tensor

SEED = "stageline/seed"  # the gradient that each micro-batch's loss starts with
UNSCALE = "stageline/unscale"  # undoes the loss scale


def differentiate(plan: Plan, request: Request) -> None:
    """Backward nodes add each trained weight's gradient to an accumulator on each device that uses the weight."""
    if not request.optimizer:
        return
    graph = plan.graph
    wanted = {name: graph.outputs[grad(name)] for name in request.gradients}
    for name, value in wanted.items():
        if not is_float(value.dtype):
            raise Error(f"{name!r} is {value.type}, and only floats have gradients.")
    check_gradients_pass(graph, request, graph.outputs[LOSS])
    walk = _Walk(graph, [graph.inputs[name] for name in request.trainable], list(wanted.values()))
    walk.run(graph.outputs.pop(LOSS))

    if walk.unsupported:
        lines = [
            f"  {op}: {listed(dict.fromkeys(names[::-1]), most=3)}" for op, names in sorted(walk.unsupported.items())
        ]
        advice = "Replace them, or leave the weights before them out of `trainable`."
        raise Error(
            "\n".join(["These operators lie between the weights and the loss, and have no gradient:", *lines, advice])
        )
    plan.trained = [name for name in request.trainable if graph.inputs[name] in walk.reached]
    if not plan.trained and not wanted:
        reason = "" if request.source.weights else " The model has no parameters: all that it stores are constants."
        raise Error(f"The loss {request.loss!r} does not depend on any trainable weight.{reason}")
    for name, value in wanted.items():
        graph.outputs[grad(name)] = walk.fetched(value)
    drop_dead_nodes(graph)


def pulled_back(graph: Graph, seeds: Sequence[tuple[Tensor, Tensor]], wanted: Sequence[Tensor]) -> list[Value]:
    """The gradients of the `wanted`, given pairs of a result and its gradient."""
    walk, forward = _Walk(graph, [], [x.value for x in wanted]), list(graph.nodes)
    for result, gradient in seeds:
        walk.add(result.value, walk.b.tensor(gradient.value))
    walk.reverse(forward)
    assert not walk.unsupported, walk.unsupported
    return [(walk.totals[x.value] if x.value in walk.totals else full(x, 0)).value for x in wanted]


class _Walk:
    def __init__(self, graph: Graph, trainable: Sequence[Value], wanted: Sequence[Value]) -> None:
        self.graph, self.b = graph, Rewriter(graph, SIMPLIFY)
        self.trainable, self.wanted = set(trainable), set(wanted)
        self.totals: dict[Value, Tensor] = {}
        self.reached: set[Value] = set()
        self.unsupported: dict[str, list[str]] = defaultdict(list)
        self.active = self.trainable | self.wanted
        self.activate(graph.nodes)

    def activate(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if not self.active.isdisjoint(node.inputs):
                self.active.update(value for value in node.outputs if is_float(value.dtype) or _may_hold_floats(value))

    def run(self, loss: Value) -> None:
        forward = list(self.graph.nodes)
        with self.b.at(Place(loss.producer.stage if loss.producer else 0, phase=Phase.BACKWARD), "loss"):
            self.add(loss, setting(self.b, SEED).astype(loss.dtype))
        self.reverse(forward)

    def reverse(self, nodes: Sequence[Node]) -> None:
        for node in reversed(nodes):
            if not self.totals.keys().isdisjoint(node.outputs) and not self.active.isdisjoint(node.inputs):
                with self.b.at(replace(node.place, phase=Phase.BACKWARD), node.name):
                    for value, gradient in zip(node.inputs, self.apply_rule(node), strict=False):
                        if value is not None and gradient is not None:
                            self.add(value, gradient)

    def fetched(self, value: Value) -> Value:
        """The value's whole gradient, without the loss scale."""
        total = self.totals.get(value)
        maker = None if total is None else total.value.producer
        with self.b.at(maker.place if maker else Place(0, phase=Phase.BACKWARD), "gradient"):
            if total is None:
                return full(self.b.tensor(value), 0).value
            return (total * setting(self.b, UNSCALE).astype(value.dtype)).value

    def apply_rule(self, node: Node) -> Sequence[Tensor | None]:
        inputs = [value and self.b.tensor(value) for value in node.inputs]
        dys, ys = [self.totals.get(value) for value in node.outputs], list(map(self.b.tensor, node.outputs))
        try:
            if node.is_dynamic:
                raise Unsupported("the data decides the shape of its result")
            if node.op in DECOMPOSITIONS:
                return self.through_decomposition(node)
            if node.op not in GRADIENTS:
                raise Unsupported
            arguments = (dys, ys) if len(ys) > 1 else (dys[0], ys[0])
            result = call_rule(GRADIENTS[node.op], *arguments, *inputs, **node.attrs)
        except Unsupported as reason:  # walk on, to list every such operator at once
            cause = self.cause(node)
            self.unsupported[f"{cause.op}, where {reason}" if reason.args else cause.op].append(cause.name)
            self.totals.update({x: self.b.tensor(x) for x in node.operands if x.opaque and x in self.active})
            return [full(self.b.tensor(x), 0) if x and x in self.active and not x.opaque else None for x in node.inputs]
        except MISFITS as error:
            raise misfit(node, error) from error
        return [result] if result is None or isinstance(result, Tensor) else result

    def cause(self, node: Node) -> Node:
        """The node itself, or if it reads an opaque value, the node where those began."""
        while makers := [value.producer for value in node.operands if value.opaque and value.producer]:
            node = makers[0]
        return node

    def through_decomposition(self, node: Node) -> Sequence[Tensor | None]:
        """Builds the node again from simpler ones, and walks those. What no gradient reads of them is dropped later."""
        # Stand-ins collect the gradients, and keep rewrites from reaching past the node's inputs.
        stand_ins = {x: self.b.call(DETACH, self.b.tensor(x)).value for x in node.operands if x in self.active}
        inputs = [value and self.b.tensor(stand_ins.get(value, value)) for value in node.inputs]
        first = len(self.graph.nodes)
        results = call_rule(DECOMPOSITIONS[node.op], self.b.tensor(node.output), *inputs, **node.attrs)
        results, nodes = [results] if isinstance(results, Tensor) else results, self.graph.nodes[first:]
        if not self.totals.keys().isdisjoint(node.outputs[len(results) :]):
            raise Unsupported(f"the loss depends on more than its first {len(results)} outputs")
        self.active.update(stand_ins.values())
        self.activate(nodes)
        for output, result in zip(node.outputs, results, strict=False):
            assert output.shape == result.shape, f"{node} gave {output}, and its decomposition {result}"
            if output in self.totals:
                self.add(result.value, self.totals[output])
        self.reverse(nodes)
        # Popped, so that a value which is several of the inputs gets its total once.
        return [self.totals.pop(stand_ins[x], None) if x in stand_ins else None for x in node.inputs]

    def add(self, value: Value, gradient: Tensor) -> None:
        if value not in self.active:
            return
        gradient = _fit(gradient, value)
        if value in self.trainable:
            self.reached.add(value)
            device = self.graph.devices[self.b.current_place.stage or 0]
            name = f"stageline/gradient{device}/{value.name}"
            if name not in self.graph.inputs:
                accumulator = self.b.declare(name, value.dtype, value.shape, Role.STATE).value
                accumulator.owner, accumulator.accumulates_on = value.name, device
            self.b.emit(ACCUMULATE, [self.b.tensor(self.graph.inputs[name]), gradient], {})
        if value not in self.trainable or value in self.wanted:
            self.totals[value] = self.totals[value] + gradient if value in self.totals else gradient


def _may_hold_floats(value: Value) -> bool:
    if not value.opaque:
        return False
    element = protos.type_proto(value).tensor_type.elem_type
    return not element or is_float(as_dtype(element))


def call_rule(rule: Callable[..., Any], /, *arguments: Any, **attrs: Any) -> Any:
    """Newer opsets add inputs and attributes, and a rule that has not heard of one cannot be trusted with it."""
    try:
        inspect.signature(rule).bind(*arguments, **attrs)
    except TypeError as error:
        raise Unsupported(f"its rule does not cover every input and attribute ({error})") from None
    return rule(*arguments, **attrs)


def _fit(gradient: Tensor, value: Value) -> Tensor:
    """Sums the gradient over the axes along which `value` was broadcast, and spreads it along those it lacks."""
    if gradient.shape == value.shape:
        return gradient
    extra = gradient.ndim - len(value.shape)
    padded = (1,) * extra + value.shape
    if extra >= 0:
        axes = [axis for axis, size in enumerate(padded) if size == 1 and gradient.shape[axis] != 1]
        gradient = gradient.sum(axes, keepdims=True)
        gradient = gradient.reshape(gradient.shape[extra:])
    return expand(gradient, value.shape)
