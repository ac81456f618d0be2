"""The first pass: the source's nodes as a graph with static shapes."""

import copy
import functools
import itertools
import zlib
from collections import ChainMap, Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from stageline.builder.custom import with_gradient
from stageline.compiler.graph.rewriting import Rewriter, close_sizes_behind, drop_dead_nodes
from stageline.compiler.importing.bodies import BodyWriter, with_standard_bodies
from stageline.compiler.importing.branching import both_branches
from stageline.compiler.importing.functions import BY_FUNCTION, function_body
from stageline.compiler.importing.half_floats import widen
from stageline.compiler.importing.randomness import DRAWN, draw, dropout
from stageline.compiler.importing.selections import Selections
from stageline.compiler.importing.sequences import SEQUENCES, as_list, as_tensor
from stageline.compiler.importing.unrolling import Unroller
from stageline.compiler.plan import KEY, Plan, Request, Statistic, grad
from stageline.frontend import modes
from stageline.frontend.dialects.context import Context
from stageline.frontend.dialects.old_forms import OLD_FORMS, OLD_SCAN
from stageline.frontend.dialects.table import EXPANSIONS, IN_CONTEXT, RUNTIME_DOMAINS
from stageline.frontend.dialects.usual_forms import USUAL_FORMS
from stageline.ir import limits, protos
from stageline.ir.dtypes import FLOAT64, OBJECT, UINT32, widened
from stageline.ir.errors import MISFITS, Error, listed, misfit
from stageline.ir.graph import Graph, Place, Role, Value, ancestors, describe
from stageline.ir.operators import ATTENTION, CHECKPOINT, DETACH, TAP, WRITTEN
from stageline.ops.attention import AttentionInputs, within_window
from stageline.ops.normalization import batch_moments
from stageline.ops.tables import CUSTOM_GRADIENTS, CUSTOM_OPERATORS
from stageline.ops.tensor import Tensor

LOSS = "stageline/loss"
KEPT = "stageline/checkpoint"  # labels a tap that marks a tensor as a checkpoint, which recomputation keeps
_FEW = 16  # inference compiles for the values of so many fed numbers at most


class _Restart(Error):
    """The feeds that it lists decide a shape. The import starts again, with their values as constants."""


def import_model(plan: Plan, request: Request) -> None:
    """Shapes are static or else opaque, shape arithmetic is folded, half floats are float32, and every node is needed.

    An If whose condition is known and a Loop or Scan whose trips are known, are replaced by their bodies.
    """
    while True:
        try:
            return _import(plan, request)
        except _Restart as restart:
            request.values.look_up(restart.args[0])


def _import(plan: Plan, request: Request) -> None:
    source, plan.statistics = request.source, []
    # Until a gradient is there to be fetched, its tensor stands in for it.
    origins = {grad(name): _origin(source.nodes, name) for name in request.gradients}
    wanted = {name: name for name in request.outputs} | origins
    wanted |= {LOSS: request.loss} if request.loss else {}
    needed = protos.nodes_needed(source.nodes, wanted.values())
    nodes = [protos.copied(node) for _, node in needed]
    _check_operators(nodes, source.opset)
    widen(nodes)
    if not request.in_training_mode:
        modes.use_running_statistics(nodes, source.statistics, wanted.values())

    plan.graph = Graph(source.opset, domains=source.domains, held_here=request.held_here)
    importer, names = (
        _Importer(plan, replace(request, gradients=[*origins.values()])),
        Counter(node.name for node in source.nodes),
    )
    for node, (number, _) in zip(nodes, needed, strict=True):
        first = next(name for name in node.output if name)
        name = node.name if node.name and names[node.name] == 1 else first
        with importer.b.at(place := source.places.get(first, Place()), name):
            try:
                importer.add(node, number)
            except MISFITS as error:
                raise misfit(describe(name, protos.full_name(node), place), error) from error
    for output, name in wanted.items():
        with importer.b.at(Place(), name):
            plan.graph.outputs[output] = as_tensor(importer.b, importer.find(name)).value
    importer.settle_selections()


def _origin(nodes: Sequence[onnx.NodeProto], name: str) -> str:
    """An Identity that nothing reads only gives an output its name. The loss depends on the tensor before it."""
    naming = next((node for node in nodes if node.op_type == "Identity" and name in node.output), None)
    return name if not naming or any(name in node.input for node in protos.all_nodes(nodes)) else naming.input[0]


def _check_operators(nodes: Sequence[onnx.NodeProto], opset: int) -> None:
    ours = {*WRITTEN, *EXPANSIONS, *CUSTOM_OPERATORS, *IN_CONTEXT, OLD_SCAN}
    ops = [op for op in dict.fromkeys(map(protos.full_name, protos.all_nodes(nodes))) if op not in ours]
    if lacking := [op for op in ops if not (op.startswith(RUNTIME_DOMAINS) if "." in op else onnx.defs.has(op, opset))]:
        advice = " To define your own, call sl.register_operator." if any("." in op for op in lacking) else ""
        raise Error(f"The model uses operators that its ONNX opset does not have: {listed(lacking, most=50)}.{advice}")


class _Importer:
    def __init__(self, plan: Plan, request: Request) -> None:
        self.plan, self.b, self.request, self.source = plan, Rewriter(plan.graph), request, request.source
        self.outer: dict[str, Any] = {}  # a tensor, or for a sequence of known length a list of them
        self.tensors = ChainMap(self.outer)
        for name, shape in request.shapes.items():
            limits.check_shape(f"the input {name!r}", shape, request.held_here)
            feed = self.source.feeds[name]
            self.outer[name] = self.b.declare(name, widened(feed.dtype), shape, Role.FEED)
            self.outer[name].value.opaque = feed.opaque if feed.dtype == OBJECT else None
        self.outer.update({name: self.constant(array) for name, array in request.values.known.items()})
        for name, weight in self.source.weights.items():
            self.outer[name] = self.b.declare(name, widened(weight.dtype), weight.shape, Role.WEIGHT)
        self.key = self.b.declare(KEY, UINT32, (2,), Role.FEED)
        self.unroller, self.selections = Unroller(self.b), Selections()
        self.postponed: dict[Value, list[Value]] = {}  # opaque values that have stand-ins, and what they are made from
        self.added = itertools.count(1)

    def find(self, name: str) -> Any:
        if name not in self.tensors:
            self.outer[name] = self.tapped(name, self.constant(self.source.constants[name]))
        return self.tensors[name]

    def constant(self, array: np.ndarray) -> Tensor:
        return self.b.constant(array, widened(array.dtype))

    def tapped(self, name: str, tensor: Tensor) -> Tensor:
        tensor = self.kept(tensor) if name in self.request.checkpoints else tensor
        wanted = name in self.request.gradients or name in self.request.constraints.tensors
        return self.b.call(TAP, tensor, of=name) if wanted and not tensor.value.opaque else tensor

    def kept(self, x: Tensor) -> Tensor:
        return self.b.call(TAP, x, of=KEPT) if self.request.optimizer and _is_static(x) and x.value.producer else x

    def add(self, node: onnx.NodeProto, stream: int) -> None:
        """`stream` tells this node's random numbers from every other's, on any layout."""
        if next(self.added) > limits.MOST_NODES:
            raise limits.too_many_nodes()
        op, outputs = protos.full_name(node), list(node.output)
        while outputs and not outputs[-1]:
            outputs.pop()
        inputs: list[Any] = [self.find(name) if name else None for name in node.input]
        inputs = given = self.source.dialect.conformed(op, inputs, self.source.opset)
        attrs = {x.name: protos.attribute_value(x) for x in protos.real_attributes(node)}
        captured = {name: self.find(name) for body in protos.subgraphs(node) for name in protos.free_names(body)}
        if op == ATTENTION and (len(inputs) > 5 or attrs.keys() - {"heads", "causal", "window", "ratio", "scale"}):
            raise TypeError("in a file it takes five inputs at most, and heads, causal, window, ratio and scale.")
        if op == ATTENTION and attrs.get("window") and not self.request.lowering.takes_windows:
            q, k, v, bias, segments = AttentionInputs(*inputs)[:5]
            inputs = [q, k, v, within_window(bias, q, k, attrs.pop("window")), segments]
        if op == ATTENTION and attrs.get("ratio") and self.request.in_training_mode:
            inputs, attrs["stream"] = list(AttentionInputs(*inputs)._replace(key=self.key)), stream
        if self.request.optimizer and modes.keeps_statistics(node, self.source.statistics):
            self.track(node.input[3:], inputs[0], attrs.get("momentum", 0.9))
        if op in CUSTOM_GRADIENTS:
            inputs = [self.b.call(DETACH, x) if _is_static(x) and x.value.const is None else x for x in inputs]

        results = self.control_flow(op, inputs, attrs, captured, stream) or self.expand(node, inputs, attrs, stream)
        results = results or self.standardised(node, inputs, attrs, captured, stream)
        if results is None or any(name and result is None for name, result in itertools.zip_longest(outputs, results)):
            results = self.emit(node, inputs, attrs, captured, outputs, stream)
        if self.request.optimizer and outputs[0] in self.source.padding and _is_static(rows := results[0]):
            padded = (inputs[1] == self.source.padding[outputs[0]])[..., None]
            results = [self.b.op.Where(padded, self.b.call(DETACH, rows), rows)]
        if op in CUSTOM_GRADIENTS:
            results = with_gradient(op, results, given, attrs)
        for name, result in zip(outputs, results, strict=False):
            if name:
                is_tensor = isinstance(result, Tensor)
                self.tensors[name] = self.tapped(name, result.astype(widened(result.dtype))) if is_tensor else result

    def emit(
        self,
        node: onnx.NodeProto,
        inputs: list[Any],
        attrs: dict[str, Any],
        captured: dict[str, Any],
        outputs: list[str],
        stream: int,
    ) -> Sequence[Tensor]:
        """The node as it is. To train or evaluate, also on the stand-ins for what a mask selects."""
        op = protos.full_name(node)
        values = {name: as_tensor(self.b, x).value for name, x in captured.items()}
        for body in (body for body in attrs.values() if isinstance(body, onnx.GraphProto)):
            if not self.request.in_training_mode:
                modes.switch_off_dropout(body, {name for name, value in values.items() if value.const is None})
        inputs = [None if x is None else as_tensor(self.b, x) for x in inputs]
        name = next(filter(None, outputs))
        results: Sequence[Tensor] = self.b.emit(op, inputs, attrs, count=len(outputs), name=name, captured=values)

        def apply(others: list[Any]) -> Sequence[Tensor]:
            return self.expand(node, others, attrs, stream) or self.b.emit(op, others, attrs, count=len(outputs))

        if self.request.optimizer or self.request.totals:
            results = self.selections.follow(op, inputs, attrs, results, apply)
        operands = [x.value for x in inputs if x is not None]
        for opaque in (result.value for result in results if result.value.opaque):
            if opaque in self.selections.padded:
                self.postponed[opaque] = operands
            else:
                self.specialise(operands)
        return results

    def standardised(
        self, node: onnx.NodeProto, inputs: list[Any], attrs: dict[str, Any], captured: dict[str, Any], stream: int
    ) -> list[Tensor] | None:
        """The outputs of an If or a Loop that stays, if its bodies are not fit for ONNX Runtime as they are."""
        if (op := protos.full_name(node)) not in ("If", "Loop"):
            return None
        old = any(protos.full_name(each) in OLD_FORMS for each in protos.all_nodes([node]))
        static = all(x is None or _is_static(x) for x in (*inputs, *captured.values()))
        if not (static and (old or not self.source.dialect.strictly_typed or isinstance(self.b, BodyWriter))):
            return None

        def read(b: BodyWriter, body: onnx.GraphProto, arguments: Sequence[Tensor], seen: Mapping[str, Any]) -> Any:
            inner = copy.copy(self)
            inner.plan, inner.b, inner.key, inner.tensors = Plan(b.graph), b, seen[KEY], ChainMap()
            inner.unroller, inner.selections, inner.postponed = Unroller(b, self.unroller.spent), Selections(), {}
            return inner.inline(stream, body, arguments, 0, seen)

        return with_standard_bodies(self.b, read, op, inputs, attrs, captured | {KEY: self.key})

    def settle_selections(self) -> None:
        """A selection that is still read as an opaque value is treated as any other."""
        if self.selections.padded:
            drop_dead_nodes(self.plan.graph)
            for node in self.plan.graph.nodes:
                for value in node.outputs:
                    if value in self.postponed:
                        self.specialise(self.postponed[value])

    def control_flow(
        self, op: str, inputs: list[Any], attrs: dict[str, Any], captured: dict[str, Any], stream: int
    ) -> Sequence[Any] | None:
        """The outputs of a node that its bodies replace."""
        inline = functools.partial(self.inline, stream)
        if op == "If" and len(inputs) == 1 and _is_static(inputs[0]):
            branches = attrs["then_branch"], attrs["else_branch"]
            if (condition := inputs[0].value.number) is not None:
                return inline(branches[not condition], [], 0)
            if self.trains(captured):
                both = both_branches(lambda body, n, names: inline(body, [], n, names), inputs[0], branches, captured)
                if both is None:
                    self.specialise([inputs[0].value])
                return both
        if op == "Loop" and len(inputs) >= 2:
            close_sizes_behind([x.value for x in inputs[:2] if isinstance(x, Tensor)])
            unrolled = self.unroller.loop(inline, attrs["body"], *inputs)
            if unrolled is None and self.trains({**captured, **dict(enumerate(inputs))}):
                self.specialise([x.value for x in inputs[:2] if x is not None])
            return unrolled
        if op in ("Scan", OLD_SCAN) and all(x is None or _is_static(x) for x in inputs):
            return (self.unroller.scan if op == "Scan" else self.unroller.batch_scan)(inline, *inputs, **attrs)
        if op == "SequenceMap" and isinstance(inputs[0], list) and all(map(_is_known, inputs)):
            return self.unroller.map(inline, attrs["body"], *inputs)
        return None

    def expand(self, node: onnx.NodeProto, inputs: list[Any], attrs: dict[str, Any], stream: int) -> Any:
        """The outputs of a node that other nodes replace."""
        op = protos.full_name(node)
        if op == "Identity" and len(inputs) == 1 and not _is_static(inputs[0]):
            return inputs
        if op == CHECKPOINT and len(inputs) == 1:
            return [self.kept(inputs[0])]
        if op == "Dropout" and 1 <= len(inputs) <= 3:
            return dropout(self.key, stream, self.request.in_training_mode, *inputs)
        if op in IN_CONTEXT:
            dropped = functools.partial(self.dropped, stream)
            context = Context(self.b, self.request.target.replicas, dropped, len(node.output), self.follow)
            made = IN_CONTEXT[op](context, *inputs, **attrs)
            return [made] if isinstance(made, Tensor) else made
        inputs = [as_list(x) for x in inputs] if op in SEQUENCES else inputs
        if op in CUSTOM_OPERATORS:
            result = CUSTOM_OPERATORS[op](*inputs, **attrs)
        elif op not in OLD_FORMS and op not in USUAL_FORMS and not all(map(_is_known, inputs)):
            return None
        elif op in DRAWN and "seed" not in attrs and (inputs or "shape" in attrs):
            result = draw(self.key, stream, op, *inputs, **attrs)
        elif op in BY_FUNCTION:
            body = function_body(node, inputs, self.source.opset)
            result = self.inline(stream, body, [x for x in inputs if x is not None], 0)
        elif op in SEQUENCES:
            result = SEQUENCES[op](self.content, *inputs, **attrs)
            return None if result is None else [self.b.constant(result) if isinstance(result, int) else result]
        else:
            result = EXPANSIONS[op](*inputs, **attrs) if op in EXPANSIONS else None
        return [result] if isinstance(result, Tensor) else result

    def dropped(self, stream: int, x: Tensor, ratio: float) -> Tensor:
        rate, on = self.b.constant(ratio), self.b.constant(True)
        return (dropout(self.key, stream, self.request.in_training_mode, x, rate, on) or [x])[0]

    def trains(self, tensors: Mapping[Any, Any]) -> bool:
        """Whether a gradient may have to pass through any of these."""
        values = [x.value for x in tensors.values() if isinstance(x, Tensor)] if self.request.optimizer else []
        wanted = {*self.request.trainable, *self.request.gradients}
        return any(value.name in wanted or (value.producer and value.producer.op == TAP) for value in ancestors(values))

    def content(self, x: Tensor) -> np.ndarray | None:
        if x.value.const is None:
            self.specialise([x.value])
        return x.value.const

    def specialise(self, operands: Sequence[Value]) -> None:
        """Asks for the feeds whose values would settle a shape: those behind small later inputs, or else behind any.

        Each value is a compile, which pays where the alternative has no gradient, or where few values are likely.
        """
        if any(value.opaque for value in operands):
            return
        for chosen in ([value for value in operands[1:] if len(value.shape) <= 1], operands):
            roots = [value for value in ancestors(chosen) if value.role not in (Role.RESULT, Role.CONSTANT)]
            steady = all(
                value.name in self.request.shapes and value.name not in self.request.values.varying for value in roots
            )
            few = sum(value.size for value in roots) <= _FEW and all(value.dtype != OBJECT for value in roots)
            if roots and steady and (few or self.request.optimizer):
                raise _Restart(sorted(value.name for value in roots))

    def inline(
        self,
        stream: int,
        body: onnx.GraphProto,
        arguments: Sequence[Any],
        trip: int,
        stand_ins: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        if len(arguments) != len(body.input):
            raise Error(f"The subgraph {body.name!r} takes {len(body.input)} inputs, and is given {len(arguments)}.")
        local = {x.name: self.constant(onnx.numpy_helper.to_array(x)) for x in body.initializer}
        local |= {formal.name: tensor for formal, tensor in zip(body.input, arguments, strict=True)}
        nodes = protos.in_running_order(body.node, {*local, *protos.free_names(body)})
        self.tensors = self.tensors.new_child({**(stand_ins or {}), **local})
        try:
            for number, node in enumerate(nodes):
                self.add(node, zlib.crc32(f"{stream}/{trip}/{number}".encode()))
            return [self.find(output.name) for output in body.output]
        finally:
            self.tensors = self.tensors.parents

    def track(self, names: Sequence[str], x: Tensor, momentum: float) -> None:
        """A batch norm's moments become outputs, until the pass that folds them into the running statistics."""
        mean, variance = batch_moments(x)
        count = x.value.size // x.shape[1]
        if self.source.dialect.unbiased_variance and count > 1:
            variance = variance * (self.b.constant(count, FLOAT64) / (count - 1)).astype(variance.dtype)
        for name, moment in zip(names, (mean, variance), strict=True):
            self.add_statistic(name, moment.reshape(-1), momentum)

    def follow(self, running: Tensor, moment: Tensor, momentum: float) -> None:
        """The same for a dialect's operator, if `running` is a weight, be it behind a Detach."""
        value = running.value
        while value.producer and value.producer.op in (DETACH, TAP, "Identity"):
            value = value.producer.operands[0]
        if self.request.optimizer and value.role is Role.WEIGHT:
            self.add_statistic(value.name, moment, momentum)

    def add_statistic(self, name: str, moment: Tensor, momentum: float) -> None:
        statistic = Statistic(name, f"stageline/moment{len(self.plan.statistics)}", momentum)
        self.plan.statistics.append(statistic)
        self.plan.graph.outputs[statistic.moment] = moment.value


def _is_static(x: Any) -> bool:
    return isinstance(x, Tensor) and not x.value.opaque


def _is_known(x: Any) -> bool:
    """Whether the input is absent, or its shape or length is known."""
    return not isinstance(x, Tensor) or not x.value.opaque
