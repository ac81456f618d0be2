"""What a session's host works out for each update, as nodes: schedules, the optimizer's coefficients and the key."""

import contextlib
import math
import warnings
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from stageline.builder.emitter import Emitter
from stageline.compiler.hyperparameters import Optimizer
from stageline.compiler.plan import KEY, Plan
from stageline.compiler.training.autodiff import SEED, UNSCALE
from stageline.compiler.training.means import MICRO_BATCHES
from stageline.compiler.training.updates import MAX_NORM, coefficient_name, kept_name
from stageline.export.training.keys import random_key
from stageline.export.training.tracing import Untraceable, traced
from stageline.ir.dtypes import FLOAT32, FLOAT64, INT64
from stageline.ir.errors import Error, printable
from stageline.ir.graph import Role
from stageline.ops.tensor import Tensor

STEP, SKIPPED = "stageline/step", "stageline/skipped"  # the state's counts of updates

_TABULATED = 100_000  # updates, of a schedule that is no formula
_NOT_OF_A_WEIGHT = ("groups", "loss_scale", "max_grad_norm")


class Settings:
    """`defaults` has the inputs that need not be fed: the hyperparameters and the seed."""

    def __init__(self, b: Emitter, seed: int) -> None:
        self.b, self.seed = b, seed
        self.defaults: dict[str, np.ndarray] = {}
        self.step, self.skipped = (b.declare(name, INT64, (), Role.STATE) for name in (STEP, SKIPPED))
        self._inputs: dict[str, Tensor] = {}
        self._schedules: dict[int, Tensor] = {}

    def of_any_graph(self) -> dict[str, Tensor]:
        """There is one micro-batch, and no loss scale."""
        if self.seed >= 2**63:
            raise Error(f"The seed {self.seed} does not fit the graph's 64-bit integers. Choose one below 2^63.")
        ones = {name: self.b.constant(1, FLOAT64) for name in (SEED, UNSCALE, MICRO_BATCHES)}
        return ones | {KEY: random_key(self._input("seed", np.array(self.seed, INT64)), self.step)}

    def of_an_update(self, plan: Plan, optimizer: Optimizer) -> dict[str, Tensor]:
        limit = self._hyperparameter("max_grad_norm", optimizer.max_grad_norm or 0.0)
        found = {MAX_NORM: self.b.op.Where(limit > 0, limit, math.inf)}
        found |= {kept_name(x.momentum): self.b.constant(x.momentum, FLOAT64) for x in plan.statistics}
        for globs in plan.groups:
            found |= {coefficient_name(globs, name): x for name, x in self._coefficients(optimizer, globs).items()}
        return found

    def _coefficients(self, optimizer: Optimizer, globs: tuple[str, ...]) -> dict[str, Tensor]:
        given = {name: ("", x) for name, x in vars(optimizer).items() if name not in _NOT_OF_A_WEIGHT}
        given |= {name: (f"[{glob}]", x) for glob in globs for name, x in optimizer.groups[glob].items()}
        if "betas" in given:
            group, betas = given["betas"]
            given |= {"beta1": (group, betas[0]), "beta2": (group, betas[1])}
        numbers = {
            name: self._hyperparameter(name, x, group)
            for name, (group, x) in given.items()
            if isinstance(x, float) or callable(x)
        }

        def coefficients(count: Any, *stand_ins: Any) -> Mapping[str, Any]:
            h = vars(optimizer.settings(0, globs)) | dict(zip(numbers, stand_ins, strict=True))
            h |= {"betas": (h["beta1"], h["beta2"])} if "betas" in h else {}
            return optimizer.coefficients(SimpleNamespace(**h), count)

        try:
            return traced(self.b, coefficients, self.step - self.skipped + 1, *numbers.values())
        except Untraceable as reason:
            raise Error(
                f"The coefficients of {type(optimizer).__name__} cannot be written as nodes: {reason}"
            ) from None

    def _hyperparameter(self, name: str, value: Any, group: str = "") -> Tensor:
        """One that is scheduled has a factor for its input."""
        if not callable(value):
            return self._input(name + group, np.array(value, FLOAT32)).astype(FLOAT64)
        if id(value) not in self._schedules:
            self._schedules[id(value)] = self._schedule(name + group, value)
        return self._schedules[id(value)] * self._input(f"{name}_factor", np.array(1, FLOAT32)).astype(FLOAT64)

    def _schedule(self, name: str, function: Callable[[Any], Any]) -> Tensor:
        with contextlib.suppress(Untraceable):
            return traced(self.b, lambda step: {name: function(step)}, self.step)[name]
        values = [float(function(0))]
        with contextlib.suppress(ArithmeticError, LookupError, ValueError):  # it may end with its run
            values.extend(float(function(step)) for step in range(1, _TABULATED))
        message = (
            f"The schedule of {name} is no formula that can be followed, so the step has a table of its first "
            f"{len(values):,} values, and then keeps the last. Arithmetic and NumPy's functions can be followed."
        )
        warnings.warn(printable(message), stacklevel=2)
        while len(values) > 1 and values[-1] == values[-2]:
            values.pop()
        return self.b.constant(np.array(values, FLOAT32))[self.b.op.Min(self.step, len(values) - 1)].astype(FLOAT64)

    def _input(self, name: str, default: np.ndarray) -> Tensor:
        if name not in self._inputs:
            own = f"stageline/{name}" if name in self.b.graph.names or name in self.b.graph.outputs else name
            self._inputs[name], self.defaults[own] = self.b.declare(own, default.dtype, (), Role.SETTING), default
        return self._inputs[name]
