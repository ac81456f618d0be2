"""The three ways to open a block. Outside a compilation they do nothing."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from stageline.compat.poptorch.errors import UsageError
from stageline.compat.poptorch.tracing.recording import current
from stageline.ir.errors import whole_number

_Layer = TypeVar("_Layer", bound=torch.nn.Module)


class Block:
    """All that runs from here on is on this IPU, until another block opens."""

    def __init__(self, user_id: str | None = None, ipu_id: int | None = None) -> None:
        self._user_id = None if user_id is None else str(user_id)
        self._ipu_id = None if ipu_id is None else whole_number("ipu_id", ipu_id, 0)

    @staticmethod
    def useAutoId() -> None:
        if recording := current.get():
            recording.next_id = 0

    @staticmethod
    def start(user_id: str | None = None, ipu_id: int | None = None) -> None:
        Block(user_id, ipu_id).__enter__()

    def __enter__(self) -> None:
        if recording := current.get():
            recording.begin(self._user_id, self._ipu_id)

    def __exit__(self, *_: object) -> None:
        pass


class _Opener(Block):
    """A hook that survives copying and pickling the layer."""

    def __call__(self, *_: Any) -> None:
        self.__enter__()


def _openers(layer: torch.nn.Module) -> list[int]:
    return [key for key, hook in layer._forward_pre_hooks.items() if isinstance(hook, _Opener)]


def BeginBlock(layer_to_call: _Layer, user_id: str | None = None, ipu_id: int | None = None) -> _Layer:
    """Makes the layer itself open a block, so its weights keep their names."""
    if not isinstance(layer_to_call, torch.nn.Module):
        raise UsageError("module is not an instance of torch.nn.Module. For a function, use BlockFunction.")
    if _openers(layer_to_call):
        raise UsageError("module has already been assigned to a block. Call poptorch.removeBlocks on it first.")
    layer_to_call.register_forward_pre_hook(_Opener(user_id, ipu_id), prepend=True)
    return layer_to_call


def BlockFunction(user_id: Any = None, ipu_id: int | None = None) -> Callable[..., Any]:
    if callable(user_id):
        return BlockFunction()(user_id)

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def in_block(*args: Any, **kwargs: Any) -> Any:
            with Block(user_id, ipu_id):
                return function(*args, **kwargs)

        return in_block

    return decorate


def removeBlocks(module: torch.nn.Module) -> None:
    for layer in module.modules():
        for key in _openers(layer):
            del layer._forward_pre_hooks[key]
