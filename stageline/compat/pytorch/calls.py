"""A module and its example as a function from named tensors to named tensors."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.modules.batchnorm import _BatchNorm

from stageline.compat.pytorch.state import SavedTensor, saved_tensors
from stageline.compat.pytorch.tracing import Faithful
from stageline.ir.errors import Error


class Call(torch.nn.Module):
    """The module as a function of its tensor arguments alone, that gives only tensors, each with a name."""

    def __init__(self, module: torch.nn.Module, example: Any) -> None:
        super().__init__()
        self.module, self.training = module, module.training
        positional = () if isinstance(example, Mapping) else example if isinstance(example, tuple | list) else [example]
        formals = inspect.signature(module.forward).parameters.values()
        known = [x.name for x in formals if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
        self.positional = [known[at] if at < len(known) else f"input_{at}" for at in range(len(positional))]
        self.arguments = dict(
            example if isinstance(example, Mapping) else zip(self.positional, positional, strict=True)
        )
        self.tensors: dict[str, torch.Tensor] = {}
        self.faithful = Faithful(module)
        self.changed: list[str] = []  # the weights and buffers that the forward pass writes to
        _replaced("", self.arguments, self.keep)
        if not self.tensors:
            raise Error("example_inputs must hold a tensor: give one, a tuple of arguments, or a dict of keywords.")

    def keep(self, name: str, x: Any) -> None:
        """A copy, because the exporter takes one tensor that is passed twice for one input."""
        if name in self.tensors:
            raise Error(f"Two of the example inputs would be named {name!r}. Rename one.")
        self.tensors[name] = torch.tensor(x) if isinstance(x, np.ndarray) else x.detach().clone()

    def results(self, tensors: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        """What the module itself gives, with nothing mended. No output has the name of an input."""
        named = dict(zip(self.tensors, tensors, strict=True))
        arguments = _replaced("", self.arguments, lambda name, _: named[name])
        first = [arguments.pop(name) for name in self.positional]
        results = _flattened("", self.module(*first, **arguments))
        return {f"{name}_out" if name in self.tensors else name: x for name, x in results}

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with torch.enable_grad(), self.faithful.hooks(), self.faithful:
            return tuple(self.results(tensors).values())

    @contextlib.contextmanager
    def with_gradients(self) -> Iterator[None]:
        """Under the caller's `no_grad` or `inference_mode`, every gradient would seem to stop.

        But weights that were made in inference mode can be used only there.
        """
        weights = (x for x in self.module.parameters() if not torch.nn.parameter.is_lazy(x))
        with torch.inference_mode(any(x.is_inference() for x in weights)), torch.enable_grad():
            yield

    def try_out(self, tensors: Sequence[torch.Tensor]) -> list[str]:
        """The outputs' names. The module keeps only what a first call sets up."""
        before = saved_tensors(self.module)
        try:
            with torch.no_grad():
                return list(self.results(tensors))
        finally:
            changed = {name: saved for name, saved in before.items() if saved.is_changed()}
            # A session updates batch norm's statistics itself.
            self.changed = [name for name, saved in changed.items() if not isinstance(saved.owner, _BatchNorm)]
            for saved in changed.values():
                if not _may_be_set_up(saved):
                    saved.restore()


def _may_be_set_up(saved: SavedTensor) -> bool:
    """Whether it may be a weight that the first call initialises, or a cache that has grown.

    The module notes such work in other attributes, and would not do it again.
    """
    if isinstance(saved.tensor, torch.nn.Parameter):
        return getattr(saved.owner, "max_norm", None) is None
    return getattr(getattr(saved.owner, saved.name, None), "shape", None) != saved.content.shape


def _replaced(name: str, item: Any, change: Callable[[str, Any], Any]) -> Any:
    """The item with each tensor in it changed, at any depth. They are named as `_flattened` names them."""
    if isinstance(item, torch.Tensor | np.ndarray):
        return change(name, item)
    if isinstance(item, MutableMapping):
        changed = copy.copy(item)
        for key, part in item.items():
            changed[key] = _replaced(f"{name}_{key}" if name else str(key), part, change)
        return changed
    if hasattr(item, "_asdict"):
        return type(item)(**_replaced(name, item._asdict(), change))
    if isinstance(item, tuple | list):
        return type(item)([_replaced(f"{name}_{number}", part, change) for number, part in enumerate(item)])
    return item


def _flattened(name: str, result: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """What is neither a tensor nor a container of them, such as a cache, is left out."""
    if isinstance(result, torch.Tensor):
        yield name or "output", result
    elif isinstance(result, Mapping) or hasattr(result, "_asdict"):
        for key, item in (result if isinstance(result, Mapping) else result._asdict()).items():
            yield from _flattened(f"{name}_{key}" if name else str(key), item)
    elif isinstance(result, tuple | list):
        for number, item in enumerate(result):
            yield from _flattened(f"{name or 'output'}_{number}", item)
