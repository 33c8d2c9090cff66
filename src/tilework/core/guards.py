"""What a plan assumes about a call's sizes, and the scope in which a trace gathers it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from tilework.core.expressions import (
    ONE,
    Atom,
    Expression,
    Legend,
    Program,
    Size,
    content,
    from_terms,
    terms_of,
)

#: Sizes of 0 and 1 change what operators do, so they are never left open.
SMALLEST, LARGEST = 2, 2**31 - 1

Relation = Literal[">=", "==", "!="]
Interval = tuple[int, int]


class Condition(NamedTuple):
    """`expression` stands in this relation to 0."""

    expression: Expression
    relation: Relation


@dataclass(frozen=True)
class Guards:
    #: Each symbol's least and greatest value. One that is not open has only one.
    ranges: tuple[tuple[int, int], ...] = ()
    conditions: tuple[Condition, ...] = ()

    def hold(self, sizes: Sequence[int]) -> bool:
        if not self.conditions:
            return all(a <= x <= b for x, (a, b) in zip(sizes, self.ranges, strict=True))
        return self._test(sizes)

    def lines(self, legend: Legend) -> Iterator[str]:
        if fixed := [f"s{i} == {a}" for i, (a, b) in enumerate(self.ranges) if a == b]:
            yield ", ".join(fixed)
        for i, (a, b) in enumerate(self.ranges):
            if a < b:
                yield f"{a} <= s{i}" + f" <= {b}" * (b < LARGEST)
        yield from (f"{legend.text(x)} {relation} 0" for x, relation in self.conditions)

    @cached_property
    def _test(self) -> Callable[[Sequence[int]], bool]:
        """In the order in which they were met, so that each may count on the earlier ones."""
        program = Program()
        for number, (lowest, highest) in enumerate(self.ranges):
            program.add(f"if not {lowest:d} <= s[{number}] <= {highest:d}: return False")
        for expression, relation in self.conditions:
            opposite = {">=": "<", "==": "!=", "!=": "=="}[relation]
            program.add(f"if {program.text(expression)} {opposite} 0: return False")
        return program.returning("True")


class Scope:
    """The symbols of one trace, with the values that they have in the call being traced."""

    def __init__(self, sizes: Sequence[int] = (), guards: Guards | None = None) -> None:
        self.sizes = list(sizes)
        self._ranges = list(guards.ranges) if guards else [(size, size) for size in sizes]
        self._conditions = dict.fromkeys(guards.conditions if guards else ())
        self._intervals: dict[Atom, Interval] = {}
        #: Its guards have gone into a plan, so a further assumption would never be checked.
        self.is_closed = False

    def add(self, size: int, is_open: bool) -> bool:
        """Adds a symbol, and tells whether it is open."""
        is_open = is_open and SMALLEST <= size <= LARGEST
        self.sizes.append(size)
        self._ranges.append((SMALLEST, LARGEST) if is_open else (size, size))
        return is_open

    def guards(self) -> Guards:
        needed = (x for x in self._conditions if not self._follows_from_ranges(*x))
        return Guards(tuple(self._ranges), tuple(needed))

    def proves(self, size: Size, relation: Relation) -> bool:
        """Whether it follows from what has been assumed already."""
        size = _reduced(size, relation)
        if relation == ">=" and any((x, "==") in self._conditions for x in (size, -size)):
            return True
        return (size, relation) in self._conditions or self._follows_from_ranges(size, relation)

    def assume(self, size: Size, relation: Relation) -> None:
        """For what is true of the present sizes."""
        if self.proves(size, relation):
            return
        if self.is_closed:
            raise AssertionError(f"{size} {relation} 0 is assumed after its plan was made")
        size = _reduced(size, relation)
        assert isinstance(size, Expression)
        self._record(size, relation)

    def interval(self, size: Size) -> Interval:
        lowest = highest = 0
        for monomial, factor in terms_of(size).items():
            ends: Interval = factor, factor
            for atom, power in monomial:
                for _ in range(power):
                    ends = _product(ends, self._interval_of(atom))
            lowest, highest = lowest + ends[0], highest + ends[1]
        return lowest, highest

    def _record(self, size: Expression, relation: Relation) -> None:
        """A bound on one symbol narrows its range, which then proves many others."""
        constant = size.terms.get(ONE, 0)
        match [(*monomial, factor) for monomial, factor in size.terms.items() if monomial]:
            case [((Atom("symbol", (int(number),)), 1), 1 | -1 as sign)]:
                (lowest, highest), root = self._ranges[number], -constant * sign
                if relation == "==":
                    lowest = highest = root
                elif relation == ">=":
                    lowest, highest = (root, highest) if sign > 0 else (lowest, root)
                else:
                    lowest, highest = lowest + (root == lowest), highest - (root == highest)
                if (lowest, highest) != self._ranges[number]:
                    self._ranges[number] = lowest, highest
                    self._intervals.clear()
                    return
        self._conditions[Condition(size, relation)] = None

    def _follows_from_ranges(self, size: Size, relation: Relation) -> bool:
        lowest, highest = self.interval(size)
        if relation == "!=":
            constant = terms_of(size).get(ONE, 0)
            unit = content(size - constant)
            return lowest > 0 or highest < 0 or bool(unit and constant % unit)
        return lowest >= 0 and (relation == ">=" or highest == 0)

    def _interval_of(self, atom: Atom) -> Interval:
        if atom not in self._intervals:
            function, arguments = atom
            if function == "symbol":
                self._intervals[atom] = self._ranges[arguments[0]]  # type: ignore[index]
            else:
                self._intervals[atom] = _image(function, *map(self.interval, arguments))
        return self._intervals[atom]


_UNBOUNDED = 1 << 512


def _reduced(size: Size, relation: Relation) -> Size:
    """The same condition with the least factors, so that it is recognised when it comes again."""
    if isinstance(size, int):
        return size
    constant = size.terms.get(ONE, 0)
    unit = content(size - constant)
    if relation != ">=":
        if constant % unit:
            return size
        # Open symbols are positive, so those that every term has say nothing about being 0.
        shared = frozenset.intersection(*size.terms)
        shared = frozenset(pair for pair in shared if pair[0].function == "symbol")
        if len(size.terms) > 1:
            size = Expression({monomial - shared: n for monomial, n in size.terms.items()})
    return from_terms({monomial: n // unit for monomial, n in size.terms.items()})


def _product(a: Interval, b: Interval) -> Interval:
    corners = [x * y for x in a for y in b]
    return min(corners), max(corners)


def _image(function: str, a: Interval, b: Interval = (0, 0)) -> Interval:
    match function:
        case "max" | "min":
            choose = max if function == "max" else min
            return choose(a[0], b[0]), choose(a[1], b[1])
        case "floor_divide" if b[0] > 0:
            corners = [x // y for x in a for y in b]
            return min(corners), max(corners)
        case "bit_length" if a[0] >= 0:
            return a[0].bit_length(), a[1].bit_length()
        case "two_to_the" if 0 <= a[0] <= a[1] < _UNBOUNDED.bit_length():
            return 1 << a[0], 1 << a[1]
    return -_UNBOUNDED, _UNBOUNDED
