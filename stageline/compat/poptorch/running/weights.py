"""Keeping a module's tensors and a session's in step, without copying them at each call.

Training turns the module's tensors into a subclass whose first use fetches them all, and turns them back. The other
way, a tensor's version counter tells whether it was written to.
"""

import copy
import functools
from collections.abc import Callable, Collection
from typing import Any

import torch

from stageline.compat.poptorch.running.arrays import to_array, to_tensor
from stageline.compat.poptorch.tracing.exporting import PREFIX
from stageline.train.session import Session

_FETCH = "_poptorch_fetch"
_METADATA = [getattr(torch.Tensor, name) for name in ("grad", "shape", "dtype", "device", "requires_grad", "ndim")]
_HARMLESS = (*(x.__get__ for x in _METADATA), torch.Tensor.size, torch.Tensor.numel, torch.Tensor.dim)


def refresh(item: Any) -> None:
    """Brings the stale tensors in it up to date."""
    if isinstance(item, list | tuple | dict):
        for part in item.values() if isinstance(item, dict) else item:
            refresh(part)
    elif isinstance(item, torch.Tensor) and (fetch := vars(item).get(_FETCH)):
        fetch()


@functools.cache
def _stale(kind: type) -> type:
    def use(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in _HARMLESS and function is not torch.Tensor.__hash__:
            refresh((args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    def deepcopy(self: torch.Tensor, memo: dict[int, Any]) -> Any:
        refresh(self)
        return copy.deepcopy(self, memo)

    def reduce(self: torch.Tensor, protocol: int) -> Any:
        refresh(self)
        return self.__reduce_ex__(protocol)

    methods = {"__torch_function__": classmethod(use), "__deepcopy__": deepcopy, "__reduce_ex__": reduce}
    return type(kind.__name__, (kind,), methods)


def tensors_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """By their names in the export."""
    return {PREFIX + name: x for name, x in (*module.named_parameters(), *module.named_buffers())}


def _stamp(x: torch.Tensor) -> tuple[int, int]:
    return 0 if x.is_inference() else x._version, x.data_ptr()


class Weights:
    def __init__(self, module: torch.nn.Module, session: Session, stored: Collection[str]) -> None:
        self._module, self._session, self._stored = module, session, stored
        tensors = self._tensors()
        self._stamps = {name: _stamp(x) for name, x in tensors.items()}
        self._constants = {name: x.clone() for name, x in tensors.items() if not x.is_floating_point()}
        self._waiting: dict[str, torch.Tensor] = {}  # the stale tensors that are ours to fetch

    def _tensors(self) -> dict[str, torch.Tensor]:
        return {name: x for name, x in tensors_of(self._module).items() if name in self._stored}

    def push(self, everything: bool = False) -> bool:
        """Sends what has changed on the host. False if that includes a tensor that was compiled in."""
        tensors = self._tensors()
        if everything or any(tensors.get(name) is not x for name, x in self._waiting.items()):
            self.fetch()
        tensors = {name: x for name, x in tensors.items() if name not in self._waiting}
        refresh(tensors)
        changed = {name: x for name, x in tensors.items() if everything or _stamp(x) != self._stamps[name]}
        if any(not torch.equal(x, changed[name]) for name, x in self._constants.items() if name in changed):
            return False
        self._session.set_weights({name: to_array(x) for name, x in changed.items() if name not in self._constants})
        self._stamps |= {name: _stamp(x) for name, x in changed.items()}
        return True

    def outdate(self, names: Collection[str], fetch: Callable[[], None]) -> None:
        """The session is about to change these. `fetch` is called when the host next uses one."""
        for name, x in self._tensors().items():
            if name in names and _FETCH not in vars(x):
                self._waiting[name], vars(x)[_FETCH] = x, fetch
                x.__class__ = _stale(type(x))

    def fetch(self) -> None:
        waiting, self._waiting = self._waiting, {}
        arrays = self._session.weights() if waiting else {}
        for name, x in waiting.items():
            del vars(x)[_FETCH]
            x.__class__ = type(x).__base__  # type: ignore[assignment]
            with torch.no_grad():
                x.copy_(to_tensor(arrays[name]))
            self._stamps[name] = _stamp(x)
