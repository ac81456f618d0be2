"""Any model as a file for PopART itself: opset 11, static shapes, and our placement in PopART's attributes."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from stageline.backends import find_backend
from stageline.compat.popart.builder import Builder
from stageline.compat.popart.exporting.lowering import lower
from stageline.compat.popart.exporting.transcribing import Transcriber
from stageline.compat.popart.tensors import TensorInfo
from stageline.compiler.feed_values import FeedValues
from stageline.compiler.importing.importer import import_model
from stageline.compiler.placement import stages_on
from stageline.compiler.plan import Layout, Plan, Request
from stageline.compiler.planning.planner import compile_plan, estimated_layout
from stageline.compiler.samples import sample_shapes
from stageline.compiler.training.optimizers import AdamW
from stageline.export.model import save_model
from stageline.frontend.dialects import popart_files
from stageline.frontend.source import Model, as_source
from stageline.ir import protos
from stageline.ir.dtypes import FLOAT32, widened
from stageline.ir.errors import Error, listed
from stageline.ir.files import PathLike, as_path
from stageline.ir.graph import Graph, Place, Role, Value, ancestors, descendants, readers
from stageline.ir.operators import ATTENTION
from stageline.runtime.calibration import find_target
from stageline.runtime.feeds import check_shapes
from stageline.runtime.options import Names, Size, check_training, layout_fields, purpose
from stageline.runtime.outputs import read_modes

OPSET = 11
_FLOAT16 = np.dtype(np.float16)
_FUSED = (
    "Elu",
    "HardSigmoid",
    "LeakyRelu",
    "Relu",
    "Selu",
    "Sigmoid",
    "Softplus",
    "Softsign",
    "Tanh",
    "ThresholdedRelu",
)
_DEPTH = 64  # micro-batches that the stages are balanced for: PopART's pipelines are deep


def export(
    model: Model,
    path: PathLike,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    loss: str | None = None,
    outputs: Names | None = None,
    devices: int | str | None = None,
    memory: Size | Sequence[Size] | None = None,
    target: PathLike = "cpu",
) -> list[int]:
    """Writes the file, and returns the IPU of each stage. Only with a `loss` do dropout and batch norm train."""
    source, optimizer = as_source(model), None if loss is None else AdamW()
    check_training(source, loss, optimizer)
    names = [*read_modes(outputs, source, 1, False), *[loss] * bool(loss)]
    request = purpose(source, dict.fromkeys(filter(None, names), 1), find_backend("native"), loss, None, None, ())
    if request.gradients:
        raise Error("A file cannot hold gradients. Anchor them in PopART's session.")
    sample = sample_shapes(source, shapes)
    check_shapes(sample, source.feeds)
    hardware = find_target(target, measure=False).with_memory(memory)
    how: dict[str, Any] = {"target": hardware} | layout_fields(source, hardware, devices, "1f1b", None, [])
    request = replace(
        request,
        shapes={name: sample[name] for name in source.feeds_for(request.outputs)},
        values=FeedValues(varying=set(sample)),  # there are no values to compile for
        micro_batches=_DEPTH,
        optimizer=optimizer,
        **how,
    )
    graph = _placed(request, compile_plan(request).layout if hardware.is_limited else estimated_layout(request))
    result, arrays = _written(graph, request)
    save_model(result, [onnx.TensorProto(name=name) for name in arrays], arrays, as_path(path))
    return graph.devices


def _placed(request: Request, layout: Layout) -> Graph:
    """The lowered graph. Its stages and its IPUs are numbered without gaps."""
    plan = Plan(Graph(request.source.opset))
    import_model(plan, request)
    graph = plan.graph
    graph.outputs = {name: graph.outputs[name] for name in request.outputs}
    for node, stage in stages_on(graph, layout).items():
        node.place = Place(stage)
        if node.op == ATTENTION and not request.optimizer:
            node.attrs["ratio"] = 0.0
    lower(graph)
    devices = _with_ties_at_home(graph, list(layout.devices))
    stages = sorted({node.stage for node in graph.nodes} or {0})
    ipus = sorted({devices[stage] for stage in stages})
    graph.devices = [ipus.index(devices[stage]) for stage in stages]
    for node in graph.nodes:
        node.place = Place(number := stages.index(node.stage), graph.devices[number])
    graph.nodes.sort(key=lambda node: node.stage)
    return graph


def _with_ties_at_home(graph: Graph, devices: list[int]) -> list[int]:
    """PopART keeps a weight on one IPU. So a later look-up joins the first reader, and a head returns to its IPU.

    Returns the device of each stage, of which there may be one more.
    """
    reading, last = readers(graph.nodes), len(devices) - 1
    for weight in (value for value in graph.inputs_with(Role.WEIGHT) if reading[value]):
        home = min(node.stage for node in reading[weight])
        for reader in reading[weight]:
            if devices[reader.stage] == devices[home]:
                continue
            behind = ancestors(reader.outputs)
            if {x for x in behind if x.role is Role.WEIGHT} == {weight} and any(x.role is Role.FEED for x in behind):
                for node in (value.producer for value in behind if value.producer):
                    node.place = Place(min(node.stage, home))
            elif reader.stage == last and devices[last + 1 :] in ([], [devices[home]]):
                devices[last + 1 :] = [devices[home]]
                for node in filter(None, (value.producer for value in descendants(graph.nodes, reader.outputs))):
                    node.place = Place(last + 1)
    return devices


def _written(graph: Graph, request: Request) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """The model without its initializers, and their contents. Inputs, weights and outputs keep names and types."""
    source, reading = request.source, readers(graph.nodes)
    used = {name: x for name, x in graph.inputs.items() if x in reading or x in graph.outputs.values()}
    arrays = {name: array for name, array in source.initial.items() if name in used}
    types = {name: source.feeds[name].dtype for name in request.shapes} | {x: y.dtype for x, y in arrays.items()}
    if unusual := [name for name, dtype in types.items() if dtype.kind not in "biuf"]:
        raise Error(f"PopART has no {types[unusual[0]]}, which is the type of {listed(unusual)}.")
    if tied := [name for name in arrays if len({node.place.device for node in reading[used[name]]}) > 1]:
        warnings.warn(f"Several IPUs read {listed(tied)}. PopART keeps a weight on one IPU: use fewer.", stacklevel=3)

    builder, ids = Builder(opsets={"ai.onnx": OPSET, popart_files.GRAPHCORE: 1}), dict[Value, str]()
    for name, dtype in types.items():  # a weight is an input too, as in PopART's own files
        ids[graph.inputs[name]] = builder.addInputTensor(TensorInfo(dtype, list(graph.inputs[name].shape)), name)
    floats = {dtype for dtype in types.values() if widened(dtype) == FLOAT32}
    writer = Transcriber(builder, graph, ids, _FLOAT16 if floats == {_FLOAT16} else FLOAT32)
    writer.write()
    copies = {}
    for name, value in graph.outputs.items():
        declared = source.declared_types.get(name)
        with writer.at(value.producer.place if value.producer else Place(0, graph.devices[0])):
            if name in types:
                builder.addOutputTensor(name)
                continue
            result = writer.cast(writer.id(value), _FLOAT16 if declared == _FLOAT16 else value.dtype)
            copies[name] = builder.aiOnnx.identity([result])
            builder.addOutputTensor(copies[name])
    return _finished(builder, copies), arrays


def _keep_activations_apart(graph: onnx.GraphProto) -> None:
    """ONNX Runtime would fuse these into a Gemm, and then refuse their annotations. A Sum of one term prevents it."""
    products, nodes = set[str](), []
    for node in map(protos.copied, graph.node):
        if not products.isdisjoint(node.input):
            if node.op_type in _FUSED:
                nodes.append(onnx.helper.make_node("Sum", node.input, [f"{node.output[0]}/input"]))
                nodes[-1].attribute.extend(x for x in node.attribute if x.name.startswith("__"))
                node.input[:] = nodes[-1].output
            elif node.op_type in ("Add", "BatchNormalization", "Cast", "Dropout", "Identity", "Reshape"):
                products.update(node.output)
        products.update(node.output if node.op_type in ("Gemm", "MatMul") else ())
        nodes.append(node)
    graph.ClearField("node")
    graph.node.extend(nodes)


def _finished(builder: Builder, copies: Mapping[str, str]) -> onnx.ModelProto:
    """Outputs get their names, and tensors are stored as ONNX says, which both PopART and other runtimes read."""
    model = builder.finished()
    graph, model.producer_name = model.graph, "stageline"
    taken = {name for node in graph.node for name in node.output}
    names = {name: f"{name}/inner" for name in copies if name in taken} | {id: name for name, id in copies.items()}
    popart_files.unpack(graph, marked=True)
    if not any(node.domain for node in graph.node):
        _keep_activations_apart(graph)
    for number, node in enumerate(graph.node):
        node.name = f"{node.name or node.op_type}#{number}"  # ONNX Runtime refuses two of one name
        for side in (node.input, node.output):
            side[:] = [names.get(name, name) for name in side]
        node.attribute.remove(next(x for x in node.attribute if x.name == popart_files.MARK))
    for value in (*graph.output, *graph.value_info):
        value.name = names.get(value.name, value.name)
    return model
