"""From a PopART model and its options to the model that a session of ours runs."""

import re
from collections.abc import Collection, Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from stageline.compat.popart.building.inference import Types, is_fixed, standard_opset
from stageline.compat.popart.enums import PREFIXES
from stageline.compat.popart.options import SessionOptions
from stageline.compat.popart.tensors import InputShapeInfo
from stageline.frontend.dialects import popart_files
from stageline.frontend.dialects.popart_files import GRAPHCORE
from stageline.ir import annotations, protos
from stageline.ir.dtypes import is_float, onnx_type
from stageline.ir.errors import Error
from stageline.ir.limits import MOST_TRIPS

STATE = re.compile("|".join(PREFIXES[name] for name in ("Accl", "Accl1", "Accl2", "Accl3", "Step")))
_LEAST_HALF = 6.104e-5
_WITH_TRAINING_MODE = 14  # from this opset on, an attribute of a batch norm says whether it trains
_SETTINGS = {"Resize": 1, "Upsample": 1, "Range": 0, "ConstantOfShape": 0}  # from this input on


def fix_shapes(graph: onnx.GraphProto, given: InputShapeInfo, stored: Collection[str]) -> None:
    read = {name for node in graph.node for name in protos.names_read(node)}
    for value in (value for value in graph.input if value.name not in stored):
        if given.has(value.name):
            info = given.get(value.name)
            value.type.CopyFrom(helper.make_tensor_type_proto(onnx_type(info.dtype), info.shape()))
        declared = protos.typed_value(value.name, value.type)
        if value.name in read and (declared.opaque or not all(isinstance(size, int) for size in declared.shape)):
            raise _unshaped(value)


def _unshaped(value: onnx.ValueInfoProto) -> Error:
    sizes = [dim.dim_param or dim.dim_value or -1 for dim in value.type.tensor_type.shape.dim]
    if not (unknown := [size for size in sizes if isinstance(size, str) or size < 0]):
        return Error(
            f"Could not find tensor {value.name} in InputShapeInfo, but no shape is specified in the onnx model"
        )
    return Error(
        f"Input tensor '{value.name}' must be specified in InputShapeInfo, as it has shape "
        f"[{', '.join(map(str, sizes))}], which uses an unknown value '{unknown[0]}'."
    )


def check_names(model: onnx.ModelProto, stored: Collection[str]) -> None:
    """Of a model that a builder has made. It may bring the optimizer's state."""
    names = (*(x.name for x in model.graph.input), *(x for node in model.graph.node for x in node.output))
    for name in names if popart_files.is_marked(model) else ():
        prefix = next(filter(name.startswith, PREFIXES.values()), None)
        if prefix and not (name in stored and STATE.match(name)):
            raise Error(f"Provided tensor {name} has an invalid name: clash with reserved prefix {prefix}")


def prepared(
    model: onnx.ModelProto,
    arrays: Mapping[str, np.ndarray],
    types: Types,
    outputs: Collection[str],
    options: SessionOptions,
    training: bool,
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
    settings = _settings(graph)
    fixed = _not_learnt(graph)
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
    _use_popart_s_forms(graph, types, standard_opset(model) or 0, training)
    _fill_scans(graph, types)
    return result


def _use_popart_s_forms(graph: onnx.GraphProto, types: Types, opset: int, training: bool) -> None:
    """Of two standard operators, to which PopART gives more of a meaning than ONNX does."""
    for node in graph.node:
        op, inputs = protos.full_name(node), [types.get(name) for name in node.input if name]
        if not (inputs and is_fixed(inputs[0])):
            continue
        if op == "Clip" and (training or len({x.dtype for x in inputs if x}) > 1):
            node.domain = GRAPHCORE
        if op == "BatchNormalization" and opset < _WITH_TRAINING_MODE and any(node.output[1:]):
            node.domain = GRAPHCORE
            node.attribute.append(helper.make_attribute("biased", 1))


def _not_learnt(graph: onnx.GraphProto) -> set[str]:
    """Running statistics, also behind a Detach, and what a node overwrites."""
    nodes = list(protos.all_nodes(graph.node))
    names = {name for node in nodes if node.op_type == "BatchNormalization" for name in node.input[3:]}
    names |= {node.input[0] for node in nodes if node.op_type == "Detach" and node.output[0] in names}
    return names | {node.input[0] for node in nodes if node.op_type == "CopyVarUpdate"}


def _fill_scans(graph: onnx.GraphProto, types: Types) -> None:
    """What a loop stacks has a row for each trip that it may make. If it ends early, the rest are zeros."""
    for position, loop in reversed(list(enumerate(graph.node))):
        may_stop = protos.full_name(loop) == "Loop" and len(loop.input) > 1 and loop.input[1]
        for number in range(len(loop.input) - 2, len(loop.output)) if may_stop else ():
            name, value = loop.output[number], types.get(loop.output[number])
            if not value or not is_fixed(value) or value.shape[0] > MOST_TRIPS:
                continue
            constants = {"zeros": np.zeros(value.shape, value.dtype), "rows": np.arange(value.shape[0])}
            constants["shape"] = np.array(value.shape, np.int64)
            made, zeros, rows, shape, longer, cut = (f"{name}/{x}" for x in ("made", *constants, "longer", "cut"))
            nodes = [
                *(
                    helper.make_node("Constant", [], [f"{name}/{x}"], value=numpy_helper.from_array(y))
                    for x, y in constants.items()
                ),
                helper.make_node("Concat", [made, zeros], [longer], axis=0),
                helper.make_node("Gather", [longer, rows], [cut]),
                helper.make_node("Reshape", [cut, shape], [name]),
            ]
            loop.output[number] = made
            for node in reversed(nodes):
                node.attribute.extend(x for x in loop.attribute if x.name.startswith("__"))
                graph.node.insert(position + 1, node)


def _settings(graph: onnx.GraphProto) -> set[str]:
    """The tensors that decide a shape, and those that they are computed from."""
    found: set[str] = set()
    for node in reversed(graph.node):
        if node.op_type not in ("Shape", "Size") and not found.isdisjoint(filter(None, node.output)):
            found.update(node.input)
        found.update(node.input[1:2] if node.op_type == "OneHot" else ())
        found.update(node.input[_SETTINGS.get(node.op_type, len(node.input)) :])
    return found
