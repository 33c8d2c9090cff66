"""What the `int`s of an index can hold, on every work-item.

`Index.bounds` speaks only of places inside the tensor. A kernel also computes indices for padding
and for lanes past the end, and a signed overflow is undefined in OpenCL C wherever it happens.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from tilework.kernels.codegen.index import Atom, Index, Quotient, Variable


class Range(NamedTuple):
    """Both ends are included."""

    lowest: int
    highest: int

    def within(self, other: Range) -> bool:
        return other.lowest <= self.lowest and self.highest <= other.highest


ANY_INT = Range(-(2**31), 2**31 - 1)
_DIVIDENDS = Range(0, ANY_INT.highest)


def wrapped(value: int) -> int:
    """The `int` with the same low 32 bits."""
    return (value + 2**31) % 2**32 - 2**31


def ranged(name: str, values: Range) -> Index:
    """An `int` of the kernel that may be negative."""
    return Index({Variable(name, values.highest + 1, values.lowest): 1})


def reach(index: Index) -> int:
    """No factor, product or partial sum of its terms is larger in magnitude."""
    total = 0
    for atom, factor in index.terms.items():
        lowest, highest = _atom_range(atom)
        total += abs(factor) * max(highest, -lowest, 1)
    return total


@functools.lru_cache(1024)
def held(index: Index) -> Range:
    """What an `int` can hold that is computed as `index`, modulo 2**32."""
    found = _sum_range(index.terms, Range(index.constant, index.constant))
    if any(isinstance(atom, Quotient) for atom in index.terms):
        other = _range_by_remainders(index)
        found = Range(max(found.lowest, other.lowest), min(found.highest, other.highest))
    return found if found.within(ANY_INT) else ANY_INT


def _atom_range(atom: Atom) -> tuple[int, int]:
    if isinstance(atom, Variable):
        return atom.lowest, atom.extent - 1
    if not _divides(atom):
        return ANY_INT
    lowest, highest = held(atom.dividend)
    return lowest // atom.divisor, highest // atom.divisor


def _divides(quotient: Quotient) -> bool:
    """Whether a kernel's quotient is the true one. That of a negative number may be anything."""
    return held(quotient.dividend).within(_DIVIDENDS)


def _sum_range(terms: dict[Atom, int], constant: Range) -> Range:
    lowest, highest = constant
    for atom, factor in terms.items():
        ends = [factor * end for end in _atom_range(atom)]
        lowest, highest = lowest + min(ends), highest + max(ends)
    return Range(lowest, highest)


def _range_by_remainders(index: Index) -> Range:
    """Writes each `i // n` as `(i - remainder) / n`, so that `i - n * (i // n)` cancels."""
    terms, scale = dict(index.terms), 1
    lowest = highest = index.constant
    while quotients := [x for x in terms if isinstance(x, Quotient) and _divides(x)]:
        dividend, divisor = outermost = max(quotients, key=_depth)
        factor = terms.pop(outermost)
        terms = {atom: n * divisor for atom, n in terms.items()}
        for atom, n in dividend.terms.items():
            terms[atom] = terms.get(atom, 0) + n * factor
        ends = factor * dividend.constant, factor * (dividend.constant - divisor + 1)
        lowest, highest = lowest * divisor + min(ends), highest * divisor + max(ends)
        scale *= divisor
    lowest, highest = _sum_range(terms, Range(lowest, highest))
    return Range(-(-lowest // scale), highest // scale)


@functools.lru_cache(1024)
def _depth(atom: Atom) -> int:
    return 0 if isinstance(atom, Variable) else 1 + max(map(_depth, atom.dividend.terms))
