"""Python functions of numbers, such as a schedule or an optimizer's coefficients, as nodes.

The function is called on stand-ins that record its arithmetic. It is called again for each way through its branches.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from stageline.builder.emitter import Emitter
from stageline.ir.dtypes import FLOAT32, FLOAT64
from stageline.ops.tensor import Tensor

Term = Any  # a float, the number of an argument in a tuple, or an operator and its terms
_MOST_CALLS = 1024


class Untraceable(Exception):
    """The function needs real numbers, or has too many ways through it."""


def _operator(op: str, *, flip: bool = False) -> Callable[..., Number]:
    def apply(*operands: Any) -> Number:
        terms = map(_term, operands[::-1] if flip else operands)
        return Number((op, *terms), operands[0].decisions)

    return apply


def _term(x: Any) -> Term:
    return x.term if isinstance(x, Number) else float(x)


class Number:
    """`decisions` has the truth of each condition on this way through the function, in the order in which they came."""

    def __init__(self, term: Term, decisions: dict[Term, bool]) -> None:
        self.term, self.decisions = term, decisions

    __add__, __radd__ = _operator("Add"), _operator("Add", flip=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", flip=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", flip=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", flip=True)
    __pow__, __rpow__ = _operator("Pow"), _operator("Pow", flip=True)
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")
    __neg__, __abs__, __floor__ = _operator("Neg"), _operator("Abs"), _operator("Floor")
    # NumPy's functions of these names call them.
    cos, sin, exp, log, sqrt = map(_operator, ("Cos", "Sin", "Exp", "Log", "Sqrt"))

    def __floordiv__(self, other: Any) -> Number:
        return (self / other).__floor__()

    def __mod__(self, other: Any) -> Number:
        return self - self // other * other

    def __eq__(self, other: Any) -> Any:
        return _operator("Equal")(self, other) if isinstance(other, Number | int | float | np.number) else False

    def __ne__(self, other: Any) -> Any:
        return 1 - (self == other)

    def __bool__(self) -> bool:
        return self.decisions.setdefault(self.term, True)


def traced(b: Emitter, function: Callable[..., Mapping[str, Any]], *arguments: Tensor) -> dict[str, Tensor]:
    """What the function gives for these scalars. All numbers are doubles, as Python's are."""
    calls = iter(range(_MOST_CALLS))
    made: dict[Term, Tensor] = {(number,): x.astype(FLOAT64) for number, x in enumerate(arguments)}

    def explore(decided: dict[Term, bool]) -> dict[str, Term]:
        decisions = dict(decided)
        try:
            next(calls)
            results = function(*(Number((number,), decisions) for number in range(len(arguments))))
            terms = {name: _term(x) for name, x in results.items()}
        except Exception as error:
            raise Untraceable(str(error) or "it has too many branches") from error
        while len(decisions) > len(decided):  # each new condition was taken to hold
            condition, _ = decisions.popitem()
            others = explore(decisions | {condition: False})
            terms = {
                name: x if x == others[name] else ("Where", condition, x, others[name]) for name, x in terms.items()
            }
        return terms

    def tensor(term: Term) -> Tensor:
        if term not in made:
            made[term] = (
                b.constant(term, FLOAT64) if isinstance(term, float) else _node(term[0], *map(tensor, term[1:]))
            )
        return made[term]

    return {name: tensor(term) for name, term in explore({}).items()}


def _node(op: str, first: Tensor, *others: Tensor) -> Tensor:
    if op == "Where":
        return first.op.Where(first == 0, others[1], others[0])
    if op in ("Cos", "Sin"):  # not every runtime has these for doubles
        first = first.astype(FLOAT32)
    return first.builder.call(op, first, *others).astype(FLOAT64)
