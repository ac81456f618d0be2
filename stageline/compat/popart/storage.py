"""Opening and saving models as PopART does, with external weights at the very paths that a program gave."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from stageline.ir import popart_files, protos
from stageline.ir.dtypes import as_dtype
from stageline.ir.errors import Error
from stageline.ir.files import PathLike, atomic

_written: set[Path] = set()  # the data files that this process has made


def location(tensor: onnx.TensorProto) -> str | None:
    return _entries(tensor).get("location") if tensor.data_location == tensor.EXTERNAL else None


def _entries(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


class Stored:
    """A model, from bytes or from a file."""

    def __init__(self, given: Any) -> None:
        self.folder: Path | None = None
        if isinstance(given, str | os.PathLike):
            try:
                self.folder, given = Path(given).absolute().parent, Path(given).read_bytes()
            except (OSError, ValueError) as error:
                raise Error(f"Failed to load a ModelProto from {str(given)[:200]!r}: {error}") from None
        try:
            self.model = (
                protos.copied(given) if isinstance(given, onnx.ModelProto) else onnx.ModelProto.FromString(given)
            )
        except (DecodeError, TypeError):
            raise Error("Failed to load a ModelProto: give a serialised ONNX model, or the path of one.") from None
        self.marked = popart_files.is_marked(self.model) or self.model.producer_name == "popart"

    def arrays(self) -> dict[str, np.ndarray]:
        return {tensor.name: self.content(tensor) for tensor in self.model.graph.initializer}

    def content(self, tensor: onnx.TensorProto) -> np.ndarray:
        try:
            if place := location(tensor):
                count, offset = int(np.prod(tensor.dims)), int(_entries(tensor).get("offset", 0))
                return np.fromfile(self._found(place), as_dtype(tensor.data_type), count, offset=offset).reshape(
                    tensor.dims
                )
            packed = popart_files.unpacked(tensor, self.marked)
            return numpy_helper.to_array(tensor) if packed is None else packed
        except (OSError, ValueError, TypeError, MemoryError) as error:
            raise Error(f"Cannot read the tensor {tensor.name!r}: {error}") from None

    def _found(self, place: str) -> Path:
        """A file's weights must be in or below its own folder or the present one, unless this process wrote them."""
        folders = [folder.resolve() for folder in (self.folder, Path.cwd()) if folder]
        for path in filter(Path.is_file, ((folder / place).resolve() for folder in folders)):
            if self.folder is None or path in _written or any(map(path.is_relative_to, folders)):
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


def store(tensors: Iterable[onnx.TensorProto], arrays: Mapping[str, np.ndarray], places: Mapping[str, str]) -> None:
    """Gives the tensors these contents. Those that have a place are written there, one after the other."""
    files: dict[str, list[onnx.TensorProto]] = defaultdict(list)
    for tensor in tensors:
        name, array = tensor.name, arrays[tensor.name]
        tensor.CopyFrom(popart_files.stored(array.reshape(-1)[:0] if name in places else array, name))
        if name in places:
            tensor.dims[:], tensor.data_location = array.shape, tensor.EXTERNAL
            files[places[name]].append(tensor)
    for place, members in files.items():
        with atomic(place) as scratch, scratch.open("wb") as file:
            for tensor in members:
                entries = {"location": place, "length": arrays[tensor.name].nbytes, "offset": file.tell()}
                for key, value in entries.items():
                    tensor.external_data.add(key=key, value=str(value))
                file.write(arrays[tensor.name].tobytes())
        _written.add(Path(place).resolve())


def save(model: onnx.ModelProto, path: PathLike) -> None:
    with atomic(path) as scratch:
        scratch.write_bytes(model.SerializeToString())
