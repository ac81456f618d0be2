"""Joining what was attached to a model, such as a new head, to the user's own graph in its own opset."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper, numpy_helper

from stageline.export.downgrading import Downgrader
from stageline.frontend import modes
from stageline.frontend.records.attachments import Attachments
from stageline.frontend.shapes import forget_stale_shapes, inferred_types
from stageline.frontend.source import Source
from stageline.ir import protos
from stageline.ir.dtypes import is_float
from stageline.ir.errors import Error, printable
from stageline.ir.graph import Graph, Value


def with_head(
    source: Source, names: Sequence[str], arrays: Mapping[str, np.ndarray]
) -> tuple[Attachments | None, dict[str, np.ndarray]]:
    """The source's record and the arrays, with an original graph that also computes the tensors `names`.

    There is no record if the model is to be written as it was trained: its opset is the same, or too old.
    """
    attached = source.attached
    if not attached or (own := protos.names_bound(attached.original.graph)).issuperset(names):
        return attached, dict(arrays)
    opset = _standard_opset(attached.original)
    if opset in (None, source.opset) or not own.union(source.names).issuperset(names):
        return None, dict(arrays)
    model = protos.copied(attached.original)
    model.graph.ClearField("initializer")
    headers = attached.original.graph.initializer
    forget_stale_shapes(model, {header.name: arrays[header.name] for header in headers})
    try:
        stored = _graft(model, source, names, arrays, own)
    except Error as error:
        message = f"The export is in opset {source.opset}, since the original's opset {opset} cannot say {error}."
        warnings.warn(printable(message), stacklevel=2)
        return None, dict(arrays)
    model.graph.initializer.extend([*headers, *(onnx.TensorProto(name=name) for name in stored)])
    return replace(attached, original=model), {**arrays, **stored}


def _graft(
    model: onnx.ModelProto, source: Source, names: Sequence[str], arrays: Mapping[str, np.ndarray], own: set[str]
) -> dict[str, np.ndarray]:
    """Adds the nodes that compute `names` from the model's `own` tensors. Returns the new initializers."""
    assert source.attached
    head = _head(source, names, arrays, own)
    types = inferred_types(source.skeleton, arrays)
    values = {name: protos.typed_value(name, proto) for name, proto in types.items()}
    read = {*names, *(name for node in head for name in protos.names_read(node))} - own
    stored = {name: array for name, array in arrays.items() if name in read and name in source.weights}
    constants = {name: array for name, array in arrays.items() if name in read and name not in stored}
    literals = [node for node in head if node.op_type == "Constant" and node.attribute[0].name == "value"]
    constants |= {node.output[0]: protos.attribute_value(node.attribute[0]) for node in literals}
    values |= {name: Value(name, x.dtype, x.shape, const=x) for name, x in constants.items()}

    # The original's weights are about to take in their adapters, and a head that reads one has not seen that.
    taken = Graph(source.opset, names=dict.fromkeys([*source.names, *own, *(x.name for x in model.graph.node)], 0))
    for weight in (adapter.weight for adapter in source.attached.adapters if adapter.can_merge(arrays)):
        stored[plain := taken.fresh_name(f"{weight}/unadapted")] = arrays[weight]
        values[plain] = replace(values[weight], name=plain)
        for node in protos.all_nodes(head):
            node.input[:] = [plain if name == weight else name for name in node.input]

    downgrader = Downgrader(source.opset, _standard_opset(model) or source.opset, taken.names)
    nodes = [each for node in head if node not in literals for each in downgrader.downgraded(node, values)]
    for name, array in (constants | downgrader.constants).items():
        if is_float(array.dtype):  # as an initializer it might be taken for a weight
            model.graph.node.append(helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array)))
        else:  # before opset 9 a Constant held only floats
            stored[name] = array
    model.graph.node.extend(nodes)
    model.graph.input.extend(x for x in source.skeleton.graph.input if x.name in read and x.name in source.feeds)
    model.graph.value_info.extend(helper.make_value_info(x, types[x]) for x in names if x in read and x in types)
    imported = {entry.domain for entry in model.opset_import}
    domains = {node.domain for node in protos.all_nodes(nodes)} - imported
    model.opset_import.extend(entry for entry in source.skeleton.opset_import if entry.domain in domains)
    return stored


def _standard_opset(model: onnx.ModelProto) -> int | None:
    return next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), None)


def _head(
    source: Source, names: Sequence[str], arrays: Mapping[str, np.ndarray], own: set[str]
) -> list[onnx.NodeProto]:
    """Copies of the nodes, as they act in inference."""
    attached = [node for node in source.nodes if own.isdisjoint(node.output)]
    graph = onnx.GraphProto(node=[node for _, node in protos.nodes_needed(attached, names)])
    modes.switch_off_dropout(graph, [*source.feeds, *own])
    modes.use_running_statistics(graph.node, arrays, names)
    for node in graph.node:
        node.ClearField("device_configurations")
    return list(graph.node)
