"""ONNX's messages: translating to and from our values and nodes, and walking them."""

import functools
import heapq
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from stageline.ir.dtypes import OBJECT, as_dtype, onnx_type
from stageline.ir.errors import Error
from stageline.ir.graph import Domains, Node, Value
from stageline.ir.operators import MICROSOFT
from stageline.ir.sizes import Size

_UNTYPED = onnx.TypeProto(denotation="unknown").SerializeToString()
# What converters write for a size that has no name. Shape inference numbers its own afresh in each call.
_NAMELESS = re.compile(r"|none|null|unk|unknown|unset|undefined|dyn|dynamic|any|[?*_-]|-1|unk__.*", re.IGNORECASE)


def full_name(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def copied(message: Any) -> Any:
    copy = type(message)()
    copy.CopyFrom(message)
    return copy


def type_proto(value: Value) -> onnx.TypeProto:
    if value.opaque:
        return onnx.TypeProto.FromString(value.opaque)
    return helper.make_tensor_type_proto(
        onnx_type(value.dtype), [None if isinstance(x, Size) else x for x in value.shape]
    )


def value_info(name: str, value: Value) -> onnx.ValueInfoProto:
    return helper.make_value_info(name, type_proto(value))


def typed_value(name: str, proto: onnx.TypeProto) -> Value:
    tensor = proto.tensor_type
    dtype = as_dtype(tensor.elem_type) if tensor.elem_type else OBJECT
    if not tensor.HasField("shape"):
        return Value(name, dtype, (), opaque=proto.SerializeToString() or _UNTYPED)
    return Value(name, dtype, tuple(_size(dim) for dim in tensor.shape.dim))


def _size(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return dim.dim_param if isinstance(dim.dim_param, str) and not _NAMELESS.fullmatch(dim.dim_param) else None


@functools.cache
def attribute_kinds(op: str, opset: int) -> dict[str, str]:
    """The attributes of a standard operator, each with its kind: "INT", "FLOATS" and so on."""
    declared: dict[str, Any] = onnx.defs.get_schema(op, opset).attributes
    return {name: attribute.type.name for name, attribute in declared.items()}


def node_proto(node: Node, opset: int, name_of: Callable[[Value], str]) -> onnx.NodeProto:
    domain, _, op_type = node.op.rpartition(".")
    explicit = node.inputs[: len(node.inputs) - len(node.captured)]
    inputs = [name_of(value) if value else "" for value in explicit]
    proto = helper.make_node(op_type, inputs, [name_of(v) for v in node.outputs], node.name, domain=domain or None)
    declared = {} if domain else attribute_kinds(op_type, opset)
    for name, value in node.attrs.items():
        kind = AttributeProto.AttributeType.Value(declared[name]) if name in declared else None
        if isinstance(value, np.ndarray):
            value = numpy_helper.from_array(value)
        if kind or not isinstance(value, tuple) or value:  # an empty list of no known kind is as good as none
            proto.attribute.append(helper.make_attribute(name, value, attr_type=kind))
    return proto


def attribute_value(attribute: AttributeProto) -> Any:
    """An attribute as plain Python: text for bytes, tuples for lists, arrays for tensors."""

    def plain(item: Any) -> Any:
        if isinstance(item, onnx.TensorProto):
            return numpy_helper.to_array(item)
        return item.decode(errors="replace") if isinstance(item, bytes) else item

    value = helper.get_attribute_value(attribute)
    return tuple(map(plain, value)) if isinstance(value, list) else plain(value)


def real_attributes(node: onnx.NodeProto) -> list[AttributeProto]:
    """The attributes less PopART's annotations and hints, whose names start with two underscores."""
    return [attribute for attribute in node.attribute if not attribute.name.startswith("__")]


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def names_read(node: onnx.NodeProto) -> list[str]:
    """The node's inputs, and what its subgraphs capture."""
    return [name for name in node.input if name] + [name for body in subgraphs(node) for name in free_names(body)]


def readers(nodes: Iterable[onnx.NodeProto]) -> dict[str, list[onnx.NodeProto]]:
    found = defaultdict(list)
    for node in nodes:
        for name in dict.fromkeys(node.input):
            found[name].append(node)
    return found


def names_bound(graph: onnx.GraphProto) -> set[str]:
    made = (name for node in graph.node for name in node.output if name)
    return {*made, *(value.name for value in graph.input), *(tensor.name for tensor in graph.initializer)}


def free_names(graph: onnx.GraphProto) -> list[str]:
    """The names that a subgraph takes from the graphs around it."""
    bound = names_bound(graph)
    read = [name for node in graph.node for name in names_read(node)] + [value.name for value in graph.output]
    return [name for name in dict.fromkeys(read) if name not in bound]


def renamed(node: onnx.NodeProto, names: Mapping[str, str]) -> onnx.NodeProto:
    """A copy in which these tensors have new names, in its subgraphs too."""
    node = copied(node)
    for each in all_nodes([node]):
        each.input[:] = [names.get(name, name) for name in each.input]
        each.output[:] = [names.get(name, name) for name in each.output]
        for value in (x for body in subgraphs(each) for x in (*body.input, *body.output, *body.initializer)):
            value.name = names.get(value.name, value.name)
    return node


def nodes_needed(nodes: Sequence[onnx.NodeProto], names: Iterable[str]) -> list[tuple[int, onnx.NodeProto]]:
    """The nodes that the named tensors are computed by, each with its position in `nodes`."""
    makers = {name: number for number, node in enumerate(nodes) for name in node.output}
    found, pending = set(), list(names)
    while pending:
        number = makers.get(pending.pop())
        if number is not None and number not in found:
            found.add(number)
            pending += names_read(nodes[number])
    return [(number, nodes[number]) for number in sorted(found)]


def in_running_order(nodes: Sequence[onnx.NodeProto], given: set[str]) -> list[onnx.NodeProto]:
    """The nodes in their own order, but for those that must wait for a later one."""
    made = set(given)
    for name in (name for node in nodes for name in node.output if name):
        if name in made:
            raise Error(f"The model defines the tensor {name!r} twice.")
        made.add(name)
    missing = [set(names_read(node)) - given for node in nodes]
    waiting = defaultdict(list)
    for number, names in enumerate(missing):
        for name in names:
            if name not in made:
                raise Error(f"{nodes[number].name or nodes[number].op_type} reads {name!r}, which nothing provides.")
            waiting[name].append(number)
    ready, ordered = [number for number, names in enumerate(missing) if not names], []
    while ready:
        ordered.append(nodes[heapq.heappop(ready)])
        for name in ordered[-1].output:
            for number in waiting.pop(name, ()):
                missing[number].remove(name)
                if not missing[number]:
                    heapq.heappush(ready, number)
    if waiting:
        raise Error(f"The model has a cycle, which {next(iter(waiting))!r} is on or behind.")
    return ordered


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The nodes, and those of their subgraphs."""
    for node in nodes:
        yield node
        for body in subgraphs(node):
            yield from all_nodes(body.node)


def tensors(part: onnx.ModelProto | onnx.GraphProto) -> Iterator[onnx.TensorProto | onnx.SparseTensorProto]:
    """The initializers and the attributes' tensors, at any depth."""
    if isinstance(part, onnx.ModelProto):
        yield from tensors(part.graph)
        attributes = [x for function in part.functions for x in function.attribute_proto]
        attributes += [x for function in part.functions for node in function.node for x in node.attribute]
    else:
        yield from (*part.initializer, *part.sparse_initializer)
        attributes = [x for node in part.node for x in node.attribute]
    for attribute in attributes:
        for field, content in attribute.ListFields():
            if field.name in ("t", "sparse_tensor", "tensors", "sparse_tensors"):
                yield from content if field.name.endswith("s") else [content]
            elif field.name in ("g", "graphs"):
                yield from (x for body in (content if field.name == "graphs" else [content]) for x in tensors(body))


def dense_tensors(part: onnx.ModelProto | onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    """The same, with a sparse tensor as its values and its indices."""
    for tensor in tensors(part):
        yield from [tensor] if isinstance(tensor, onnx.TensorProto) else (tensor.values, tensor.indices)


def fed_names(nodes: Iterable[onnx.NodeProto], fed: Iterable[str]) -> set[str]:
    """`fed`, and all that sorted `nodes` compute from the content, rather than the shapes, of those tensors."""
    found = set(fed)
    for node in nodes:
        if node.op_type not in ("Shape", "Size") and not found.isdisjoint(names_read(node)):
            found.update(node.output)
    return found


def make_model(graph: onnx.GraphProto, opset: int, domains: Domains = ()) -> onnx.ModelProto:
    """A model of the oldest IR version that its opset allows, so that the most readers accept it."""
    imports = [helper.make_opsetid("", opset)]
    version = max(4, helper.find_min_ir_version_for(imports))
    used = {node.domain for node in all_nodes(graph.node)}
    imports += [helper.make_opsetid(*entry) for entry in ({MICROSOFT: 1} | dict(domains)).items() if entry[0] in used]
    return helper.make_model(graph, opset_imports=imports, ir_version=version, producer_name="stageline")
