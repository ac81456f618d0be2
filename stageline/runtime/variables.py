"""Weights and optimizer state. They outlive plans, and each device that uses one has its own copy."""

import ctypes
import sys
from collections import defaultdict

import numpy as np

from stageline.backends.base import aligned
from stageline.compiler.plan import Plan
from stageline.ir.graph import Shape, Value
from stageline.runtime.transport import Address, Ranks

_EVERYWHERE = (-1, -1)  # as on every rank, before a plan has placed it


class Variables:
    """Under MPI a rank has only its own devices' copies, and all ranks must read and serve together."""

    def __init__(self) -> None:
        self._copies: dict[str, dict[Address, np.ndarray]] = defaultdict(dict)
        self._current: dict[str, list[Address]] = {}  # the copies that are up to date, on any rank
        self._types: dict[str, tuple[Shape, np.dtype]] = {}
        self._plan: Plan | None = None
        self._ranks = Ranks()

    def __contains__(self, name: str) -> bool:
        return name in self._current

    def read(self, name: str) -> np.ndarray:
        """The live array, or one from the rank that has it."""
        home = self._current[name][0]
        if home == _EVERYWHERE:
            return self._copies[name][home]
        array = self._copies[name][home] if self._ranks.is_here(home) else np.empty(*self._types[name])
        self._ranks.world.broadcast(array, self._ranks.of(home))
        return array

    def write(self, name: str, content: np.ndarray) -> None:
        """Programs are bound to the arrays' addresses, so this writes in place."""
        if name not in self._current:
            self._current[name], self._types[name] = [_EVERYWHERE], (content.shape, content.dtype)
            self._copies[name][_EVERYWHERE] = aligned(content.shape, content.dtype)
        for array in self._copies[name].values():
            array[...] = content

    def on(self, address: Address, name: str) -> np.ndarray:
        return self._copies[name][address]

    def serve(self, plan: Plan, ranks: Ranks) -> None:
        """Every variable that the plan uses is on the devices that use it, and up to date there."""
        if plan is self._plan:
            return
        wanted: dict[Value, list[Address]] = defaultdict(list)
        for number, device in enumerate(plan.devices):
            for value in device.variables:
                replicas = [plan.keepers[value]] if value in plan.keepers else range(plan.replicas)
                wanted[value] += [(replica, number) for replica in replicas]
        self._ranks = ranks
        for value, addresses in wanted.items():
            current = self._current.get(value.name, [])
            if missing := [address for address in addresses if address not in current]:
                self._place(value, missing)
            spare = [] if plan.trained else [x for x in current if x not in (*addresses, _EVERYWHERE)]
            self._current[value.name], self._types[value.name] = addresses + spare, (value.shape, value.dtype)
        if self._plan is None:
            _return_free_memory()
        self._plan = plan

    def _place(self, value: Value, addresses: list[Address]) -> None:
        latest, copies = self.read(value.name) if value.name in self else None, self._copies[value.name]
        unplaced = copies.pop(_EVERYWHERE, None)
        for address in filter(self._ranks.is_here, addresses):
            if address not in copies:
                copies[address], unplaced = aligned(value.shape, value.dtype) if unplaced is None else unplaced, None
            if latest is not None and latest is not copies[address]:
                copies[address][...] = latest


def _return_free_memory() -> None:
    """glibc would keep what reading the model has freed, and what other ranks' weights took."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
