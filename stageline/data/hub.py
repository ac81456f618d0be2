"""Fetches a model from the Hugging Face hub."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from stageline.ir.errors import Error
from stageline.ir.files import PathLike, as_path

_WEIGHTS = ["model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json"]
_FILE_NAME = re.compile(r"\.(ckpt(-\d+)?|index|meta|pb|safetensors|onnx|json|bin|pt|h5)$")


def as_name(source: PathLike) -> str:
    """A path or a hub name. Text stays as it is, because "./x" can only be a path."""
    path = as_path(source)
    return os.path.expanduser(source if isinstance(source, str) else path)


def could_name_a_model(name: str) -> bool:
    """Whether a path that does not exist is worth asking the hub about. A mistyped file name is not."""
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name, re.ASCII)) and not _FILE_NAME.search(name)


def download(name: str, files: Sequence[str]) -> Path:
    """The folder in the hub's cache that has those of these files that the model has."""
    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=list(files)))
    except Exception as error:  # the network errors come from whichever HTTP library this version uses
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise Error(f"{name} is not a file or folder, and the Hugging Face hub did not supply it: {reason}") from error


def download_model(name: str, vocabulary_files: Sequence[str]) -> Path:
    folder = download(name, [*_WEIGHTS, "config.json", *vocabulary_files])
    if not any(folder.glob("model*.safetensors")):
        raise Error(
            f"{name} has no safetensors weights on the hub, and Stageline does not read pickles. If you trust the "
            "model, load it in transformers and call save_pretrained to get safetensors."
        )
    return folder
