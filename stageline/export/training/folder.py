"""The folder that holds a training step, and a model that gives gradients."""

import json
import os
import shutil
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from stageline.compiler.graph.rewriting import rewrite
from stageline.compiler.plan import NORM, Request
from stageline.compiler.training.optimizers import SGD
from stageline.export.model import with_own_head, write_source
from stageline.export.training import graphs
from stageline.export.training.compiling import with_open_axes
from stageline.export.training.graphs import APPLIES, Function, next_name
from stageline.export.training.lowering import OPSET, lower, requirements
from stageline.export.training.recurrence import SCANS
from stageline.export.training.settings import SKIPPED, STEP
from stageline.export.training.writing import described, inputs_of, write_function, write_state
from stageline.ir.errors import Error
from stageline.ir.files import atomic, check_destination
from stageline.ir.graph import Role, Shape

VERSION = 1
MANIFEST, INIT, UPDATE, PREDICT, SOURCE = "manifest.json", "init.onnx", "step.onnx", "predict.onnx", "source.onnx"
BESIDE = "source.zip"
_FORMAT = "stageline training step"


@dataclass(frozen=True)
class Snapshot:
    """What a session holds now. `arrays` has its weights, and all of its optimizer's state that is not still zeros."""

    arrays: Mapping[str, np.ndarray]
    step: int = 0
    skipped: int = 0
    seed: int = 0
    shapes: Mapping[str, Shape] = field(default_factory=dict)  # of feeds, at which the model is known to run


def _lowered(request: Request, shapes: Mapping[str, Shape], make: Callable[[Request], Function]) -> Function:
    def made(asked: Request) -> Function:
        function = make(asked)
        rewrite(function.graph, SCANS)
        lower(function.graph, function.axes)
        return function

    return with_open_axes(replace(request, lowering=replace(request.lowering, takes_windows=True)), shapes, made)


def export_gradients(request: Request, order: Sequence[str], now: Snapshot, path: Path, external_data: bool) -> None:
    """The request's outputs and gradients, with no dropout. A weight whose gradient it gives may be fed."""
    request = replace(request, optimizer=SGD(), trainable=(), reduction="sum", as_served=True)
    stored = {**now.arrays, STEP: np.array(now.step, np.int64)}
    function = _lowered(request, now.shapes, graphs.forward)
    function.graph.outputs = {name: function.graph.outputs[name] for name in order}
    write_function(function, stored, path, request.gradients, external_data)


def export_training(
    request: Request,
    predicted: Sequence[str],
    now: Snapshot,
    folder: Path,
    notes: Mapping[str, Any],
    beside: Mapping[str, bytes],
) -> None:
    """`predicted` are the outputs of the model that does not train, and `notes` go into the manifest.

    The files that belong `beside` the merged model, such as its tokenizer, wait in an archive.
    """
    check_folder(folder)
    step = _lowered(request, now.shapes, lambda asked: graphs.update(asked, now.seed))
    if not step.state:
        raise Error(f"The loss {request.loss!r} does not depend on any trainable weight.")
    serving = replace(request, outputs=predicted, gradients=[], loss=None, optimizer=None)
    predict = _lowered(serving, now.shapes, graphs.forward)

    held = {**now.arrays, STEP: np.array(now.step, np.int64), SKIPPED: np.array(now.skipped, np.int64)}
    variables = [step.graph.inputs[name] for name in step.state]
    state = {x.name: held.get(x.name, np.broadcast_to(np.zeros((), x.dtype), x.shape)) for x in variables}
    frozen = {name: array for name, array in held.items() if name not in state}
    results = {next_name(name) for name in state} | {APPLIES}
    read = {x.name for x in inputs_of(step)}
    manifest = {
        "format": _FORMAT,
        "version": VERSION,
        "opset": OPSET,
        "state": {name: next_name(name) for name in state},
        "feeds": _feeds(step),
        "requires": requirements(step.axes),
        "hyperparameters": {name: _number(x) for name, x in step.defaults.items() if name in read},
        "loss": request.loss,
        "gradient_norm": NORM,
        "outputs": {name: described(x) for name, x in step.graph.outputs.items() if name not in results},
        "predict": {
            "feeds": _feeds(predict),
            "state": [x.name for x in inputs_of(predict) if x.name in state],
            "outputs": {name: described(x) for name, x in predict.graph.outputs.items()},
        },
        "merged_outputs": with_own_head(request.source),
        **notes,
    }
    draft = folder.resolve().with_name(f".{folder.resolve().name}.new")
    shutil.rmtree(draft, ignore_errors=True)
    with atomic(draft) as scratch:
        write_state(state, scratch / INIT)
        write_function(step, frozen, scratch / UPDATE, state)
        write_function(predict, frozen, scratch / PREDICT, state)
        write_source(request.source, now.arrays, scratch / SOURCE)
        if beside:
            with zipfile.ZipFile(scratch / BESIDE, "w", zipfile.ZIP_DEFLATED) as archive:
                for name, content in beside.items():
                    archive.writestr(name, content)
        manifest["files"] = sorted([*os.listdir(scratch), MANIFEST])
        (scratch / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
    _replace(folder.resolve(), draft)


def _feeds(function: Function) -> dict[str, Any]:
    return {x.name: described(x) for x in inputs_of(function) if x.role is Role.FEED}


def _number(x: np.ndarray) -> float | int | str:
    """The shortest decimal that has this value. JSON has no infinity."""
    return int(x) if x.dtype.kind == "i" else float(str(x)) if np.isfinite(x) else str(x)


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        known, version = manifest["format"] == _FORMAT and {"files", "state"} <= manifest.keys(), manifest["version"]
    except (OSError, ValueError, LookupError, TypeError):
        known = False
    if not known and folder.is_file():
        raise Error(f"{folder} is a file. Name the folder that holds the training step.")
    if not known:
        raise Error(f"{folder} does not hold a training step: it has no {MANIFEST} of one.")
    if version != VERSION:
        raise Error(f"{folder} is a training step of version {version}, and this release reads {VERSION}. Upgrade.")
    return manifest


def check_folder(folder: Path) -> None:
    """It may hold other files, but none of our names that an earlier export did not write."""
    if folder.exists() and not folder.is_dir():
        raise Error(f"{folder} is a file, and a training step is a folder. Choose another name.")
    check_destination(folder / MANIFEST, [])
    if present := [name for name in (MANIFEST, INIT, UPDATE, PREDICT, SOURCE, BESIDE) if (folder / name).exists()]:
        try:
            read_manifest(folder)
        except Error:
            raise Error(f"{folder} already holds {present[0]!r}, which would be lost. Choose another folder.") from None


def _replace(folder: Path, draft: Path) -> None:
    """The manifest goes first and comes last, so that files of two exports never pass for one."""
    try:
        if not folder.exists():
            draft.rename(folder)
            return
        outdated = read_manifest(folder)["files"] if (folder / MANIFEST).exists() else []
        for file in sorted(folder.iterdir(), key=lambda file: file.name != MANIFEST):
            if file.name in outdated:
                file.unlink()
        for file in sorted(draft.iterdir(), key=lambda file: file.name == MANIFEST):
            shutil.move(file, folder / file.name)
        draft.rmdir()
    except OSError as error:
        raise Error(f"Cannot write {folder}: {error.strerror}. The new files are in {draft}.") from None
