"""Open sizes, which compute like `int`s and keep track of what is assumed about them.

Arithmetic on a `Symbolic` gives another. A comparison gives the answer for the call being traced
and records a guard. So does anything that needs the number itself, such as `range`, `int` or NumPy,
and that guard allows just the one value. Code that knows nothing of symbols is therefore right, and
merely makes a plan for each size. The functions here are for code that should assume less.

To the type checker a `Symbolic` is an `int`.
"""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any, TypeVar

import numpy as np

from tilework.core import expressions
from tilework.core.expressions import Atom, Expression, Size, applied, evaluated, symbols_in
from tilework.core.guards import Guards, Scope

T = TypeVar("T")


def _arithmetic(function: Callable[[Any, Any], Any], *, swapped: bool = False) -> Any:
    def method(self: Symbolic, other: Any) -> Any:
        if not is_integer(other):
            return _on_the_number(function, swapped=swapped)(self, other)
        sizes, hints = (self.expression, self._own(other)), (self.hint, hint(other))
        if swapped:
            sizes, hints = sizes[::-1], hints[::-1]  # type: ignore[assignment]
        # The hint comes first, to raise what `int`s would.
        present = function(*hints)
        return _sized(function(*sizes), present, self.scope)

    return method


def _on_the_number(function: Callable[..., Any], *, swapped: bool = False) -> Any:
    def method(self: Symbolic, *others: Any) -> Any:
        if any(not isinstance(x, Symbolic | int | float | np.generic | np.ndarray) for x in others):
            return NotImplemented
        numbers = [int(x) if isinstance(x, Symbolic) else x for x in (self, *others)]
        return function(*(numbers[::-1] if swapped else numbers))

    return method


def _ordering(function: Callable[[Any, Any], bool], sign: int, margin: int) -> Any:
    """`function` holds where `sign * (self - other) - margin >= 0`."""

    def method(self: Symbolic, other: Any) -> Any:
        if isinstance(other, float) and not math.isfinite(other):
            return function(self.hint, other)
        if isinstance(other, float):
            other = math.floor(other) if (sign > 0) == bool(margin) else math.ceil(other)
        if not is_integer(other):
            return _on_the_number(function)(self, other)
        gap = (self.expression - self._own(other)) * sign - margin
        holds = function(self.hint, hint(other))
        self.scope.assume(gap if holds else -1 - gap, ">=")
        return holds

    return method


class Symbolic:
    """An expression of a scope's symbols. `hint` is its value in the call being traced.

    Its hash follows its expression, so a table finds it only under the very same one.
    """

    __slots__ = ("expression", "hint", "scope")

    def __init__(self, expression: Expression, hint: int, scope: Scope) -> None:
        self.expression, self.hint, self.scope = expression, hint, scope

    def __hash__(self) -> int:
        return hash((self.expression, id(self.scope)))

    def __repr__(self) -> str:
        """For messages. `str` is for kernels too, so it assumes the value."""
        return repr(self.hint)

    def __index__(self) -> int:
        self.scope.assume(self.expression - self.hint, "==")
        return self.hint

    def __eq__(self, other: object) -> Any:
        if isinstance(other, Symbolic) and other.scope is not self.scope:
            return False
        if not is_integer(other):
            return _on_the_number(operator.eq)(self, other)
        holds = self.hint == hint(other)
        self.scope.assume(self.expression - self._own(other), "==" if holds else "!=")
        return holds

    def __ne__(self, other: object) -> Any:
        equal = self.__eq__(other)
        return equal if equal is NotImplemented else equal ^ True

    def __bool__(self) -> bool:
        return self != 0

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(int(self), dtype)

    def __format__(self, spec: str) -> str:
        return format(int(self), spec)

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __lshift__(self, count: Any) -> Any:
        return self * (1 << count)

    def __rlshift__(self, other: Any) -> Any:
        return other * call("two_to_the", self)

    def __rshift__(self, count: Any) -> Any:
        return self // (1 << count)

    def __pow__(self, power: Any) -> Any:
        is_product = type(power) is int and 0 <= power <= 4
        return math.prod([self] * power) if is_product else int(self) ** power

    def bit_length(self) -> int:
        return call("bit_length", self)

    def _own(self, other: Any) -> Size:
        if not isinstance(other, Symbolic):
            return int(other)
        assert other.scope is self.scope, "the sizes of two traces have met"
        return other.expression

    # NumPy's scalars and arrays then leave arithmetic with it to the methods here.
    __array_priority__ = 100

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, swapped=True)
    __floordiv__ = _arithmetic(operator.floordiv)
    __rfloordiv__ = _arithmetic(operator.floordiv, swapped=True)
    __ge__, __gt__ = _ordering(operator.ge, 1, 0), _ordering(operator.gt, 1, 1)
    __le__, __lt__ = _ordering(operator.le, -1, 0), _ordering(operator.lt, -1, 1)
    __int__ = __trunc__ = __floor__ = __ceil__ = __index__
    __float__, __str__ = _on_the_number(float), _on_the_number(str)
    __round__ = _on_the_number(round)
    __truediv__, __invert__ = _on_the_number(operator.truediv), _on_the_number(operator.invert)
    __rtruediv__ = _on_the_number(operator.truediv, swapped=True)
    __rpow__ = _on_the_number(operator.pow, swapped=True)
    __rrshift__ = _on_the_number(operator.rshift, swapped=True)
    __and__ = __rand__ = _on_the_number(operator.and_)
    __or__ = __ror__ = _on_the_number(operator.or_)
    __xor__ = __rxor__ = _on_the_number(operator.xor)


def new_size(scope: Scope, size: int, is_open: bool) -> int:
    """The scope's next symbol, or `size` itself if that is not left open."""
    is_open = scope.add(size, is_open)
    return _sized(expressions.symbol(len(scope.sizes) - 1), size, scope) if is_open else size


def is_open(size: object) -> bool:
    return isinstance(size, Symbolic)


def is_integer(number: object) -> bool:
    return isinstance(number, int | Symbolic | np.integer)


def as_size(number: Any) -> int:
    """`int(number)`, but an open size stays open."""
    return number if isinstance(number, Symbolic) else int(number)  # type: ignore[return-value]


def hint(size: Any) -> int:
    """The present value, with no guard: for a choice between ways that are all right."""
    return size.hint if isinstance(size, Symbolic) else int(size)


def expression_of(size: Any) -> Size:
    return size.expression if isinstance(size, Symbolic) else int(size)


def same(a: Any, b: Any) -> bool:
    """Whether two sizes, or tuples of them, are equal at all sizes. It makes no guard."""
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, Symbolic) or isinstance(b, Symbolic):
        return expression_of(a) == expression_of(b)
    return bool(a == b)


def surely_at_most(a: Any, b: Any) -> bool:
    """Whether `a <= b` follows from the guards that there are. It makes none."""
    gap = b - a
    return gap.scope.proves(gap.expression, ">=") if isinstance(gap, Symbolic) else bool(gap >= 0)


def is_multiple(size: Any, unit: Any) -> bool:
    """Whether `size % unit == 0` at all sizes. It makes no guard."""
    if not (isinstance(size, Symbolic) or isinstance(unit, Symbolic)):
        return bool(size % unit == 0)
    return expressions.exact_quotient(expression_of(size), expression_of(unit)) is not None


def gcd(*sizes: Any) -> int:
    """A divisor of them all at all sizes. It makes no guard."""
    scope = _scope_of(sizes)
    if scope is None:
        return math.gcd(*sizes)
    divisor = reduce(expressions.common_divisor, map(expression_of, sizes))
    present = evaluated(divisor, scope.sizes)
    return abs(_sized(divisor, present, scope))


def maximum(a: Any, b: Any) -> int:
    """Unlike `max`, it does not assume which is the greater."""
    return b if surely_at_most(a, b) else a if surely_at_most(b, a) else call("max", a, b)


def minimum(a: Any, b: Any) -> int:
    return a if surely_at_most(a, b) else b if surely_at_most(b, a) else call("min", a, b)


def call(function: str, *sizes: Any) -> int:
    """One of `expressions.FUNCTIONS`."""
    present: Any = applied(function, *map(hint, sizes))
    scope = _scope_of(sizes)
    return (
        _sized(applied(function, *map(expression_of, sizes)), present, scope) if scope else present
    )


def map_sizes(item: T, function: Callable[[Any], Any]) -> T:
    """With each open size replaced, in tuples and dataclasses too. If there is none, `item`."""
    if isinstance(item, Symbolic):
        return function(item)
    if isinstance(item, tuple):
        parts = [x if type(x) is int else map_sizes(x, function) for x in item]
        if all(map(operator.is_, parts, item)):
            return item
        make: Any = getattr(item, "_make", tuple)
        return make(parts)
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        old = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
        new = {name: y for name, x in old.items() if (y := map_sizes(x, function)) is not x}
        return dataclasses.replace(item, **new) if new else item
    return item


def has_open_sizes(item: object) -> bool:
    return map_sizes(item, hint) is not item


def reopened(sizes: list[int], guards: Guards) -> tuple[Scope, Callable[[Any], int]]:
    """A new scope that starts from these guards, and what takes an old scope's size into it.

    A symbol that the guards make equal to a number, or to an expression of others, is replaced by
    that. So two inputs whose lengths were found equal have the same symbol from here on.
    """
    scope = Scope(sizes, guards)
    symbols: list[Any] = [
        lowest if lowest == highest else expressions.symbol(number)
        for number, (lowest, highest) in enumerate(guards.ranges)
    ]
    for expression, relation in guards.conditions:
        if relation == "==" and (solved := _solved(evaluated(expression, symbols))):
            values = [
                solved[1] if i == solved[0] else expressions.symbol(i) for i in range(len(sizes))
            ]
            symbols = [evaluated(old, values) for old in symbols]
    own = [_sized(x, size, scope) for x, size in zip(symbols, sizes, strict=True)]
    taken: dict[Expression, int] = {}

    def take(size: Symbolic) -> int:
        if size.expression not in taken:
            taken[size.expression] = evaluated(size.expression, own, _simplified)
        return taken[size.expression]

    return scope, take


def _solved(zero: Size) -> tuple[int, Size] | None:
    """The last symbol that `zero == 0` can be solved for, and its value."""
    for number in sorted(symbols_in(zero), reverse=True):
        factor = expressions.terms_of(zero).get(frozenset([(Atom("symbol", (number,)), 1)]), 0)
        rest = zero - expressions.symbol(number) * factor
        is_linear = factor and number not in symbols_in(rest)
        if is_linear and (value := expressions.exact_quotient(-rest, factor)) is not None:
            return number, value
    return None


def _simplified(function: str, *sizes: Any) -> int:
    extremum = {"max": maximum, "min": minimum}.get(function)
    return extremum(*sizes) if extremum else call(function, *sizes)


def _scope_of(sizes: tuple[Any, ...]) -> Scope | None:
    return next((x.scope for x in sizes if isinstance(x, Symbolic)), None)


def _sized(size: Size, present: int, scope: Scope) -> Any:
    return size if isinstance(size, int) else Symbolic(size, present, scope)
