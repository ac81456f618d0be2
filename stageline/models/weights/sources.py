"""Works out what kind of weights a path or hub name stands for, and opens them."""

import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import ml_dtypes
import numpy as np

from stageline.data import hub
from stageline.data.binary import read_span
from stageline.data.formats.onnx_file import read_onnx
from stageline.data.formats.safetensors import read_safetensors
from stageline.data.formats.tensors import Stored, Tensors
from stageline.data.tensorflow.locate import find_model, read_tensors
from stageline.ir.errors import Error, listed
from stageline.ir.files import PathLike
from stageline.ir.limits import check_memory
from stageline.models.architecture import Architecture, checkpoint_key, onnx_key
from stageline.models.weights.config_json import read_settings
from stageline.runtime import checkpoint
from stageline.train.run_folder import checkpoints_in

A = TypeVar("A", bound=Architecture)

_PICKLES = (".bin", ".pt", ".pth", ".pkl")


@dataclass(frozen=True)
class Pretrained(Generic[A]):
    """A model as it was read."""

    config: A
    weights: dict[str, np.ndarray] = field(repr=False)  # float32, under our names
    unused: tuple[str, ...]  # the source's other tensors, apart from optimizer slots and counters


@dataclass(frozen=True)
class StoredWeights(Generic[A]):
    tensors: Tensors
    config: A | None = None  # our own files carry theirs

    def beside(self, *patterns: str) -> Path | None:
        """The first of these files that lies with the weights."""
        for folder in _home(self.tensors.path.parent):
            for pattern in patterns:
                files = _files(folder, pattern)
                if len(files) == 1:
                    return files[0]
        return None


def check_size(path: Path, shapes: Iterable[tuple[int, ...]]) -> None:
    """A small file can claim any number of large tensors, with one value for each or the same bytes for all."""
    check_memory(f"The weights of {path}", 4 * sum(map(math.prod, shapes)))


def read_floats(tensors: Tensors, key: str, transposed: bool = False) -> np.ndarray:
    """A tensor of any float type, as float32."""
    values = tensors[key]
    try:
        floating = ml_dtypes.finfo(values.dtype).dtype == values.dtype
    except ValueError:
        floating = False
    if not floating:
        raise Error(f"{tensors.path}: {key!r} holds {values.dtype}. Weights must be floating point.")
    with np.errstate(all="ignore"):
        return np.array(values.T if transposed else values, np.float32, order="C")


def check_model_type(model_type: Any, known: Sequence[str]) -> None:
    if model_type not in (None, *known):
        raise Error(f"model_type is {model_type!r}, and this command knows only {listed(known)}.")


def check_family(source: PathLike, model_types: Sequence[str], offline: bool = True) -> None:
    """Refuses a model by its config.json, before any weights are fetched. `offline` lets an absent hub pass."""
    name = hub.as_name(source)
    folder = Path(name)
    if not os.path.lexists(name) and hub.could_name_a_model(name):
        with suppress(Error) if offline else nullcontext():
            folder = hub.download(name, ["config.json"])
    if os.path.isfile(path := folder / "config.json"):
        model_type = read_settings(path).get("model_type")
        try:
            check_model_type(model_type, model_types)
        except Error as error:
            raise Error(f"{source}: {error}") from None


def open_source(
    source: PathLike, kind: type[A], model_types: Sequence[str], vocabulary_files: Sequence[str]
) -> StoredWeights[A]:
    """From the hub, the `vocabulary_files` come with the weights."""
    name = hub.as_name(source)
    try:
        path = _weights_file(Path(os.path.abspath(name)))
        if path is None and not os.path.lexists(name) and hub.could_name_a_model(name):
            check_family(name, model_types, offline=False)
            path = _weights_file(hub.download_model(name, vocabulary_files))
    except OSError as error:
        raise Error(f"Cannot read {source}: {error.strerror or error}.") from error
    if path is None:
        check_family(name, model_types)
        raise Error(f"There are no TensorFlow, safetensors or Stageline weights at {source}.")
    return _open(path, kind)


def _open(path: Path, kind: type[A]) -> StoredWeights[A]:
    if path.suffix == ".onnx":
        tensors, metadata = read_onnx(path)
        return StoredWeights(tensors, _our_config(path, metadata, onnx_key(kind), kind))
    if path.name == checkpoint.FILE:
        arrays, progress = checkpoint.read_checkpoint(path, state=False)
        stored = {name: Stored(array.shape, array.view) for name, array in arrays.items()}
        return StoredWeights(Tensors(path, stored), _our_config(path, progress.extra, checkpoint_key(kind), kind))
    if path.name.endswith((".safetensors", ".safetensors.index.json")):
        return StoredWeights(read_safetensors(path))
    if path.suffix in _PICKLES or (path.suffix == ".ckpt" and read_span(path, 0, 2, "a model") == b"PK"):
        raise Error(
            f"{path} is a pickle, which can run code when it is opened, so Stageline does not read it. If you trust "
            "it, load the model in transformers and call save_pretrained to get safetensors."
        )
    return StoredWeights(read_tensors(path))


def _our_config(path: Path, notes: Mapping[str, Any], key: str, kind: type[A]) -> A | None:
    try:
        return None if notes.get(key) is None else kind.from_json(notes[key])
    except Error as error:
        raise Error(f"{path}: {error}") from None


def _weights_file(path: Path) -> Path | None:
    """The file to start reading from."""
    if shard := re.fullmatch(r"(.*)-\d+-of-\d+\.safetensors", path.name):
        index = path.with_name(f"{shard[1]}.safetensors.index.json")
        if index.is_file():
            return index
    if path.is_file() and path.name in ("config.json", "bert_config.json"):
        path = path.parent
    if not path.is_dir():
        return find_model(path)
    if saved := checkpoints_in(path.parent if path.name == "checkpoints" else path):
        return saved[-1] / checkpoint.FILE
    return (
        _only(path, "model.safetensors", "*.safetensors.index.json", "*.safetensors")
        or find_model(path)
        or _only(path, "model.onnx", "*.onnx", "pytorch_model*00001-of-*.bin", "pytorch_model.bin", "tf_model.h5")
    )


def _only(folder: Path, *patterns: str) -> Path | None:
    """The file that matches the first pattern to match at all."""
    for pattern in patterns:
        match _files(folder, pattern):
            case [file]:
                return file
            case [_, *_] as files:
                raise Error(f"{folder} holds several models: {listed(file.name for file in files)}. Name one of them.")
    return None


def _files(folder: Path, pattern: str) -> list[Path]:
    return sorted(path for path in folder.glob(pattern) if path.is_file() and not path.name.startswith("."))


def _home(folder: Path) -> list[Path]:
    """The folder of the weights, and those around it that belong to the same model."""
    folders = [folder]
    if folder.name == "variables":
        folders.append(folder := folder.parent)
    folders.append(folder / "assets")
    if re.fullmatch(r"(step-)?\d+|saved_model", folder.name):  # one of a series, or an export
        folders.append(folder.parent)
        if folder.parent.name in ("checkpoints", "saved_model"):
            folders.append(folder.parent.parent)
    return folders
