"""A session's weights and optimizer state as its user sees them: by name, whole, and checked on the way in."""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from stageline.compiler.hyperparameters import Optimizer
from stageline.compiler.training.updates import state_name
from stageline.frontend.source import Source
from stageline.ir.dtypes import widened
from stageline.ir.errors import Error, listed, printable, unknown
from stageline.ir.files import PathLike
from stageline.runtime.checkpoint import Progress, read_checkpoint
from stageline.runtime.feeds import checked_array
from stageline.runtime.interrupts import interrupts_deferred
from stageline.runtime.variables import Variables

_OURS = "stageline/"  # starts the name of all that a checkpoint holds besides weights
_SCALE = "stageline/lora_scale/"  # and then the name of the adapted weight


class _Slot(NamedTuple):
    weight: str
    name: str
    blank: np.ndarray  # its content at the start


class Parameters:
    """Takes the source's initial weights over. Each change is all or nothing."""

    def __init__(self, source: Source, variables: Variables) -> None:
        self._declared, self._variables = source.weights, variables
        self._adapters = source.attached.adapters if source.attached else []
        self._origins = {name: x for name, x in source.findings.added.items() if name in self._declared}
        self._first = {name: source.initial[name] for name in self._origins}  # for a checkpoint that predates them
        while source.initial:
            name, array = source.initial.popitem()
            variables.write(name, array.astype(widened(array.dtype), copy=False))

    def weights(self, copy: bool = True) -> dict[str, np.ndarray]:
        return {name: self._variables.read(name).astype(x.dtype, copy=copy) for name, x in self._declared.items()}

    def set_weights(self, weights: Mapping[str, Any]) -> None:
        self._write(self._checked(weights))

    def state(self, optimizer: Optimizer | None, trainable: Iterable[str]) -> dict[str, dict[str, np.ndarray]]:
        found: dict[str, dict[str, np.ndarray]] = {name: {} for name in trainable}
        for name, (weight, slot, blank) in self._slots(optimizer).items():
            if weight in found:
                found[weight][slot] = np.array(self._variables.read(name) if name in self._variables else blank)
        return found

    def set_state(self, optimizer: Optimizer | None, state: Mapping[str, Mapping[str, Any]]) -> None:
        if not isinstance(state, Mapping) or not all(isinstance(slots, Mapping) for slots in state.values()):
            raise Error("The state comes as a dict of weight name to a dict of slot name to array.")
        known, arrays = self._slots(optimizer), {}
        for weight, slot, content in ((x, *pair) for x in state for pair in state[x].items()):
            if (name := state_name(weight, slot)) not in known:
                raise Error(f"The optimizer keeps no {slot!r} for {weight!r}.")
            arrays[name] = self._checked_slot(known[name], name, content)
        self._write(arrays)

    def load(self, optimizer: Optimizer | None, arrays: Mapping[str, Any]) -> None:
        """Weights and state together, named as in a checkpoint. With no optimizer, the state is passed over."""
        checked = self._checked({name: arrays[name] for name in arrays if not str(name).startswith(_OURS)})
        if not checked:
            raise Error("The state holds no weights.")
        known = self._slots(optimizer)
        for name in (name for name in arrays if name not in checked and optimizer):
            if name not in known:
                raise Error(f"The state is of another optimizer: {type(optimizer).__name__} keeps no {name!r}.")
            checked[name] = self._checked_slot(known[name], name, arrays[name])
        self._write(checked)

    def _checked_slot(self, slot: _Slot, name: str, content: Any) -> np.ndarray:
        array = checked_array("state", content, name, slot.blank.dtype)
        if array.shape != slot.blank.shape:
            raise Error(f"The {slot.name} of {slot.weight!r} must have shape {list(slot.blank.shape)}.")
        return array

    def saved(self, optimizer: Optimizer | None) -> Iterator[tuple[str, np.ndarray]]:
        """The tensors that a checkpoint holds. All ranks must read them together."""
        for name in [*self._declared, *(name for name in self._slots(optimizer) if name in self._variables)]:
            yield name, self._variables.read(name)
        for adapter in self._adapters:
            yield _SCALE + adapter.weight, np.array([adapter.scale], np.float64)

    def restore(self, optimizer: Optimizer | None, folder: PathLike) -> Progress:
        """A weight that the checkpoint predates takes after the tensor that it was part of, or else starts afresh."""
        tensors, progress = read_checkpoint(folder)
        stored = {name: name if name in tensors else self._origins.get(name, name) for name in self._declared}
        fresh = [name for name in self._declared if stored[name] not in tensors]
        spare = [name for name in tensors if name not in self._declared and not name.startswith(_OURS)]
        self._check_adapters(tensors, spare, folder)
        if missing := [name for name in fresh if spare or name not in self._first]:
            raise Error(f"The checkpoint {folder} is of another model: it lacks {listed(missing)}.")
        if optimizer and progress.optimizer not in (None, type(optimizer).__name__):
            advice = "To take only the weights, restore it in an inference session and copy them."
            raise Error(f"The checkpoint {folder} holds the state of {progress.optimizer}. {advice}")
        arrays = self._checked({x: tensors[old] if old in tensors else self._first[x] for x, old in stored.items()})
        for name, (weight, slot, blank) in self._slots(optimizer).items():
            if (old := state_name(stored[weight], slot)) in tensors or name in self._variables:
                arrays[name] = tensors.get(old, blank).astype(blank.dtype, copy=False)
                if arrays[name].shape != blank.shape:
                    raise Error(f"In the checkpoint {folder}, {name!r} does not have the shape of its weight.")
        if spare:
            warning = f"The checkpoint {folder} also holds {listed(spare)}, which this model lacks. They are left out."
            warnings.warn(printable(warning), stacklevel=3)
        if fresh:
            warning = f"The checkpoint {folder} has no values for {listed(fresh)}. They are as in the model's file."
            warnings.warn(printable(warning), stacklevel=3)
        self._write(arrays)
        return progress

    def _check_adapters(self, tensors: Mapping[str, np.ndarray], spare: list[str], folder: PathLike) -> None:
        """With other adapters than were trained, the same weights are another model."""
        if adapted := [name.removesuffix("/lora_left") for name in spare if name.endswith("/lora_left")]:
            raise Error(
                f"The checkpoint {folder} holds LoRA adapters for {listed(adapted)}, which this model lacks. "
                "Attach them with sl.with_lora, as for training."
            )
        for adapter in self._adapters:
            if adapter.left not in tensors:
                continue
            rank, own_rank = tensors[adapter.left].shape[-1], self._declared[adapter.left].shape[-1]
            scale = float(tensors.get(_SCALE + adapter.weight, [adapter.scale])[0])  # the first release stored none
            if rank != own_rank:
                raise Error(f"In the checkpoint {folder}, {adapter.weight!r} has LoRA rank {rank}, not {own_rank}.")
            if not math.isclose(scale, adapter.scale):
                raise Error(
                    f"In the checkpoint {folder}, {adapter.weight!r} has LoRA alpha {scale * rank:g}, not "
                    f"{adapter.scale * rank:g}. Give sl.with_lora the same alpha as for training."
                )

    def _checked(self, weights: Mapping[str, Any]) -> dict[str, np.ndarray]:
        if not isinstance(weights, Mapping):
            raise Error(f"Weights come as a dict of name to array, not {type(weights).__name__}.")
        arrays = {}
        for name, content in weights.items():
            if name not in self._declared:
                raise unknown("weight", name, self._declared)
            declared = self._declared[name]
            arrays[name] = checked_array("weight", content, name, widened(declared.dtype))
            if arrays[name].shape != declared.shape:
                raise Error(f"The weight {name!r} has shape {list(declared.shape)}, not {list(arrays[name].shape)}.")
        return arrays

    def _slots(self, optimizer: Optimizer | None) -> dict[str, _Slot]:
        """By the name of the variable."""
        return {
            state_name(name, slot): _Slot(name, slot, np.broadcast_to(np.zeros((), widened(weight.dtype)), shape))
            for name, weight in self._declared.items()
            for slot, shape in (optimizer.rule_for(weight.name).slots(weight.shape) if optimizer else {}).items()
        }

    def _write(self, arrays: Mapping[str, np.ndarray]) -> None:
        with interrupts_deferred():
            for name, array in arrays.items():
                self._variables.write(name, array)
