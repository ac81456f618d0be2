"""Writing a model out: as an ONNX file, or as a folder for transformers."""

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import safetensors.numpy

from stageline.export.model import export_model
from stageline.frontend.source import Source
from stageline.ir.errors import Error, listed, unknown
from stageline.ir.files import PathLike, as_path, atomic

FORMATS = ("onnx", "hf")


def check_export(path: PathLike, format: str, devices: int | Sequence[int], external_data: bool) -> None:
    if format not in FORMATS:
        raise unknown("format", format, FORMATS)
    if format == "onnx" and as_path(path).suffix != ".onnx":
        raise Error(f"The name of an ONNX file must end in .onnx, unlike {str(path)!r}.")
    if format == "hf" and (devices != 1 or external_data):
        raise Error("A folder for transformers has neither devices nor external data. Those are for ONNX files.")


def write_onnx(model: onnx.ModelProto, path: PathLike, external_data: bool) -> None:
    source = Source(model)
    export_model(source, source.initial, path, external_data=external_data)


def check_shapes(weights: Mapping[str, np.ndarray], shapes: Mapping[str, tuple[int, ...]]) -> None:
    if surplus := [name for name in weights if name not in shapes]:
        raise Error(f"The config has no place for {listed(surplus)}.")
    if missing := [name for name in shapes if name not in weights]:
        raise Error(f"The weights lack {listed(missing)}.")
    for name, shape in shapes.items():
        if np.shape(weights[name]) != shape:
            raise Error(
                f"{name} has the shape {list(np.shape(weights[name]))}, but the config calls for {list(shape)}."
            )


@contextmanager
def transformers_folder(folder: PathLike, config: dict[str, Any], tensors: dict[str, np.ndarray]) -> Iterator[Path]:
    """Writes a new folder, and yields the place to add a tokenizer's files to it."""
    with atomic(folder) as scratch:
        if Path(folder).is_file() or any(Path(folder).glob("*")):
            raise Error(f"{folder} already exists and is not an empty folder. Remove it, or choose another name.")
        scratch.mkdir()
        write_json(scratch / "config.json", config)
        yield scratch
        try:
            safetensors.numpy.save_file(tensors, scratch / "model.safetensors", metadata={"format": "pt"})
        except safetensors.SafetensorError as error:
            raise Error(f"Cannot write {folder}: {error}.") from error
        shutil.copymode(scratch / "config.json", scratch / "model.safetensors")  # the library makes its file private


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
