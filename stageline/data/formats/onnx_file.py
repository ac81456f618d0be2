"""Reads the weights back from an ONNX file that we exported."""

from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto

from stageline.data.binary import damaged, read_bytes
from stageline.data.formats import messages
from stageline.data.formats.tensors import Stored, Tensors
from stageline.ir.errors import Error
from stageline.ir.external import stored_array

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
    try:
        return stored_array(tensor, path)
    except (ValueError, TypeError, KeyError, RuntimeError) as error:
        raise Error(f"{path}: cannot read {tensor.name!r}: {error}") from None
