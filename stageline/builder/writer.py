"""A builder's graph as a model that passes the ONNX checker and runs in stock ONNX Runtime."""

import hashlib
from collections.abc import Mapping, Sequence
from operator import attrgetter

import numpy as np
import onnx
from onnx import helper, numpy_helper

from stageline.builder.emitter import Emitter
from stageline.ir import annotations, protos
from stageline.ir.dtypes import onnx_type
from stageline.ir.graph import Graph, Node, Place, Role, Value
from stageline.ir.operators import VERSION
from stageline.ops.tables import DEFINITIONS, SIGNATURES
from stageline.ops.tensor import Tensor


def write_model(
    graph: Graph, weights: Mapping[str, np.ndarray | None], outputs: Mapping[str, Value]
) -> onnx.ModelProto:
    model = protos.make_model(write_graph(graph, graph.inputs_with(Role.FEED), outputs), graph.opset)
    model.metadata_props.add(key=annotations.FORMAT[0], value=annotations.FORMAT[1])
    for name, array in weights.items():
        declared = graph.inputs[name]
        initializer = model.graph.initializer.add(name=name, data_type=onnx_type(declared.dtype), dims=declared.shape)
        if array is not None:
            initializer.CopyFrom(numpy_helper.from_array(array, name))
        annotations.write_role(initializer, annotations.WEIGHT)
    own = {_overload(node): node for node in graph.nodes if node.op in SIGNATURES}
    if own:
        domains = dict.fromkeys(node.op.rpartition(".")[0] for node in own.values())
        model.opset_import.extend(helper.make_opsetid(domain, VERSION) for domain in domains)
        model.functions.extend(_function(node, graph.opset) for node in own.values())
        model.ir_version = max(model.ir_version, 10)  # the first with overloads
    annotations.declare_devices(model)
    return model


def write_graph(
    graph: Graph, inputs: Sequence[Value], outputs: Mapping[str, Value], *, nested: bool = False
) -> onnx.GraphProto:
    """Constants become Constant nodes, so that the initializers are the weights and nothing else.

    A nested graph captures its constants, like any other tensor from outside.
    """
    proto = onnx.GraphProto(name="body" if nested else "main")
    written: set[Value] = set()

    def append(node: onnx.NodeProto, operands: Sequence[Value], place: Place) -> None:
        for value in operands:
            if value.const is not None and value not in written and not nested:
                written.add(value)
                content = numpy_helper.from_array(value.const)
                append(helper.make_node("Constant", [], [value.name], value.name, value=content), [], place)
        annotations.write_place(node, place)
        proto.node.append(node)

    for node in graph.nodes:
        append(_node(node, graph.opset), node.operands, node.place)
    for name, value in outputs.items():
        if name != value.name:
            place = value.producer.place if value.producer else Place()
            append(helper.make_node("Identity", [value.name], [name], name), [value], place)
        elif value.const is not None:
            content = numpy_helper.from_array(value.const)
            proto.node.extend([] if value in written else [helper.make_node("Constant", [], [name], value=content)])
    proto.input.extend(protos.value_info(value.name, value) for value in inputs)
    proto.output.extend(protos.value_info(name, value) for name, value in outputs.items())
    return proto


def _node(node: Node, opset: int) -> onnx.NodeProto:
    proto = protos.node_proto(node, opset, attrgetter("name"))
    if node.op in SIGNATURES:
        proto.overload = _overload(node)
    return proto


def _overload(node: Node) -> str:
    """Tells apart the uses of one of our operators whose definitions differ."""
    inputs = [value and (value.dtype.name, value.shape) for value in node.inputs]
    return hashlib.sha256(repr((node.op, inputs, sorted(node.attrs.items()))).encode()).hexdigest()[:12]


def _function(node: Node, opset: int) -> onnx.FunctionProto:
    """The node's definition as a model-local function, which any runtime can inline."""
    body = Emitter(Graph(opset))
    formals = [
        value and body.declare(f"x{i}", value.dtype, value.shape, Role.FEED) for i, value in enumerate(node.inputs)
    ]
    with body.at(Place(), "body"):
        results = DEFINITIONS[node.op](*formals, **node.attrs)
    outputs = {f"y{i}": y.value for i, y in enumerate([results] if isinstance(results, Tensor) else results)}
    nodes = write_graph(body.graph, [], outputs).node
    for inner in nodes:
        inner.name = inner.output[0]
    names = [f"x{i}" for i in range(len(formals))]
    imports, (domain, _, op_type) = [helper.make_opsetid("", opset)], node.op.rpartition(".")
    return helper.make_function(
        domain, op_type, names, list(outputs), nodes, imports, list(node.attrs), overload=_overload(node)
    )
