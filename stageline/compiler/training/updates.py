"""The once-per-update phases: clearing the accumulators, the global gradient norm, and the optimizer's step."""

import functools
import math
import operator
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import numpy as np

from stageline.compiler.graph.rewriting import Rewriter, drop_dead_nodes
from stageline.compiler.hyperparameters import Optimizer
from stageline.compiler.plan import NORM, OPTIMIZER, Plan, Request
from stageline.compiler.training.autodiff import SEED, UNSCALE
from stageline.compiler.training.means import MICRO_BATCHES, setting, total_name
from stageline.compiler.training.sparse import Rows, Whole, row_settings, rows_name
from stageline.ir.dtypes import FLOAT32, FLOAT64
from stageline.ir.graph import Phase, Place, Role, Value
from stageline.ir.operators import ASSIGN
from stageline.ops.helpers import full
from stageline.ops.tables import SIMPLIFY
from stageline.ops.tensor import Tensor

MAX_NORM = "stageline/max_grad_norm"


def state_name(weight: str, slot: str) -> str:
    return f"stageline/{slot}/{weight}"


def coefficient_name(globs: tuple[str, ...], name: str) -> str:
    return f"stageline/optimizer{list(globs)}/{name}"


def kept_name(momentum: float) -> str:
    return f"stageline/kept/{momentum}"


def settings(
    plan: Plan,
    optimizer: Optimizer,
    micro_batches: int,
    known: Mapping[str, np.ndarray],
    step: int,
    applied: int,
    loss_scale: float,
) -> dict[str, Any]:
    """What the host feeds to an update, after `step` updates of which `applied` were not skipped.

    `known` is what the prelude gave for the update's `micro_batches`, which are those of all replicas.
    """
    common = optimizer.settings(step)
    values: dict[str, Any] = {
        SEED: loss_scale / (1 if plan.reduction == "sum" else micro_batches),
        MICRO_BATCHES: micro_batches,
        UNSCALE: 1 / loss_scale,
        MAX_NORM: common.max_grad_norm or math.inf,
    }
    values |= {total_name(name): known[name].sum(0, np.float64) for name in plan.counts}
    for name in plan.sparse:
        values |= row_settings(plan.graph, name, known[rows_name(name)])
    for momentum in {statistic.momentum for statistic in plan.statistics}:
        counts = [len(range(replica, micro_batches, plan.replicas)) for replica in range(plan.replicas)]
        values[kept_name(momentum)] = np.mean(momentum ** np.array(counts))
    for globs in plan.groups:
        coefficients = optimizer.coefficients(optimizer.settings(step, globs), applied + 1)
        values.update({coefficient_name(globs, name): number for name, number in coefficients.items()})
    return values


def add_updates(plan: Plan, request: Request) -> None:
    """Each weight is updated once, on the host or on a device that uses it, unless a gradient is not finite."""
    moments = [plan.graph.outputs.pop(statistic.moment) for statistic in plan.statistics]
    if request.optimizer and plan.trained:
        update = _Update(plan, request, request.optimizer)
        update.clear()
        squares = [update.squared_norm(device) for device in update.owned]
        with update.at(next(iter(update.owned)), Phase.NORM if len(squares) > 1 else Phase.REDUCE, "norm"):
            norm = update.b.op.Sqrt(_total(squares)) * setting(update.b, UNSCALE)
        plan.graph.outputs[NORM] = norm.value
        joint = {
            name: x for names in request.optimizer.joint_sets(plan.trained) for name, x in update.joint_norm(names)
        }
        finite = [update.step(device, norm, joint) for device in update.owned]
        update.follow(moments, next(iter(update.owned)), finite[0])
    drop_dead_nodes(plan.graph)


class _Update:
    def __init__(self, plan: Plan, request: Request, optimizer: Optimizer) -> None:
        self.plan, self.request, self.optimizer = plan, request, optimizer
        self.graph, self.b = plan.graph, Rewriter(plan.graph, SIMPLIFY)
        self.accumulators: dict[str, dict[int, Tensor]] = {}  # by weight and device
        self.owned: dict[int, list[str]] = {}
        self.access: dict[str, Whole] = {}
        self.stages = {device: stage for stage, device in reversed(list(enumerate(self.graph.devices)))}  # the first
        keeper = plan.host if OPTIMIZER in plan.layout.offloaded else None
        for value in self.graph.inputs_with(Role.STATE)[::-1]:  # so, from the first stage on
            name, device = value.owner, value.accumulates_on
            if name is None or device is None:
                continue
            self.accumulators.setdefault(name, {})[device] = self.b.tensor(value)
        owners = self.owners()
        for name in plan.trained:
            self.owned.setdefault(owners[name] if keeper is None else keeper, []).append(name)
            looked_up = plan.sparse.get(name, 0) * request.micro_batches * plan.replicas
            self.access[name] = Rows(self.b, self.graph.inputs[name], looked_up) if looked_up else Whole()
        self.coefficient_names = list(optimizer.coefficients(optimizer.settings(0), 1))
        self.groups = optimizer.groups_of(
            plan.trained, lambda glob: request.source.chosen(glob, "the optimizer's groups")
        )
        plan.groups = list(dict.fromkeys(self.groups.values()))

    def owners(self) -> dict[str, int]:
        """A tied weight goes to the user that has least. Under a budget, to the first, where the planner counts it."""
        loads, chosen = Counter[int](), {}
        for name in sorted(self.plan.trained, key=lambda name: len(self.accumulators[name])):
            users = sorted(self.accumulators[name], key=self.stages.__getitem__)
            chosen[name] = users[0] if self.request.target.is_limited else min(users, key=loads.__getitem__)
            loads[chosen[name]] += self.graph.inputs[name].nbytes
        return chosen

    def at(self, device: int, phase: Phase, name: str, replica: int | None = None) -> AbstractContextManager[None]:
        return self.b.at(Place(self.stages[device], phase=phase, replica=replica), name)

    def gradient(self, name: str) -> Tensor:
        return _total(map(self.access[name].read, self.accumulators[name].values()))

    def clear(self) -> None:
        for name, access in self.access.items():
            for device, accumulator in self.accumulators[name].items():
                with self.at(device, Phase.BEGIN, name):
                    access.write(accumulator, full(access.read(accumulator), 0))

    def squared_norm(self, device: int) -> Tensor:
        with self.at(device, Phase.REDUCE, "norm"):
            gradients = (self.access[name].once(self.gradient(name)) for name in self.owned[device])
            return _total((gradient**2).sum().astype(FLOAT64) for gradient in gradients)

    def variables(self, name: str) -> list[Tensor]:
        """The weight and its state."""
        w, found = self.graph.inputs[name], [self.graph.inputs[name]]
        for slot, shape in self.optimizer.rule_for(name).slots(w.shape).items():
            state = state_name(name, slot)
            found.append(self.graph.inputs.get(state) or self.b.declare(state, w.dtype, shape, Role.STATE).value)
            found[-1].owner = name
        return list(map(self.b.tensor, found))

    def scalars(self, globs: tuple[str, ...], dtype: np.dtype) -> SimpleNamespace:
        names = self.coefficient_names
        return SimpleNamespace(**{x: setting(self.b, coefficient_name(globs, x)).astype(dtype) for x in names})

    def joint_norm(self, names: list[str]) -> list[tuple[str, Tensor]]:
        squares, members = [], set(names)
        for device, name in ((device, x) for device, owned in self.owned.items() for x in owned if x in members):
            with self.at(device, Phase.REDUCE, name):
                w, *state = self.variables(name)
                gradient = self.gradient(name) * setting(self.b, UNSCALE).astype(w.dtype)
                x = self.optimizer.measured(self.scalars(self.groups[name], w.dtype), w, gradient, *state)
                squares.append((x * x).sum().astype(FLOAT64))
        with self.at(next(iter(self.owned)), Phase.NORM, "norm"):
            norm = self.b.op.Sqrt(_total(squares))
        return [(name, norm) for name in names]

    def step(self, device: int, norm: Tensor, joint: Mapping[str, Tensor]) -> Tensor:
        """Updates the device's weights. Returns whether all gradients were finite."""
        b, optimizer, names = self.b, self.optimizer, self.owned[device]
        with self.at(device, Phase.UPDATE, "clip"):
            finite = norm < math.inf
            factor = b.op.Min(setting(b, MAX_NORM) / (norm + 1e-6), 1) * setting(b, UNSCALE)
            # Scalars come first, so that each weight's step is one loop over its elements.
            scalars = {
                (globs, dtype): self.scalars(globs, dtype)
                for globs in dict.fromkeys(self.groups[name] for name in names)
                for dtype in (FLOAT32, FLOAT64)
            }
            factors = {dtype: factor.astype(dtype) for dtype in (FLOAT32, FLOAT64)}
        keepers = self.keepers(names)
        for name in names:
            with self.at(device, Phase.UPDATE, name, keepers.get(name)):
                targets, access = self.variables(name), self.access[name]
                w, c = targets[0], scalars[self.groups[name], targets[0].dtype]
                c.joint_norm = joint[name].astype(w.dtype) if name in joint else None
                self.plan.keepers |= {state.value: keepers[name] for state in targets[1:] if keepers}
                old, gradient = list(map(access.read, targets)), self.gradient(name) * factors[w.dtype]
                new = optimizer.rule_for(name).update(c, old[0], gradient, *old[1:])
                gated = [b.op.Where(finite, *pair) for pair in zip(new, old, strict=True)]
                for target, content in zip(targets, gated, strict=True):
                    access.write(target, content)
        return finite

    def keepers(self, names: list[str]) -> dict[str, int]:
        """The replica that updates each weight, if they share that out. Each goes to the one that has least so far."""
        loads, chosen = [0] * self.plan.replicas, {}
        if self.request.shard_optimizer and len(loads) > 1:
            for name in sorted(names, key=lambda name: -self.graph.inputs[name].nbytes):
                chosen[name] = loads.index(min(loads))
                loads[chosen[name]] += self.graph.inputs[name].nbytes
        return chosen

    def follow(self, moments: list[Value], device: int, finite: Tensor) -> None:
        """Running statistics end where a step for each micro-batch would take them, as a mean over the replicas."""
        b, latest = self.b, dict[str, Tensor]()
        for statistic, moment in zip(self.plan.statistics, moments, strict=True):
            name, kept = statistic.weight, statistic.momentum
            stage, running = moment.producer.stage if moment.producer else 0, b.tensor(self.graph.inputs[name])
            taken = b.declare(f"{statistic.moment}/taken", running.dtype, running.shape, Role.STATE)
            with self.at(self.graph.devices[stage], Phase.BEGIN, name):
                b.emit(ASSIGN, [taken, full(taken, 0)], {})
            with b.at(Place(stage, phase=Phase.BACKWARD), name):
                b.emit(ASSIGN, [taken, taken * kept + b.tensor(moment).astype(taken.dtype) * (1 - kept)], {})
            with self.at(device, Phase.UPDATE, name):
                left = setting(b, kept_name(kept)).astype(running.dtype)
                latest[name] = latest.get(name, running) * left + taken * (1 / self.plan.replicas)
        for name, new in latest.items():
            with self.at(device, Phase.UPDATE, name):
                running = b.tensor(self.graph.inputs[name])
                b.emit(ASSIGN, [running, b.op.Where(finite, new, running)], {})


def _total(terms: Iterable[Tensor]) -> Tensor:
    return functools.reduce(operator.add, terms)
