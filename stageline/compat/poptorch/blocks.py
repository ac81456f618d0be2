"""The three ways to open a block. Outside a compilation they do nothing."""

import functools
import textwrap
from collections.abc import Callable
from typing import Any

import torch

from stageline.compat.poptorch.errors import UsageError
from stageline.compat.poptorch.tracing.recording import current
from stageline.ir.errors import whole_number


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

    def __repr__(self) -> str:
        return f"BeginBlock(user_id={self._user_id}, ipu_id={self._ipu_id})"


class _Function(torch.nn.Module):
    """A function as a layer, so that it can open a block."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def _openers(layer: torch.nn.Module) -> list[int]:
    return [key for key, hook in layer._forward_pre_hooks.items() if isinstance(hook, _Opener)]


def BeginBlock(layer_to_call: Callable[..., Any], user_id: str | None = None, ipu_id: int | None = None) -> Any:
    """Makes the layer itself open a block, so its weights keep their names."""
    if not isinstance(layer_to_call, torch.nn.Module):
        if not callable(layer_to_call):
            raise UsageError("module is not an instance of torch.nn.Module or function.")
        layer_to_call = _Function(layer_to_call)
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


def module_repr(m: torch.nn.Module) -> str:
    """As `repr`, with `BeginBlock(...)` before each layer that opens a block."""
    start = "".join(f"{m._forward_pre_hooks[key]!r} " for key in _openers(m)) + m._get_name()
    children = [f"({name}): {module_repr(child)}" for name, child in m._modules.items() if child is not None]
    if not children:
        return f"{start}({m.extra_repr()})"
    body = "\n".join([*m.extra_repr().splitlines(), *children])
    return f"{start}(\n{textwrap.indent(body, '  ')}\n)"
