"""Libraries of custom operators. They are IPU code, and the operators of Graphcore's BERT are built in here."""

import ctypes
import functools
import os
from types import SimpleNamespace
from typing import Any

from stageline.compat.launching.notes import note_once
from stageline.ir.files import PathLike

_USUAL_NAMES = ("custom_ops.so", "libcustom_ops.so")


def pass_over(path: PathLike) -> Any:
    """A session still refuses, by its name, any operator that nothing defines."""
    note_once(
        f"{os.path.basename(path)} is IPU code, and is not loaded. The operators of Graphcore's BERT are built in."
    )
    return SimpleNamespace()


@functools.cache
def pass_over_custom_ops() -> None:
    """Programs load theirs with ctypes. One that does load is left alone."""
    load = ctypes.cdll.LoadLibrary

    def load_library(name: Any) -> Any:
        try:
            return load(name)
        except OSError:
            if os.path.basename(name) not in _USUAL_NAMES:
                raise
            return pass_over(name)

    vars(ctypes.cdll)["LoadLibrary"] = load_library
