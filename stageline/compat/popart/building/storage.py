"""Opening and saving models as PopART does, with external weights at the very paths that a program gave."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from stageline.compat.popart.errors import refusal
from stageline.data.binary import read_bytes, read_span
from stageline.frontend.dialects import popart_files
from stageline.ir import protos
from stageline.ir.dtypes import as_dtype
from stageline.ir.errors import Error, printable
from stageline.ir.external import stored_together
from stageline.ir.files import PathLike, as_path, atomic

_written: set[Path] = set()  # the data files that this process has made


def location(tensor: onnx.TensorProto) -> str | None:
    return _entries(tensor).get("location") if tensor.data_location == tensor.EXTERNAL else None


def _entries(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _offset(tensor: onnx.TensorProto) -> int:
    return int(_entries(tensor).get("offset", 0)) if location(tensor) else 0


def _unreadable(path: PathLike | None, cause: str) -> Exception:
    return refusal(
        f"Failed to load a ModelProto from the string '{printable(str(path or ''))[:500]}'.\nCheck that it is either a "
        "valid path to an existing onnx model file, or is a valid onnx ModelProto string.",
        cause,
    )


def _check_entries(tensor: onnx.TensorProto) -> None:
    if not location(tensor):
        raise Error(f"No location information for externally stored tensor '{tensor.name}'")
    if (offset := _offset(tensor)) < 0:
        raise Error(f"Invalid 'offset' information ({offset}) for externally stored tensor '{tensor.name}'")


class Stored:
    """A model, from bytes or from a file."""

    def __init__(self, given: Any) -> None:
        self.file: Path | None = None
        if isinstance(given, str | os.PathLike):
            try:
                self.file, given = Path(given).absolute(), read_bytes(as_path(given))
            except Error as error:
                raise _unreadable(given, str(error)[:500]) from None
        try:
            self.model = (
                protos.copied(given) if isinstance(given, onnx.ModelProto) else onnx.ModelProto.FromString(given)
            )
        except (DecodeError, TypeError):
            raise _unreadable(self.file, "It cannot be parsed.") from None
        if not self.model.HasField("graph"):
            raise _unreadable(self.file, "What was given is empty, or has no graph.")
        self.marked = popart_files.is_marked(self.model) or self.model.producer_name == "popart"

    def arrays(self) -> dict[str, np.ndarray]:
        return {tensor.name: self.content(tensor) for tensor in self.model.graph.initializer}

    def content(self, tensor: onnx.TensorProto) -> np.ndarray:
        try:
            if tensor.data_location == tensor.EXTERNAL:
                _check_entries(tensor)
            if place := location(tensor):
                dtype, count = as_dtype(tensor.data_type), math.prod(tensor.dims)
                data = read_span(
                    self._found(place, tensor.name), _offset(tensor), count * dtype.itemsize, repr(tensor.name)
                )
                return np.frombuffer(data, dtype).reshape(tensor.dims).copy()
            packed = popart_files.unpacked(tensor, self.marked)
            return numpy_helper.to_array(tensor) if packed is None else packed
        except (OSError, ValueError, TypeError, MemoryError) as error:
            raise Error(f"Cannot read the tensor {tensor.name!r}: {error}") from None

    def is_beside(self, place: str, tensor: str) -> bool:
        """Whether the place counts from the model's folder, as in ONNX, and not from the present one, as in PopART."""
        return self._found(place, tensor) != Path(place).resolve()

    def _found(self, place: str, tensor: str) -> Path:
        """Weights must be in or below the model's folder or the present one, unless this process wrote them."""
        folders = [folder.resolve() for folder in (self.file and self.file.parent, Path.cwd()) if folder]
        for named in filter(Path.is_file, (folder / place for folder in folders)):
            path = named.resolve()
            inside = Path(os.path.normpath(named)).is_relative_to(folders[0])
            cached = inside and self.file and stored_together(self.file, path)
            if path in _written or cached or any(map(path.is_relative_to, folders)):
                return path
            raise Error(f"The model's external data, {place}, lies outside its folder and the present one.")
        raise refusal(
            f"Unrecognised file name '{place}' for externally stored tensor '{tensor}'", "The file does not exist."
        )

    def store_externally(self, ids: Sequence[str], filename: PathLike) -> None:
        """An existing file is replaced, as in PopART. What this model already keeps in it stays there."""
        place, tensors = os.fspath(filename), {tensor.name: tensor for tensor in self.model.graph.initializer}
        check_folder(place)
        for name in ids:
            if name not in tensors:
                raise Error(f"Tensor '{name}' is not an initializer")
            if location(tensors[name]):
                raise Error(f"Tensor '{name}' already has an external data_location")
        path = Path(place).resolve()
        kept = [name for name, x in tensors.items() if (old := location(x)) and self._found(old, name) == path]
        arrays = {name: self.content(tensors[name]) for name in (*kept, *ids)}
        store([tensors[name] for name in arrays], arrays, place)


def check_folder(place: str) -> None:
    if not Path(place).absolute().parent.is_dir():
        raise Error(f"Saving tensor data to file {place}, but its parent directory does not exist")


@contextmanager
def _writing(path: PathLike) -> Iterator[BinaryIO]:
    try:
        with atomic(path) as scratch, scratch.open("wb") as file:
            yield file
    except (Error, OSError) as error:
        raise refusal(f"Failed to open file {path}", error) from None


def store(
    tensors: Iterable[onnx.TensorProto], arrays: Mapping[str, np.ndarray], place: str, folder: PathLike = os.curdir
) -> None:
    """Writes the tensors' contents to one file. Each keeps any offset that it has, which other protos may hold too."""
    path = Path(folder, place)
    with _writing(path) as file:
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
    with _writing(path) as file:
        file.write(model.SerializeToString())
