"""Resampling one axis: a table of taps, whose cells are gathered and summed.

For fixed sizes the table is a constant, which the host works out in float64. For open ones the
device works it out. Coordinates are quotients of whole numbers either way, so one that lies exactly
on a cell, or halfway between two, is never rounded to the wrong side.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import Literal, NamedTuple

import numpy as np

from tilework.core.errors import InputError
from tilework.core.symbols import gcd, is_open, maximum, minimum, surely_at_most
from tilework.core.types import FLOAT64, INT32, INT64, extremes
from tilework.graph.build import arithmetic
from tilework.graph.build.arithmetic import as_real, clip, convert, equal, where
from tilework.graph.build.movement import (
    axis_index,
    expand_dims,
    iota,
    pad_axis,
    reshape,
    slice_axis,
    squeeze,
    take_clamped,
)
from tilework.graph.build.reduction import reduce
from tilework.graph.evaluate import known
from tilework.graph.value import Value, as_value, constant, elementwise

Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]

# Up to here the taps are terms of one expression, which fuses with its neighbours.
_UNROLLED_TAPS = 4
# A sum pads an open row to a multiple of the first. A row up to the second fills no vector.
_ROW_UNIT, _SHORT_ROW = 64, 4


class Coordinates(NamedTuple):
    """Each output lies `rest / unit` of the way from its int32 `cell` to the next."""

    cell: Value
    rest: Value
    unit: int = 1

    @staticmethod
    def spaced(count: int, start: int, step: int, unit: int) -> Coordinates:
        """`(start + i * step) / unit` for each `i` below `count`. None is less than -1."""
        shared = gcd(start, step, unit)
        start, step, unit = start // shared, step // shared, unit // shared
        lift = 0 if surely_at_most(0, start) else 1
        fits = start + count * step + 2 * unit <= extremes(INT32)[1]
        numerators = convert(iota(count), INT32 if fits else INT64) * step + (start + lift * unit)
        quotients = numerators / unit
        cells = convert(quotients, INT32)
        return Coordinates(cells - 1 if lift else cells, numerators - quotients * unit, unit)

    @staticmethod
    def at(places: Value) -> Coordinates:
        """From floats."""
        below = elementwise("floor", places)
        return Coordinates(convert(below, INT32), places - below)

    def rounded(self, rounding: Rounding) -> Value:
        if rounding == "floor":
            return self.cell
        if rounding == "ceil":
            return self.cell + convert(self.rest > 0, INT32)
        passes = operator.gt if rounding == "round_prefer_floor" else operator.ge
        return self.cell + convert(passes(2 * self.rest, self.unit), INT32)


def half_pixel(length: int, outputs: int) -> Coordinates:
    """The source coordinate of each output when both span the same interval."""
    return Coordinates.spaced(outputs, length - outputs, 2 * length, 2 * maximum(outputs, 1))


def interpolate(
    x: Value,
    axis: int,
    places: Coordinates,
    mode: Literal["linear", "cubic"],
    *,
    stretch: tuple[int, int] = (1, 1),
    cubic_coefficient: float = -0.75,
    exclude_outside: bool = False,
) -> Value:
    """`x` at `places` along `axis`, in float32 unless `x` is float64.

    To antialias, `stretch` the filter by the fraction that the axis shrinks by. A tap beyond the
    axis reads the nearest edge, or has no weight if `exclude_outside`.
    """
    axis, wide = axis_index(axis, x.ndim), as_real(x)
    length, (longer, shorter) = x.shape[axis], stretch
    real = FLOAT64 if places.rest.is_constant else wide.dtype
    radius = 1 if mode == "linear" else 2
    reach = maximum((radius * longer + shorter - 1) // shorter, radius)
    reach = _raised(reach, [_UNROLLED_TAPS // 2], x, axis)
    offsets = iota(2 * reach, 1 - reach)
    cells = expand_dims(places.cell, 1) + offsets
    fractions = expand_dims(convert(places.rest, real) / places.unit, 1)
    distance = elementwise("abs", convert(offsets, real) - fractions)
    is_stretched = not surely_at_most(longer, shorter)
    if is_stretched:
        distance = distance / arithmetic.maximum(as_value(longer, real) / shorter, 1)
    weights = arithmetic.relu(1 - distance) if radius == 1 else _keys(distance, cubic_coefficient)
    if exclude_outside:
        weights = where((cells >= 0) & (cells < length), weights, 0)
    if exclude_outside or is_stretched:
        totals = reduce("sum", weights, 1, keepdims=True)
        weights = weights / where(equal(totals, 0), 1, totals)
    # A tap without weight reads the nearest cell, so that a NaN spreads no further.
    nearest = expand_dims(places.rounded("round_prefer_floor"), 1)
    indices = clip(where(equal(weights, 0), nearest, cells), 0, length - 1)
    return _resample(wide, axis, indices, weights)


def average(x: Value, axis: int, outputs: int) -> Value:
    """Each output is the mean over its share of the axis, with cut cells counted in part."""
    wide, length = as_real(x), x.shape[axis]
    starts = Coordinates.spaced(outputs, 0, length, outputs)
    unit, span = starts.unit, length // gcd(length, outputs)
    # A share that starts late in a cell reaches a further one, unless its fraction divides a cell.
    whole, fraction = (length - 1) // outputs, maximum((length - 1) % outputs + 1, 1)
    further = maximum(minimum(outputs % fraction, 1), 0)
    taps = _raised(whole + 1 + further, [2, _UNROLLED_TAPS], x, axis)
    offsets, first = iota(taps), expand_dims(starts.rest, 1)
    edges = convert(offsets, first.dtype) * unit
    covered = arithmetic.minimum(first + span, edges + unit) - arithmetic.maximum(first, edges)
    # A tap without weight reads the first cell, so that a NaN spreads no further.
    indices = expand_dims(starts.cell, 1) + where(covered > 0, offsets, 0)
    return _resample(wide, axis, indices, convert(arithmetic.relu(covered), wide.dtype) / span)


def pick(x: Value, axis: int, cells: Value) -> Value:
    """Nearest-neighbour resampling: the whole-numbered `cells`, clamped into the axis."""
    length = x.shape[axis_index(axis, x.ndim)]
    if cells.size and not length:
        raise InputError(f"cannot resize the empty axis {axis} of {x.form}")
    indices = convert(clip(cells, 0, length - 1), INT32)
    if indices.is_constant:
        table = known(indices)
        if np.array_equal(table, np.arange(length)):
            return x
        indices = constant(table)
    return take_clamped(x, indices, axis)


def _raised(count: int, limits: list[int], x: Value, axis: int) -> int:
    """An open count of taps as the first of `limits` that holds it, so that they are unrolled.

    That makes a guard, which is worth it only where a sum's vectors would be short.
    """
    if not is_open(count) or not surely_at_most(math.prod(x.shape[axis + 1 :]), _SHORT_ROW):
        return count
    return next((limit for limit in limits if count <= limit), count)


def _resample(x: Value, axis: int, indices: Value, weights: Value) -> Value:
    """The weighted sums of the taps, whose tables are `[outputs, taps]`."""
    if indices.is_constant and weights.is_constant:
        table = known(weights)
        used = table.any(0) if table.any() else slice(1)
        indices, weights = constant(known(indices)[:, used]), constant(table[:, used], x.dtype)
        if indices.shape[1] == 1 and (table[:, used] == 1).all():
            return pick(x, axis, squeeze(indices, 1))
    count = indices.shape[1]
    weights = reshape(convert(weights, x.dtype), weights.shape + (1,) * (x.ndim - 1 - axis))
    if is_open(count) or count > _UNROLLED_TAPS:
        return _summed(x, axis, indices, weights)
    # Columns that are read as they are share their table's buffer, so one step takes them all.
    is_checked = indices.is_constant or not x.size
    columns = (_column(indices, n) for n in range(count))
    taps = (pick(x, axis, at) if is_checked else take_clamped(x, at, axis) for at in columns)
    terms = (tap * _column(weights, n) for n, tap in enumerate(taps))
    return functools.reduce(operator.add, terms)


def _summed(x: Value, axis: int, indices: Value, weights: Value) -> Value:
    row = x.shape[-1]
    if axis == x.ndim - 1 or not is_open(row):
        return reduce("sum", take_clamped(x, indices, axis) * weights, axis + 1)
    # A sum goes in vectors only if they are sure not to straddle its rows.
    taps = pad_axis(take_clamped(x, indices, axis), -1, 0, -row % _ROW_UNIT)
    return slice_axis(reduce("sum", taps * weights, axis + 1), -1, 0, row)


def _column(table: Value, number: int) -> Value:
    return squeeze(slice_axis(table, 1, number, number + 1), 1)


def _keys(distance: Value, a: float) -> Value:
    """Keys' cubic convolution kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (distance - 1) * (distance - 2) * (distance - 2)
    return where(distance < 1, near, where(distance < 2, far, 0))
