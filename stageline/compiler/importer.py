"""The first pass: the source's nodes as a graph with static shapes."""

import zlib
from collections import ChainMap, Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx

from stageline.builder.definitions import kept
from stageline.builder.tensor import Tensor
from stageline.compiler.plan import KEY, Plan, Request, grad
from stageline.compiler.rewriting import Rewriter
from stageline.ir import protos
from stageline.ir.dtypes import HALVES, UINT32, onnx_type, widened
from stageline.ir.errors import Error, listed
from stageline.ir.graph import Graph, Place, Role
from stageline.ir.operators import ATTENTION, DROP, RANDOM_BITS, TAP, WRITTEN

LOSS = "stageline/loss"
_HALF_TYPES = [onnx_type(dtype) for dtype in HALVES]
_MOST_TRIPS = 4096  # in all the loops of a model that are unrolled


def import_model(plan: Plan, request: Request) -> None:
    """Every shape is static, shape arithmetic is folded, half floats are float32, and only needed nodes are left.

    An If whose condition is known and a Loop whose trips are known are replaced by their bodies.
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
    plan.graph.outputs = {output: importer.find(name).value for output, name in wanted.items()}


def _check_operators(nodes: Sequence[onnx.NodeProto], opset: int) -> None:
    ops = dict.fromkeys(protos.full_name(node) for node in protos.all_nodes(nodes))
    if unsupported := [op for op in ops if op not in WRITTEN and ("." in op or not onnx.defs.has(op, opset))]:
        raise Error(f"The model uses operators that its ONNX opset does not have: {listed(unsupported, most=50)}.")


class _Importer:
    def __init__(self, graph: Graph, request: Request) -> None:
        self.b, self.request, self.source = Rewriter(graph), request, request.source
        self.outer: dict[str, Tensor] = {}
        self.tensors = ChainMap(self.outer)
        for name, shape in request.shapes.items():
            self.outer[name] = self.b.declare(name, widened(self.source.feeds[name].dtype), shape, Role.FEED)
        for name, weight in self.source.weights.items():
            self.outer[name] = self.b.declare(name, widened(weight.dtype), weight.shape, Role.WEIGHT)
        self.key = self.b.declare(KEY, UINT32, (2,), Role.FEED)
        self.trips = 0

    def find(self, name: str) -> Tensor:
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

        results: Sequence[Tensor] | None = None
        if op == "Dropout" and 1 <= len(inputs) <= 3:
            results = self.dropout(stream, *inputs)
        elif op == "If" and len(inputs) == 1 and (condition := _known(inputs[0])) is not None:
            results = self.inline(attrs["then_branch" if condition else "else_branch"], [], stream)
        elif op == "Loop" and len(inputs) >= 2:
            results = self.unroll(attrs["body"], stream, *inputs)
        if results is None:
            free = {name: self.find(name).value for body in protos.subgraphs(node) for name in protos.free_names(body)}
            for body in (body for body in attrs.values() if isinstance(body, onnx.GraphProto)):
                if not self.request.optimizer:
                    protos.switch_off_dropout(body, {name for name, value in free.items() if value.const is None})
            name = next(filter(None, outputs), None)
            results = self.b.emit(op, inputs, attrs, count=len(outputs), name=name, captured=free)
        for name, tensor in zip(outputs, results, strict=False):
            if name:
                self.tensors[name] = self.tapped(name, tensor.astype(widened(tensor.dtype)))

    @contextmanager
    def scope(self) -> Iterator[None]:
        self.tensors = self.tensors.new_child()
        try:
            yield
        finally:
            self.tensors = self.tensors.parents

    def inline(self, body: onnx.GraphProto, arguments: Sequence[Tensor], stream: int) -> list[Tensor]:
        if len(arguments) != len(body.input):
            raise Error(f"The subgraph {body.name!r} takes {len(body.input)} inputs, and is given {len(arguments)}.")
        with self.scope():
            self.tensors.update({x.name: self.constant(onnx.numpy_helper.to_array(x)) for x in body.initializer})
            self.tensors.update({formal.name: tensor for formal, tensor in zip(body.input, arguments, strict=True)})
            for number, node in enumerate(protos.in_running_order(body.node, {*self.tensors, *self.source.constants})):
                self.add(node, _substream(stream, number))
            return [self.find(output.name) for output in body.output]

    def unroll(self, body: onnx.GraphProto, stream: int, limit: Any, going: Any, *carried: Any) -> list[Tensor] | None:
        """The loop's results, or None if its trips depend on the data."""
        most = _MOST_TRIPS + 1 if limit is None else _known(limit)
        heeded, going = going is not None, self.b.constant(True) if going is None else going
        scanned: list[list[Tensor]] = []
        while most is not None and len(scanned) < most and _known(going):
            if self.trips == _MOST_TRIPS:
                return None
            self.trips += 1
            arguments = [self.b.constant(len(scanned)), going, *carried]
            condition, *results = self.inline(body, arguments, _substream(stream, len(scanned)))
            going, carried = condition if heeded else going, tuple(results[: len(carried)])
            scanned.append(results[len(carried) :])
        unsure = most is None or (len(scanned) < most and _known(going) is None)
        if unsure or (not scanned and len(body.output) > 1 + len(carried)):
            return None
        return [*carried, *(self.b.op.Concat(*(x[None] for x in each), axis=0) for each in zip(*scanned, strict=True))]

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


def _substream(stream: int, number: int) -> int:
    return zlib.crc32(f"{stream}/{number}".encode())


def _widened(name: str, attribute: Any) -> Any:
    if isinstance(attribute, np.ndarray):
        return attribute.astype(widened(attribute.dtype), copy=False)
    return onnx.TensorProto.FLOAT if name in ("to", "dtype") and attribute in _HALF_TYPES else attribute
