"""Weights in from transformers and out to it, for any family."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import onnx

from stageline.data import tokenizer
from stageline.data.formats.tensors import Tensors
from stageline.ir.errors import Error, listed
from stageline.ir.files import PathLike, check_destination
from stageline.models.architecture import Architecture
from stageline.models.design import Shapes
from stageline.models.graphs import Devices, Weights
from stageline.models.weights import sources
from stageline.models.weights.config_json import read_settings
from stageline.models.weights.exporting import check_export, check_shapes, transformers_folder, write_onnx
from stageline.models.weights.family import Family

A = TypeVar("A", bound=Architecture)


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
    """For the families of one command. The first is that of a config.json which names none."""

    kind: type[A]
    families: Sequence[Family[Any]]
    inference_model: Callable[..., onnx.ModelProto]

    @property
    def model_types(self) -> list[str]:
        return [name for family in self.families for name in family.model_types]

    def family(self, model_type: Any) -> Family[Any]:
        sources.check_model_type(model_type, self.model_types)
        return next(family for family in self.families if model_type in (None, *family.model_types))

    def load(self, source: PathLike) -> Pretrained[A]:
        """Reads a folder or hub name of transformers', or a run's folder, checkpoint or ONNX file."""
        origin = sources.open_source(source, self.kind, self.model_types, tokenizer.FILES)
        found, beside = self.read(origin), origin.beside("tokenizer.json", "vocab.json", "spiece.model")
        return Pretrained(found.config, found.weights, found.unused, beside and beside.parent)

    def read(self, origin: sources.StoredWeights[A], config: A | None = None) -> sources.Pretrained[A]:
        """`config` takes the place of the one in or beside the weights."""
        tensors, family = origin.tensors, None
        if origin.config:
            config, keys = config or origin.config, {key: [key] for key, x in tensors.stored.items() if x.is_weight}
            entries = {name: [name] for name in config.weight_shapes()}
        else:
            family, config, keys = self._recognise(origin, config)
            entries = family.entries(config.weight_shapes())
        shapes = config.shapes_with({name for key in entries.keys() & keys for name in entries[key]})
        entries = {key: names for key, names in entries.items() if names[0] in shapes}
        if missing := [key for key in entries if key not in keys]:
            raise Error(f"{tensors.path} lacks {listed(missing)}, which the config calls for.")
        sources.check_size(tensors.path, shapes.values())
        weights: dict[str, np.ndarray] = {}
        for key, names in entries.items():
            transposed = bool(family and family.is_transposed(names))
            weights |= _read(tensors, keys[key], {name: shapes[name] for name in names}, transposed)
        unused = sorted(key for name in keys.keys() - entries.keys() for key in keys[name])
        return sources.Pretrained(config, weights, tuple(unused))

    def to_huggingface(self, config: A, weights: Weights) -> dict[str, np.ndarray]:
        """Our weights, or their gradients, as transformers names them and lays them out. Tied copies are left out."""
        check_shapes(weights, shapes := config.shapes_with(weights))
        return self.family(config.model_type).stored({name: np.asarray(weights[name], np.float32) for name in shapes})

    @contextmanager
    def writing(self, folder: PathLike, config: A, weights: Weights) -> Iterator[Path]:
        """Writes a new folder that transformers loads, and yields the place to add a tokenizer's files to it."""
        tensors = self.to_huggingface(config, weights)
        name, prefix = config.transformers_class(weights)
        settings = {"architectures": [name], **self.family(config.model_type).write_config(config)}
        with transformers_folder(
            folder, settings, {key.removeprefix(prefix): x for key, x in tensors.items()}
        ) as scratch:
            yield scratch

    def save_huggingface(
        self, folder: PathLike, config: A, weights: Weights, tokenizer_folder: PathLike | None = None
    ) -> None:
        """Writes a new folder that transformers loads, with a copy of the tokenizer's files."""
        files = {} if tokenizer_folder is None else tokenizer.files_in(Path(tokenizer_folder))
        if tokenizer_folder is not None and not files:
            raise Error(f"{tokenizer_folder} is not a folder with a tokenizer's files.")
        with self.writing(folder, config, weights) as scratch:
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

    def _recognise(self, origin: sources.StoredWeights[A], config: Any) -> tuple[Family[Any], A, dict[str, list[str]]]:
        """The family, the config, and the keys that each tensor is stored under."""
        tensors = origin.tensors
        if not config:
            if not (path := origin.beside("config.json")):
                raise Error(
                    f"{tensors.path} is not a {self.kind.family} of Stageline's, and has no config.json beside it."
                )
            config = self.read_config(path)
        family, keys = self.family(config.model_type), dict[str, list[str]]()
        for key in tensors:
            if name := family.usual_name(key):
                keys.setdefault(name, []).append(key)
        keys |= {key: keys.pop(copy) for key, copy in family.copies.items() if copy in keys}
        if {family.head, family.table} <= keys.keys() and not _equal(
            tensors, keys[family.table][0], keys[family.head][0]
        ):
            config = replace(config, tied=False)
        if config.tied and family.head in keys:  # a tied table may be stored under either name
            keys.setdefault(family.table, keys.pop(family.head))
        return family, config, keys

    def read_config(self, path: Path) -> A:
        settings = read_settings(path)
        try:
            return self.family(settings.get("model_type")).read_config(settings)
        except Error as error:
            raise Error(f"{path}: {error}") from None


def _read(tensors: Tensors, keys: Collection[str], shapes: Shapes, transposed: bool) -> dict[str, np.ndarray]:
    """The weights of these shapes, which one tensor holds side by side. Any further keys are copies of it."""
    key, *copies = keys
    widths = [shape[-1] for shape in shapes.values()]
    joined = [*next(iter(shapes.values()))[:-1], sum(widths)]
    wanted = joined[::-1] if transposed else joined
    if (shape := list(tensors.stored[key].shape)) != wanted:
        raise Error(f"{tensors.path}: {key!r} has the shape {shape}, but the config calls for {wanted}.")
    for copy in copies:
        if not _equal(tensors, key, copy):
            raise Error(f"{tensors.path}: {key!r} and {copy!r} differ, but the model has one weight for both.")
    parts = np.split(sources.read_floats(tensors, key, transposed), np.cumsum(widths)[:-1], axis=-1)
    return {name: np.ascontiguousarray(part) for name, part in zip(shapes, parts, strict=True)}


def _equal(tensors: Tensors, first: str, second: str) -> bool:
    return np.array_equal(sources.read_floats(tensors, first), sources.read_floats(tensors, second), equal_nan=True)
