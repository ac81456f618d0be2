"""Weights and optimizer state. They outlive plans, and each device that uses one has its own copy."""

import numpy as np

from stageline.backends.base import aligned
from stageline.compiler.plan import Plan

_NOWHERE = -1


class Variables:
    def __init__(self) -> None:
        # By name and device. The first copy is always up to date, and so are those that the current plan uses.
        self._copies: dict[str, dict[int, np.ndarray]] = {}
        self._plan: Plan | None = None

    def __contains__(self, name: str) -> bool:
        return name in self._copies

    def read(self, name: str) -> np.ndarray:
        """The live array, not a copy."""
        return next(iter(self._copies[name].values()))

    def write(self, name: str, content: np.ndarray) -> None:
        """Programs are bound to the arrays' addresses, so this writes in place."""
        if name not in self._copies:
            self._copies[name] = {_NOWHERE: aligned(content.shape, content.dtype)}
        for array in self._copies[name].values():
            array[...] = content

    def on(self, device: int, name: str) -> np.ndarray:
        return self._copies[name][device]

    def serve(self, plan: Plan) -> None:
        """Every variable that the plan uses is on the devices that use it, and up to date there."""
        if plan is self._plan:
            return
        for number, device in enumerate(plan.devices):
            for value in device.variables:
                copies = self._copies.setdefault(value.name, {})
                latest = next(iter(copies.values()), None)
                array = copies.pop(number if number in copies else _NOWHERE, None)
                array = aligned(value.shape, value.dtype) if array is None else array
                if latest is not None and latest is not array:
                    array[...] = latest
                self._copies[value.name] = {number: array, **copies}
        self._plan = plan
