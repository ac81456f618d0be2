"""Tensors within tuples, lists, dicts, dataclasses and the model outputs of transformers."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any

import torch


@dataclasses.dataclass(frozen=True)
class Slot:
    """Where a tensor stood."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype


def mapped(nest: Any, change: Callable[[Any], Any]) -> Any:
    """A nest of the same structure and classes, with each leaf changed."""
    if isinstance(nest, MutableMapping):
        changed = copy.copy(nest)
        for key, part in nest.items():
            changed[key] = mapped(part, change)
        return changed
    if isinstance(nest, tuple | list) and not isinstance(nest, torch.Size):
        parts = [mapped(part, change) for part in nest]
        return type(nest)(*parts) if hasattr(nest, "_fields") else type(nest)(parts)
    if dataclasses.is_dataclass(nest) and not isinstance(nest, Slot | type):
        record = copy.copy(nest)
        for field in dataclasses.fields(nest):
            object.__setattr__(record, field.name, mapped(getattr(nest, field.name), change))
        return record
    return change(nest)


def hollowed(nest: Any, prefix: str) -> tuple[Any, dict[str, torch.Tensor]]:
    """The nest with slots for its tensors, and those by the slots' names."""
    tensors: dict[str, torch.Tensor] = {}

    def take(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        tensors[name := f"{prefix}_{len(tensors)}"] = leaf
        return Slot(name, tuple(leaf.shape), leaf.dtype)

    return mapped(nest, take), tensors


def filled(nest: Any, content: Callable[[Slot], Any]) -> Any:
    return mapped(nest, lambda leaf: content(leaf) if isinstance(leaf, Slot) else leaf)
