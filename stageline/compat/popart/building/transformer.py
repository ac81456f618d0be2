"""`GraphTransformer`: changes to a finished model, such as the types of its tensors."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from stageline.compat.popart.building import storage
from stageline.compat.popart.errors import translating
from stageline.frontend.dialects import popart_files
from stageline.ir import protos
from stageline.ir.dtypes import as_dtype, is_float
from stageline.ir.errors import Error
from stageline.ir.files import PathLike

_TYPE_ATTRIBUTES = ("to", "dtype", "data_type")
_NORM_OUTPUTS = 5


@translating
class GraphTransformer:
    def __init__(self, modelProtoOrFilename: Any) -> None:
        self._stored = storage.Stored(modelProtoOrFilename)
        self._graph = self._stored.model.graph

    def getModelProto(self) -> bytes:
        return self._stored.model.SerializeToString()

    def saveInitializersExternally(self, ids: Sequence[str], filename: PathLike) -> None:
        self._stored.store_externally(ids, filename)

    def removeUnusedInputs(self) -> None:
        read = {name for node in self._graph.node for name in protos.names_read(node)}
        self._remove({x.name for x in self._graph.input} - read - {x.name for x in self._graph.output})

    def prepareNodesForTraining(self) -> None:
        """Gives each batch norm the outputs that put it in training mode."""
        for node in self._graph.node:
            if node.op_type == "BatchNormalization":
                node.output.extend(f"{node.output[0]}/statistic{n}" for n in range(len(node.output), _NORM_OUTPUTS))

    def convertInitializersToConstants(self, ids: Sequence[str]) -> None:
        tensors = {tensor.name: tensor for tensor in self._graph.initializer}
        for name in ids:
            if name not in tensors:
                raise Error(f"TensorId {name} not in the model initalizers")
        for name in reversed(dict.fromkeys(ids)):
            value = popart_files.stored(self._stored.content(tensors[name]), name)
            self._graph.node.insert(0, onnx.helper.make_node("Constant", [], [name], name, value=value))
        self._remove(set(ids))

    def convertAllFixedPointInitializersToConstants(self) -> None:
        whole = [tensor.name for tensor in self._graph.initializer if not is_float(as_dtype(tensor.data_type))]
        self.convertInitializersToConstants(whole)

    def convertFloatsToHalfs(self) -> None:
        self._convert(TensorProto.FLOAT, TensorProto.FLOAT16)

    def convertDoublesToFloats(self) -> None:
        self._convert(TensorProto.DOUBLE, TensorProto.FLOAT)

    def convertDoublesToHalfs(self) -> None:
        self._convert(TensorProto.DOUBLE, TensorProto.FLOAT16)

    def convertBFloats16ToFloat32(self) -> None:
        self._convert(TensorProto.BFLOAT16, TensorProto.FLOAT)

    def convertUINT8ToINT32(self) -> None:
        self._convert(TensorProto.UINT8, TensorProto.INT32)

    def convertUINT16ToINT32(self) -> None:
        self._convert(TensorProto.UINT16, TensorProto.INT32)

    def convertINT8ToINT32(self) -> None:
        self._convert(TensorProto.INT8, TensorProto.INT32)

    def convertINT16ToINT32(self) -> None:
        self._convert(TensorProto.INT16, TensorProto.INT32)

    def convertINT64ToINT32(self, clip: bool = False) -> None:
        self._convert(TensorProto.INT64, TensorProto.INT32, clip)

    def _remove(self, names: set[str]) -> None:
        for field in (self._graph.input, self._graph.initializer):
            for position in reversed(range(len(field))):
                if field[position].name in names:
                    del field[position]

    def _convert(self, old: int, new: int, clip: bool = False) -> None:
        tensors = [tensor for tensor in protos.dense_tensors(self._graph) if tensor.data_type == old]
        arrays = [_fitted(self._stored.content(tensor), as_dtype(new), clip) for tensor in tensors]
        for tensor, array in zip(tensors, arrays, strict=True):
            write = popart_files.stored if self._stored.marked else onnx.numpy_helper.from_array
            tensor.CopyFrom(write(array, tensor.name))
        for graph in _graphs(self._graph):
            for value in (*graph.input, *graph.output, *graph.value_info):
                if value.type.tensor_type.elem_type == old:
                    value.type.tensor_type.elem_type = new
            for attribute in (x for node in graph.node for x in node.attribute):
                if attribute.name in _TYPE_ATTRIBUTES and attribute.i == old:
                    attribute.i = new


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in protos.all_nodes(graph.node):
        yield from protos.subgraphs(node)


def _fitted(array: np.ndarray, dtype: np.dtype, clip: bool) -> np.ndarray:
    if array.dtype != np.int64:
        return array.astype(dtype)
    within = np.asarray(array.clip(np.iinfo(dtype).min, np.iinfo(dtype).max))
    if not clip and (within != array).any():
        raise Error(
            "In convertINT64TensorToINT32, cannot cast int64 to int32: number is too large. "
            "To convert it all the same, set 'clip' to True."
        )
    return within.astype(dtype)
