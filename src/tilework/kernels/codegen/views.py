"""Where a movement operator reads its input, and chains of them that are only strides."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilework.core.symbols import gcd, same
from tilework.core.types import Shape
from tilework.graph.fused import is_view
from tilework.graph.value import Value
from tilework.kernels.codegen.index import (
    ZERO,
    Coordinates,
    Index,
    Variable,
    broadcast_from,
    flatten,
    unflatten,
    variable,
    weighted_sum,
)
from tilework.ops import movement
from tilework.ops.elementwise import Pointwise


class View(NamedTuple):
    """Elements of a tensor in memory. An axis of length 1 has stride 0."""

    source: Value
    offset: int
    strides: Shape

    def distance(self, coordinates: Sequence[Index]) -> Index:
        """From the first element. Missing coordinates at the end are 0."""
        return weighted_sum(coordinates, self.strides)

    def run(self, length: int, most: int) -> int:
        """How many neighbours on the last axis, of `length`, one aligned access reads."""
        return (
            gcd(most, length, self.offset, *self.strides[:-1]) if same(self.strides[-1], 1) else 1
        )


def view_of(value: Value) -> View | None:
    """`None` if `value` must be computed, or copied, to be read by strides."""
    names = [Variable(f"axis{axis}", size) for axis, size in enumerate(value.shape)]
    at: Coordinates = tuple(variable(x.name, x.extent) for x in names)
    while not value.is_constant and isinstance(value.op, movement.Movement | Pointwise):
        if not is_view(value):
            return None
        at, value = source_coordinates(value, at), value.inputs[0]
    address = flatten(at, value.shape)
    if not set(address.terms) <= set(names):
        return None
    return View(value, address.constant, tuple(address.terms.get(name, 0) for name in names))


def source_coordinates(value: Value, at: Coordinates) -> Coordinates:
    """Where `value` reads its first input for its element `at`."""
    source = value.inputs[0]
    match value.op:
        case movement.Reshape():
            return _reshaped(at, value.shape, source.shape)
        case movement.Transpose(axes):
            return tuple(at[axes.index(axis)] for axis in range(len(axes)))
        case movement.Slice(spans):
            return tuple(i * kept.step + kept.start for i, kept in zip(at, spans, strict=True))
        case movement.Windows(size, stride, dilation):
            rank = len(size)
            cells = (at[1 + i] * stride[i] + at[1 + rank + i] * dilation[i] for i in range(rank))
            return (at[0], *cells, at[-1])
    return broadcast_from(at, source.shape)


def _reshaped(coordinates: Coordinates, shape: Shape, source: Shape) -> Coordinates:
    """Works on each run of axes that merges or splits, so that the others keep simple indices."""
    result: list[Index] = []
    first = 0
    for end in range(1, len(shape) + 1):
        size, done = math.prod(shape[first:end]), len(result)
        stops = range(done, len(source) + 1)
        stop = next((i for i in stops if same(math.prod(source[done:i]), size)), None)
        if stop is None and end == len(shape):
            # Only a guard says that the sizes are equal.
            stop = len(source)
        if stop is not None:
            flat = flatten(coordinates[first:end], shape[first:end])
            result += unflatten(flat, source[done:stop])
            first = end
    return (*result, *[ZERO] * (len(source) - len(result)))
