"""From any BERT weights to an ONNX file, or to a folder for transformers."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from stageline.compiler.reading.source import Source
from stageline.ir.errors import Error, unknown
from stageline.ir.files import PathLike, as_path
from stageline.models.bert.config import Config
from stageline.models.bert.graphs import inference_model
from stageline.models.bert.weights import load, save_huggingface
from stageline.runtime.export import export_model

FORMATS = ("onnx", "hf")


@dataclass(frozen=True)
class Exported:
    path: Path
    config: Config
    heads: frozenset[str]
    unused: tuple[str, ...]  # tensors of the source
    fresh: tuple[str, ...]  # weights that the source lacked, and that are random


def export(
    weights: PathLike,
    path: PathLike,
    *,
    devices: int | Sequence[int] = 1,
    format: str = "onnx",
    config: Config | PathLike | None = None,
    external_data: bool = False,
) -> Exported:
    """Writes the encoder, the pooler and every head that `weights` have. `devices` annotates a pipeline."""
    if format not in FORMATS:
        raise unknown("format", format, FORMATS)
    if format == "onnx" and as_path(path).suffix != ".onnx":
        raise Error(f"The name of an ONNX file must end in .onnx, unlike {str(path)!r}.")
    if format == "hf" and (devices != 1 or external_data):
        raise Error("A folder for transformers has neither devices nor external data. Those are for ONNX files.")
    source, fresh = load(weights, config), []
    if format == "hf":
        save_huggingface(path, source.config, source.weights, source.vocabulary, source.lower_case)
    else:
        model = inference_model(source.config, source.weights, heads={"pooler", *source.heads}, devices=devices)
        fresh = [tensor.name for tensor in model.graph.initializer if tensor.name not in source.weights]
        source.weights.clear()
        write_onnx(model, path, external_data)
    return Exported(Path(path), source.config, source.heads, source.unused, tuple(fresh))


def write_onnx(model: onnx.ModelProto, path: PathLike, external_data: bool) -> None:
    source = Source(model)
    export_model(source, source.initial, path, external_data=external_data)
