"""Stored tensors that a file does not hold as initializers. Their headers say so, and export undoes the difference."""

import base64
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx
from onnx import helper

from stageline.ir import protos

_NODE = "stageline.constant"  # the Constant node that held the tensor, without its content
_FOLLOWER = "stageline.follower"  # the first output of the node that came after it
_ABSENT = "stageline.absent"  # a bias of zeros that the file left out


def _entry(header: onnx.TensorProto, key: str) -> str | None:
    return next((entry.value for entry in header.metadata_props if entry.key == key), None)


def plain(header: onnx.TensorProto) -> onnx.TensorProto:
    """The header without any of these marks."""
    return _without(header, _NODE, _FOLLOWER, _ABSENT)


def as_initializer(header: onnx.TensorProto) -> onnx.TensorProto:
    """For a tensor that is given a role, which only an initializer can have."""
    return _without(header, _NODE, _FOLLOWER)


def _without(header: onnx.TensorProto, *keys: str) -> onnx.TensorProto:
    result = protos.copied(header)
    result.ClearField("metadata_props")
    result.metadata_props.extend(entry for entry in header.metadata_props if entry.key not in keys)
    return result


def constant_header(node: onnx.NodeProto, follower: str) -> onnx.TensorProto:
    """For a tensor that is taken out of its Constant node."""
    given = next(iter(node.attribute), onnx.AttributeProto())
    shell = helper.make_node("Constant", [], node.output, node.name or None, node.doc_string or None)
    shell.metadata_props.extend(node.metadata_props)
    if given.name == "value_floats":
        shell.attribute.add(name=given.name, type=given.type)
    else:
        shell.attribute.add(name="value", type=onnx.AttributeProto.TENSOR, t=onnx.TensorProto(name=given.t.name))
    header = onnx.TensorProto(name=node.output[0])
    header.metadata_props.add(key=_NODE, value=base64.b64encode(shell.SerializeToString()).decode())
    header.metadata_props.add(key=_FOLLOWER, value=follower)
    return header


def absent_header(name: str) -> onnx.TensorProto:
    header = onnx.TensorProto(name=name)
    header.metadata_props.add(key=_ABSENT, value="zeros")
    return header


def restore_constants(graph: onnx.GraphProto, headers: Iterable[onnx.TensorProto]) -> dict[str, onnx.AttributeProto]:
    """Puts the Constant nodes back where they stood. Returns their attributes by tensor, for the caller to fill."""
    waiting, followed = {}, defaultdict(list)
    for header in headers:
        if (text := _entry(header, _NODE)) is not None:
            waiting[header.name] = onnx.NodeProto.FromString(base64.b64decode(text))
            followed[_entry(header, _FOLLOWER)].append(header.name)
    names = set(waiting)

    def fill(body: onnx.GraphProto) -> None:
        position = 0
        while position < len(body.node):
            node = body.node[position]
            own = {x for each in protos.all_nodes([node]) if each is not node for x in each.output}
            inside = {name for output in own for name in followed.get(output, ())}
            due = [name for output in filter(None, node.output) for name in followed.get(output, ())]
            due += [name for name in protos.names_read(node) if name not in inside]  # in case its follower is gone
            for name in due:
                if name in waiting:
                    body.node.insert(position, waiting.pop(name))
                    position += 1
            for inner in protos.subgraphs(body.node[position]):
                fill(inner)
            position += 1

    if names:
        fill(graph)
        graph.node.extend(waiting.values())
    nodes = (node for node in protos.all_nodes(graph.node) if node.op_type == "Constant") if names else ()
    return {node.output[0]: node.attribute[0] for node in nodes if node.output[0] in names}


def drop_absent_biases(
    graph: onnx.GraphProto, headers: Sequence[onnx.TensorProto], arrays: Mapping[str, np.ndarray]
) -> set[str]:
    """Takes out again the biases that the file left out, if they are still zeros. Returns their names."""
    idle = {header.name for header in headers if _entry(header, _ABSENT) and not arrays[header.name].any()}
    if not idle:
        return idle
    makers, readers = {name: node for node in graph.node for name in node.output}, protos.readers(graph.node)
    outputs = {value.name for value in graph.output}
    for position, node in reversed(list(enumerate(graph.node))):
        if not node.input or node.input[-1] not in idle:
            continue
        if node.op_type != "Add":
            del node.input[-1]
        elif (before := node.input[0]) in makers and len(readers[before]) == 1 and before not in outputs:
            rename_output(makers[before], node.output[0])
            del graph.node[position]
    return idle.difference(name for node in graph.node for name in node.input)


def rename_output(node: onnx.NodeProto, name: str) -> None:
    """Also in the node's annotations."""
    for spec in (spec for configuration in node.device_configurations for spec in configuration.sharding_spec):
        if spec.tensor_name == node.output[0]:
            spec.tensor_name = name
    node.output[0] = name
