"""Cumulative sums and products, in two steps for every factor of `_BLOCK` in the length."""

import math
from typing import Literal

from tilework.core.symbols import is_open
from tilework.core.types import FLOAT32, FLOAT64, INT32
from tilework.graph.build.arithmetic import bitcast, clip, convert, where
from tilework.graph.build.movement import (
    axis_index,
    expand_dims,
    iota,
    pad_axis,
    reshape,
    slice_axis,
)
from tilework.graph.build.pooling import Window, windows
from tilework.graph.build.reduction import reduce, widen
from tilework.graph.value import Value, elementwise

Running = Literal["sum", "prod"]

_BLOCK = 16
#: An open number of blocks, up to this, is scanned in one step whose work grows as its square.
_FEW_BLOCKS = _BLOCK**2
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
        lines = _delayed(monoid, lines) if exclusive else lines
        may_overflow = monoid == "prod" and lines.dtype.kind == "f" and not _is_one_block(lines)
        totals = _balanced_products(lines) if may_overflow else _inclusive(monoid, lines)
        wide = reshape(slice_axis(totals, 1, None, None, step), x.shape)
    return convert(wide, x.dtype) if x.dtype.kind == "f" else wide


def _inclusive(monoid: Running, lines: Value) -> Value:
    """Along the middle of three axes: within blocks, and then over the totals of the blocks."""
    outer, length, inner = lines.shape
    if _is_one_block(lines):
        prefixes = Window((length,), (1,), ((length - 1, 0),), (1,))
        return reduce(monoid, windows(lines, prefixes, _IDENTITY[monoid]), prefixes.axes)
    # One block would be a special case, so an open length always gets two or more.
    count = length // _BLOCK + 2 if is_open(length) else -(-length // _BLOCK)
    padded = pad_axis(lines, 1, 0, count * _BLOCK - length, _IDENTITY[monoid])
    blocks = reshape(padded, (-1, _BLOCK, inner))
    totals = reshape(reduce(monoid, blocks, 1), (outer, count, inner))
    before = reshape(_of_earlier_blocks(monoid, totals), (-1, 1, inner))
    within = _inclusive(monoid, blocks)
    joined = before + within if monoid == "sum" else before * within
    return slice_axis(reshape(joined, padded.shape), 1, 0, length)


def _is_one_block(lines: Value) -> bool:
    return not is_open(lines.shape[1]) and lines.shape[1] <= _BLOCK


def _of_earlier_blocks(monoid: Running, totals: Value) -> Value:
    count = totals.shape[1]
    if not is_open(count) or count > _FEW_BLOCKS:
        return _inclusive(monoid, _delayed(monoid, totals))
    is_earlier = reshape(iota(count), (count, 1)) < reshape(iota(count), (count, 1, 1))
    return reduce(monoid, where(is_earlier, expand_dims(totals, 1), _IDENTITY[monoid]), 2)


def _balanced_products(lines: Value) -> Value:
    """Takes powers of two out first, or a block could overflow where no running product does."""
    size = elementwise("abs", lines)
    logarithms = elementwise("log", where((size > 0) & (size < math.inf), size, 1)) / math.log(2)
    exponents = elementwise("round_even", _inclusive("sum", logarithms))
    balanced = _times_power_of_two(lines, _delayed("sum", exponents) - exponents)
    return _times_power_of_two(_inclusive("prod", balanced), exponents)


def _times_power_of_two(x: Value, exponent: Value) -> Value:
    if x.dtype == FLOAT64:
        exponent = clip(exponent, -2044, 2046)
        half = elementwise("floor", exponent * 0.5)
        return x * elementwise("power", 2, half) * elementwise("power", 2, exponent - half)
    whole = convert(clip(exponent, -252, 254), INT32)
    for half in (whole >> 1, (whole + 1) >> 1):
        x = elementwise("multiply_exactly", x, bitcast((half + 127) << 23, FLOAT32))
    return x


def _delayed(monoid: Running, lines: Value) -> Value:
    return pad_axis(slice_axis(lines, 1, 0, -1), 1, 1, 0, _IDENTITY[monoid])
