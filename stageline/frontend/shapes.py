"""The types of a whole model's tensors, with their symbolic sizes.

A file's declarations are not always true. An axis that is made dynamic by hand leaves them at its old size.
"""

from collections.abc import Iterator, Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from stageline.ir import protos
from stageline.ir.dtypes import onnx_type
from stageline.ir.errors import Error
from stageline.ir.operators import agree

Types = dict[str, onnx.TypeProto]

_MOST_SHOWN = 64  # elements of an initializer that may be a shape
_TRIAL_SIZE = 352  # for open axes: it can be halved five times, and few files are made for it


def inferred_types(skeleton: onnx.ModelProto, arrays: Mapping[str, np.ndarray]) -> Types:
    """What ONNX can tell of each tensor in a model whose initializers are set apart as `arrays`.

    Declared shapes fill the gaps, unless they are stale.
    """
    model = protos.copied(skeleton)
    forget_stale_shapes(model, arrays)
    return _inferred(model, arrays)


def derived_types(skeleton: onnx.ModelProto, arrays: Mapping[str, np.ndarray]) -> Types:
    """The same, but every shape follows from those of the inputs."""
    model = protos.copied(skeleton)
    for value in _declared(model.graph):
        value.type.tensor_type.ClearField("shape")
    return _inferred(model, arrays)


def forget_stale_shapes(model: onnx.ModelProto, arrays: Mapping[str, np.ndarray]) -> None:
    """If any declared shape is stale, all are derived again from the inputs."""
    if not _has_stale_shapes(model, arrays):
        return
    derived = derived_types(model, arrays)
    for value in _declared(model.graph):
        tensor, known = value.type.tensor_type, derived.get(value.name, onnx.TypeProto()).tensor_type
        if known.HasField("shape"):
            tensor.shape.CopyFrom(known.shape)
        else:  # ONNX cannot tell, so keep the rank and the features, which are on the last of several axes
            for size in tensor.shape.dim[:-1] or tensor.shape.dim:
                size.Clear()


def _has_stale_shapes(model: onnx.ModelProto, arrays: Mapping[str, np.ndarray]) -> bool:
    """Gives the open axes a size, and looks for a declared shape that is then wrong."""
    trial = protos.copied(model)
    sizes = (size for value in trial.graph.input for size in value.type.tensor_type.shape.dim)
    open_sizes = [size for size in sizes if not size.HasField("dim_value") or size.dim_value < 0]
    for size in open_sizes:
        size.dim_value = _TRIAL_SIZE
    inner = _shapes({value.name: value.type for value in model.graph.value_info if value.name not in arrays})
    if open_sizes and inner and all(isinstance(size, int) for shape in inner.values() for size in shape):
        return True  # even where ONNX cannot follow the first operator, some tensor must have the open axis
    declared = inner | _shapes({value.name: value.type for value in model.graph.output})
    found = _shapes(derived_types(trial, arrays))
    return any(not agree(shape, found[name]) for name, shape in declared.items() if name in found)


def _shapes(types: Types) -> dict[str, tuple[object, ...]]:
    values = (protos.typed_value(name, proto) for name, proto in types.items())
    return {value.name: value.shape for value in values if not value.opaque}


def _declared(graph: onnx.GraphProto) -> Iterator[onnx.ValueInfoProto]:
    """The tensors that are declared with a shape, apart from the main graph's inputs."""
    inputs = {value.name for value in graph.input}
    values = [value for value in (*graph.value_info, *graph.output) if value.name not in inputs]
    for node in protos.all_nodes(graph.node):
        for body in protos.subgraphs(node):
            values += [*body.input, *body.value_info, *body.output]
    return (value for value in values if value.type.tensor_type.HasField("shape"))


def _inferred(model: onnx.ModelProto, arrays: Mapping[str, np.ndarray]) -> Types:
    """Changes the model."""
    graph, declared = model.graph, {value.name for value in model.graph.input}
    nodes = protos.in_running_order(graph.node, {*declared, *arrays})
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
    return {value.name: value.type for value in (*graph.value_info, *graph.output, *graph.input)}
