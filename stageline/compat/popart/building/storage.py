"""Opening and saving models as PopART does, with external weights at the very paths that a program gave."""

import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from stageline.data.binary import read_bytes, read_span
from stageline.frontend.dialects import popart_files
from stageline.ir import protos
from stageline.ir.dtypes import as_dtype
from stageline.ir.errors import Error
from stageline.ir.external import stored_together
from stageline.ir.files import PathLike, as_path, atomic

_written: set[Path] = set()  # the data files that this process has made


def location(tensor: onnx.TensorProto) -> str | None:
    return _entries(tensor).get("location") if tensor.data_location == tensor.EXTERNAL else None


def _entries(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _offset(tensor: onnx.TensorProto) -> int:
    return int(_entries(tensor).get("offset", 0)) if location(tensor) else 0


class Stored:
    """A model, from bytes or from a file."""

    def __init__(self, given: Any) -> None:
        self.file: Path | None = None
        if isinstance(given, str | os.PathLike):
            try:
                self.file, given = Path(given).absolute(), read_bytes(as_path(given))
            except Error as error:
                raise Error(f"Failed to load a ModelProto: {str(error)[:500]}") from None
        try:
            self.model = (
                protos.copied(given) if isinstance(given, onnx.ModelProto) else onnx.ModelProto.FromString(given)
            )
        except (DecodeError, TypeError):
            raise Error("Failed to load a ModelProto: give a serialised ONNX model, or the path of one.") from None
        if not self.model.HasField("graph"):
            raise Error("Failed to load a ModelProto: what was given is empty, or has no graph.")
        self.marked = popart_files.is_marked(self.model) or self.model.producer_name == "popart"

    def arrays(self) -> dict[str, np.ndarray]:
        return {tensor.name: self.content(tensor) for tensor in self.model.graph.initializer}

    def content(self, tensor: onnx.TensorProto) -> np.ndarray:
        try:
            if place := location(tensor):
                dtype, count = as_dtype(tensor.data_type), math.prod(tensor.dims)
                data = read_span(self._found(place), _offset(tensor), count * dtype.itemsize, repr(tensor.name))
                return np.frombuffer(data, dtype).reshape(tensor.dims).copy()
            packed = popart_files.unpacked(tensor, self.marked)
            return numpy_helper.to_array(tensor) if packed is None else packed
        except (OSError, ValueError, TypeError, MemoryError) as error:
            raise Error(f"Cannot read the tensor {tensor.name!r}: {error}") from None

    def is_beside(self, place: str) -> bool:
        """Whether the place counts from the model's folder, as in ONNX, and not from the present one, as in PopART."""
        return self._found(place) != Path(place).resolve()

    def _found(self, place: str) -> Path:
        """Weights must be in or below the model's folder or the present one, unless this process wrote them."""
        folders = [folder.resolve() for folder in (self.file and self.file.parent, Path.cwd()) if folder]
        for named in filter(Path.is_file, (folder / place for folder in folders)):
            path = named.resolve()
            inside = Path(os.path.normpath(named)).is_relative_to(folders[0])
            cached = inside and self.file and stored_together(self.file, path)
            if path in _written or cached or any(map(path.is_relative_to, folders)):
                return path
            raise Error(f"The model's external data, {place}, lies outside its folder and the present one.")
        raise Error(
            f"Unrecognised file name '{place}', expected externally stored tensor data. The file does not exist."
        )


def check_new_file(path: PathLike) -> None:
    if os.path.lexists(path):
        raise Error(f"Cannot save tensors externally to '{path}': the file already exists.")
    if not Path(path).absolute().parent.is_dir():
        raise Error(f"Cannot save tensors externally to '{path}': its directory does not exist.")


def store(
    tensors: Iterable[onnx.TensorProto], arrays: Mapping[str, np.ndarray], place: str, folder: PathLike = os.curdir
) -> None:
    """Writes the tensors' contents to one file. Each keeps any offset that it has, which other protos may hold too."""
    path = Path(folder, place)
    with atomic(path) as scratch, scratch.open("wb") as file:
        for tensor in sorted(tensors, key=lambda tensor: _offset(tensor) if location(tensor) else math.inf):
            name, array, offset = tensor.name, arrays[tensor.name], max(_offset(tensor), file.tell())
            file.seek(offset)
            file.write(array.tobytes())
            tensor.CopyFrom(popart_files.stored(array.reshape(-1)[:0], name))
            tensor.dims[:], tensor.data_location = array.shape, tensor.EXTERNAL
            for key, value in {"location": place, "length": array.nbytes, "offset": offset}.items():
                tensor.external_data.add(key=key, value=str(value))
    _written.add(path.resolve())


def save(model: onnx.ModelProto, path: PathLike) -> None:
    with atomic(path) as scratch:
        scratch.write_bytes(model.SerializeToString())
