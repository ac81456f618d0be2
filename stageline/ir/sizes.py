"""Sizes that are known only at run time, such as the length of a batch's longest sentence.

A `Size` is a polynomial over a plan's open axes. The passes use it as they would an int, and cannot lose it unnoticed:

- Arithmetic gives another `Size`, or an int if the axes cancel.
- `==` asks whether two sizes are always equal. So a pass must be right when it is told no, even if they happen to be.
- `<` is answered for the example being compiled, and records a guard. A plan serves the feeds that meet its guards.
- Whatever needs a plain number, such as `range`, raises `Closed`. The compile then starts again with those axes fixed.
"""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np

Monomial = tuple[int, ...]  # the numbers of its factors, in order. A factor is an axis, or a function of sizes.
Terms = dict[Monomial, int]

_LARGEST = 2**30  # that an axis with no bound is taken to reach


class Closed(Exception):
    """An axis has just been tied to a number, or to other axes. `node` is the one that needed that."""

    node = ""


class OpenAxes:
    """Those of one plan, with all that its compile has assumed about them.

    Unless it `is_bounded`, no memory is laid out for them, and they may exceed their capacities.
    """

    def __init__(self, is_bounded: bool = True) -> None:
        self.is_bounded = is_bounded
        self.names: dict[int, str] = {}  # of the factors that are axes
        self.functions: dict[int, tuple[Callable[..., int], tuple[Any, ...]]] = {}  # of the others, with arguments
        self.example, self.capacity = Sizes(self, {}), Sizes(self, {})
        self.guards: set[Size] = set()  # each must be at least 0
        self.ties: dict[int, Size | int] = {}  # what each axis that was closed must equal
        self.fixed: list[int] = []  # the axes that were closed because a pass needed a number
        self.settled = False  # once the compile is over, a size stands for its capacity, as reports need
        self._numbers: dict[Any, int] = {}

    def open(self, name: str, example: int, capacity: int) -> Size:
        """A new axis. It runs from 1 to its capacity."""
        number = len(self.names) + len(self.functions)
        self.names[number] = name
        self.example.axes[number], self.capacity.axes[number] = example, capacity
        return Size(self, {(number,): 1})

    def factor(self, function: Callable[..., int], arguments: tuple[Any, ...]) -> Size:
        number = self._numbers.setdefault((function, arguments), len(self.names) + len(self.functions))
        self.functions[number] = function, arguments
        return Size(self, {(number,): 1})

    def tied(self, size: Any) -> Any:
        """The size in terms of the axes that are still open."""
        if not isinstance(size, Size):
            return size

        def factor(number: int) -> Any:
            if number in self.functions:
                function, arguments = self.functions[number]
                tied = list(map(self.tied, arguments))
                return function(*tied) if function is operator.floordiv else computed(function, *tied)
            return self.tied(self.ties[number]) if number in self.ties else Size(self, {(number,): 1})

        return sum(count * math.prod(map(factor, monomial)) for monomial, count in size.terms.items())

    def forget(self, axes: Collection[int]) -> None:
        """All that was assumed of axes that are no longer in use."""
        self.guards = {guard for guard in self.guards if guard.axes.isdisjoint(axes)}
        self.ties = {axis: size for axis, size in self.ties.items() if axis not in axes}
        self.fixed = [axis for axis in self.fixed if axis not in axes]

    @contextmanager
    def at_capacity(self) -> Iterator[None]:
        """For estimates, which must not narrow what the plan serves."""
        before, self.settled = self.settled, True
        try:
            yield
        finally:
            self.settled = before


class Sizes:
    """A value for each open axis. Calling it works out a size."""

    def __init__(self, owner: OpenAxes | None, axes: dict[int, int]) -> None:
        self.owner, self.axes = owner, axes
        self._known: dict[Size, int] = {}

    def __call__(self, size: Any) -> Any:
        if type(size) is not Size:
            return size
        if (known := self._known.get(size)) is None:
            known = 0
            for monomial, term in size.terms.items():
                for number in monomial:
                    term *= self.axes[number] if number in self.axes else self._factor(size.owner, number)
                known += term
            self._known[size] = known
        return known

    def _factor(self, owner: OpenAxes, number: int) -> int:
        function, arguments = owner.functions[number]
        return function(*map(self, arguments))

    @property
    def fullness(self) -> float:
        """About what share of the work at capacity it takes."""
        assert self.owner
        return math.prod(value / self.owner.capacity.axes[axis] for axis, value in self.axes.items())

    def shape(self, shape: Sequence[Any]) -> tuple[int, ...]:
        return tuple(map(self, shape))

    def array(self, content: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """From an array of objects, some of them sizes."""
        return np.array(self.shape(content.ravel().tolist())).astype(dtype).reshape(content.shape)


FIXED = Sizes(None, {})  # for a plan with no open axis


def _arithmetic(operation: Callable[[Any, Any], Any], exact: Callable[[Size, Terms, Terms], Any], flip: bool) -> Any:
    def apply(size: Size, other: Any) -> Any:
        if isinstance(other, float | np.floating):
            return operation(other, float(size)) if flip else operation(float(size), other)
        if not isinstance(other, Size | int | np.integer):
            return NotImplemented
        terms: Terms = other.terms if isinstance(other, Size) else {(): int(other)} if other else {}
        return exact(size, terms, size.terms) if flip else exact(size, size.terms, terms)

    return apply


def _both_ways(operation: Callable[[Any, Any], Any], exact: Callable[[Size, Terms, Terms], Any]) -> tuple[Any, Any]:
    return _arithmetic(operation, exact, False), _arithmetic(operation, exact, True)


def _sum(a: Terms, b: Terms, sign: int = 1) -> Terms:
    return {x: count for x in a | b if (count := a.get(x, 0) + sign * b.get(x, 0))}


def _product(a: Terms, b: Terms) -> Terms:
    terms: Terms = defaultdict(int)
    for first, count in a.items():
        for second, other in b.items():
            terms[tuple(sorted(first + second))] += count * other
    return {x: count for x, count in terms.items() if count}


def _exact_quotient(a: Terms, b: Terms) -> Terms | None:
    """Long division, or None if it leaves a remainder."""
    quotient: Terms = {}
    divisor = max(b, key=lambda x: (len(x), x))
    while a:
        lead = max(a, key=lambda x: (len(x), x))
        if a[lead] % b[divisor] or any(lead.count(x) < divisor.count(x) for x in divisor):
            return None
        rest = tuple(x for x in sorted(set(lead)) for _ in range(lead.count(x) - divisor.count(x)))
        quotient[rest] = a[lead] // b[divisor]
        a = _sum(a, _product({rest: quotient[rest]}, b), -1)
    return quotient


def _quotient(size: Size, a: Terms, b: Terms) -> Any:
    if not b:
        raise ZeroDivisionError("a size is divided by zero")
    if (exact := _exact_quotient(a, b)) is not None:
        return size.like(exact)
    if b.keys() != {()}:
        return size.owner.factor(operator.floordiv, (size.like(a), size.like(b)))
    # What divides evenly is taken out, so that (n + 2) // 2 and n // 2 + 1 are one size.
    whole = {x: count // b[()] for x, count in a.items() if count // b[()]}
    return size.like(whole) + computed(operator.floordiv, size.like(_sum(a, _product(whole, b), -1)), b[()])


class Size:
    __slots__ = ("_hash", "owner", "terms")

    def __init__(self, owner: OpenAxes, terms: Terms) -> None:
        self.owner, self.terms, self._hash = owner, terms, hash(frozenset(terms.items()))

    def like(self, terms: Terms) -> Any:
        return Size(self.owner, terms) if terms.keys() - {()} else terms.get((), 0)

    __add__, __radd__ = _both_ways(operator.add, lambda x, a, b: x.like(_sum(a, b)))
    __sub__, __rsub__ = _both_ways(operator.sub, lambda x, a, b: x.like(_sum(a, b, -1)))
    __mul__, __rmul__ = _both_ways(operator.mul, lambda x, a, b: x.like(_product(a, b)))
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv, _quotient)
    __mod__, __rmod__ = _both_ways(operator.mod, lambda x, a, b: x.like(a) - _quotient(x, a, b) * x.like(b))
    __truediv__, __rtruediv__ = _both_ways(operator.truediv, lambda x, a, b: int(x.like(a)) / int(x.like(b)))
    __pow__, __rpow__ = _both_ways(operator.pow, lambda x, a, b: int(x.like(a)) ** int(x.like(b)))

    def __neg__(self) -> Size:
        return 0 - self

    def __abs__(self) -> Size:
        return self if self >= 0 else -self

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Size):
            return False if isinstance(other, int) else NotImplemented
        return self.terms == other.terms and self.owner is other.owner

    def __ge__(self, other: Any) -> bool:
        return _is_natural(self - other)

    def __le__(self, other: Any) -> bool:
        return _is_natural(other - self)

    def __gt__(self, other: Any) -> bool:
        return not self <= other

    def __lt__(self, other: Any) -> bool:
        return not self >= other

    def __bool__(self) -> bool:
        return self > 0 or self < 0

    def __index__(self) -> int:
        return self.owner.capacity(self) if self.owner.settled else fix([self])

    def __format__(self, spec: str) -> str:
        return format(self.owner.capacity(self), spec) if spec else repr(self)

    def __repr__(self) -> str:
        def factor(number: int) -> str:
            if number in self.owner.names:
                return self.owner.names[number]
            function, arguments = self.owner.functions[number]
            return f"{function.__name__.strip('_')}({', '.join(map(str, arguments))})"

        parts = (
            "*".join([*[str(count)] * (count != 1 or not monomial), *map(factor, monomial)])
            for monomial, count in sorted(self.terms.items(), reverse=True)
        )
        return "+".join(parts).replace("+-", "-")

    @property
    def axis(self) -> int | None:
        """The axis that it is, if it is just that."""
        return next((number for number in self.owner.names if self.terms == {(number,): 1}), None)

    @property
    def axes(self) -> set[int]:
        """Those that it depends on."""
        factors = {number for monomial in self.terms for number in monomial}
        inner = (x for number in factors - self.owner.names.keys() for x in self.owner.functions[number][1])
        return (factors & self.owner.names.keys()).union(*(x.axes for x in inner if isinstance(x, Size)))


def _is_natural(size: Any) -> bool:
    """Whether it is at least 0 in the example. The guard is left out if no size within capacity could break it."""
    if not isinstance(size, Size):
        return size >= 0
    owner = size.owner
    if owner.settled:
        return owner.capacity(size) >= 0
    answer = owner.example(size) >= 0
    guard = size if answer else -size - 1
    signs = {count > 0 for monomial, count in guard.terms.items() if monomial}
    monotonic = len(signs) == 1 and all(number in owner.names for monomial in guard.terms for number in monomial)
    largest = owner.capacity if owner.is_bounded else Sizes(owner, dict.fromkeys(owner.names, _LARGEST))
    if not monotonic or min(sum(guard.terms.values()), largest(guard)) < 0:
        owner.guards.add(guard)
    return answer


def is_open(shape: Iterable[Any]) -> bool:
    return Size in map(type, shape)


def is_unbounded(size: Any) -> bool:
    return isinstance(size, Size) and not size.owner.is_bounded


def is_known(shape: Iterable[Any]) -> bool:
    """Whether each size is a number or a formula, and none is a mere name or missing."""
    return all(isinstance(size, int | Size) for size in shape)


def example(size: Any) -> Any:
    return size.owner.example(size) if isinstance(size, Size) else size


def capacity(size: Any) -> Any:
    """For choices on which no result depends, such as what is worth a thread."""
    return size.owner.capacity(size) if isinstance(size, Size) else size


def room(size: Any) -> int:
    """The most that the size will be, for laying out memory. A guard makes that true even of one such as 512 - n."""
    if not isinstance(size, Size):
        return size
    if is_unbounded(size):
        fix([size])
    most = max(capacity(size), example(size))
    _is_natural(most - size)
    return most


def computed(function: Callable[..., int], *arguments: Any) -> Any:
    """Any function of sizes, as a size. Unlike a branch on them, it needs no guard."""
    size = next((x for x in arguments if isinstance(x, Size)), None)
    return function(*arguments) if size is None else size.owner.factor(function, arguments)


def fix(sizes: Iterable[Any]) -> NoReturn:
    """Closes the axes of these sizes, at their values in the example."""
    for size in (x for x in sizes if isinstance(x, Size)):
        for axis in sorted(size.axes - size.owner.ties.keys()):
            size.owner.ties[axis] = size.owner.example.axes[axis]
            size.owner.fixed.append(axis)
    raise Closed


def same(a: Any, b: Any) -> bool:
    """For sizes that a node needs to be equal. If only the example has them so, one axis is tied to the others."""
    if a == b or example(a) != example(b):
        return a == b
    difference = a - b
    for axis in difference.owner.names:  # batch * m equals batch * n only if m equals n
        if quotient := _exact_quotient(difference.terms, {(axis,): 1}):
            difference = difference.like(quotient) if quotient.keys() - {()} else difference
    for monomial, count in sorted(difference.terms.items(), reverse=True):
        rest = difference.like({x: n for x, n in difference.terms.items() if x != monomial})
        alone = len(monomial) == 1 and monomial[0] in difference.owner.names and abs(count) == 1
        if alone and not (isinstance(rest, Size) and monomial[0] in rest.axes):
            difference.owner.ties[monomial[0]] = -count * rest
            raise Closed
    return difference >= 0 and difference <= 0


def serves(sizes: Sizes, bindings: Iterable[tuple[Any, int]]) -> bool:
    """Whether a plan is right for these values of its axes. `bindings` has what each size of its feeds must come to."""
    assert sizes.owner
    capacities = sizes.owner.capacity.axes
    try:
        return (
            all(1 <= value <= capacities[axis] for axis, value in sizes.axes.items())
            and all(sizes(size) == value for size, value in bindings)
            and all(sizes(guard) >= 0 for guard in sizes.owner.guards)
        )
    except ZeroDivisionError:
        return False
