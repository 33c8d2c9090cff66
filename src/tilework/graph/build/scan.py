"""Cumulative sums and products, in two steps for every factor of `_BLOCK` in the length."""

import math
from typing import Literal

from tilework.graph.build.arithmetic import convert
from tilework.graph.build.movement import axis_index, pad_axis, reshape, slice_axis
from tilework.graph.build.pooling import Window, windows
from tilework.graph.build.reduction import reduce, widen
from tilework.graph.value import Value

Running = Literal["sum", "prod"]

_BLOCK = 16
_IDENTITY = {"sum": 0, "prod": 1}


def cumulative(
    monoid: Running, x: Value, axis: int, *, exclusive: bool = False, reverse: bool = False
) -> Value:
    """Running totals along `axis`. As in `reduce`, those of narrow integers are int32."""
    axis = axis_index(axis, x.ndim)
    wide = widen(x)
    if x.size:
        step = -1 if reverse else 1
        lines = reshape(wide, (math.prod(x.shape[:axis]), x.shape[axis], -1))
        lines = slice_axis(lines, 1, None, None, step)
        totals = _inclusive(monoid, _delayed(monoid, lines) if exclusive else lines)
        wide = reshape(slice_axis(totals, 1, None, None, step), x.shape)
    return convert(wide, x.dtype) if x.dtype.kind == "f" else wide


def _inclusive(monoid: Running, lines: Value) -> Value:
    """Along the middle of three axes: within blocks, and then over the totals of the blocks."""
    outer, length, inner = lines.shape
    if length <= _BLOCK:
        prefixes = Window((length,), (1,), ((length - 1, 0),), (1,))
        return reduce(monoid, windows(lines, prefixes, _IDENTITY[monoid]), prefixes.axes)
    padded = pad_axis(lines, 1, 0, -length % _BLOCK, _IDENTITY[monoid])
    blocks = reshape(padded, (-1, _BLOCK, inner))
    totals = reshape(reduce(monoid, blocks, 1), (outer, -1, inner))
    before = reshape(_inclusive(monoid, _delayed(monoid, totals)), (-1, 1, inner))
    within = _inclusive(monoid, blocks)
    joined = before + within if monoid == "sum" else before * within
    return slice_axis(reshape(joined, padded.shape), 1, 0, length)


def _delayed(monoid: Running, lines: Value) -> Value:
    return pad_axis(slice_axis(lines, 1, 0, -1), 1, 1, 0, _IDENTITY[monoid])
