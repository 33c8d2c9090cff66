"""Integer expressions of a call's sizes: polynomials whose atoms are symbols or a few functions.

Equal polynomials have one form, so `(n + 1) * 64 // (n + 1)` is the `int` 64. An expression is
plain data: it has no value, and assumes nothing.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple


class Atom(NamedTuple):
    """One of `FUNCTIONS` of some sizes; or "symbol", whose argument is its number."""

    function: str
    arguments: tuple[Size, ...]

    def __str__(self) -> str:
        if self.function == "symbol":
            return f"s{self.arguments[0]}"
        return _spelled(self.function, [_operand(x) for x in self.arguments])


#: Atoms with their powers. The empty one is the constant term's.
Monomial = frozenset[tuple[Atom, int]]
ONE: Monomial = frozenset()


class Expression:
    """It is never a constant: arithmetic that cancels every atom gives an `int`."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        # Python hashes -1 as -2, and a table that then compared two open sizes would make a guard.
        self._hash = hash(frozenset((monomial, 2 * n) for monomial, n in terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expression) and self.terms == other.terms

    def __repr__(self) -> str:
        return _sum(self, str)

    def __add__(self, other: Size) -> Size:
        terms = dict(self.terms)
        for monomial, factor in terms_of(other).items():
            terms[monomial] = terms.get(monomial, 0) + factor
        return from_terms(terms)

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, int):
            return from_terms({monomial: n * other for monomial, n in self.terms.items()})
        terms: dict[Monomial, int] = {}
        for ours, factor in self.terms.items():
            for theirs, n in other.terms.items():
                monomial = _times(ours, theirs, 1)
                terms[monomial] = terms.get(monomial, 0) + factor * n
        return from_terms(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floor_divide(other, self)


Size = int | Expression

#: What each function means for `int`s, and how Python spells it.
FUNCTIONS: dict[str, tuple[Callable[..., int], str]] = {
    "floor_divide": (operator.floordiv, "({} // {})"),
    "max": (max, "max({}, {})"),
    "min": (min, "min({}, {})"),
    "bit_length": (int.bit_length, "({}).bit_length()"),
    "two_to_the": (lambda n: 1 << n, "(1 << {})"),
}


def symbol(number: int) -> Expression:
    return Expression({frozenset([(Atom("symbol", (number,)), 1)]): 1})


def applied(function: str, *arguments: Size) -> Size:
    if all(isinstance(x, int) for x in arguments):
        return FUNCTIONS[function][0](*arguments)
    return Expression({frozenset([(Atom(function, arguments), 1)]): 1})


def terms_of(size: Size) -> Mapping[Monomial, int]:
    return size.terms if isinstance(size, Expression) else {ONE: size}


def from_terms(terms: Mapping[Monomial, int]) -> Size:
    kept = {monomial: factor for monomial, factor in terms.items() if factor}
    return Expression(kept) if len(kept) > (ONE in kept) else kept.get(ONE, 0)


def content(size: Size) -> int:
    """The greatest `int` that divides every value which it can have."""
    return math.gcd(*terms_of(size).values())


def exact_quotient(dividend: Size, divisor: Size) -> Size | None:
    """The polynomial that `divisor` must be multiplied by to give `dividend`, if there is one."""
    if isinstance(divisor, int):
        if content(dividend) % divisor:
            return None
        return from_terms({x: n // divisor for x, n in terms_of(dividend).items()})
    leading = max(divisor.terms, key=_rank)
    quotient: Size = 0
    while isinstance(dividend, Expression):
        first = max(dividend.terms, key=_rank)
        monomial = _times(first, leading, -1)
        factor, rest = divmod(dividend.terms[first], divisor.terms[leading])
        if rest or any(power < 0 for _, power in monomial):
            return None
        term = from_terms({monomial: factor})
        quotient, dividend = quotient + term, dividend - divisor * term
    return None if dividend else quotient


def common_divisor(a: Size, b: Size) -> Size:
    """One that holds whatever the symbols are. It is not always the greatest."""
    if a == 0 or b == 0:
        return a if b == 0 else b
    number = math.gcd(content(a), content(b))
    if isinstance(a, int) or isinstance(b, int):
        return number
    for one, other in ((a, b), (b, a)):
        primitive = one // content(one)
        if exact_quotient(other, primitive) is not None:
            return primitive * number
    first, *others = map(dict, (*a.terms, *b.terms))
    shared = ((atom, min(n, *(x.get(atom, 0) for x in others))) for atom, n in first.items())
    return from_terms({frozenset(pair for pair in shared if pair[1]): number})


def symbols_in(size: Size) -> set[Any]:
    atoms = (atom for monomial in terms_of(size) for atom, _ in monomial)
    return {
        number
        for function, arguments in atoms
        for number in (
            arguments if function == "symbol" else set().union(*map(symbols_in, arguments))
        )
    }


def evaluated(size: Size, values: Sequence[Any], call: Callable[..., Any] = applied) -> Any:
    """With `values` for the symbols. They may be anything that computes like an `int`."""
    if isinstance(size, int):
        return size
    total = 0
    for monomial, factor in size.terms.items():
        for (function, arguments), power in monomial:
            if function == "symbol":
                value = values[arguments[0]]  # type: ignore[index]
            else:
                operands = [evaluated(x, values, call) for x in arguments]
                divides = function == "floor_divide"
                value = operator.floordiv(*operands) if divides else call(function, *operands)
            factor = math.prod([value] * power, start=factor)
        total = total + factor
    return total


class Program:
    """Python source that computes each atom once, so that a new size costs only arithmetic.

    Nothing but numbers and the spellings of `FUNCTIONS` reaches the source.
    """

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[Atom, str] = {}

    def text(self, size: Size) -> str:
        return _sum(size, self._name)

    def add(self, statement: str) -> None:
        self._lines.append(statement)

    def returning(self, text: str) -> Callable[[Sequence[int]], Any]:
        """A function of the symbols' values."""
        names: dict[str, Any] = {}
        exec("\n    ".join(["def compute(s):", *self._lines, f"return {text}"]), names)
        return names.pop("compute")

    def _name(self, atom: Atom) -> str:
        if atom not in self._names:
            if atom.function == "symbol":
                value = f"s[{atom.arguments[0]:d}]"
            else:
                value = _spelled(atom.function, [f"({self.text(x)})" for x in atom.arguments])
            self._names[atom] = f"a{len(self._names)}"
            self.add(f"{self._names[atom]} = {value}")
        return self._names[atom]


class Legend:
    """Spells sizes for people. Each function of sizes is defined once, and then goes by a name."""

    def __init__(self) -> None:
        self._names: dict[Atom, str] = {}
        self._definitions: list[str] = []

    def text(self, size: Size) -> str:
        return _sum(size, self._name)

    def new_definitions(self) -> list[str]:
        definitions, self._definitions = self._definitions, []
        return definitions

    def _name(self, atom: Atom) -> str:
        if atom.function == "symbol":
            return str(atom)
        if atom not in self._names:
            texts = list(map(self.text, atom.arguments))
            if atom.function in ("floor_divide", "two_to_the"):
                operands = [x if x.isalnum() else f"({x})" for x in texts]
                value = _spelled(atom.function, operands)[1:-1]
            else:
                value = f"{atom.function}({', '.join(texts)})"
            self._names[atom] = f"n{len(self._names)}"
            self._definitions.append(f"{self._names[atom]} = {value}")
        return self._names[atom]


def compiled(sizes: Iterable[Size]) -> Callable[[Sequence[int]], list[int]]:
    """A function from the symbols' values to those of these sizes."""
    program = Program()
    return program.returning(f"[{', '.join(map(program.text, sizes))}]")


def _floor_divide(dividend: Size, divisor: Size) -> Size:
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor
    if (quotient := exact_quotient(dividend, divisor)) is not None:
        return quotient
    if isinstance(divisor, Expression):
        return applied("floor_divide", dividend, divisor)
    if divisor < 0:
        return _floor_divide(-dividend, -divisor)
    terms = dict(terms_of(dividend))
    whole = {x: terms.pop(x) // divisor for x, n in list(terms.items()) if n % divisor == 0}
    carried, constant = divmod(terms.pop(ONE, 0), divisor)
    outside = from_terms(whole) + carried
    if not terms:
        return outside
    unit = math.gcd(divisor, *terms.values())
    inside = from_terms({x: n // unit for x, n in terms.items()})
    constant, divisor = constant // unit, divisor // unit
    match list(terms_of(inside).items()):
        case [(monomial, 1)] if len(monomial) == 1:
            (((function, arguments), power),) = monomial
            inner = arguments[-1]
            # A quotient of a quotient is one quotient, as after each stride of a network.
            if function == "floor_divide" and power == 1 and isinstance(inner, int):
                return outside + _floor_divide(arguments[0] + constant * inner, inner * divisor)
    return outside + applied("floor_divide", inside + constant, divisor)


def _times(a: Monomial, b: Monomial, sign: int) -> Monomial:
    if not b or (not a and sign > 0):
        return a or b
    powers = dict(a)
    for atom, power in b:
        powers[atom] = powers.get(atom, 0) + sign * power
    return frozenset(pair for pair in powers.items() if pair[1])


def _rank(monomial: Monomial) -> tuple[int, int]:
    """An order that multiplying keeps, which is all that long division needs."""
    return sum(n for _, n in monomial), sum(n * hash(atom) for atom, n in monomial)


def _spelled(function: str, operands: Sequence[str]) -> str:
    return FUNCTIONS[function][1].format(*operands)


def _operand(size: Size) -> str:
    is_simple = isinstance(size, int) or not set("+-*") & set(str(size))
    return str(size) if is_simple else f"({size})"


def _sum(size: Size, spell: Callable[[Atom], str]) -> str:
    parts = []
    for monomial, factor in sorted(terms_of(size).items(), key=lambda term: not term[0]):
        names = sorted(spell(atom) for atom, power in monomial for _ in range(power))
        if abs(factor) != 1 or not names:
            names.insert(0, f"{abs(factor):d}")
        parts += ["-" if factor < 0 else "+", "*".join(names)]
    return ("-" if parts[0] == "-" else "") + " ".join(parts[1:])
