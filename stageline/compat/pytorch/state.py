"""What a forward pass may change, saved so that it can be put back: a module's state and the random generators."""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

_GENERATORS: dict[str, tuple[Callable[[], Any], Callable[[Any], None]]] = {
    "Python": (random.getstate, random.setstate),
    "NumPy": (np.random.get_state, np.random.set_state),
    "PyTorch": (lambda: [torch.get_rng_state().numpy()], lambda state: torch.set_rng_state(torch.from_numpy(state[0]))),
}


@contextlib.contextmanager
def generators_kept() -> Iterator[list[str]]:
    """Afterwards the generators are as before, and the list names those that were drawn from."""
    before = {name: read() for name, (read, _) in _GENERATORS.items()}
    advanced: list[str] = []
    try:
        yield advanced
    finally:
        for name, (read, write) in _GENERATORS.items():
            if not all(map(np.array_equal, read(), before[name])):
                advanced.append(name)
                write(before[name])


def named_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """The weights and buffers. A tied one comes under each of its names."""
    return dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])


class SavedTensor:
    """A copy of one weight or buffer, and the place in its module where it was."""

    def __init__(self, owner: nn.Module, name: str, tensor: torch.Tensor, content: torch.Tensor) -> None:
        self.owner, self.name, self.tensor, self.content = owner, name, tensor, content
        self.version = _version(tensor)

    def is_changed(self) -> bool:
        """A write counts even if the example happens to leave the same numbers."""
        replaced = getattr(self.owner, self.name, None) is not self.tensor
        return replaced or _version(self.tensor) != self.version or not self._has_its_content()

    def restore(self) -> None:
        if getattr(self.owner, self.name, None) is not self.tensor:
            setattr(self.owner, self.name, self.tensor)
        if self.tensor.shape != self.content.shape:
            self.tensor.data = self.content
        elif not self._has_its_content():
            self.tensor.data.copy_(self.content)

    def _has_its_content(self) -> bool:
        now, before = self.tensor.detach(), self.content
        if now.is_meta or now.layout is not torch.strided or torch.equal(now, before):
            return True
        return now.shape == before.shape and torch.allclose(now, before, rtol=0, atol=0, equal_nan=True)


def _version(x: torch.Tensor) -> int:
    return 0 if x.is_inference() else x._version


def saved_tensors(module: nn.Module) -> dict[str, SavedTensor]:
    """Each weight and buffer by name, less those that a lazy module has yet to make."""
    saved: dict[str, SavedTensor] = {}
    copies: dict[int, torch.Tensor] = {}  # one for all the places of a tied tensor
    for path, owner in module.named_modules():
        for name, x in (*owner._parameters.items(), *owner._buffers.items()):
            if x is not None and not nn.parameter.is_lazy(x):
                if id(x) not in copies:
                    copies[id(x)] = x.detach().clone()
                saved[f"{path}.{name}".lstrip(".")] = SavedTensor(owner, name, x, copies[id(x)])
    return saved


@contextlib.contextmanager
def module_kept(module: nn.Module) -> Iterator[None]:
    """Afterwards the attributes, weights and buffers of the module and of all submodules are as before."""
    tables = [(table, dict(table)) for part in module.modules() for table in (vars(part), part._buffers)]
    tensors = saved_tensors(module)
    try:
        yield
    finally:
        for table, content in tables:
            table.clear()
            table.update(content)
        for saved in tensors.values():
            saved.restore()
