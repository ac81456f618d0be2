"""Adapters from other interfaces to ours."""

import importlib.abc
import importlib.machinery
import importlib.util
import sys
from types import ModuleType
from typing import Any

__all__ = ["install"]


class _Aliases(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Loads each of the two on first use, so that a PopART program does not need PyTorch."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        if name.partition(".")[0] in ("popart", "poptorch") and importlib.util.find_spec(f"{__name__}.{name}"):
            return importlib.machinery.ModuleSpec(name, self)
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(f"{__name__}.{module.__name__}")


def install() -> None:
    """From now on, `import popart` and `import poptorch` give Stageline's."""
    if not any(isinstance(finder, _Aliases) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Aliases())
