"""Open sizes: their arithmetic is `int`'s, and their guards cover all that was assumed."""

import itertools
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tilework.core import symbols
from tilework.core.expressions import compiled, evaluated
from tilework.core.guards import Scope
from tilework.core.symbols import expression_of, hint, is_open, new_size, reopened

STEPS = [
    *(operator.add, operator.sub, operator.mul, symbols.maximum, symbols.minimum, max, min),
    lambda a, b: a // b if b else a,
    lambda a, b: a % b if b else a,
    lambda a, b: a if a == b else b - a,
    lambda a, b: a if a <= b else 2 * b,
    lambda a, b: abs(a).bit_length() + b,
    lambda a, b: (a + 3) // 4 // 2 * 8 - b,
    lambda a, b: a * b // a if a else b,
    lambda a, b: len(range(a % 3)) + b,
    lambda a, b: np.int64(2) * (a % 5) - b % 7 if a > 2.5 else b,
]
programs = st.lists(st.tuples(st.sampled_from(STEPS), *[st.integers(0, 99)] * 2), max_size=7)
present = st.lists(st.integers(2, 6), min_size=3, max_size=3)


def run(program, sizes):
    values = [*sizes, 1, 4, -3]
    for step, a, b in program:
        values.append(symbols.as_size(step(values[a % len(values)], values[b % len(values)])))
    return values


def opened(*sizes):
    scope = Scope()
    return scope, [new_size(scope, size, True) for size in sizes]


@settings(max_examples=300)
@given(programs, present)
def test_wherever_the_guards_hold_the_expressions_are_right(program, sizes):
    scope, inputs = opened(*sizes)
    values = run(program, inputs)
    assert list(map(hint, values)) == run(program, sizes)
    guards = scope.guards()
    _, take = reopened(sizes, guards)
    simplified = [take(x) if is_open(x) else x for x in values]
    compute = compiled(map(expression_of, values + simplified))
    assert guards.hold(sizes)
    for other in filter(guards.hold, itertools.product(range(8), repeat=3)):
        assert compute(other) == run(program, other) * 2
        assert [evaluated(expression_of(x), other) for x in values] == run(program, other)


@settings(max_examples=100)
@given(programs, present)
def test_a_common_divisor_divides_at_all_sizes(program, sizes):
    scope, inputs = opened(*sizes)
    a, b = (
        x * y
        for x, y in zip(run(program, inputs)[-2:], (6 * inputs[0], 4 * inputs[0]), strict=True)
    )
    compute = compiled(map(expression_of, (a, b, symbols.gcd(a, b))))
    for other in filter(scope.guards().hold, itertools.product(range(2, 6), repeat=3)):
        x, y, divisor = compute(other)
        assert x == y == 0 if divisor == 0 else x % divisor == y % divisor == 0


def test_what_cancels_is_a_number_and_assumes_nothing():
    scope, (n, m) = opened(5, 7)
    before = scope.guards()
    results = [(n + 1) * 64 * m // ((n + 1) * m), n * 384 % 128, (n + m) - n - m]
    assert [(type(x), x) for x in results] == [(int, 64), (int, 0), (int, 0)]
    assert n > 1 and n * m != 0 and 4 * n != 6
    assert symbols.is_multiple(12 * n, 4) and not symbols.is_multiple(n, 5)
    assert scope.guards() == before


def test_sizes_that_were_found_equal_become_one():
    scope, (past, total, other) = opened(5, 6, 6)
    assert total == past + 1 and 8 * other == 8 * total
    _, take = reopened(scope.sizes, scope.guards())
    assert symbols.same(take(other), take(past) + 1)


@pytest.mark.parametrize("use", [int, float, str, range, np.asarray, "{}".format, lambda n: n / 2])
def test_taking_the_number_keeps_a_plan_to_it(use):
    scope, (n,) = opened(5)
    use(n)
    assert [size for size in range(9) if scope.guards().hold([size])] == [5]


def test_nothing_is_assumed_after_a_plan_is_made():
    scope, (n,) = opened(5)
    scope.is_closed = True
    with pytest.raises(AssertionError, match="after its plan was made"):
        int(n)
