"""Finds the model that a path means, among the many ways to point at one."""

import os
import re
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from google.protobuf import text_encoding

from stageline.data.formats.tensors import Tensors
from stageline.data.tensorflow.checkpoint import read_checkpoint
from stageline.data.tensorflow.graph import read_graph
from stageline.data.text import is_text, read_text
from stageline.ir.errors import Error, listed
from stageline.ir.files import PathLike, as_path

_CHECKPOINT_FILE = re.compile(r"\.(index|meta|data-\d+-of-\d+)$")
_SAVED_MODEL = ("saved_model.pb", "saved_model.pbtxt")
_COMPANIONS = ("checkpoint", "keras_metadata.pb", "fingerprint.pb", "tfhub_module.pb")  # each stands for its folder


def read_tensors(path: PathLike) -> Tensors:
    """The variables of a checkpoint or SavedModel, or the constants of a frozen graph, read on demand.

    `path` is a checkpoint's prefix, any one of the model's files, or its folder.
    """
    try:
        model = find_model(as_path(path))
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror or error}.") from error
    if model is None:
        raise Error(f"There is no TensorFlow checkpoint, frozen graph or SavedModel at {path}.")
    if model.suffix == ".index":
        return read_checkpoint(model)
    if model.name in _SAVED_MODEL and any(model.parent.glob("variables/variables.*")):
        variables = read_checkpoint(model.parent / "variables" / "variables.index")
        # A frozen model may still keep a step counter or an object graph there.
        if any(tensor.shape for tensor in variables.stored.values()):
            return variables
        return Tensors(model, read_graph(model).stored | variables.stored)
    return read_graph(model)


def find_model(path: Path) -> Path | None:
    """The index or graph file that `path` stands for, if any."""
    if (index := Path(f"{path}.index")).is_file():
        return index
    if path.is_dir():
        return _in_folder(path)
    if path.is_file():
        if path.name in _COMPANIONS:
            return _in_folder(path.parent)
        return path.with_suffix(".index") if _CHECKPOINT_FILE.search(path.name) else path
    # A prefix whose index is lost: reading it will say so.
    return index if any(shard.stem == path.name for shard in _visible(path.parent, "*.data-*-of-*")) else None


def _in_folder(folder: Path) -> Path | None:
    for name in _SAVED_MODEL:
        if (folder / name).is_file():
            return folder / name
    # The state file often holds paths of the machine that trained the model, so what lies here comes first.
    stated = _stated_prefix(folder / "checkpoint")
    if stated and (index := folder / f"{PureWindowsPath(stated).name}.index").is_file():
        return index
    if indexes := _visible(folder, "*.index"):
        return _newest(folder, indexes)
    if stated and (index := folder / f"{stated}.index").is_file():
        if not Path(os.path.abspath(index)).is_relative_to(os.path.abspath(folder)):
            raise Error(f"{folder / 'checkpoint'} names {stated!r}, which is outside its folder. Name that directly.")
        return index
    if graphs := _visible(folder, "*.pb"):
        return _newest(folder, graphs)
    if exports := _visible(folder, "[0-9]*/saved_model.pb") or _visible(folder, "saved_model/[0-9]*/saved_model.pb"):
        return _newest(folder, [export.parent for export in exports]) / "saved_model.pb"
    return next((shard.with_suffix(".index") for shard in _visible(folder, "*.data-*-of-*")), None)


def _stated_prefix(state: Path) -> str | None:
    """The latest checkpoint according to the state file, which is in protobuf's text format."""
    text = read_text(state) if state.is_file() and is_text(state) else ""
    if match := re.search(r'^\s*model_checkpoint_path: *"(.*)"', text, re.MULTILINE):
        with suppress(ValueError):
            return text_encoding.CUnescape(match[1]).decode()
    return None


def _visible(folder: Path, pattern: str) -> list[Path]:
    # macOS leaves a hidden "._" twin beside each file of an archive.
    return sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))


def _newest(folder: Path, candidates: list[Path]) -> Path:
    """The highest-numbered of a series such as model.ckpt-100 and model.ckpt-2000."""
    series = {path.stem.rstrip("0123456789") for path in candidates}
    name = series.pop()
    if series or (len(candidates) > 1 and name[-1:] not in ("-", "_", "")):
        raise Error(f"{folder} holds several models: {listed(path.name for path in candidates)}. Name one of them.")
    return max(candidates, key=lambda path: int(path.stem.removeprefix(name) or 0))
