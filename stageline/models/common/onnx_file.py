"""Reads the weights back from an ONNX file that we exported."""

import os
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from stageline.data import messages
from stageline.data.binary import damaged, read_bytes, read_span
from stageline.data.tensors import Stored, Tensors
from stageline.ir.errors import Error

_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)


def read_onnx(path: Path) -> tuple[Tensors, dict[str, str]]:
    """The initializers, and the metadata."""
    model = messages.parse(onnx.ModelProto, read_bytes(path), path)
    if not model.HasField("graph"):
        raise damaged(path, 0, "not an ONNX model.")
    stored = {
        str(tensor.name): Stored(
            tuple(tensor.dims),
            partial(_read, path, tensor),
            is_weight=tensor.data_type in _FLOATS and bool(tensor.dims),
        )
        for tensor in model.graph.initializer
    }
    return Tensors(path, stored), {entry.key: entry.value for entry in model.metadata_props}


def _read(path: Path, tensor: TensorProto) -> np.ndarray:
    # Loading external data rewrites the message, and the model should not keep a second copy of every weight.
    loaded = TensorProto()
    loaded.CopyFrom(tensor)
    external = {entry.key: entry.value for entry in tensor.external_data}
    try:
        return numpy_helper.to_array(loaded, str(path.parent))  # refuses external data outside that folder
    except (onnx.checker.ValidationError, OSError, ValueError, TypeError, KeyError, RuntimeError) as error:
        if (name := external.get("location")) in os.listdir(path.parent) and (path.parent / name).is_file():
            read_span(path.parent / name, 0, 0, "its data")  # which knows a Git LFS pointer
        place = f" from {external.get('location')!r}, offset {external.get('offset', 0)}" if external else ""
        raise Error(f"{path}: cannot read {tensor.name!r}{place}: {error}") from None
