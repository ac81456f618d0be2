"""A size's arithmetic and guards, against plain ints."""

import operator

import numpy as np
import pytest

from stageline.ir.sizes import Closed, OpenAxes, Size, Sizes, room, same, serves

OPERATIONS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max]


def expression(seed, a, b):
    random, terms = np.random.default_rng(seed), [a, b, 1, 2, 3, 12]
    for _ in range(6):
        operation, first, second = (random.integers(n) for n in (len(OPERATIONS), len(terms), len(terms)))
        dividing = OPERATIONS[operation] in (operator.floordiv, operator.mod)
        terms.append(
            OPERATIONS[operation](terms[first], terms[second] * terms[second] + 1 if dividing else terms[second])
        )
    return terms[6:]


def test_wherever_the_guards_hold_a_formula_gives_what_ints_do():
    served = 0
    for seed in range(150):
        axes = OpenAxes()
        formulas = expression(seed, axes.open("a", 5, 12), axes.open("b", 7, 9))
        rooms = list(map(room, formulas))
        assert serves(Sizes(axes, {0: 5, 1: 7}), ())
        for a, b in np.ndindex(14, 11):
            if serves(sizes := Sizes(axes, {0: a, 1: b}), ()):
                assert 1 <= a <= 12 and 1 <= b <= 9
                assert list(sizes.shape(formulas)) == expression(seed, a, b)
                assert all(map(operator.le, sizes.shape(formulas), rooms))
                served += 1
    assert served > 150 * 30


def test_what_cancels_is_equal_without_a_guard():
    axes = OpenAxes()
    a, b = axes.open("a", 4, 8), axes.open("b", 4, 8)
    assert (a * (b - 1) * 6) // (b - 1) == 6 * a and (a + 2) // 2 == a // 2 + 1 and a * b % b == 0
    assert type(a + 3 - a) is int and a != b and a != 4 and a * b >= 1 and a <= 8 and not axes.guards


@pytest.mark.parametrize("need", [int, float, range, np.zeros, np.arange, lambda n: [0] * n, lambda n: n / 2])
def test_a_size_does_not_become_a_number_unnoticed(need):
    axes = OpenAxes()
    size = axes.open("a", 4, 8) + 1
    with pytest.raises((Closed, TypeError)):
        need(size)
    assert axes.tied(size) == 5


def test_sizes_that_must_be_equal_are_tied():
    axes = OpenAxes()
    a, b = axes.open("a", 4, 8), axes.open("b", 3, 8)
    assert not same(a, b)
    with pytest.raises(Closed):
        same(a - 1, b)
    assert isinstance(axes.tied(b), Size) and axes.tied(b) == a - 1
