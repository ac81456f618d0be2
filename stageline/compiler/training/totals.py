"""Scalar outputs as formulas over sums, which the host can work out for a whole data set, however it is batched."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stageline.compiler.batching.sums import Sums
from stageline.compiler.plan import Formula, Plan, Request, Step
from stageline.ir.dtypes import is_float
from stageline.ir.graph import Node, Value, ancestors
from stageline.ir.operators import DETACH, TAKE, TAP
from stageline.ir.sizes import fix, is_open
from stageline.ir.slices import slice_ranges

# Each takes the arrays of a step's operands, and then the step's settings. All arrays are doubles.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide, "Pow": np.power, "Neg": np.negative},
    **{"Max": np.maximum, "Min": np.minimum, "Abs": np.abs, "Sign": np.sign, "Floor": np.floor, "Ceil": np.ceil},
    **{"Sqrt": np.sqrt, "Exp": np.exp, "Log": np.log, "Tanh": np.tanh, "Reciprocal": np.reciprocal, "Round": np.round},
    **{"Less": np.less, "LessOrEqual": np.less_equal, "Greater": np.greater, "GreaterOrEqual": np.greater_equal},
    **{"Equal": np.equal, "Not": np.logical_not, "And": np.logical_and, "Or": np.logical_or, "IsNaN": np.isnan},
    **{"Where": np.where, "MatMul": np.matmul, "Clip": np.clip, "Relu": lambda x: np.maximum(x, 0)},
    **{"Reshape": np.reshape, "Expand": np.broadcast_to, "Transpose": np.transpose},
    "ReduceSum": lambda x, axes: x.sum(axes, keepdims=True),
    "ReduceMax": lambda x, axes: x.max(axes, keepdims=True),
    "ReduceMin": lambda x, axes: x.min(axes, keepdims=True),
    "Cast": lambda x, kind: x != 0 if kind == "b" else np.trunc(x),
    "Concat": lambda *arguments: np.concatenate(arguments[:-1], arguments[-1]),
    "Slice": lambda x, positions: x[np.ix_(*positions)],
    TAKE: lambda x, indices: np.take_along_axis(x, indices.astype(int)[..., None], 1),
}
SUM, MEAN, FIXED = "sum", "mean", "fixed"  # the leaves: a term added up over batches, one averaged, and a number


def split_totals(plan: Plan, request: Request, sums: Sums) -> None:
    """The outputs become the terms of a formula for each scalar that was asked for. Others are gone."""
    graph = plan.graph
    for name in request.outputs:
        value = graph.outputs.pop(name)
        if value.dtype.kind in "biuf" and (not value.shape or (name == request.loss and value.size == 1)):
            writer = _Writer(plan, sums)
            plan.formulas[name] = writer.formula(value)
            if mixer := sums.mixed.get(value, writer.obstacle):
                plan.mixing[name] = (
                    f"{name!r} mixes the examples of a batch, at {mixer}. "
                    "So it depends on the micro-batch, and is not what one big batch would give."
                )


class _Writer:
    """Plans for different sizes get the same formula, so that their terms add up. Only terms hold what may differ."""

    def __init__(self, plan: Plan, sums: Sums) -> None:
        self.plan, self.sums = plan, sums
        self.steps: list[Step] = []
        self.numbers: dict[Value, int] = {}  # of the steps that give them
        self.obstacle = ""  # a node that the host cannot work out, whose result is averaged instead

    def formula(self, result: Value) -> Formula:
        behind = ancestors([result], stop=lambda x: x.producer not in self.sums.arithmetic)
        for node in (node for node in self.sums.arithmetic if not behind.isdisjoint(node.outputs)):
            if _is_workable(node):
                self.numbers[node.output] = self.apply(node)
            else:
                self.obstacle = self.obstacle or node.name
        self.add("Reshape", [self.operand(result)], ())
        return tuple(self.steps)

    def add(self, op: str, operands: Sequence[int], *settings: Any) -> int:
        self.steps.append((op, tuple(operands), *settings))
        return len(self.steps) - 1

    def term(self, kind: str, x: Value, inverted: bool = False) -> int:
        if is_open(x.shape):
            fix(x.shape)
        if x.number is None:
            self.plan.graph.outputs[name := f"stageline/term{len(self.plan.terms)}"] = x
        self.plan.terms.append((name if x.number is None else float(x.number), -1 if inverted else 1))
        return self.add(kind, [], len(self.plan.terms) - 1, x.shape)

    def operand(self, x: Value) -> int:
        if x not in self.numbers:
            self.numbers[x] = self.term(SUM if x in self.sums.sums else MEAN, x)
        return self.numbers[x]

    def apply(self, node: Node) -> int:
        op, x, y = node.op, node.operands[0], node.output
        if op in (TAP, DETACH) or (op == "Cast" and is_float(y.dtype)):
            return self.operand(x)
        if settings := _settings(node):
            return self.add(op, [self.operand(each) for each in (node.operands if op == "Concat" else [x])], *settings)
        counts, operands = self.sums.arithmetic[node], []
        if op == "Mul" and list(counts.values()) == [-1]:
            (position,) = counts
            term, count = node.operands[1 - position], node.operands[position]
            return self.add("Div", [self.operand(term), self.term(SUM, count, inverted=True)])
        for position, each in enumerate([*node.inputs, None, None][:3] if op == "Clip" else node.inputs):
            if each is None:
                operands.append(self.add(FIXED, [], -np.inf if position == 1 else np.inf, ()))
            elif position in counts:
                total = self.term(SUM, each, inverted=counts[position] == -1)
                operands.append(total if counts[position] == 1 else self.add("Reciprocal", [total]))
            elif each.number is not None and op not in ("Mul", "Div"):  # a factor may be one of the other sizes
                operands.append(self.add(FIXED, [], float(each.number), each.shape))
            else:
                operands.append(self.operand(each))
        result = self.add(op, operands)
        return result if is_float(y.dtype) or op not in ("Div", "Pow") else self.add("Cast", [result], "i")


def _is_workable(node: Node) -> bool:
    settled = node.op != "Slice" and not node.op.startswith("Reduce")
    settled = settled or all(x.const is not None for x in node.operands[1:])
    return node.op in (*_ARITHMETIC, TAP, DETACH) and settled and not node.is_dynamic


def _settings(node: Node) -> tuple[Any, ...]:
    """What a step needs besides its arrays."""
    x, y = node.operands[0], node.output
    if is_open((*x.shape, *y.shape)):
        fix((*x.shape, *y.shape))
    if node.op in ("Reshape", "Expand"):
        return (y.shape,)
    if node.op.startswith("Reduce"):
        return (tuple(axis for axis, size in enumerate(y.shape) if size == 1),)
    if node.op == "Slice":
        taken = {axis: stretch.positions() for axis, stretch in slice_ranges(x.shape, node.inputs[1:]).items()}
        return (tuple(taken.get(axis, range(size)) for axis, size in enumerate(x.shape)),)
    if node.op == "Transpose":
        return (tuple(node.attrs["perm"]),)
    return {"Cast": (y.dtype.kind,), "Concat": (node.attrs.get("axis"),)}.get(node.op, ())


def worked_out(formula: Formula, sums: Sequence[np.ndarray], means: Sequence[np.ndarray]) -> float:
    results: list[np.ndarray] = []
    with np.errstate(all="ignore"):
        for op, operands, *settings in formula:
            if op in _ARITHMETIC:
                result = _ARITHMETIC[op](*(results[number] for number in operands), *settings)
            else:
                leaf, shape = settings
                result = np.reshape(leaf if op == FIXED else (sums if op == SUM else means)[leaf], shape)
            results.append(np.asarray(result, np.float64))
    return float(results[-1])
