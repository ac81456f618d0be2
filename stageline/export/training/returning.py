"""The way back: a state that was trained elsewhere, into the user's own model."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from stageline.data.formats.safetensors import read_safetensors
from stageline.export.model import export_model
from stageline.export.training.folder import SOURCE, read_manifest
from stageline.export.training.graphs import next_name
from stageline.frontend.source import Source
from stageline.ir.dtypes import is_float
from stageline.ir.errors import Error, listed
from stageline.ir.files import PathLike, as_path, check_destination, check_not_a_pointer

State = PathLike | Mapping[str, Any]


def read_state(state: State) -> Mapping[str, Any]:
    if isinstance(state, list | tuple):
        raise Error("A state is a dict of arrays by their names in the manifest's `state`, and not a list.")
    if not isinstance(state, Mapping):
        check_not_a_pointer(path := as_path(state))
        return read_state(read_safetensors(path))
    if outputs := [name for name in state if str(name).startswith(next_name(""))]:
        raise Error(
            f"{outputs[0]!r} is an output of the step. Name each array as its input, by the manifest's `state`."
        )
    return state


def merge_state(folder: PathLike, state: State, path: PathLike, *, external_data: bool = False) -> None:
    """Writes the model that a training step came from, with the weights of `state`: a dict or a safetensors file."""
    manifest, arrays = read_manifest(folder := as_path(folder)), read_state(state)
    check_destination(path, [*folder.iterdir(), *([] if isinstance(state, Mapping) else [state])])
    source = Source(folder / SOURCE)
    weights, trained = dict(source.initial), [name for name in manifest["state"] if name in source.weights]
    if others := [name for name in arrays if name not in manifest["state"]]:
        raise Error(f"The state is not that of the step in {folder}, which has no {listed(others)}.")
    if missing := [name for name in trained if name not in arrays]:
        raise Error(f"The state lacks {listed(missing)}, which the step in {folder} trains.")
    for name in trained:
        array, old = np.asarray(arrays[name]), weights[name]
        if array.shape != old.shape or not is_float(array.dtype):
            raise Error(
                f"The weight {name!r} is floats of shape {list(old.shape)}, not {array.dtype}{list(array.shape)}."
            )
        weights[name] = array.astype(old.dtype)
    export_model(source, weights, path, manifest.get("merged_outputs"), external_data)
