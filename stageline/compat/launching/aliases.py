"""Makes the SDK's packages importable under their own names."""

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any

ALIASES = {name: f"stageline.compat.{name}" for name in ("popart", "poptorch", "popdist", "horovod", "examples_utils")}
_IMPORTABLE = os.path.join(os.path.dirname(__file__), "importable")


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Loads each package on first use, so that a PopART program does not need PyTorch."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        package = name.partition(".")[0]
        if (
            package in ALIASES
            and (name == package or package != "examples_utils")
            and importlib.util.find_spec(_ours(name))
        ):
            return importlib.machinery.ModuleSpec(name, self)
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_ours(module.__name__))


def _ours(name: str) -> str:
    package, dot, rest = name.partition(".")
    return ALIASES[package] + dot + rest


def install() -> None:
    """From now on, `import popart`, `poptorch`, `popdist` and `horovod` give Stageline's, in child processes too."""
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
    if _IMPORTABLE not in sys.path:  # which multiprocessing hands to the processes that it spawns
        sys.path.append(_IMPORTABLE)
    paths = list(filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    if _IMPORTABLE not in paths:
        os.environ["PYTHONPATH"] = os.pathsep.join([*paths, _IMPORTABLE])
