"""Half floats in a node's attributes and subgraphs, as the float32 that a CPU computes them in."""

import onnx
from onnx import numpy_helper

from stageline.ir import protos
from stageline.ir.dtypes import FLOAT32, HALF_FLOATS, onnx_type

_HALF_TYPES = [onnx_type(dtype) for dtype in HALF_FLOATS]


def widen(nodes: list[onnx.NodeProto]) -> None:
    for node in protos.all_nodes(nodes):
        for attribute in node.attribute:
            if attribute.name in ("to", "dtype", "output_dtype") and attribute.i in _HALF_TYPES:
                attribute.i = onnx.TensorProto.FLOAT
            _widen_tensor(attribute.t)
        for body in protos.subgraphs(node):
            for tensor in body.initializer:
                _widen_tensor(tensor)
            for value in (*body.input, *body.output, *body.value_info):
                if value.type.tensor_type.elem_type in _HALF_TYPES:
                    value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT


def _widen_tensor(tensor: onnx.TensorProto) -> None:
    if tensor.data_type in _HALF_TYPES:
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(FLOAT32), tensor.name))
