"""A kernel as the C side sees it: a function, and a list of 64-bit arguments."""

from dataclasses import dataclass

import numpy as np

from stageline.compiler.views import View
from stageline.ir.dtypes import HALVES

C_TYPES = {
    np.dtype(np.bool_): "uint8_t",
    np.dtype(np.float32): "float",
    np.dtype(np.float64): "double",
    **dict.fromkeys(HALVES, "uint16_t"),  # they are only ever cast
    **{np.dtype(f"{sign}int{bits}"): f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}


@dataclass(frozen=True)
class Call:
    source: str
    function: str
    arguments: list[int | float | View]  # a view stands for the address of its first element
    threads: int
    workspace_bytes: int = 0  # for each thread


def threads_for(work: float, available: int) -> int:
    """How many threads are worth waking for this many multiply-adds: each should get some microseconds of it."""
    return max(1, min(available, int(work // 200_000)))
