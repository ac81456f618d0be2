"""The first pass: the source's nodes as a graph with static shapes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from stageline.builder.definitions import kept
from stageline.builder.tensor import Tensor
from stageline.compiler.plan import GRADIENT, KEY, Plan, Request
from stageline.compiler.rewriting import Rewriter
from stageline.ir import protos
from stageline.ir.dtypes import HALVES, UINT32, onnx_type, widened
from stageline.ir.errors import Error, listed
from stageline.ir.graph import Graph, Place, Role
from stageline.ir.operators import ATTENTION, DROP, RANDOM_BITS, TAP, WRITTEN

LOSS = "stageline/loss"
_HALF_TYPES = [onnx_type(dtype) for dtype in HALVES]


def import_model(plan: Plan, request: Request) -> None:
    """Every shape is static, shape arithmetic is folded, half floats are float32, and only needed nodes are left."""
    source = request.source
    plan.graph = Graph(source.opset)
    importer = _Importer(plan.graph, request)
    wanted = {name.removeprefix(GRADIENT) if name not in source.names else name for name in request.outputs}
    nodes = protos.nodes_needed(source.nodes, wanted | ({request.loss} if request.loss else set()))
    _check_operators([node for _, node in nodes])
    for number, node in nodes:
        importer.add(node, number)
    for name in wanted:
        importer.find(name)
    plan.graph.outputs = {name: importer.find(name).value for name in request.outputs if name in source.names}
    if request.loss:
        plan.graph.outputs[LOSS] = importer.find(request.loss).value
    # Until the gradient is there to be fetched, its tensor stands in for it.
    plan.graph.outputs.update({GRADIENT + name: importer.find(name).value for name in importer.tapped})


def _check_operators(nodes: Sequence[onnx.NodeProto]) -> None:
    ops = dict.fromkeys(protos.full_name(node) for node in nodes)
    if unsupported := [op for op in ops if op not in WRITTEN and ("." in op or not onnx.defs.has(op))]:
        raise Error(f"The model uses operators that are not standard ONNX: {listed(unsupported, most=50)}.")


class _Importer:
    def __init__(self, graph: Graph, request: Request) -> None:
        self.b, self.request, self.source = Rewriter(graph), request, request.source
        self.tapped = [name.removeprefix(GRADIENT) for name in request.outputs if name not in self.source.names]
        self.tensors: dict[str, Tensor] = {}
        for name, shape in request.shapes.items():
            self.tensors[name] = self.b.declare(name, widened(self.source.feeds[name].dtype), shape, Role.FEED)
        for name, weight in self.source.weights.items():
            self.tensors[name] = self.b.declare(name, widened(weight.dtype), weight.shape, Role.WEIGHT)
        self.key = self.b.declare(KEY, UINT32, (2,), Role.FEED)

    def find(self, name: str) -> Tensor:
        if name not in self.tensors:
            array = self.source.constants[name]
            self.bind(name, self.b.constant(array, widened(array.dtype)))
        return self.tensors[name]

    def bind(self, name: str, tensor: Tensor) -> None:
        self.tensors[name] = self.b.call(TAP, tensor, of=name) if name in self.tapped else tensor

    def add(self, node: onnx.NodeProto, number: int) -> None:
        op, outputs = protos.full_name(node), list(node.output)
        while not outputs[-1]:
            outputs.pop()
        inputs = [self.find(name) if name else None for name in node.input]
        attrs = {x.name: _widened(x.name, protos.attribute_value(x)) for x in protos.real_attributes(node)}
        captured = {name: self.find(name).value for body in protos.subgraphs(node) for name in protos.free_names(body)}
        first = next(name for name in outputs if name)
        with self.b.at(self.source.places.get(first, Place()), node.name or first):
            if op == "Dropout":
                results = self.dropout(number, *inputs)
            else:
                if op == ATTENTION and attrs.get("ratio") and self.request.optimizer:
                    inputs, attrs["stream"] = [*[*inputs, None, None][:5], self.key], number
                results = self.b.emit(op, inputs, attrs, count=len(outputs), name=first, captured=captured)
            for name, tensor in zip(outputs, results, strict=False):
                if name:
                    self.bind(name, tensor.astype(widened(tensor.dtype)))

    def dropout(self, stream: int, x: Any, ratio: Any = None, training: Any = None) -> tuple[Tensor, ...]:
        """The result and the mask. A mode that is fed is obeyed; one fixed at true counts only in training."""
        b = self.b
        ratio = b.constant(0.5) if ratio is None else ratio.reshape([])
        fixed = training is None or training.value.const is not None
        if fixed and not (training is not None and training.value.const.any() and self.request.optimizer):
            ratio = b.constant(0.0)
        if not fixed or ratio.value.const is None:
            ratio = b.op.Where(training.reshape([]), ratio, 0).astype(x.dtype)
            bits = b.call(RANDOM_BITS, self.key, shape=x.shape, stream=stream)
            mask = bits.astype(x.dtype) * 2.0**-32 >= ratio
            return b.op.Where(mask, x / (1 - ratio), 0), mask
        share = float(ratio.value.const)
        if not 0 <= share < 1:
            raise Error(f"The dropout ratio of {x.name} must be at least 0 and below 1, not {share}.")
        if share == 0:
            return x, b.op.Expand(True, np.array(x.shape, np.int64))
        return b.call(DROP, x, self.key, ratio=share, stream=stream), kept(self.key, x.shape, share, stream)


def _widened(name: str, attribute: Any) -> Any:
    if isinstance(attribute, np.ndarray):
        return attribute.astype(widened(attribute.dtype), copy=False)
    return onnx.TensorProto.FLOAT if name in ("to", "dtype") and attribute in _HALF_TYPES else attribute
