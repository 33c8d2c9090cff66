"""How a constant's bytes hold its elements: plain, several to a byte, or sparse."""

import math
from dataclasses import dataclass

import numpy as np

from tilework.core.errors import ModelError
from tilework.core.types import Array, Shape
from tilework.importers.limits import check_limit
from tilework.importers.tflite.model import DTYPES, PACKED

READABLE = DTYPES | {"complex64": np.dtype("complex64")}

_MAX_SPARSE_ELEMENTS = 2**26


@dataclass(frozen=True, eq=False)
class Level:
    """A compressed axis: `segments` cuts `indices` into a run for each entry of the level above."""

    segments: Array
    indices: Array


@dataclass(frozen=True)
class Sparsity:
    """`levels` has a `Level` or a dense size for each axis in `order`; blocks add further axes."""

    order: tuple[int, ...]
    blocked_axes: tuple[int, ...]
    levels: tuple[Level | int, ...]


def decode(raw: Array, kind: str, shape: Shape, sparsity: Sparsity | None) -> Array:
    if sparsity is None:
        return _elements(raw, kind, math.prod(shape)).reshape(shape)
    check_limit(math.prod(shape), _MAX_SPARSE_ELEMENTS, "elements in a sparse tensor")
    places = _places(sparsity, shape)
    dense = np.zeros(math.prod(shape), READABLE[kind])
    dense[places] = _elements(raw, kind, places.size)
    return dense.reshape(shape)


def _elements(raw: Array, kind: str, count: int) -> Array:
    bits = PACKED.get(kind, 8 * READABLE[kind].itemsize)
    needed = -(-count * bits // 8)
    if raw.size < needed:
        raise ModelError(f"has {raw.size} bytes, and its shape needs {needed}")
    raw = raw[:needed]
    if kind in PACKED:
        on_top = np.stack([raw << shift for shift in range(8 - bits, -1, -bits)], -1)
        return on_top.view(np.int8).ravel()[:count] >> 8 - bits
    return raw != 0 if kind == "bool" else raw.view(READABLE[kind].newbyteorder("<"))


def _places(sparsity: Sparsity, shape: Shape) -> Array:
    """The flat index of each stored element."""
    rank, levels = len(shape), dict(zip(sparsity.order, sparsity.levels, strict=True))
    sizes = list(shape)
    strides = [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    for inner, axis in enumerate(sparsity.blocked_axes, rank):
        block = levels[inner]
        if isinstance(block, Level) or block < 1 or sizes[axis] % block:
            raise ModelError("has sparse blocks that do not divide its shape")
        sizes.append(block)
        strides.append(strides[axis])
        sizes[axis] //= block
        strides[axis] *= block
    if sorted(sparsity.order) != list(range(len(sizes))):
        raise ModelError("has a sparse order that does not name each axis once")
    places = np.zeros(1, np.int64)
    for axis, level in levels.items():
        if isinstance(level, Level):
            counts = np.diff(level.segments)
            if counts.sum() != level.indices.size or np.any(counts < 0):
                raise ModelError("has sparse segments that do not match its indices")
            if np.any((level.indices < 0) | (level.indices >= sizes[axis])):
                raise ModelError("has a sparse index out of range")
            places = np.repeat(places, counts) + level.indices * strides[axis]
        else:
            places = np.add.outer(places, np.arange(sizes[axis]) * strides[axis]).ravel()
    return places
