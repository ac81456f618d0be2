"""The call with which Graphcore's examples build and load their custom operators."""

from importlib.machinery import PathFinder
from typing import Any

from stageline.compat.launching.libraries import pass_over
from stageline.ir.files import PathLike


def load_lib(path: PathLike, timeout: float | None = None) -> Any:
    return pass_over(path)


def load_lib_all(dir_path: PathLike, timeout: float | None = None, load: bool = True) -> list[Any]:
    return [pass_over(dir_path)]


# If the real package is installed, its other modules can still be imported.
__path__ = list(getattr(PathFinder.find_spec("examples_utils"), "submodule_search_locations", None) or [])
