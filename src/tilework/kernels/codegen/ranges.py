"""What the `int`s of an index can hold, on every work-item.

`Index.bounds` speaks only of places inside the tensor. A kernel also computes indices for padding
and for lanes past the end, and a signed overflow is undefined in OpenCL C wherever it happens.

With open sizes the ends of a range are expressions, and guards keep them within 32 bits.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from tilework.core.expressions import ONE, terms_of
from tilework.core.symbols import expression_of, hint, is_multiple, is_open, maximum, surely_at_most
from tilework.kernels.codegen.index import (
    Atom,
    Index,
    Quotient,
    Variable,
    floor_quotient,
    scaled,
    weighted_sum,
)

# A guard's constant is rounded up to a multiple of this, so that many indices share the guard.
_GUARD_STEP = 1 << 16


class Range(NamedTuple):
    """Both ends are included."""

    lowest: int
    highest: int

    def within(self, other: Range) -> bool:
        return surely_at_most(other.lowest, self.lowest) and surely_at_most(
            self.highest, other.highest
        )

    def fits(self) -> bool:
        """Whether an `int` holds it all."""
        return fits(self.highest) and fits(-1 - self.lowest)


ANY_INT = Range(-(2**31), 2**31 - 1)


def fits(size: int) -> bool:
    """Whether it is no more than the largest `int`. Only a yes makes a guard."""
    if is_open(size):
        size += -terms_of(expression_of(size)).get(ONE, 0) % _GUARD_STEP
    return hint(size) <= ANY_INT.highest and size <= ANY_INT.highest


def wrapped(value: int) -> int:
    """The `int` with the same low 32 bits."""
    return (value + 2**31) % 2**32 - 2**31


def ranged(name: str, values: Range) -> Index:
    """An `int` of the kernel that may be negative."""
    return Index({Variable(name, values.highest + 1, values.lowest): 1})


def adds_safely(index: Index) -> bool:
    """Whether every factor, product and partial sum of its terms and constant is an `int`."""
    if index.is_open and any(isinstance(atom, Quotient) for atom in index.terms):
        # Such terms may grow as the square of a tensor's size, and a guard would soon fail.
        return False
    reach = _magnitude(index.constant)
    for atom, factor in index.terms.items():
        lowest, highest = _atom_range(atom)
        reach += _magnitude(factor) * maximum(maximum(-lowest, 1), highest)
    return fits(reach)


@functools.lru_cache(1024)
def held(index: Index) -> Range:
    """What an `int` can hold that is computed as `index`, modulo 2**32."""
    found = _sum_range(_in_remainders(index))
    if not any(map(is_open, found)) and not any(map(is_open, plain := _sum_range(index))):
        found = Range(max(found.lowest, plain.lowest), min(found.highest, plain.highest))
    return found if found.fits() else ANY_INT


def _magnitude(size: int) -> int:
    return maximum(size, -size)


def _atom_range(atom: Atom) -> tuple[int, int]:
    if isinstance(atom, Variable):
        return atom.lowest, atom.extent - 1
    if not _divides(atom):
        return ANY_INT
    lowest, highest = held(atom.dividend)
    return floor_quotient(lowest, atom.divisor), floor_quotient(highest, atom.divisor)


def _divides(quotient: Quotient) -> bool:
    """Whether a kernel's quotient is the true one. That of a negative number may be anything."""
    return surely_at_most(0, held(quotient.dividend).lowest)


def _sum_range(index: Index) -> Range:
    lowest = highest = index.constant
    for atom, factor in index.terms.items():
        ends = scaled(factor, *_atom_range(atom))
        lowest, highest = lowest + ends[0], highest + ends[1]
    return Range(lowest, highest)


def _in_remainders(index: Index) -> Index:
    """Writes each dividend `i` as `n * q + remainder`, so that `i - n * q` cancels."""
    for number, quotient in enumerate(_quotients(index)):
        dividend, divisor = quotient
        first, unit = min(dividend.terms.items(), key=lambda term: depth(term[0]))
        factor = index.terms.get(first, 0)
        if is_multiple(factor, unit) and _divides(quotient):
            split = Index({quotient: divisor, Variable(f"remainder {number}", divisor): 1})
            index = weighted_sum((index, split - dividend), (1, factor // unit))
    return index


def _quotients(index: Index) -> list[Quotient]:
    """Each comes after those in its dividend."""
    found: dict[Quotient, None] = {}
    for atom in index.terms:
        if isinstance(atom, Quotient) and atom not in found:
            found |= dict.fromkeys([*_quotients(atom.dividend), atom])
    return list(found)


@functools.lru_cache(1024)
def depth(atom: Atom) -> int:
    """How many divisions, one after another, it takes."""
    return 0 if isinstance(atom, Variable) else 1 + max(map(depth, atom.dividend.terms))
