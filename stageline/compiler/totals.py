"""Scalar outputs as formulas over sums, which the host can work out for a whole data set, however it is batched."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stageline.compiler.means import TRANSPARENT, Terms
from stageline.compiler.plan import Formula, Plan, Request, Step
from stageline.compiler.rewriting import drop_dead_nodes
from stageline.ir.graph import Value

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Identity": float,
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Neg": np.negative,
    "Max": np.maximum,
    "Min": np.minimum,
    "Pow": np.power,
    "Sqrt": np.sqrt,
    "Exp": np.exp,
    "Log": np.log,
    "Abs": np.abs,
    "Clip": lambda x, low=-np.inf, high=np.inf: np.clip(x, low, high),
}
SUM, MEAN, FIXED = "sum", "mean", "fixed"  # the leaves: a term added up over batches, one averaged, and a number


def split_totals(plan: Plan, request: Request) -> None:
    """With `totals`, the outputs are the terms of a formula for each scalar that was asked for. Others are gone."""
    if not request.totals:
        return
    graph, terms = plan.graph, Terms(plan.graph)

    def leaf(kind: str, term: Value | float) -> Step:
        if isinstance(term, Value):
            graph.outputs[name := f"stageline/term{len(plan.terms)}"] = term
        plan.terms.append(name if isinstance(term, Value) else term)
        return kind, len(plan.terms) - 1

    def step(value: Value) -> Step:
        """Its operands are values, or leaves."""
        node = value.producer
        if value.number is not None:
            return FIXED, float(value.number)
        if node is None or node.is_dynamic or value not in terms.fed or any(x.size != 1 for x in node.operands[:1]):
            return leaf(MEAN if terms.summed(value) is None else SUM, value)
        if terms.is_open_mean(node):
            return "Div", leaf(SUM, node.operands[0]), leaf(SUM, node.operands[1])
        if (scaled := terms.scaled(node)) and (by := scaled[1].number) and (summand := terms.summed(scaled[0])):
            count = by if node.op == "Div" else 1 / by
            counts = itertools.accumulate(summand.shape, operator.mul)
            if any(isinstance(n, int) and math.isclose(count, n, rel_tol=1e-6) for n in counts):
                return "Div", leaf(SUM, scaled[0]), leaf(SUM, count)
        if node.op in TRANSPARENT:
            return "Identity", node.operands[0]
        if node.op in _ARITHMETIC and value.dtype.kind == "f" and None not in node.inputs:
            return node.op, *node.operands
        return leaf(MEAN if terms.summed(value) is None else SUM, value)

    def formula(result: Value) -> Formula:
        steps, pending = dict[Value | Step, Step](), list[Value | Step]([result])
        while pending:
            if (item := pending.pop()) not in steps:
                kind, *parts = steps[item] = step(item) if isinstance(item, Value) else item
                pending += parts if kind in _ARITHMETIC else []
        ordered = sorted(steps, key=lambda item: position.get(item, -1))
        numbers = {item: number for number, item in enumerate(ordered)}
        rows = (steps[item] for item in ordered)
        return tuple((row[0], *map(numbers.__getitem__, row[1:])) if row[0] in _ARITHMETIC else row for row in rows)

    position: dict[Value | Step, int] = {x: number for number, node in enumerate(graph.nodes) for x in node.outputs}
    for name in request.outputs:
        value = graph.outputs.pop(name)
        if value.dtype.kind in "biuf" and (not value.shape or (name == request.loss and value.size == 1)):
            plan.formulas[name] = formula(value)
    drop_dead_nodes(graph)


def worked_out(formula: Formula, sums: Sequence[float], means: Sequence[float]) -> float:
    results: list[float] = []
    with np.errstate(all="ignore"):
        for kind, *parts in formula:
            if kind in _ARITHMETIC:
                results.append(_ARITHMETIC[kind](*(results[part] for part in parts)))
            else:
                results.append(parts[0] if kind == FIXED else float((sums if kind == SUM else means)[parts[0]]))
    return float(results[-1])
