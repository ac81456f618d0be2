"""A session's model as a file again, with each external tensor where the program wants it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from stageline.compat.popart.building import storage
from stageline.compat.popart.errors import runtime_refusal
from stageline.frontend.dialects import popart_files
from stageline.ir import protos
from stageline.ir.files import PathLike, as_path
from stageline.ir.graph import Value

Arrays = Mapping[str, np.ndarray]


class SavedModel:
    def __init__(self, model: Any) -> None:
        self.stored = storage.Stored(model)
        self._places = {x.name: place for x in self.stored.model.graph.initializer if (place := storage.location(x))}
        self._beside = {place for name, place in self._places.items() if self.stored.is_beside(place, name)}
        self._state: list[str] = []

    def add_state(self, name: str, weight: str) -> None:
        """The optimizer's state lies with its weight, unless the model has a place for it."""
        self._state.append(name)
        if weight in self._places:
            self._places.setdefault(name, self._places[weight])

    def save(self, path: PathLike, arrays: Arrays) -> None:
        model, data = self._with_state(arrays), Path(f"{as_path(path)}.data")
        tensors = model.graph.initializer
        for place in set(self._places.values()) - self._beside:
            storage.store([x for x in tensors if self._places.get(x.name) == place], arrays, place)
        if moved := [x for x in tensors if self._places.get(x.name) in self._beside]:
            storage.store(moved, arrays, data.name, data.parent)
        for tensor in (x for x in tensors if x.name not in self._places):
            tensor.CopyFrom(popart_files.stored(arrays[tensor.name], tensor.name))
        storage.save(model, path)

    def move(self, old: str, new: str, arrays: Arrays) -> None:
        """The new file is written at once, and the old one is left as it is."""
        action = f"Updating externally saved tensor location from file '{old}' to file '{new}'"
        if os.path.lexists(new):
            raise runtime_refusal(f"{action}, but file '{new}' already exists")
        if old not in self._places.values() and not os.path.exists(old):
            raise runtime_refusal(f"{action}, but file '{old}' does not exist")
        if old not in self._places.values():
            raise runtime_refusal(f"No ONNX model initializers have external location set to '{old}'")
        storage.check_folder(new)
        tensors = self._with_state(arrays).graph.initializer
        storage.store([x for x in tensors if self._places.get(x.name) == old], arrays, new)
        self._places = {name: new if place == old else place for name, place in self._places.items()}
        self._beside.discard(new)

    def _with_state(self, arrays: Arrays) -> onnx.ModelProto:
        model = protos.copied(self.stored.model)
        present = {tensor.name for tensor in model.graph.initializer}
        for name in (name for name in self._state if name not in present):
            model.graph.initializer.add(name=name)
            model.graph.input.append(protos.value_info(name, Value(name, arrays[name].dtype, arrays[name].shape)))
        return model
