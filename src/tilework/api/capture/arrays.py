"""Private copies of a user's arrays. A large one is held once, however it is viewed."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tilework.core.capabilities import MAX_INDEX
from tilework.core.types import NUMBERS, UINT8, Array, DType, Shape, plain_array, unnarrowed
from tilework.graph import build as g
from tilework.graph.value import LARGE_BYTES, Value

# An array whose elements lie further apart than this is saved without its gaps.
_MOST_GAP_BYTES = 1 << 20
# The latest copy of each stretch of memory. Comparing with it is faster than hashing again.
_latest: weakref.WeakValueDictionary[Hashable, Value] = weakref.WeakValueDictionary()


class Layout(NamedTuple):
    """Where an array's elements are. It does not keep them alive."""

    address: int
    shape: Shape
    strides: tuple[int, ...]
    dtype: DType
    #: An array's class says whether its doubles are narrowed.
    kind: type[Array] = np.ndarray

    @staticmethod
    def of(array: Array) -> Layout:
        return Layout(array.ctypes.data, array.shape, array.strides, array.dtype, type(array))

    def array(self) -> Array:
        interface = {"data": (self.address, True), "shape": self.shape, "strides": self.strides}
        interface |= {"typestr": self.dtype.str, "version": 3}  # type: ignore[dict-item]
        return np.asarray(SimpleNamespace(__array_interface__=interface)).view(self.kind)


def owner_of(array: Array) -> Array:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def is_mapped(array: Array) -> bool:
    """Reading a file's mapping after it is closed would end the process."""
    return not getattr(owner_of(array).base, "closed", False)


def saved_bytes(array: Array) -> int:
    return array.nbytes if _is_sparse(array) else _extent(array)


def copied(source: Any, argument: str) -> Value:
    """What an array holds at this moment."""
    if type(source) is np.ndarray and source.nbytes >= LARGE_BYTES:
        order = np.argsort(np.negative(source.strides), kind="stable")
        stored = source.transpose(order)
        if stored.flags.c_contiguous:
            flat = _flat_constant(plain_array(stored, argument).reshape(-1))
            return g.transpose(g.reshape(flat, stored.shape), np.argsort(order).tolist())
    array = plain_array(source, argument)
    return g.constant(array, array.dtype)


@dataclass(eq=False)
class Span:
    """A copy of the memory that some arrays share."""

    content: Array
    #: While it lives, a graph that uses these weights shares their memory with `content`.
    constant: Value | None = field(default=None, repr=False)

    @staticmethod
    def of(memory: Array, dtype: DType) -> Span:
        count, rest = divmod(memory.size, dtype.itemsize)
        if memory.size < LARGE_BYTES or dtype not in NUMBERS or rest or count > MAX_INDEX:
            return Span(memory.copy())
        constant = _flat_constant(memory.view(dtype))
        return Span(g.known(constant), constant)

    def __reduce__(self) -> tuple[Any, ...]:
        return Span.of, (self.content.view(UINT8), self.content.dtype)


@dataclass(frozen=True)
class Saved:
    """An array as it was: a view of a span."""

    span: Span
    shape: Shape
    dtype: DType
    offset: int
    strides: tuple[int, ...]

    def view_of(self, memory: Array) -> Array:
        return np.ndarray(self.shape, self.dtype, memory, self.offset, self.strides)

    def matches(self, array: Array) -> bool:
        now, then = np.asarray(array), self.view_of(self.span.content)
        if (now.shape, now.dtype) != (then.shape, then.dtype) or not is_mapped(now):
            return False
        if now.nbytes > _extent(now) and now.strides == then.strides:
            # A broadcast view, or one of sliding windows, has far more elements than memory.
            now, then = _memory(*byte_bounds(now)), _memory(*byte_bounds(then))
        return _same_bits(now, then)


def save(arrays: Sequence[Array]) -> dict[int, Saved]:
    """By position. Arrays that overlap get one span, so that a restored view is still a view."""
    saved = {}
    arrays = [x.copy() if _is_sparse(x) else x for x in arrays]
    for start, end, members in _overlapping(arrays):
        memory = _memory(start, end)
        span = Span.of(memory, arrays[members[0]].dtype)
        for index in members:
            x = arrays[index]
            saved[index] = Saved(span, x.shape, x.dtype, x.ctypes.data - start, x.strides)
    return saved


def _memory(start: int, end: int) -> Array:
    return Layout(start, (end - start,), (1,), UINT8).array()


def _extent(array: Array) -> int:
    start, end = byte_bounds(array)
    return end - start if array.size else 0


def _is_sparse(array: Array) -> bool:
    return _extent(array) - array.nbytes > _MOST_GAP_BYTES


def _overlapping(arrays: Sequence[Array]) -> Iterator[tuple[int, int, list[int]]]:
    bounds = [byte_bounds(x) if x.size else (x.ctypes.data,) * 2 for x in arrays]
    members: list[int] = []
    start = end = 0
    for index in sorted(range(len(arrays)), key=bounds.__getitem__):
        low, high = bounds[index]
        if low >= end:
            if members:
                yield start, end, members
            start, members = low, []
        end = max(end, high)
        members.append(index)
    if members:
        yield start, end, members


def _flat_constant(flat: Array) -> Value:
    key = flat.ctypes.data, flat.size, flat.dtype
    value = _latest.get(key)
    if value is None or not _same_bits(flat, g.known(value)):
        value = _latest[key] = g.constant(unnarrowed(flat))
    return value


def _same_bits(a: Array, b: Array) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    if a.itemsize not in (1, 2, 4, 8):
        return a.tobytes() == b.tobytes()
    return np.array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{a.itemsize}"))
