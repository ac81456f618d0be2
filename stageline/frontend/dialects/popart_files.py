"""What sets PopART's files apart: narrow numbers packed into wide words, and subgraphs that are called."""

import itertools

import numpy as np
import onnx
from onnx import numpy_helper

from stageline.ir import protos
from stageline.ir.dtypes import FLOAT32, as_dtype, onnx_type
from stageline.ir.errors import Error

GRAPHCORE = "ai.graphcore"
POPART_STAGE, POPART_DEVICE = "__pipeline_stage", "__ipu_number"
MARK = "__debug_info_id"  # PopART's builder gives every node this attribute

_T = onnx.TensorProto
_PACKED: dict[int, tuple[str, type]] = dict.fromkeys(
    (_T.FLOAT16, _T.INT8, _T.UINT8, _T.INT16, _T.UINT16, _T.BOOL), ("int32_data", np.int32)
)
_PACKED[_T.UINT32] = "uint64_data", np.uint64
_PLAIN: dict[int, str] = {
    _T.FLOAT: "float_data",
    _T.DOUBLE: "double_data",
    _T.INT32: "int32_data",
    _T.INT64: "int64_data",
}


def is_marked(model: onnx.ModelProto) -> bool:
    return any(attribute.name == MARK for node in model.graph.node for attribute in node.attribute)


def is_popart(model: onnx.ModelProto) -> bool:
    return any(entry.domain == GRAPHCORE for entry in model.opset_import) or is_marked(model)


def stored(array: np.ndarray, name: str = "") -> onnx.TensorProto:
    """As PopART writes it. Half floats take half as many words as there are numbers, and other narrow types as many."""
    tensor = _T(name=name, dims=array.shape, data_type=onnx_type(array.dtype))
    if tensor.data_type in _PACKED:
        field, word = _PACKED[tensor.data_type]
        words: np.ndarray = np.zeros(-(-array.size // 2) if tensor.data_type == _T.FLOAT16 else array.size, word)
        words.view(np.uint8)[: array.nbytes] = np.frombuffer(array.tobytes(), np.uint8)
        getattr(tensor, field).extend(words.tolist())
    elif array.dtype == FLOAT32:  # parsed from its wire form, which is far faster than going through Python's floats
        tensor.MergeFromString(b"\x22" + _T(raw_data=array.tobytes()).SerializeToString()[1:])
    elif tensor.data_type in _PLAIN:
        getattr(tensor, _PLAIN[tensor.data_type]).extend(array.reshape(-1).tolist())
    else:
        return numpy_helper.from_array(array, name)
    return tensor


def unpacked(tensor: onnx.TensorProto, marked: bool) -> np.ndarray | None:
    """The content, if it is packed. Only half floats show that by their length."""
    if tensor.data_type not in _PACKED or not len(words := getattr(tensor, _PACKED[tensor.data_type][0])):
        return None
    count, dtype = int(np.prod(tensor.dims, dtype=object)), as_dtype(tensor.data_type)
    content = np.array(words, _PACKED[tensor.data_type][1]).view(dtype)
    if tensor.data_type == _T.FLOAT16:
        packed = len(words) == -(-count // 2) != count
    else:
        packed = marked and len(words) == count and not content[count:].any()
    return content[:count].reshape(tensor.dims) if packed else None


def unpack(graph: onnx.GraphProto, marked: bool) -> None:
    for tensor in protos.dense_tensors(graph):
        if (array := unpacked(tensor, marked)) is not None:
            tensor.ClearField(_PACKED[tensor.data_type][0])
            tensor.raw_data = array.tobytes()


def add_outputs(graph: onnx.GraphProto) -> None:
    """PopART fetches anchors, so its models need no outputs. One that has none gets its nodes' unread results."""
    if not graph.output:
        read = {name for node in graph.node for name in protos.names_read(node)}
        last = (name for node in graph.node if read.isdisjoint(node.output) for name in node.output[:1] if name)
        declared = {value.name: value for value in graph.value_info}
        graph.output.extend(declared.get(name, onnx.ValueInfoProto(name=name)) for name in last)


def inline_calls(graph: onnx.GraphProto) -> None:
    """Each Call becomes its callee's nodes. They take its stage, and its other annotations where they have none."""
    if any(x.name == MARK for node in graph.node if any(protos.subgraphs(node)) for x in node.attribute):
        _name_apart(graph, protos.names_bound(graph))
    _inline(graph)


def _name_apart(graph: onnx.GraphProto, taken: set[str]) -> None:
    """In PopART a subgraph may repeat any name, and a branch lists the tensors that it reads as its inputs."""
    for node in graph.node:
        for body in protos.subgraphs(node):
            if node.op_type == "If":
                stored_names = {tensor.name for tensor in body.initializer}
                own = [value for value in body.input if value.name in stored_names]
                body.ClearField("input")
                body.input.extend(own)
            bound, names = protos.names_bound(body) - {""}, {}
            for name in sorted(bound & taken):
                candidates = (f"{name}/inner{number}" for number in itertools.count(len(taken)))
                names[name] = next(x for x in candidates if x not in taken and x not in bound)
            taken |= bound | set(names.values())
            for value in (*body.input, *body.output, *body.initializer, *body.value_info):
                value.name = names.get(value.name, value.name)
            for inner in body.node:
                _rename(inner, names)
            _name_apart(body, taken)


def _inline(graph: onnx.GraphProto) -> None:
    nodes: list[onnx.NodeProto] = []
    for node in graph.node:
        for body in protos.subgraphs(node):
            _inline(body)
        nodes += _called(node) if protos.full_name(node) == f"{GRAPHCORE}.Call" else [node]
    if any(protos.full_name(node) == f"{GRAPHCORE}.Call" for node in graph.node):
        nodes = list(map(protos.copied, nodes))
        graph.ClearField("node")
        graph.node.extend(nodes)


def _called(call: onnx.NodeProto) -> list[onnx.NodeProto]:
    body = protos.copied(next(protos.subgraphs(call), onnx.GraphProto()))
    stored_names = {tensor.name for tensor in body.initializer}
    formals = [value.name for value in body.input if value.name not in stored_names]
    if (len(formals), len(body.output)) != (len(call.input), len(call.output)):
        raise Error(
            f"{call.name or 'A Call'} has {len(call.input)} inputs and {len(call.output)} outputs, "
            f"and its callee {len(formals)} and {len(body.output)}."
        )
    if not call.output:
        return []
    own = (name for node in body.node for name in node.output if name)
    names = {name: f"{call.output[0]}/{name}" for name in itertools.chain(own, stored_names)}
    names |= dict(zip(formals, call.input, strict=True))
    nodes = [onnx.helper.make_node("Constant", [], [x.name], value=x) for x in body.initializer] + list(body.node)
    for node in nodes:
        _rename(node, names)
    for output, name in zip(body.output, call.output, strict=True):
        nodes.append(onnx.helper.make_node("Identity", [names.get(output.name, output.name)], [name]))
    for node in nodes:
        if any(x.name == POPART_STAGE for x in call.attribute):
            for stage in [x for x in node.attribute if x.name == POPART_STAGE]:
                node.attribute.remove(stage)
        node.name, present = "", {attribute.name for attribute in node.attribute}
        node.attribute.extend(x for x in call.attribute if x.name.startswith("__") and x.name not in present)
    return nodes


def _rename(node: onnx.NodeProto, names: dict[str, str]) -> None:
    for side in (node.input, node.output):
        side[:] = [names.get(name, name) for name in side]
    for body in protos.subgraphs(node):
        bound = protos.names_bound(body)
        outer = {old: new for old, new in names.items() if old not in bound}
        for inner in body.node:
            _rename(inner, outer)
        for output in body.output:
            output.name = outer.get(output.name, output.name)
