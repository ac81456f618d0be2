"""From any BERT weights to an ONNX file, or to a folder for transformers."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from stageline.ir.files import PathLike, check_destination
from stageline.models.bert.config import Config, Relative
from stageline.models.bert.data.loading import load_vocabulary
from stageline.models.bert.graphs import inference_model
from stageline.models.bert.weights import load, save_huggingface
from stageline.models.weights.exporting import check_export, write_onnx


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
    """Writes the encoder, BERT's own pooler, and every head that `weights` have. `devices` annotates a pipeline."""
    check_export(path, format, devices, external_data)
    source, fresh = load(weights, config), []
    if format == "hf":
        vocabulary = source.vocabulary and load_vocabulary(
            source.vocabulary, source.lower_case, config=source.tokenizer_config
        )
        save_huggingface(path, source.config, source.weights, vocabulary)
    else:
        check_destination(path, [weights])
        heads = source.heads if isinstance(source.config, Relative) else {"pooler", *source.heads}
        model = inference_model(source.config, source.weights, heads=heads, devices=devices)
        fresh = [tensor.name for tensor in model.graph.initializer if tensor.name not in source.weights]
        source.weights.clear()
        write_onnx(model, path, external_data)
    return Exported(Path(path), source.config, source.heads, source.unused, tuple(fresh))
