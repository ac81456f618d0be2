"""Weights and optimizer state. They outlive plans, and each worker that uses one has its own copy, or its own part."""

import ctypes
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from stageline.backends.base import Array, aligned
from stageline.compiler.plan import Plan
from stageline.ir.graph import Shape, Value
from stageline.ir.parts import Panels, Parts, pieces
from stageline.runtime.distributed.transport import Address, Ranks, addresses

Zeros = Callable[[Address, Shape, np.dtype], Array]  # in a worker's memory


class _Home(NamedTuple):
    address: Address
    parts: Parts
    panels: Panels | None = None

    @staticmethod
    def of(address: Address, value: Value) -> "_Home":
        return _Home(address, value.parts or Parts(value.shape), value.panels)

    @property
    def is_whole(self) -> bool:
        return tuple(map(len, self.parts.region(self.address.shard))) == self.parts.whole

    def fill(self, array: Array, whole: np.ndarray) -> None:
        whole = self.panels.packed(whole) if self.panels else whole
        for piece in pieces(Parts(self.parts.whole), self.parts):
            if piece.target == self.address.shard:
                array[piece.placed] = whole[piece.taken]


_EVERYWHERE = Address(-1, -1)  # as on every rank, before a plan has placed it


class Variables:
    """Under MPI a rank has only its own workers' copies, and all ranks must read and serve together."""

    def __init__(self) -> None:
        self._copies: dict[str, dict[_Home, Array]] = defaultdict(dict)
        self._current: dict[str, list[_Home]] = {}  # the copies that are up to date, on any rank
        self._types: dict[str, np.dtype] = {}
        self._plan: Plan | None = None
        self._ranks = Ranks()
        self.reads_only_here = False  # for a rank that has whole replicas, and reads without the others

    def __contains__(self, name: str) -> bool:
        return name in self._current

    def read(self, name: str) -> np.ndarray:
        """The live array, or one that is unpacked, or put together from the ranks and the shards that have it."""
        if self.reads_only_here:
            own = (x for x in self._current[name] if x.address == _EVERYWHERE or self._ranks.is_here(x.address))
            if home := next(own, None):
                return np.asarray(self._copies[name][home])
        first, parts, panels = home = self._current[name][0]
        if panels:
            return panels.unpacked(self._fetch(name, home))
        if home.is_whole:
            return self._fetch(name, home)
        whole = np.empty(parts.whole, self._types[name])
        for piece in pieces(parts, Parts(parts.whole)):
            whole[piece.placed] = self._fetch(name, _Home(first._replace(shard=piece.source), parts))[piece.taken]
        return whole

    def _fetch(self, name: str, home: _Home) -> np.ndarray:
        if home.address == _EVERYWHERE:
            return self._copies[name][home]
        here = self._ranks.is_here(home.address)
        array = np.asarray(self._copies[name][home]) if here else np.empty(home.parts.shape, self._types[name])
        self._ranks.world.broadcast(array, self._ranks.of(home.address))
        return array

    def write(self, name: str, content: np.ndarray) -> None:
        """Programs are bound to the arrays' addresses, so this writes in place."""
        if name not in self._current:
            home = _Home(_EVERYWHERE, Parts(content.shape))
            self._current[name], self._types[name] = [home], content.dtype
            self._copies[name][home] = aligned(content.shape, content.dtype)
        for home, array in self._copies[name].items():
            home.fill(array, content)

    def on(self, address: Address, value: Value) -> Array:
        return self._copies[value.name][_Home.of(address, value)]

    def serve(self, plan: Plan, ranks: Ranks, zeros: Zeros) -> None:
        """Every variable that the plan uses is with the workers that use it, and up to date there."""
        if plan is self._plan:
            return
        wanted: dict[str, tuple[Value, list[_Home]]] = {}
        for number, device in enumerate(plan.devices):
            for value in device.variables:
                users = (x for x in addresses(plan, number) if plan.keepers.get(value, x.replica) == x.replica)
                wanted.setdefault(value.name, (value, []))[1].extend(_Home.of(x, value) for x in users)
        self._ranks = ranks
        for name, (value, homes) in wanted.items():
            current = self._current.get(name, [])
            if missing := [home for home in homes if home not in current]:
                self._place(value, missing, zeros)
            spare = [] if plan.trained else [x for x in current if x not in homes and x.address != _EVERYWHERE]
            self._current[name], self._types[name] = homes + spare, value.dtype
        if self._plan is None:
            _return_free_memory()
        self._plan = plan

    def _place(self, value: Value, homes: list[_Home], zeros: Zeros) -> None:
        """An accumulator is cleared before each use, so its content is of no account."""
        latest = self.read(value.name) if value.name in self and not value.is_accumulator else None
        copies = self._copies[value.name]
        everywhere = _Home(_EVERYWHERE, Parts(homes[0].parts.whole))
        unplaced = copies.get(everywhere)
        for home in (home for home in homes if self._ranks.is_here(home.address)):
            if home not in copies:
                copies[home] = zeros(home.address, home.parts.shape, value.dtype)
                if unplaced is not None and home.is_whole and not home.panels and isinstance(copies[home], np.ndarray):
                    copies[home], unplaced = unplaced, None
            if latest is not None and latest is not copies[home]:
                home.fill(copies[home], latest)
        copies.pop(everywhere, None)  # only now, as a device may have had no room


def _return_free_memory() -> None:
    """glibc would keep what reading the model has freed, and what other ranks' weights took."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
