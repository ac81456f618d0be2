"""Which of a model's initializers are its parameters."""

import numpy as np
import onnx

from stageline.ir import annotations
from stageline.ir.dtypes import is_float

# Float inputs that configure an operator, and so are never parameters.
_SETTINGS = {
    "Resize": (1, 2),
    "Upsample": (1,),
    "BatchNormalization": (3, 4),
    "OneHot": (1, 2),
    "Dropout": (1,),
    "SoftmaxCrossEntropyLoss": (2,),
    "NegativeLogLikelihoodLoss": (2,),
}


def parameter_names(model: onnx.ModelProto, arrays: dict[str, np.ndarray]) -> list[str]:
    """Those made by `Builder.weight`, and other float initializers that are neither scalars nor settings."""
    settings = {
        name for node in model.graph.node for i, name in enumerate(node.input) if i in _SETTINGS.get(node.op_type, ())
    }
    return [
        tensor.name
        for tensor in model.graph.initializer
        if is_float(arrays[tensor.name].dtype) and (_is_marked(tensor) or (tensor.dims and tensor.name not in settings))
    ]


def _is_marked(tensor: onnx.TensorProto) -> bool:
    return any((entry.key, entry.value) == annotations.WEIGHT for entry in tensor.metadata_props)


def transposed_copies(graph: onnx.GraphProto, arrays: dict[str, np.ndarray]) -> dict[str, str]:
    """For each matrix that is only a tied embedding stored again, transposed: the embedding's name.

    Exporters fold the transpose, and trained apart the two would drift. Equal content alone does not make a tie,
    because layers may start as copies or as zeros. So one must be looked up, and the other multiplied by.
    """
    foreign = {
        x.name for x in graph.initializer if len(x.dims) == 2 and is_float(arrays[x.name].dtype) and not _is_marked(x)
    }

    def read_by(ops: tuple[str, ...], position: int) -> list[str]:
        read = (name for node in graph.node if node.op_type in ops for name in node.input[position : position + 1])
        return [name for name in dict.fromkeys(read) if name in foreign]

    tables = read_by(("Gather",), 0)
    return {
        name: table
        for name in read_by(("MatMul", "Gemm"), 1)
        for table in reversed(tables)
        if name not in tables
        and np.array_equal(arrays[name], arrays[table].T)
        and len(np.unique(arrays[table][-8:])) > 2
    }
