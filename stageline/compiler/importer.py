"""The first pass: the source's nodes as a graph with static shapes."""

import functools
import itertools
import zlib
from collections import ChainMap, Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx

from stageline.builder.definitions import kept
from stageline.builder.tensor import Tensor
from stageline.compiler.microsoft import FUSED
from stageline.compiler.old_forms import OLD_FORMS
from stageline.compiler.plan import KEY, Plan, Request, grad
from stageline.compiler.rewriting import Rewriter, UnknownShape
from stageline.compiler.sequences import SEQUENCES
from stageline.compiler.unrolling import Unroller
from stageline.ir import protos
from stageline.ir.dtypes import HALVES, INT64, UINT32, onnx_type, widened
from stageline.ir.errors import Error, listed
from stageline.ir.graph import Graph, Place, Role, Value, ancestors
from stageline.ir.operators import ATTENTION, DROP, MICROSOFT, RANDOM_BITS, TAP, WRITTEN

LOSS = "stageline/loss"
_EXPANSIONS = FUSED | OLD_FORMS
_HALF_TYPES = [onnx_type(dtype) for dtype in HALVES]


class NeedsValues(Error):
    """Some feeds decide a shape, so the model can be compiled only for their values."""

    def __init__(self, feeds: list[str]) -> None:
        super().__init__(f"The content of {listed(feeds)} decides a shape, so the model compiles when it is run.")
        self.feeds = feeds


def import_model(plan: Plan, request: Request) -> None:
    """Every shape is static, shape arithmetic is folded, half floats are float32, and only needed nodes are left.

    An If whose condition is known and a Loop or Scan whose trips are known, are replaced by their bodies.
    """
    source = request.source
    # Until a gradient is there to be fetched, its tensor stands in for it.
    wanted = {name: name for name in request.outputs} | {grad(name): name for name in request.gradients}
    wanted |= {LOSS: request.loss} if request.loss else {}
    nodes = protos.nodes_needed(source.nodes, wanted.values())
    _check_operators([node for _, node in nodes], source.opset)

    plan.graph = Graph(source.opset)
    importer, names = _Importer(plan.graph, request), Counter(node.name for node in source.nodes)
    for number, node in nodes:
        first = next(name for name in node.output if name)
        with importer.b.at(
            source.places.get(first, Place()), node.name if node.name and names[node.name] == 1 else first
        ):
            importer.add(node, number)
    for output, name in wanted.items():
        if not isinstance(found := importer.find(name), Tensor):
            raise Error(f"{name!r} is a sequence, and only tensors can be fetched.")
        plan.graph.outputs[output] = found.value


def _check_operators(nodes: Sequence[onnx.NodeProto], opset: int) -> None:
    ops = dict.fromkeys(protos.full_name(node) for node in protos.all_nodes(nodes))
    others = [op for op in ops if op not in WRITTEN and op not in _EXPANSIONS and not op.startswith(f"{MICROSOFT}.")]
    if unsupported := [op for op in others if "." in op or not onnx.defs.has(op, opset)]:
        raise Error(f"The model uses operators that its ONNX opset does not have: {listed(unsupported, most=50)}.")


class _Importer:
    def __init__(self, graph: Graph, request: Request) -> None:
        self.b, self.request, self.source = Rewriter(graph), request, request.source
        self.outer: dict[str, Any] = {}  # a tensor, or for a sequence a list of them
        self.tensors = ChainMap(self.outer)
        for name, shape in request.shapes.items():
            self.outer[name] = self.b.declare(name, widened(self.source.feeds[name].dtype), shape, Role.FEED)
        self.outer.update({name: self.constant(array) for name, array in request.values.items()})
        for name, weight in self.source.weights.items():
            self.outer[name] = self.b.declare(name, widened(weight.dtype), weight.shape, Role.WEIGHT)
        self.key = self.b.declare(KEY, UINT32, (2,), Role.FEED)
        self.unroller = Unroller(self.b)

    def find(self, name: str) -> Any:
        if name not in self.tensors:
            self.outer[name] = self.tapped(name, self.constant(self.source.constants[name]))
        return self.tensors[name]

    def constant(self, array: np.ndarray) -> Tensor:
        return self.b.constant(array, widened(array.dtype))

    def tapped(self, name: str, tensor: Tensor) -> Tensor:
        return self.b.call(TAP, tensor, of=name) if name in self.request.gradients else tensor

    def add(self, node: onnx.NodeProto, stream: int) -> None:
        """`stream` tells this node's random numbers from every other's, on any layout."""
        op, outputs = protos.full_name(node), list(node.output)
        while outputs and not outputs[-1]:
            outputs.pop()
        inputs = [self.find(name) if name else None for name in node.input]
        attrs = {x.name: _widened(x.name, protos.attribute_value(x)) for x in protos.real_attributes(node)}
        if op == ATTENTION and attrs.get("ratio") and self.request.optimizer:
            inputs, attrs["stream"] = [*[*inputs, None, None][:5], self.key], stream

        results = self.expand(op, inputs, attrs, stream)
        if results is None or any(name and result is None for name, result in itertools.zip_longest(outputs, results)):
            free = {name: self.find(name) for body in protos.subgraphs(node) for name in protos.free_names(body)}
            if not all(isinstance(item, Tensor | None) for item in (*inputs, *free.values())):
                raise Error(f"{node.name or outputs[0]} ({op}) reads a sequence in a way that depends on the data.")
            captured = {name: tensor.value for name, tensor in free.items()}
            for body in (body for body in attrs.values() if isinstance(body, onnx.GraphProto)):
                if not self.request.optimizer:
                    protos.switch_off_dropout(body, {name for name, value in captured.items() if value.const is None})
            try:
                results = self.b.emit(
                    op, inputs, attrs, count=len(outputs), name=next(filter(None, outputs)), captured=captured
                )
            except UnknownShape as error:
                raise self.deciding(error.node.operands) or error from None
        for name, result in zip(outputs, results, strict=False):
            if name:
                is_tensor = isinstance(result, Tensor)
                self.tensors[name] = self.tapped(name, result.astype(widened(result.dtype))) if is_tensor else result

    def expand(self, op: str, inputs: list[Any], attrs: dict[str, Any], stream: int) -> Sequence[Any] | None:
        """The outputs of a node that does not stay a node."""
        inline = functools.partial(self.inline, stream)
        if op == "Dropout" and 1 <= len(inputs) <= 3:
            return self.dropout(stream, *inputs)
        if op == "If" and len(inputs) == 1 and (condition := _known(inputs[0])) is not None:
            return inline(attrs["then_branch" if condition else "else_branch"], [], 0)
        if op == "Loop" and len(inputs) >= 2:
            return self.unroller.loop(inline, attrs["body"], *inputs)
        if op == "Scan":
            return self.unroller.scan(inline, *inputs, **attrs)
        if op == "Range" and any(x.ndim for x in inputs):  # ONNX Runtime takes what ONNX's inference refuses
            return [self.b.op.Range(*(x.reshape([]) for x in inputs))]
        if op == "Pad" and len(inputs) == 4 and inputs[3].dtype != INT64:
            return [self.b.op.Pad(*inputs[:3], inputs[3].astype(INT64), **attrs)]
        if op == "Identity" and isinstance(inputs[0], list):
            return inputs
        if op in SEQUENCES:
            result = SEQUENCES[op](self.content, *inputs, **attrs)
            return [self.b.constant(result) if isinstance(result, int) else result]
        result = _EXPANSIONS[op](*inputs, **attrs) if op in _EXPANSIONS else None
        return [result] if isinstance(result, Tensor) else result

    def content(self, x: Tensor) -> np.ndarray:
        if x.value.const is None:
            raise self.deciding([x.value]) or Error(f"{x.name} shapes a sequence, and does not follow from the feeds.")
        return x.value.const

    def deciding(self, operands: Sequence[Value]) -> NeedsValues | None:
        """The feeds whose values would settle a shape: those behind a node's small later inputs, or else behind any."""
        for chosen in ([value for value in operands[1:] if len(value.shape) <= 1], operands):
            roots = [value for value in ancestors(chosen) if value.role not in (Role.RESULT, Role.CONSTANT)]
            if roots and all(value.name in self.request.shapes for value in roots):
                return NeedsValues(sorted(value.name for value in roots))
        return None

    @contextmanager
    def scope(self) -> Iterator[None]:
        self.tensors = self.tensors.new_child()
        try:
            yield
        finally:
            self.tensors = self.tensors.parents

    def inline(self, stream: int, body: onnx.GraphProto, arguments: Sequence[Tensor], trip: int) -> list[Tensor]:
        if len(arguments) != len(body.input):
            raise Error(f"The subgraph {body.name!r} takes {len(body.input)} inputs, and is given {len(arguments)}.")
        with self.scope():
            self.tensors.update({x.name: self.constant(onnx.numpy_helper.to_array(x)) for x in body.initializer})
            self.tensors.update({formal.name: tensor for formal, tensor in zip(body.input, arguments, strict=True)})
            for number, node in enumerate(protos.in_running_order(body.node, {*self.tensors, *self.source.constants})):
                self.add(node, zlib.crc32(f"{stream}/{trip}/{number}".encode()))
            return [self.find(output.name) for output in body.output]

    def dropout(self, stream: int, x: Any, ratio: Any = None, training: Any = None) -> tuple[Tensor, ...]:
        """The result and the mask. A mode that is fed is obeyed; one fixed at true counts only in training."""
        b = self.b
        ratio = b.constant(0.5) if ratio is None else ratio.reshape([])
        mode = False if training is None else _known(training)
        if mode is not None and not (mode and self.request.optimizer):
            ratio = b.constant(0.0)
        share = _known(ratio)
        if mode is None or share is None:
            ratio = b.op.Where(training.reshape([]), ratio, 0).astype(x.dtype)
            mask = b.call(RANDOM_BITS, self.key, shape=x.shape, stream=stream).astype(x.dtype) * 2.0**-32 >= ratio
            return b.op.Where(mask, x / (1 - ratio), 0), mask
        if not 0 <= share < 1:
            raise Error(f"The dropout ratio of {x.name} must be at least 0 and below 1, not {share}.")
        if share == 0:
            return x, b.op.Expand(True, np.array(x.shape, np.int64))
        return b.call(DROP, x, self.key, ratio=share, stream=stream), kept(self.key, x.shape, share, stream)


def _known(x: Tensor | None) -> Any:
    return None if x is None else x.value.number


def _widened(name: str, attribute: Any) -> Any:
    if isinstance(attribute, np.ndarray):
        return attribute.astype(widened(attribute.dtype), copy=False)
    return onnx.TensorProto.FLOAT if name in ("to", "dtype") and attribute in _HALF_TYPES else attribute
