"""Symbolic element indices.

An index is a sum of integer multiples of variables and quotients. A remainder is written as
`i - n * (i // n)`, so splitting a flat index into coordinates and joining them again cancels to
nothing, and only the divisions that a kernel really needs are ever emitted.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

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
        return self.constant == other.constant and self.terms == other.terms

    def __add__(self, other: Index | int) -> Index:
        if not isinstance(other, Index):
            return Index(self.terms, self.constant + other) if other else self
        return weighted_sum((self, other), (1, 1))

    def __sub__(self, other: Index | int) -> Index:
        return weighted_sum((self, other), (1, -1)) if isinstance(other, Index) else self + -other

    def __mul__(self, factor: int) -> Index:
        if factor in (0, 1):
            return self if factor else ZERO
        return Index({atom: n * factor for atom, n in self.terms.items()}, self.constant * factor)

    def __floordiv__(self, divisor: int) -> Index:
        if divisor == 1:
            return self
        if math.gcd(divisor, *self.terms.values()) == divisor:
            whole = {atom: factor // divisor for atom, factor in self.terms.items()}
            return Index(whole, self.constant // divisor)
        # With self = unit * high + low and 0 <= low < unit, `low` cannot affect the quotient.
        ordered = sorted(self.terms.items(), key=lambda term: -math.gcd(term[1], divisor))
        for count in range(len(ordered) + 1):
            unit = math.gcd(divisor, *(factor for _, factor in ordered[:count]))
            if unit == 1:
                break
            low = Index(dict(ordered[count:]), self.constant % unit)
            if low.within(unit):
                high = {atom: factor // unit for atom, factor in ordered[:count]}
                return Index(high, self.constant // unit) // (divisor // unit)
        return Index({Quotient(self, divisor): 1})

    @property
    def bounds(self) -> tuple[int, int]:
        """At the places where no dividend is negative, as at all those inside a tensor."""
        lowest = highest = self.constant
        for atom, factor in self.terms.items():
            if isinstance(atom, Variable):
                ends = factor * atom.lowest, factor * (atom.extent - 1)
            else:
                ends = 0, factor * max(atom.dividend.bounds[1] // atom.divisor, 0)
            lowest, highest = lowest + min(ends), highest + max(ends)
        return lowest, highest

    def within(self, limit: int) -> bool:
        """Whether the index is sure to lie in `range(limit)`."""
        lowest, highest = self.bounds
        return lowest >= 0 and highest < limit

    def alignment(self, most: int) -> int:
        """The greatest divisor of `most` that the index is sure to be a multiple of."""
        return math.gcd(most, self.constant, *self.terms.values())

    def at_lane(self, lane: int) -> Index:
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
    return Index({Variable(name, extent): 1}) if extent > 1 else ZERO


@functools.cache
def lane_index(lanes: int) -> Index:
    """Stands for every lane of a vector at once."""
    return variable(_LANE, lanes)


def weighted_sum(indices: Iterable[Index], weights: Iterable[int]) -> Index:
    """Of as many pairs as there are."""
    terms: dict[Atom, int] = {}
    constant = 0
    for index, weight in zip(indices, weights, strict=False):
        if weight:
            constant += index.constant * weight
            for atom, factor in index.terms.items():
                if total := terms.get(atom, 0) + factor * weight:
                    terms[atom] = total
                else:
                    del terms[atom]
    return Index(terms, constant)


def flatten(coordinates: Sequence[Index], shape: Shape) -> Index:
    assert len(coordinates) == len(shape)
    return weighted_sum(coordinates, _strides(shape))


@functools.lru_cache(256)
def _strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) * (size > 1) for axis, size in enumerate(shape))


def unflatten(flat: Index, shape: Shape) -> Coordinates:
    coordinates = [ZERO] * len(shape)
    long_axes = [axis for axis, size in enumerate(shape) if size > 1]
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
    return tuple([ZERO if size == 1 else at for at, size in zip(trailing, shape, strict=True)])
