"""Symbolic element indices.

An index is a sum of integer multiples of variables and quotients. A remainder is written as
`i - n * (i // n)`, so splitting a flat index into coordinates and joining them again cancels to
nothing, and only the divisions that a kernel really needs are ever emitted.

Any of the numbers may be an open size. What cannot be proved of it at every size is taken to be
false, so nothing here makes a guard.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tilework.core.symbols import (
    gcd,
    hint,
    is_multiple,
    is_open,
    maximum,
    minimum,
    same,
    surely_at_most,
)
from tilework.core.types import Shape


class Variable(NamedTuple):
    """An `int` of the kernel, from `lowest` to `extent - 1` wherever it is computed with."""

    name: str
    extent: int
    lowest: int = 0


class Quotient(NamedTuple):
    """Means something only where the dividend is not negative."""

    dividend: Index
    divisor: int


Atom = Variable | Quotient

_LANE = "lane"


class Index:
    __slots__ = ("_hash", "constant", "has_lane", "terms")

    def __init__(self, terms: dict[Atom, int], constant: int = 0) -> None:
        self.terms = terms
        self.constant = constant
        self.has_lane = False
        for atom in terms:
            if atom.name == _LANE if isinstance(atom, Variable) else atom.dividend.has_lane:
                self.has_lane = True
                break
        self._hash = 0

    def __hash__(self) -> int:
        if not self._hash:
            self._hash = hash((frozenset(self.terms.items()), self.constant))
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Index):
            return NotImplemented
        return (
            same(self.constant, other.constant)
            and self.terms.keys() == other.terms.keys()
            and all(same(factor, other.terms[atom]) for atom, factor in self.terms.items())
        )

    def __add__(self, other: Index | int) -> Index:
        if not isinstance(other, Index):
            return Index(self.terms, self.constant + other)
        return weighted_sum((self, other), (1, 1))

    def __sub__(self, other: Index | int) -> Index:
        return weighted_sum((self, other), (1, -1)) if isinstance(other, Index) else self + -other

    def __mul__(self, factor: int) -> Index:
        if not is_open(factor) and factor in (0, 1):
            return self if factor else ZERO
        return Index({atom: n * factor for atom, n in self.terms.items()}, self.constant * factor)

    def __floordiv__(self, divisor: int) -> Index:
        if same(divisor, 1):
            return self
        if all(is_multiple(factor, divisor) for factor in self.terms.values()):
            whole = {atom: factor // divisor for atom, factor in self.terms.items()}
            return Index(whole, floor_quotient(self.constant, divisor))
        # With self = unit * high + low and 0 <= low < unit, `low` cannot affect the quotient.
        ordered = sorted(self.terms.items(), key=lambda term: -hint(gcd(term[1], divisor)))
        for count in range(len(ordered) + 1):
            unit = gcd(divisor, *(factor for _, factor in ordered[:count]))
            if same(unit, 1):
                break
            carried = floor_quotient(self.constant, unit)
            if Index(dict(ordered[count:]), self.constant - carried * unit).within(unit):
                high = {atom: factor // unit for atom, factor in ordered[:count]}
                return Index(high, carried) // (divisor // unit)
        return Index({Quotient(self, divisor): 1})

    @property
    def is_open(self) -> bool:
        """Whether any of its numbers is an open size."""
        return any(map(is_open, (self.constant, *self.terms.values()))) or any(
            is_open(x.extent)
            if isinstance(x, Variable)
            else is_open(x.divisor) or x.dividend.is_open
            for x in self.terms
        )

    @property
    def bounds(self) -> tuple[int, int]:
        """At the places where no dividend is negative, as at all those inside a tensor."""
        lowest = highest = self.constant
        for atom, factor in self.terms.items():
            if isinstance(atom, Variable):
                ends = scaled(factor, atom.lowest, atom.extent - 1)
            else:
                last = floor_quotient(atom.dividend.bounds[1], atom.divisor)
                ends = scaled(factor, 0, last if is_open(last) else max(last, 0))
            lowest, highest = lowest + ends[0], highest + ends[1]
        return lowest, highest

    def within(self, limit: int) -> bool:
        """Whether the index is sure to lie in `range(limit)`."""
        lowest, highest = self.bounds
        return surely_at_most(0, lowest) and surely_at_most(highest + 1, limit)

    def alignment(self, most: int) -> int:
        """The greatest divisor of `most` that the index is sure to be a multiple of."""
        return gcd(most, self.constant, *self.terms.values())

    def at_lane(self, lane: Index | int) -> Index:
        if not self.has_lane:
            return self
        result = Index({}, self.constant)
        for atom, factor in self.terms.items():
            if isinstance(atom, Quotient) and atom.dividend.has_lane:
                result += atom.dividend.at_lane(lane) // atom.divisor * factor
            elif isinstance(atom, Variable) and atom.name == _LANE:
                result += lane * factor
            else:
                result += Index({atom: factor})
        return result

    def run_start(self, lanes: int) -> Index | None:
        """The first lane's index, if the lanes' indices are consecutive."""
        start = self - lane_index(lanes)
        return None if start.has_lane else start


ZERO = Index({})

Coordinates = tuple[Index, ...]


def variable(name: str, extent: int) -> Index:
    return Index({Variable(name, extent): 1}) if is_long(extent) else ZERO


def is_long(size: int) -> bool:
    """Whether an axis may have more than one place."""
    return is_open(size) or size > 1


def scaled(factor: int, lowest: int, highest: int) -> tuple[int, int]:
    """The ends of a range after multiplying."""
    a, b = factor * lowest, factor * highest
    if surely_at_most(0, factor):
        return a, b
    return (b, a) if surely_at_most(factor, 0) else (minimum(a, b), maximum(a, b))


def floor_quotient(dividend: int, divisor: int) -> int:
    """`dividend // divisor`, as a polynomial where there is one, and never a division by zero."""
    if not is_open(divisor) or is_multiple(dividend, divisor):
        return dividend // divisor
    if is_multiple(dividend + 1, divisor):
        return (dividend + 1) // divisor - 1
    if surely_at_most(0, dividend) and surely_at_most(dividend + 1, divisor):
        return 0
    return dividend // maximum(divisor, 1)


@functools.cache
def lane_index(lanes: int) -> Index:
    """Stands for every lane of a vector at once."""
    return variable(_LANE, lanes)


def weighted_sum(indices: Iterable[Index], weights: Iterable[int]) -> Index:
    """Of as many pairs as there are."""
    terms: dict[Atom, int] = {}
    constant = 0
    for index, weight in zip(indices, weights, strict=False):
        if is_open(weight) or weight:
            constant += index.constant * weight
            for atom, factor in index.terms.items():
                total = terms.get(atom, 0) + factor * weight
                if is_open(total) or total:
                    terms[atom] = total
                else:
                    del terms[atom]
    return Index(terms, constant)


def flatten(coordinates: Sequence[Index], shape: Shape) -> Index:
    assert len(coordinates) == len(shape)
    return weighted_sum(coordinates, _strides(shape))


@functools.lru_cache(256)
def _strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) * is_long(size) for axis, size in enumerate(shape))


def unflatten(flat: Index, shape: Shape) -> Coordinates:
    coordinates = [ZERO] * len(shape)
    long_axes = [axis for axis, size in enumerate(shape) if is_long(size)]
    for axis in long_axes[:0:-1]:
        higher = flat // shape[axis]
        coordinates[axis] = weighted_sum((flat, higher), (1, -shape[axis]))
        flat = higher
    if long_axes:
        coordinates[long_axes[0]] = flat
    return tuple(coordinates)


def broadcast_from(coordinates: Coordinates, shape: Shape) -> Coordinates:
    """Where an operand of `shape` is read for an output at `coordinates`."""
    trailing = coordinates[len(coordinates) - len(shape) :]
    # An open size that is not 1 at present has been found equal to the output's.
    pairs = zip(trailing, shape, strict=True)
    return tuple([ZERO if hint(size) == 1 and size == 1 else at for at, size in pairs])
