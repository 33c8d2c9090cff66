"""Resampling one axis. The host works out a table of taps; the device gathers and sums them."""

import functools
import math
import operator
from typing import Literal, NamedTuple

import numpy as np

from tilework.core.errors import InputError
from tilework.core.types import INT32, Array
from tilework.graph.build.arithmetic import as_real
from tilework.graph.build.movement import axis_index, take_clamped
from tilework.graph.build.reduction import reduce
from tilework.graph.value import Value

# Up to here the taps are terms of one expression, which fuses with its neighbours.
_UNROLLED_TAPS = 4


class Taps(NamedTuple):
    """Which cells each output reads, and how much of each: both `[outputs, taps]`."""

    indices: Array
    weights: Array


def half_pixel(length: int, outputs: int) -> Array:
    """The source coordinate of each output when both span the same interval."""
    return ((2 * np.arange(outputs) + 1) * length - outputs) / (2 * max(outputs, 1))


def interpolation_taps(
    coordinates: Array,
    length: int,
    mode: Literal["linear", "cubic"],
    *,
    stretch: float = 1.0,
    cubic_coefficient: float = -0.75,
    exclude_outside: bool = False,
) -> Taps:
    """The taps that read an axis of `length` cells at `coordinates`, where cell `i` is at `i`.

    To antialias, `stretch` the filter by the factor that the axis shrinks by. A tap beyond the
    axis reads the nearest edge, or has no weight if `exclude_outside`.
    """
    stretch = max(stretch, 1.0)
    reach = math.ceil((1 if mode == "linear" else 2) * stretch)
    places = np.asarray(coordinates, np.float64)[:, None]
    cells = np.floor(places) + np.arange(1 - reach, 1 + reach)
    distance = np.abs(cells - places) / stretch
    weights = (
        np.maximum(1 - distance, 0) if mode == "linear" else _keys(distance, cubic_coefficient)
    )
    if exclude_outside:
        weights = np.where((cells >= 0) & (cells < length), weights, 0)
    totals = weights.sum(1, keepdims=True)
    weights = weights / np.where(totals == 0, 1, totals)
    # A tap without weight reads the heaviest one's cell, so that a NaN spreads no further.
    heaviest = np.take_along_axis(cells, weights.argmax(1, keepdims=True), 1)
    indices = np.clip(np.where(weights == 0, heaviest, cells), 0, length - 1).astype(INT32)
    used = weights.any(0) if weights.any() else slice(1)
    return Taps(indices[:, used], weights[:, used])


def resample(x: Value, axis: int, taps: Taps) -> Value:
    """The weighted sums of the taps along `axis`, in float32 unless `x` is float64."""
    axis = axis_index(axis, x.ndim)
    wide = as_real(x)
    indices, weights = taps
    if indices.shape[1] == 1 and (weights == 1).all():
        return pick(wide, axis, indices[:, 0])
    weights = weights.reshape(weights.shape + (1,) * (x.ndim - 1 - axis))
    if indices.shape[1] > _UNROLLED_TAPS:
        return reduce("sum", take_clamped(wide, indices.astype(INT32), axis) * weights, axis + 1)
    terms = (pick(wide, axis, indices[:, tap]) * weights[:, tap] for tap in range(indices.shape[1]))
    return functools.reduce(operator.add, terms)


def pick(x: Value, axis: int, cells: Array) -> Value:
    """Nearest-neighbour resampling: the whole-numbered `cells`, clamped into the axis."""
    length = x.shape[axis_index(axis, x.ndim)]
    if len(cells) and not length:
        raise InputError(f"cannot resize the empty axis {axis} of {x.form}")
    indices = np.clip(cells, 0, length - 1).astype(INT32)
    return x if np.array_equal(indices, np.arange(length)) else take_clamped(x, indices, axis)


def _keys(distance: Array, a: float) -> Array:
    """Keys' cubic convolution kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (distance - 1) * (distance - 2) ** 2
    return np.where(distance < 1, near, np.where(distance < 2, far, 0))
