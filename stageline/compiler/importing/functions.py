"""Standard operators that are read as the function bodies which ONNX gives them."""

from typing import Any

import onnx

from stageline.ir import protos
from stageline.ops.tensor import Tensor

# ONNX Runtime has no kernel for most of these, and their bodies have gradients.
BY_FUNCTION = (
    "CausalConvWithState",
    "CenterCropPad",
    "GeGLU",
    "GroupedMatMul",
    "LinearAttention",
    "LogCumSumExp",
    "SwiGLU",
)


def function_body(node: onnx.NodeProto, inputs: list[Tensor | None], opset: int) -> onnx.GraphProto:
    """A graph that takes the inputs which the node has, and gives the outputs which it names."""
    schema: Any = onnx.defs.get_schema(node.op_type, opset)
    if schema.has_function:
        function = schema.function_body
    else:
        types = [
            (protos.type_proto(x.value) if x is not None else onnx.TypeProto()).SerializeToString() for x in inputs
        ]
        function = onnx.FunctionProto.FromString(schema.get_context_dependent_function(node.SerializeToString(), types))
    attributes = {name: declared.default_value for name, declared in schema.attributes.items()}
    attributes |= {attribute.name: attribute for attribute in node.attribute}
    for inner in protos.all_nodes(function.node):
        for attribute in (attribute for attribute in inner.attribute if attribute.ref_attr_name):
            name = attribute.name
            attribute.CopyFrom(attributes[attribute.ref_attr_name])
            attribute.name = name
    taken = [name for name, x in zip(function.input, inputs, strict=False) if x is not None]
    given = function.output[: len(node.output)]
    formals, results = ([onnx.ValueInfoProto(name=name) for name in names] for names in (taken, given))
    return onnx.helper.make_graph(function.node, node.op_type, formals, results)
