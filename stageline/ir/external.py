"""Tensors that a model keeps in files beside it. The model says where, so that is not trusted."""

import math
import os
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from stageline.ir import protos
from stageline.ir.dtypes import as_dtype
from stageline.ir.errors import Error
from stageline.ir.files import check_not_a_pointer

_SHARED_BLOBS = "blobs/.huggingface-shared-blobs"  # marks a cache in which all repositories share their large files


def stored_array(tensor: onnx.TensorProto, model: Path | None) -> np.ndarray:
    """The tensor is left as it is, so that external data is held only once."""
    if tensor.data_location == tensor.EXTERNAL:
        load_external_data(tensor := protos.copied(tensor), model)
    return numpy_helper.to_array(tensor)


def load_external_data(tensor: onnx.TensorProto, model: Path | None) -> None:
    """Reads no more than the tensor's shape calls for. `model` is the file that the tensor came from."""
    if tensor.data_location != tensor.EXTERNAL:
        return
    if model is None:
        raise Error(f"The tensor {tensor.name!r} is in an external file. Pass the model's path, so that it is found.")
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, offset = entries.get("location", ""), entries.get("offset", "0")
    try:
        with _beside(model, location).open("rb") as file:
            start, most = int(offset), math.prod(tensor.dims) * as_dtype(tensor.data_type).itemsize
            left = os.fstat(file.fileno()).st_size - start
            length = int(entries.get("length", min(most, left)))  # types of less than a byte take less
            if start < 0 or not 0 <= length <= min(most, left):
                raise ValueError(f"its length is {length}, its shape takes {most} and the file has {left} bytes left")
            file.seek(start)
            tensor.raw_data = file.read(length)
    except (OSError, ValueError, TypeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise Error(f"{model}: cannot read {tensor.name!r} from {location!r}, offset {offset}: {cause}.") from None
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")


def stored_files(model: onnx.ModelProto, path: Path) -> list[Path]:
    """The model's own file, and those of its initializers that exist."""
    places = {str(x.value) for tensor in model.graph.initializer for x in tensor.external_data if x.key == "location"}
    return [file for file in (path, *(path.parent / place for place in places)) if os.path.isfile(file)]


def _beside(model: Path, location: str) -> Path:
    path, folder = (Path(os.path.realpath(x)) for x in (model.parent / location, model.parent))
    named = Path(os.path.normpath(folder / location))
    if os.path.isabs(location) or not named.is_relative_to(folder):
        raise ValueError("that is outside the model's folder")
    if not path.is_relative_to(folder) and not stored_together(model, path):
        raise ValueError("that is a link to outside the model's folder. Copy the file in")
    if not path.is_file():
        raise ValueError("there is no such file")
    check_not_a_pointer(model.parent / location)
    return path


def stored_together(model: Path, data: Path) -> bool:
    """Whether the two files' links end in one folder, or among the blobs of one Hugging Face cache."""
    model, data = Path(os.path.realpath(model)), Path(os.path.realpath(data))
    cache = _cache_of(model)
    return model.parent == data.parent or (cache is not None and cache == _cache_of(data))


def _cache_of(blob: Path) -> Path | None:
    """A blob is CACHE/REPOSITORY/blobs/HASH, or if repositories share it, CACHE/blobs/PREFIX/HASH."""
    cache = blob.parent.parent.parent
    return cache if "blobs" in blob.parts[-3:-1] and os.path.isfile(cache / _SHARED_BLOBS) else None
