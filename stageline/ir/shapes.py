"""The types of a whole model's tensors, with their symbolic sizes."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from stageline.ir import protos
from stageline.ir.dtypes import onnx_type
from stageline.ir.errors import Error

_MOST_SHOWN = 64  # elements of an initializer that may be a shape


def inferred_types(skeleton: onnx.ModelProto, arrays: Mapping[str, np.ndarray]) -> dict[str, onnx.TypeProto]:
    """What ONNX can tell of each tensor in a model whose initializers are set apart as `arrays`."""
    model = onnx.ModelProto()
    model.CopyFrom(skeleton)
    graph, declared = model.graph, {value.name for value in skeleton.graph.input}
    nodes = protos.in_running_order(skeleton.graph.node, {*declared, *arrays})
    graph.ClearField("node")
    graph.node.extend(nodes)
    for name, array in arrays.items():
        if array.size <= _MOST_SHOWN:
            graph.initializer.append(numpy_helper.from_array(array, name))
        if name not in declared:
            graph.input.append(helper.make_tensor_value_info(name, onnx_type(array.dtype), array.shape))
    try:
        graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise Error(f"Cannot work out the types of the model's tensors: {error}") from None
    return {value.name: value.type for value in (*graph.value_info, *graph.input, *graph.output)}
