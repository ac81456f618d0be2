"""The once-per-update phases: clearing the accumulators, the global gradient norm, and the optimizer's step."""

import functools
import math
import operator
from collections.abc import Iterable, Mapping
from types import SimpleNamespace

from stageline.builder.tensor import Tensor
from stageline.compiler.autodiff import SEED, UNSCALE, accumulator_name, setting
from stageline.compiler.optimizers import Optimizer
from stageline.compiler.plan import NORM, Plan, Request
from stageline.compiler.rewriting import Rewriter, drop_dead_nodes
from stageline.compiler.simplify import SIMPLIFY, full
from stageline.ir.dtypes import FLOAT32, FLOAT64
from stageline.ir.graph import Phase, Place, Role
from stageline.ir.operators import ASSIGN

_MAX_NORM = "stageline/max_grad_norm"


def state_name(weight: str, slot: str) -> str:
    return f"stageline/{slot}/{weight}"


def _coefficient_name(globs: tuple[str, ...], name: str) -> str:
    return f"stageline/optimizer{list(globs)}/{name}"


def settings(
    plan: Plan,
    optimizer: Optimizer,
    micro_batches: int,
    counts: Mapping[str, float],
    step: int,
    applied: int,
) -> dict[str, float]:
    """What the host feeds to an update, after `step` updates of which `applied` were not skipped."""
    common = optimizer.settings(step)
    values = {
        SEED: common.loss_scale / (1 if plan.reduction == "sum" else micro_batches),
        UNSCALE: 1 / common.loss_scale,
        _MAX_NORM: common.max_grad_norm or math.inf,
    }
    for count in plan.counts:
        divisor = max(counts[count.name], count.floor) + count.offset
        values[count.name] = micro_batches / divisor if divisor and counts[count.name] else 0.0
    for globs in plan.groups:
        coefficients = optimizer.coefficients(optimizer.settings(step, globs), applied + 1)
        values.update({_coefficient_name(globs, name): number for name, number in coefficients.items()})
    return values


def add_updates(plan: Plan, request: Request) -> None:
    """Each weight is updated once, on the first device that uses it, unless a gradient anywhere is not finite."""
    optimizer, graph = request.optimizer, plan.graph
    if not optimizer or not plan.trained:
        return
    b = Rewriter(graph, SIMPLIFY)
    devices = list(dict.fromkeys(graph.devices))

    def at(device: int, phase: Phase) -> Place:
        return Place(graph.devices.index(device), phase=phase)

    parts: dict[str, list[Tensor]] = {name: [] for name in plan.trained}
    owned: dict[int, list[str]] = {}
    for name in plan.trained:
        for device in devices:
            if accumulator := graph.inputs.get(accumulator_name(name, device)):
                if not parts[name]:
                    owned.setdefault(device, []).append(name)
                parts[name].append(b.tensor(accumulator))
                with b.at(at(device, Phase.BEGIN), name):
                    b.emit(ASSIGN, [parts[name][-1], full(parts[name][-1], 0)], {})

    squares = []
    for device, names in owned.items():
        with b.at(at(device, Phase.REDUCE), "norm"):
            squares.append(_total((_total(parts[name]) ** 2).sum().astype(FLOAT64) for name in names))

    groups = optimizer.groups_of(plan.trained)
    plan.groups = list(dict.fromkeys(groups.values()))
    coefficient_names = list(optimizer.coefficients(optimizer.settings(0), 1))
    for device, names in owned.items():
        with b.at(at(device, Phase.UPDATE), "clip"):
            norm = b.op.Sqrt(_total(squares)) * setting(b, UNSCALE)
            finite = norm < math.inf
            factor = b.op.Min(setting(b, _MAX_NORM) / (norm + 1e-6), 1) * setting(b, UNSCALE)
            graph.outputs.setdefault(NORM, norm.value)
            # Scalars come first, so that each weight's step is one loop over its elements.
            scalars = {
                (globs, dtype): SimpleNamespace(
                    **{name: setting(b, _coefficient_name(globs, name)).astype(dtype) for name in coefficient_names}
                )
                for globs in dict.fromkeys(groups[name] for name in names)
                for dtype in (FLOAT32, FLOAT64)
            }
            factors = {dtype: factor.astype(dtype) for dtype in (FLOAT32, FLOAT64)}
        for name in names:
            with b.at(at(device, Phase.UPDATE), name):
                w = b.tensor(graph.inputs[name])
                state = [b.declare(state_name(name, slot), w.dtype, w.shape, Role.STATE) for slot in optimizer.slots]
                results = optimizer.update(
                    scalars[groups[name], w.dtype], w, _total(parts[name]) * factors[w.dtype], *state
                )
                gated = [(old, b.op.Where(finite, new, old)) for old, new in zip([w, *state], results, strict=True)]
                for pair in gated:
                    b.emit(ASSIGN, pair, {})
    drop_dead_nodes(graph)


def _total(terms: Iterable[Tensor]) -> Tensor:
    return functools.reduce(operator.add, terms)
