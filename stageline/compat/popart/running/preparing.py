"""From a PopART model and its options to the model that a session of ours runs."""

import re
from collections.abc import Collection, Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from stageline.compat.popart.building.inference import Types
from stageline.compat.popart.enums import PREFIXES, VirtualGraphMode
from stageline.compat.popart.options import SessionOptions
from stageline.compat.popart.tensors import InputShapeInfo
from stageline.frontend.dialects import popart_files
from stageline.frontend.dialects.popart_files import GRAPHCORE
from stageline.frontend.placement import erase_place, read_place
from stageline.ir import annotations, protos
from stageline.ir.dtypes import is_float, onnx_type
from stageline.ir.errors import Error
from stageline.ir.graph import Place

STATE = re.compile("|".join(PREFIXES[name] for name in ("Accl", "Accl1", "Accl2", "Accl3", "Step")))
_LEAST_HALF = 6.104e-5
_SETTINGS = {"Resize": 1, "Upsample": 1, "Range": 0, "ConstantOfShape": 0}  # from this input on


def fix_shapes(graph: onnx.GraphProto, given: InputShapeInfo, stored: Collection[str]) -> None:
    read = {name for node in graph.node for name in protos.names_read(node)}
    for value in (value for value in graph.input if value.name not in stored):
        if given.has(value.name):
            info = given.get(value.name)
            value.type.CopyFrom(helper.make_tensor_type_proto(onnx_type(info.dtype), info.shape()))
        declared = protos.typed_value(value.name, value.type)
        if value.name in read and (declared.opaque or not all(isinstance(size, int) for size in declared.shape)):
            raise Error(f"The input {declared} has a symbolic dimension. Give its shape in an InputShapeInfo.")


def prepared(
    model: onnx.ModelProto,
    arrays: Mapping[str, np.ndarray],
    types: Types,
    outputs: Collection[str],
    options: SessionOptions,
) -> onnx.ModelProto:
    """Every float initializer is a weight, unless it decides a shape. No gradient moves a batch norm's statistics."""
    result = onnx.ModelProto(
        ir_version=max(model.ir_version, 4), opset_import=model.opset_import, functions=model.functions
    )
    if all(entry.domain != GRAPHCORE for entry in result.opset_import):
        result.opset_import.add(domain=GRAPHCORE, version=1)
    graph = result.graph
    graph.node.extend(model.graph.node)
    graph.input.extend(value for value in model.graph.input if value.name not in arrays)
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    popart_files.unpack(graph, popart_files.is_marked(model))
    popart_files.inline_calls(graph)
    settings = _settings(graph)
    norms = (node for node in protos.all_nodes(graph.node) if node.op_type == "BatchNormalization")
    fixed = {name for node in norms for name in node.input[3:]}
    for name, array in ((name, array) for name, array in arrays.items() if not STATE.match(name)):
        graph.initializer.append(numpy_helper.from_array(array, name))
        learnt = is_float(array.dtype) and name not in settings
        role = annotations.FROZEN if name in fixed else annotations.WEIGHT
        annotations.write_role(graph.initializer[-1], role if learnt else annotations.CONSTANT)
    for node in protos.all_nodes(graph.node):
        op, first = protos.full_name(node), types.get(node.input[0]) if node.input else None
        if op == f"{GRAPHCORE}.GroupNormalization" and options.groupNormStridedChannelGrouping:
            node.attribute.append(helper.make_attribute("strided", 1))
        if op == f"{GRAPHCORE}.Nll" and first and first.dtype == np.float16:
            node.attribute.append(helper.make_attribute("epsilon", _LEAST_HALF))
    return result


def _settings(graph: onnx.GraphProto) -> set[str]:
    """The tensors that decide a shape, and those that they are computed from."""
    found: set[str] = set()
    for node in reversed(graph.node):
        if node.op_type not in ("Shape", "Size") and not found.isdisjoint(filter(None, node.output)):
            found.update(node.input)
        found.update(node.input[1:2] if node.op_type == "OneHot" else ())
        found.update(node.input[_SETTINGS.get(node.op_type, len(node.input)) :])
    return found


def graph_mode(options: SessionOptions) -> object:
    older = VirtualGraphMode.Auto if options.autoVirtualGraph else VirtualGraphMode.Manual
    return older if options.enableVirtualGraphs or options.autoVirtualGraph else options.virtualGraphMode


def place(model: onnx.ModelProto, options: SessionOptions, ipus: int, exempt: Collection[str]) -> None:
    """Without stages of its own, a model has a new one wherever it goes on to another IPU, even an earlier one."""
    graph, manual = model.graph, graph_mode(options) in (VirtualGraphMode.Manual, VirtualGraphMode.ExecutionPhases)
    given = {*(x.name for x in graph.input), *(x.name for x in graph.initializer)}
    nodes = [
        node
        for _, node in protos.nodes_needed(protos.in_running_order(graph.node, given), (x.name for x in graph.output))
    ]
    configuration = next(iter(annotations.configurations(model)), annotations.CONFIGURATION)
    places = [read_place(node, configuration) for node in nodes]
    for node in graph.node:
        erase_place(node)
    if options.enablePipelining and ipus < 2:
        raise Error("Pipelining requires more than 1 IPU (currently 1).")
    if options.enablePipelining and graph_mode(options) is VirtualGraphMode.Off:
        raise Error("Pipelining requires the 'virtualGraphMode' session option to not be VirtualGraphMode::Off.")
    if not manual:
        return
    if (most := max((x.device or 0 for x in places), default=0)) >= ipus:
        raise Error(f"The model has been assigned to virtual graph {most}, but each replica has {ipus} IPU(s).")
    staged = options.enablePipelining and any(x.stage is not None for x in places)
    varying = protos.fed_names(nodes, given)
    if staged and any(
        x.stage is None and n.output[0] in varying and n.output[0] not in exempt
        for n, x in zip(nodes, places, strict=True)
    ):
        raise Error("Only some ops have had their pipeline stage set. Pipeline stage must be set on all ops, or none.")
    reached: dict[str, int] = {}
    for node, wanted in zip(nodes, places, strict=True):
        stage = max((reached[name] for name in protos.names_read(node) if name in reached), default=0)
        if varying.isdisjoint(node.output):  # PopART folds it, wherever it is said to be
            continue
        if wanted.device is not None and not staged:
            stage += (wanted.device - stage) % ipus
            annotations.write_place(node, Place(stage, wanted.device))
        elif staged and wanted.stage is not None:
            annotations.write_place(node, wanted)
        reached |= dict.fromkeys(node.output, stage)
    annotations.declare_devices(model)
