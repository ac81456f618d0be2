"""Functions that a program wants called before and after each model is traced."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch.utils.hooks import RemovableHandle

from stageline.compat.poptorch.errors import HookError

_Hook = Callable[[], object]
_BEFORE: OrderedDict[int, _Hook] = OrderedDict()
_AFTER: OrderedDict[int, _Hook] = OrderedDict()


def registerPreCompileHook(hook: _Hook) -> RemovableHandle:
    return _register(_BEFORE, hook)


def registerPostCompileHook(hook: _Hook) -> RemovableHandle:
    return _register(_AFTER, hook)


def _register(hooks: OrderedDict[int, _Hook], hook: _Hook) -> RemovableHandle:
    if not callable(hook):
        raise HookError(f"A hook must be callable, and {hook!r} is not.")
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle


@contextmanager
def compile_hooks() -> Iterator[None]:
    """The later hooks run after a failure too, since they may undo what the earlier ones did."""
    try:
        for hook in list(_BEFORE.values()):
            hook()
        yield
    finally:
        for hook in list(_AFTER.values()):
            hook()
