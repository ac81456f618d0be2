"""A `Function` as an ONNX file."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from stageline.export.model import save_model
from stageline.export.training.graphs import APPLIES, Function, next_name
from stageline.export.training.lowering import OPSET
from stageline.ir import protos
from stageline.ir.dtypes import onnx_type
from stageline.ir.graph import Graph, Node, Role, Value, ancestors
from stageline.ir.sizes import Size

_SMALL = 64  # elements. Equal constants of up to so many are stored once.


def described(value: Value) -> dict[str, object]:
    """For the manifest."""
    return {"type": value.dtype.name, "shape": None if value.opaque else _shape(value)}


def _shape(value: Value) -> list[int | str]:
    return [str(size) if isinstance(size, Size) else size for size in value.shape]


def value_info(name: str, value: Value) -> onnx.ValueInfoProto:
    return protos.value_info(name, replace(value, shape=tuple(_shape(value))))


def inputs_of(function: Function) -> list[Value]:
    """Those that some output needs."""
    needed = ancestors(function.graph.outputs.values())
    return [x for x in function.graph.inputs.values() if x in needed or x.name in function.state]


def write_function(
    function: Function, stored: Mapping[str, np.ndarray], path: Path, fed: Collection[str], external_data: bool = False
) -> None:
    write_graph(*as_proto(function, stored, fed), path, function.graph.domains, external_data)


def as_proto(
    function: Function, stored: Mapping[str, np.ndarray], fed: Collection[str]
) -> tuple[onnx.GraphProto, dict[str, np.ndarray]]:
    """The graph and its initializers. Variables that are `stored` are among those, and the `fed` among its inputs."""
    writer = _Writer(function, {**function.defaults, **stored}, fed)
    return writer.proto, writer.arrays


def write_graph(
    graph: onnx.GraphProto,
    arrays: Mapping[str, np.ndarray],
    path: Path,
    domains: Iterable[tuple[str, int]] = (),
    external_data: bool = False,
) -> None:
    headers = [onnx.TensorProto(name=name) for name in arrays]
    save_model(protos.make_model(graph, OPSET, tuple(domains)), headers, arrays, path, external_data)


def write_state(state: Mapping[str, np.ndarray], path: Path) -> None:
    """A model with no inputs, which gives these arrays. Zeros take no room."""
    graph, arrays = onnx.GraphProto(name="init"), dict[str, np.ndarray]()
    for name, array in state.items():
        source = f"stageline/first/{name}"
        if array.ndim and not array.any():
            zero = onnx.numpy_helper.from_array(np.zeros(1, array.dtype))
            arrays[source] = np.array(array.shape, np.int64)
            graph.node.append(helper.make_node("ConstantOfShape", [source], [name], value=zero))
        else:
            arrays[source] = array
            graph.node.append(helper.make_node("Identity", [source], [name]))
        graph.output.append(helper.make_tensor_value_info(name, onnx_type(array.dtype), array.shape))
    write_graph(graph, arrays, path)


class _Writer:
    def __init__(self, function: Function, stored: Mapping[str, np.ndarray], fed: Collection[str]) -> None:
        graph, inputs = function.graph, inputs_of(function)
        self.proto, self.arrays = (
            onnx.GraphProto(name="stageline"),
            {x.name: stored[x.name] for x in inputs if x.name in stored},
        )
        self.proto.input.extend(
            value_info(x.name, x) for x in inputs if x.role in (Role.FEED, Role.SETTING) or x.name in fed
        )

        inner = (
            name for node in graph.nodes for body in node.bodies for name in (*protos.names_bound(body), *node.captured)
        )
        self.taken = Graph(0, names=dict.fromkeys([*graph.inputs, *graph.outputs, *inner], 0))
        self.names, self.small = {x: x.name for x in inputs}, dict[object, str]()
        self.bound = set(self.names.values())
        self.labels = Graph(0)

        gated = {next_name(name): graph.inputs[name] for name in function.gated}
        always = {name: value for name, value in graph.outputs.items() if name not in gated}
        needed = ancestors(always.values())
        for name, value in always.items():
            if value.producer and name not in self.bound:
                self.names.setdefault(value, name)
        self.add(self.proto, (node for node in graph.nodes if not needed.isdisjoint(node.outputs)))
        for name, value in always.items():
            self.bind(self.proto, name, value)
        if gated:
            # One If costs nothing, where a Where for each array would be several passes over it.
            update = self.branch(
                [x for x in graph.nodes if needed.isdisjoint(x.outputs)], [graph.outputs[x] for x in gated]
            )
            keep = self.branch([], list(gated.values()))
            self.proto.node.append(
                helper.make_node("If", [APPLIES], list(gated), "update", then_branch=update, else_branch=keep)
            )
        self.proto.output.extend(value_info(name, value) for name, value in graph.outputs.items() if name != APPLIES)

    def name(self, value: Value) -> str:
        if value not in self.names:
            self.names[value] = name = self.taken.fresh_name(value.name)
            if value.const is not None:
                if value.size <= _SMALL and not value.dtype.hasobject:
                    self.names[value] = name = self.small.setdefault((value.type, value.const.tobytes()), name)
                self.arrays[name] = value.const
        return self.names[value]

    def bind(self, graph: onnx.GraphProto, name: str, value: Value) -> None:
        if self.name(value) != name and name not in self.bound:
            graph.node.append(helper.make_node("Identity", [self.name(value)], [name]))
        self.bound.add(name)

    def add(self, graph: onnx.GraphProto, nodes: Iterable[Node]) -> None:
        for node in nodes:
            for name, value in zip(node.captured[::-1], node.operands[::-1], strict=False):
                self.bind(graph, name, value)
            graph.node.append(
                protos.node_proto(replace(node, name=self.labels.fresh_name(node.name)), OPSET, self.name)
            )

    def branch(self, nodes: list[Node], results: list[Value]) -> onnx.GraphProto:
        body = onnx.GraphProto(name=self.labels.fresh_name("branch"))
        self.add(body, nodes)
        own = {value for node in nodes for value in node.outputs}
        for value in results:
            name = self.name(value) if value in own else self.taken.fresh_name(value.name)
            own.discard(value)
            self.bind(body, name, value)
            body.output.append(value_info(name, value))
        return body
