"""Values in registers, and the types that they are computed in."""

from collections.abc import Sequence
from typing import NamedTuple

from tilework.core.capabilities import Capabilities
from tilework.core.types import FLOAT64, INT64, UINT32, DType


def suffix(lanes: int) -> str:
    return str(lanes) if lanes > 1 else ""


def arithmetic_type(dtype: DType, capabilities: Capabilities) -> str:
    """Halves compute as floats, and bools and narrow integers as ints.

    Where the language has no `long`, a `wide` stands for it: a vector of low and one of high words.
    """
    if dtype.kind == "f":
        return "double" if dtype == FLOAT64 else "float"
    if dtype == INT64:
        return "long" if capabilities.int64 else "wide"
    return "uint" if dtype == UINT32 else "int"


class Vector(NamedTuple):
    """An expression that is free to repeat. With one lane it may stand for all of them."""

    text: str
    base: str
    lanes: int

    def __str__(self) -> str:
        return self.text

    @property
    def type(self) -> str:
        return self.base + suffix(self.lanes)

    @property
    def words(self) -> tuple["Vector", "Vector"]:
        """The low and the high words of a `wide`."""
        return Vector(f"{self}.low", "uint", self.lanes), Vector(f"{self}.high", "uint", self.lanes)

    def part(self, first: int, lanes: int = 1) -> "Vector":
        if self.lanes in (1, lanes):
            return self
        if self.base == "wide":
            return wide(*(word.part(first, lanes) for word in self.words))
        if self.lanes <= 4:
            return Vector(f"{self.text}.{'xyzw'[first : first + lanes]}", self.base, lanes)
        return Vector(f"{self.text}.s{'0123456789abcdef'[first : first + lanes]}", self.base, lanes)

    def spread(self, lanes: int) -> "Vector":
        if self.lanes == lanes:
            return self
        return Vector(f"make_{self.base}{lanes}({self.text})", self.base, lanes)


def wide(low: Vector, high: Vector) -> Vector:
    return Vector(f"wide_of{suffix(low.lanes)}({low}, {high})", "wide", low.lanes)


def join(parts: Sequence[Vector]) -> Vector:
    if len(parts) == 1:
        return parts[0]
    base, lanes = parts[0].base, sum(part.lanes for part in parts)
    if base == "wide":
        return wide(*map(join, zip(*(part.words for part in parts), strict=True)))
    return Vector(f"(make_{base}{lanes}({', '.join(map(str, parts))}))", base, lanes)


def interleaved(planes: Sequence[Vector]) -> list[Vector]:
    """As many vectors, which have the first lane of each, then the second, and so on."""
    count, lanes = len(planes), planes[0].lanes
    runs = (range(first, first + lanes) for first in range(0, count * lanes, lanes))
    return [picked([(planes[i % count], i // count) for i in run]) for run in runs]


def picked(picks: Sequence[tuple[Vector, int]]) -> Vector:
    """A vector of these lanes of others."""
    sources = list(dict.fromkeys(vector for vector, _ in picks))
    if len(sources) <= 2 or len(picks) <= 4:
        return join([vector.part(lane) for vector, lane in picks])
    # A CPU's compiler finds the one shuffle of two vectors, but makes dozens for three.
    last = sources[-1]
    rest = picked([(sources[0], 0) if x == last else (x, lane) for x, lane in picks])
    own = join([last.part(lane if x == last else 0) for x, lane in picks])
    is_own = join([Vector(str(int(x == last)), "int", 1) for x, _ in picks])
    return rest._replace(text=f"choose{len(picks)}({is_own}, {own}, {rest})")


def lane_of(vectors: Sequence[Vector], lane: int) -> list[Vector]:
    return [vector.part(lane) for vector in vectors]


def ramp(lanes: int) -> Vector:
    """Each lane's number."""
    return join([Vector(str(lane), "int", 1) for lane in range(lanes)])


def zero(base: str, lanes: int = 1) -> Vector:
    floats = {"float": "0.0f", "double": "0.0"}
    literal = {**floats, "int": "0", "uint": "0u", "long": "0L", "wide": "to_wide(0)"}[base]
    return Vector(literal, base, 1).spread(lanes)
