"""The named tensors of a file: listed at once, read on demand."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from stageline.ir.errors import Error
from stageline.ir.limits import MOST_AXES, machine_memory


@dataclass(frozen=True)
class Stored:
    """What a file says about one tensor, and how to get its values."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]
    variable_name: str = ""  # the name it had in the model, where the file keys it by another
    is_weight: bool = True  # false for a graph's shapes, scalars and other operands


class Tensors(Mapping[str, np.ndarray]):
    """Reads and verifies a tensor each time it is looked up. `stored` describes them all without reading any."""

    def __init__(self, path: Path, stored: dict[str, Stored]) -> None:
        self.path = path
        self.stored = stored

    def __getitem__(self, name: str) -> np.ndarray:
        shape = self.stored[name].shape
        if len(shape) > MOST_AXES or min(shape, default=0) < 0:
            raise Error(f"{self.path}: {name!r} has the impossible shape {list(shape)}.")
        if math.prod(size or 1 for size in shape) > machine_memory():
            raise Error(f"{self.path}: {name!r} claims the shape {list(shape)}, beyond this machine's memory.")
        return self.stored[name].read()

    def __contains__(self, name: object) -> bool:
        return name in self.stored

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)
