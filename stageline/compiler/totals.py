"""Scalar outputs as formulas over sums, which the host can work out for a whole data set, however it is batched."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stageline.compiler.means import TRANSPARENT, Terms
from stageline.compiler.plan import Formula, Plan, Request
from stageline.compiler.rewriting import drop_dead_nodes
from stageline.ir.graph import Value

_ARITHMETIC: dict[str, Callable[..., Any]] = {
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

    def leaf(kind: str, term: Value | float) -> Formula:
        if isinstance(term, Value):
            graph.outputs[name := f"stageline/term{len(plan.terms)}"] = term
        plan.terms.append(name if isinstance(term, Value) else term)
        return kind, len(plan.terms) - 1

    def formula(value: Value) -> Formula:
        node = value.producer
        if value.number is not None:
            return FIXED, float(value.number)
        if node is None or node.is_dynamic or value not in terms.fed or any(x.size != 1 for x in node.operands[:1]):
            return leaf(MEAN if terms.summed(value) is None else SUM, value)
        if (scaled := terms.scaled(node)) and (by := scaled[1].number) and (summand := terms.summed(scaled[0])):
            count = by if node.op == "Div" else 1 / by
            if any(math.isclose(count, n, rel_tol=1e-6) for n in itertools.accumulate(summand.shape, operator.mul)):
                return "Div", leaf(SUM, scaled[0]), leaf(SUM, count)
        if node.op in TRANSPARENT:
            return formula(node.operands[0])
        if node.op in _ARITHMETIC and value.dtype.kind == "f" and None not in node.inputs:
            return node.op, *map(formula, node.operands)
        return leaf(MEAN if terms.summed(value) is None else SUM, value)

    for name in request.outputs:
        value = graph.outputs.pop(name)
        if value.dtype.kind in "biuf" and (not value.shape or (name == request.loss and value.size == 1)):
            plan.formulas[name] = formula(value)
    drop_dead_nodes(graph)


def worked_out(formula: Formula, sums: Sequence[float], means: Sequence[float]) -> float:
    kind, *parts = formula
    if kind in (SUM, MEAN, FIXED):
        return parts[0] if kind == FIXED else float((sums if kind == SUM else means)[parts[0]])
    with np.errstate(all="ignore"):
        return float(_ARITHMETIC[kind](*(worked_out(part, sums, means) for part in parts)))
