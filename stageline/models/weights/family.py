"""A family as transformers has it: its config.json, and a table of its weights' names."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np

from stageline.models.architecture import Architecture

A = TypeVar("A", bound=Architecture)


@dataclass(frozen=True, kw_only=True)
class Family(Generic[A]):
    model_types: tuple[str, ...]
    read_config: Callable[[dict[str, Any]], A]
    write_config: Callable[[A], dict[str, Any]]
    # Substitutions that turn our name into theirs, in order. Weights that come to one name lie side by side there.
    names: Mapping[str, str]
    names_if_gated: Mapping[str, str] = field(default_factory=dict)  # further ones, for a model that has gates
    # Substitutions that turn a stored name into the usual one. An empty name is a buffer with nothing learnt.
    spellings: Mapping[str, str] = field(default_factory=dict)
    table: str  # their names of the embedding, and of the head's matrix, which may be tied to it
    head: str
    # Weights that they store twice, with the name of the copy. That is the one used, and a head of its own needs both.
    copies: Mapping[str, str] = field(default_factory=dict)
    transposes: bool = True  # whether they store a dense layer as [outputs, inputs]

    def usual_name(self, key: str) -> str:
        return _substituted(key, self.spellings)

    def entries(self, ours: Collection[str]) -> dict[str, list[str]]:
        """Our weights by their name."""
        entries: dict[str, list[str]] = {}
        gated = any("/gate/" in name for name in ours)
        table = {**self.names, **self.names_if_gated} if gated else self.names
        for name in ours:
            entries.setdefault(_substituted(name, table).replace("/", "."), []).append(name)
        return entries

    def is_transposed(self, names: list[str]) -> bool:
        return self.transposes and names[0].endswith("/kernel")

    def stored(self, weights: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Our weights, or their gradients, as transformers names them and lays them out."""
        tensors = {}
        for key, names in self.entries(weights).items():
            joined = np.concatenate([weights[name] for name in names], axis=-1)
            tensors[key] = np.ascontiguousarray(joined.T if self.is_transposed(names) else joined)
        if self.head in tensors:
            tensors |= {copy: tensors[key].copy() for key, copy in self.copies.items()}
        return tensors


def _substituted(name: str, table: Mapping[str, str]) -> str:
    for pattern, replacement in table.items():
        name = re.sub(pattern, replacement, name)
    return name
