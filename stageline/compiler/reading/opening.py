"""A model as untrusted input: its file, what it claims about its own size, and the data that lies beside it."""

import math
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, numpy_helper

from stageline.ir import annotations, limits, popart_files, protos
from stageline.ir.dtypes import as_dtype
from stageline.ir.errors import Error
from stageline.ir.files import PathLike, as_path, check_not_a_pointer


def open_model(given: onnx.ModelProto | PathLike, hollow: bool = False) -> tuple[onnx.ModelProto, str | None]:
    """A model that is within the limits, and its folder if it came from a file. External data is not yet read."""
    model, folder = given, None
    if isinstance(given, str | os.PathLike):
        model, folder = _read(as_path(given)), str(Path(given).parent)
    if not isinstance(model, onnx.ModelProto) or not _has_results(model):
        raise Error("The model must be an onnx.ModelProto that has outputs, or the path of one.")
    _check_format(model)
    _check_text(*(x.name for x in (*model.graph.input, *model.graph.output, *model.graph.initializer)))
    _Census(model).count(model.graph.node)
    held = (x for x in protos.tensors(model) if not (hollow and is_marked_weight(x)))
    limits.check_memory("The model's tensors", sum(map(_declared_bytes, held)))
    return model, folder


def is_marked_weight(tensor: onnx.TensorProto | onnx.SparseTensorProto) -> bool:
    return isinstance(tensor, onnx.TensorProto) and annotations.read_role(tensor) == annotations.WEIGHT


def stored_array(tensor: onnx.TensorProto, folder: str | None) -> np.ndarray:
    """The tensor is left as it is, so that external data is held only once."""
    if external_data_helper.uses_external_data(tensor):
        load_external_data(tensor := protos.copied(tensor), folder)
    return numpy_helper.to_array(tensor)


def load_external_data(tensor: onnx.TensorProto, folder: str | None) -> None:
    """ONNX sees to it that the data is in a plain file inside the folder, and that the file is long enough."""
    if not external_data_helper.uses_external_data(tensor):
        return
    if folder is None:
        raise Error(f"The tensor {tensor.name!r} is in an external file. Pass the model's path, so that it is found.")
    location = next((entry.value for entry in tensor.external_data if entry.key == "location"), "")
    if Path(os.path.realpath(path := Path(folder, location))).is_relative_to(os.path.realpath(folder)):
        check_not_a_pointer(path)
    external_data_helper.load_external_data_for_tensor(tensor, folder)
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")


def _read(path: Path) -> onnx.ModelProto:
    check_not_a_pointer(path)
    try:
        if (size := path.stat().st_size) > onnx.checker.MAXIMUM_PROTOBUF or path.is_char_device():
            raise Error(f"{path} is not an ONNX model: it is {'over 2 GB' if size else 'a device'}.")
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}.") from None
    except DecodeError:
        raise Error(f"{path} is not an ONNX model, or is cut short.") from None
    if not _has_results(model):
        raise Error(f"{path} is not an ONNX model with outputs.")
    return model


def _has_results(model: onnx.ModelProto) -> bool:
    return bool(model.graph.output) or popart_files.is_marked(model)


def _check_format(model: onnx.ModelProto) -> None:
    key, version = annotations.FORMAT
    for entry in model.metadata_props:
        if entry.key == key and entry.value != version:
            raise Error(f"The model is in Stageline's format {entry.value}, and this release reads {version}. Upgrade.")


def _check_text(*names: str | bytes) -> None:
    for name in (name for name in names if isinstance(name, bytes)):
        raise Error(f"The model is damaged: the name {name!r} is not UTF-8.")


def _declared_bytes(tensor: onnx.TensorProto | onnx.SparseTensorProto) -> int:
    values, dims = tensor if isinstance(tensor, onnx.TensorProto) else tensor.values, list(tensor.dims)
    if len(dims) > limits.MOST_AXES or min(dims, default=0) < 0:
        raise Error(f"The tensor {values.name!r} claims the impossible shape {dims}.")
    size = math.prod(dims) * (as_dtype(values.data_type).itemsize if values.data_type else 0)
    limits.check_memory(f"The tensor {values.name!r}, of shape {dims},", size)
    return size


class _Census:
    """Counts the nodes that inlining would make. Functions that call each other twice over make a great many."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._functions = {(x.domain, x.name, x.overload): x for x in model.functions}
        self._counts: dict[tuple[tuple[str, str, str], int], int] = {}

    def count(self, nodes: Iterable[onnx.NodeProto], depth: int = 0, calls: int = 0) -> int:
        if depth > limits.DEEPEST_SUBGRAPH:
            raise Error(f"The model's subgraphs are nested more than {limits.DEEPEST_SUBGRAPH} deep.")
        if calls > limits.DEEPEST_FUNCTION:
            raise Error(f"The model's functions call themselves, or nest more than {limits.DEEPEST_FUNCTION} deep.")
        total = 0
        for node in nodes:
            _check_text(node.name, node.op_type, node.domain, *node.input, *node.output)
            own = 1 + sum(self.count(body.node, depth + 1, calls) for body in protos.subgraphs(node))
            if (name := (node.domain, node.op_type, node.overload)) in self._functions:
                if (name, depth) not in self._counts:
                    self._counts[name, depth] = self.count(self._functions[name].node, depth, calls + 1)
                own *= max(self._counts[name, depth], 1)  # each of its nodes may take a subgraph that it is given
            if (total := total + own) > limits.MOST_NODES:
                raise limits.too_many_nodes()
        return total
