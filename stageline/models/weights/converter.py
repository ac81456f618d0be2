"""Weights in and out, for a family whose home is transformers."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import onnx

from stageline.data import tokenizer
from stageline.data.formats.tensors import Tensors
from stageline.data.text import read_json_object
from stageline.data.values import plain
from stageline.ir.errors import Error, listed
from stageline.ir.files import PathLike, check_destination
from stageline.models.architecture import Architecture
from stageline.models.graphs import Devices, Weights
from stageline.models.weights import sources
from stageline.models.weights.exporting import check_export, check_shapes, transformers_folder, write_onnx

A = TypeVar("A", bound=Architecture)

HEAD = "lm_head.weight"


class Entry(NamedTuple):
    """A tensor of transformers': our weights of these names and this shape, side by side, and maybe transposed."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    transposed: bool = False

    @property
    def stored_shape(self) -> tuple[int, ...]:
        joined = (*self.shape[:-1], self.shape[-1] * len(self.names))
        return joined[::-1] if self.transposed else joined


@dataclass(frozen=True)
class Pretrained(sources.Pretrained[A]):
    tokenizer: Path | None  # the folder that has its files


@dataclass(frozen=True)
class Exported(Generic[A]):
    path: Path
    config: A
    unused: tuple[str, ...]  # tensors of the source


@dataclass(frozen=True)
class Converter(Generic[A]):
    kind: type[A]
    read_config: Callable[[dict[str, Any], bool], A]  # from config.json, and whether the head has values of its own
    write_config: Callable[[A], dict[str, Any]]
    entries: Callable[[A], dict[str, Entry]]  # by their names; the first is the embedding table
    usual_name: Callable[[str], str | None]  # of a stored tensor, or None for a buffer that holds nothing learnt
    inference_model: Callable[..., onnx.ModelProto]

    def load(self, source: PathLike) -> Pretrained[A]:
        """Reads a folder or hub name of transformers', or a run's folder, checkpoint or ONNX file."""
        origin = sources.open_source(source, self.kind, tokenizer.FILES)
        tensors, beside = origin.tensors, origin.beside("tokenizer.json", "vocab.json", "spiece.model")
        if origin.config:
            config, keys = origin.config, {key: [key] for key, each in tensors.stored.items() if each.is_weight}
            entries = {name: Entry((name,), shape) for name, shape in self._shapes(config).items()}
        else:
            config, keys = self._recognise(origin)
            entries = self.entries(config)
        if missing := [name for name in entries if name not in keys]:
            raise Error(f"{tensors.path} lacks {listed(missing)}, which the config calls for.")
        sources.check_size(tensors.path, (entry.stored_shape for entry in entries.values()))
        weights = {name: x for key, entry in entries.items() for name, x in _read(tensors, keys[key], entry).items()}
        unused = sorted(key for name in keys.keys() - entries.keys() for key in keys[name])
        return Pretrained(config, weights, tuple(unused), beside and beside.parent)

    def to_huggingface(self, config: A, weights: Weights) -> dict[str, np.ndarray]:
        """Our weights, or their gradients, as transformers names them and lays them out. Tied copies are left out."""
        check_shapes(weights, self._shapes(config))
        tensors = {}
        for key, entry in self.entries(config).items():
            joined = np.concatenate([np.asarray(weights[name], np.float32) for name in entry.names], axis=-1)
            tensors[key] = np.ascontiguousarray(joined.T if entry.transposed else joined)
        return tensors

    def save_huggingface(
        self, folder: PathLike, config: A, weights: Weights, tokenizer_folder: PathLike | None = None
    ) -> None:
        """Writes a new folder that transformers loads, with a copy of the tokenizer's files."""
        files = {} if tokenizer_folder is None else tokenizer.files_in(Path(tokenizer_folder))
        if tokenizer_folder is not None and not files:
            raise Error(f"{tokenizer_folder} is not a folder with a tokenizer's files.")
        with transformers_folder(folder, self.write_config(config), self.to_huggingface(config, weights)) as scratch:
            for name, content in tokenizer.contents_of(files).items():
                (scratch / name).write_bytes(content)

    def export(
        self,
        weights: PathLike,
        path: PathLike,
        *,
        devices: Devices = 1,
        format: str = "onnx",
        external_data: bool = False,
    ) -> Exported[A]:
        """Writes the model for inference, or with format="hf" a folder for transformers."""
        check_export(path, format, devices, external_data)
        source = self.load(weights)
        if format == "hf":
            self.save_huggingface(path, source.config, source.weights, source.tokenizer)
        else:
            check_destination(path, [weights])
            model = self.inference_model(source.config, source.weights, devices=devices)
            source.weights.clear()
            write_onnx(model, path, external_data)
        return Exported(Path(path), source.config, source.unused)

    def _shapes(self, config: A) -> dict[str, tuple[int, ...]]:
        return {name: entry.shape for entry in self.entries(config).values() for name in entry.names}

    def _recognise(self, origin: sources.StoredWeights[A]) -> tuple[A, dict[str, list[str]]]:
        """The config, and the keys that each tensor is stored under."""
        tensors, table = origin.tensors, next(iter(self.entries(self.kind())))
        if not (path := origin.beside("config.json")):
            raise Error(f"{tensors.path} is not a {self.kind.family} of Stageline's, and has no config.json beside it.")
        keys: dict[str, list[str]] = {}
        for key in tensors:
            if name := self.usual_name(key):
                keys.setdefault(name, []).append(key)
        own_head = HEAD in keys and table in keys and not _equal(tensors, keys[table][0], keys[HEAD][0])
        settings = {key: plain(value) for key, value in read_json_object(path).items()}
        try:
            config = self.read_config(settings, own_head)
        except Error as error:
            raise Error(f"{path}: {error}") from None
        if HEAD in keys and HEAD not in self.entries(config):  # a tied table may be stored under either name
            keys.setdefault(table, keys.pop(HEAD))
        return config, keys


def _read(tensors: Tensors, keys: list[str], entry: Entry) -> dict[str, np.ndarray]:
    key, *copies = keys
    if (shape := tensors.stored[key].shape) != entry.stored_shape:
        wanted = list(entry.stored_shape)
        raise Error(f"{tensors.path}: {key!r} has the shape {list(shape)}, but the config calls for {wanted}.")
    for copy in copies:
        if not _equal(tensors, key, copy):
            raise Error(f"{tensors.path}: {key!r} and {copy!r} differ, but the model has one weight for both.")
    parts = np.split(sources.read_floats(tensors, key, entry.transposed), len(entry.names), axis=-1)
    return {name: np.ascontiguousarray(part) for name, part in zip(entry.names, parts, strict=True)}


def _equal(tensors: Tensors, first: str, second: str) -> bool:
    return np.array_equal(sources.read_floats(tensors, first), sources.read_floats(tensors, second), equal_nan=True)
