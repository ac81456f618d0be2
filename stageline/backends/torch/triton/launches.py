"""A launch of a Triton function, as the plan describes it and as it is bound to tensors."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from stageline.backends.torch.arrays import torch_type
from stageline.backends.torch.calls import Argument
from stageline.ir.graph import Shape, Value


@dataclass(frozen=True, eq=False)
class Scratch:
    """Memory in which one of a kernel's launches leaves something for the next."""

    shape: Shape
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Launch:
    """An argument is a number, None, a named tuple of arguments, or what stands for a tensor."""

    function: Any
    programs: int
    arguments: tuple[Any, ...]
    options: dict[str, Any] = field(default_factory=dict)  # compile-time constants, and Triton's own


class Launches:
    """Those of one kernel, on a device's tensors. Calling it queues them on the thread's stream."""

    def __init__(self, launches: list[Launch], tensor: Callable[[Argument], torch.Tensor], device: Any) -> None:
        self._sources: list[torch.Tensor] = []  # a device shares a constant only while its first tensor is held

        def bound(x: Any) -> Any:
            if isinstance(x, Value | np.ndarray):
                self._sources.append(tensor(x))
                return _typed(self._sources[-1], x.dtype)
            return tensor(x) if isinstance(x, str) else x

        self._launches = [(x, _mapped(bound, x.arguments)) for x in launches]
        self._scratch = {x for launch in launches for x in _leaves(launch.arguments) if isinstance(x, Scratch)}
        self._device = device

    @property
    def scratch_bytes(self) -> int:
        return sum(x.nbytes for x in self._scratch)

    def __call__(self) -> None:
        for launch, arguments in self._allocated():
            launch.function[(launch.programs,)](*arguments, **launch.options)

    def compilations(self) -> dict[Any, Callable[[], Any]]:
        """For each launch a function that compiles it, under a key that equal launches share."""

        def compilation(launch: Launch, arguments: tuple[Any, ...]) -> Callable[[], Any]:
            return lambda: launch.function.warmup(*arguments, grid=(1,), **launch.options)

        def kind(x: Any) -> Any:
            return x.dtype if isinstance(x, torch.Tensor) else x

        return {
            (x.function, *map(kind, _leaves(arguments)), *x.options.values()): compilation(x, arguments)
            for x, arguments in self._allocated(empty=True)
        }

    def _allocated(self, empty: bool = False) -> list[tuple[Launch, tuple[Any, ...]]]:
        if not self._scratch:
            return self._launches
        made = {
            x: _typed(torch.empty((0,) if empty else x.shape, dtype=torch_type(x.dtype), device=self._device), x.dtype)
            for x in self._scratch
        }
        return [
            (launch, _mapped(lambda x: made[x] if isinstance(x, Scratch) else x, arguments))
            for launch, arguments in self._launches
        ]


def _typed(tensor: torch.Tensor, dtype: np.dtype) -> torch.Tensor:
    """PyTorch holds unsigned integers as signed ones, and Triton knows them. A condition is a byte."""
    return tensor.view(torch.uint8 if dtype.kind == "b" else getattr(torch, dtype.name))


def _mapped(function: Callable[[Any], Any], x: Any) -> Any:
    if not isinstance(x, tuple):
        return function(x)
    parts = [_mapped(function, each) for each in x]
    return type(x)(*parts) if hasattr(x, "_fields") else tuple(parts)


def _leaves(x: Any) -> Iterator[Any]:
    if isinstance(x, tuple):
        for each in x:
            yield from _leaves(each)
    else:
        yield x


def power_of_two(size: int) -> int:
    """The least that is no smaller. Triton's tiles have such sides."""
    return 1 << max(size - 1, 0).bit_length()


def tiles(size: int, side: int) -> int:
    return -(-size // side)


def is_huge(*counts: int) -> bool:
    """Whether an offset among so many elements, or a tile past their end, might not fit in 32 bits."""
    return any(count >= 2**30 for count in counts)
