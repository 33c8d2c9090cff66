"""Gathers by tuples of indices, and scatters, in which each output searches the updates.

It looks at all of them if they are few; else they are sorted by their rows, and it bisects.
"""

import math
from typing import Literal

import numpy as np

from tilework.core.errors import InputError, UnsupportedError
from tilework.core.symbols import is_open
from tilework.core.types import BOOL, INT32, INT64
from tilework.graph.build.arithmetic import convert, equal, floor_divide, maximum, minimum, where
from tilework.graph.build.indexing import checked_indices
from tilework.graph.build.movement import (
    axis_index,
    expand_dims,
    full,
    iota,
    move_axis,
    pad,
    pad_axis,
    reshape,
    slice_axis,
    take_clamped,
)
from tilework.graph.build.reduction import reduce, widen
from tilework.graph.build.sorting import gather_rows, top_k
from tilework.graph.evaluate import known
from tilework.graph.value import Value, constant, elementwise
from tilework.ops.reduction import Monoid

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]

MAX_SORTED = 2**22
_MOST_COMPARISONS = 2**28
_COMBINED = {"add": "add", "mean": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}
# With no neutral element given, the row's own value serves.
_MONOIDS: dict[str, tuple[Monoid, int | None]] = {
    "add": ("sum", 0),
    "multiply": ("prod", 1),
    "maximum": ("max", None),
    "minimum": ("min", None),
}


def gather_nd(x: Value, indices: Value, batch_dims: int = 0) -> Value:
    """The slices of `x` at the tuples along the last axis of `indices`."""
    if not 0 <= batch_dims < indices.ndim or indices.shape[:batch_dims] != x.shape[:batch_dims]:
        raise InputError(f"indices {indices.shape} and x {x.shape} differ in their batch axes")
    places = _flat_indices(indices, x.shape[batch_dims:])
    split = batch_dims + indices.shape[-1]
    if batch_dims:
        batch = x.shape[:batch_dims]
        starts = iota(math.prod(batch)) * math.prod(x.shape[batch_dims:split])
        places = places + reshape(starts, batch + (1,) * (places.ndim - batch_dims))
    return take_clamped(reshape(x, (math.prod(x.shape[:split]), *x.shape[split:])), places)


def scatter_nd(x: Value, indices: Value, updates: Value, reduction: Reduction = "none") -> Value:
    """`x` with `updates` put into the slices that `gather_nd` would read."""
    places = _flat_indices(indices, x.shape)
    split = indices.shape[-1]
    if updates.shape != places.shape + x.shape[split:]:
        raise InputError(f"updates {updates.shape} do not suit indices {indices.shape}")
    width = math.prod(x.shape[split:])
    result = _scatter(
        reshape(x, (1, math.prod(x.shape[:split]), width)),
        reshape(places, (1, places.size)),
        reshape(updates, (1, places.size, width)),
        reduction,
    )
    return reshape(result, x.shape)


def scatter_elements(
    x: Value, indices: Value, updates: Value, axis: int, reduction: Reduction = "none"
) -> Value:
    """`x` with `updates` put where `take_along_axis` would read."""
    axis = axis_index(axis, x.ndim)
    if indices.shape != updates.shape or indices.ndim != x.ndim:
        raise InputError(f"indices {indices.shape} and updates {updates.shape} do not suit x")
    lines, places, updates = (move_axis(value, axis, -1) for value in (x, indices, updates))
    *batch, length = lines.shape
    widths = [*((0, size - places.shape[other]) for other, size in enumerate(batch)), (0, 0)]
    shape = (math.prod(batch), places.shape[-1])
    result = _scatter(
        reshape(lines, (shape[0], length, 1)),
        reshape(pad(checked_indices(places, length), widths, -1), shape),
        reshape(pad(updates, widths), (*shape, 1)),
        reduction,
    )
    return move_axis(reshape(result, lines.shape), -1, axis)


def _flat_indices(indices: Value, shape: tuple[int, ...]) -> Value:
    if not indices.ndim or indices.shape[-1] > len(shape):
        raise InputError(f"indices {indices.shape} do not suit the shape {shape}")
    flat = full(indices.shape[:-1], 0, INT32)
    for axis, length in enumerate(shape[: indices.shape[-1]]):
        part = reshape(checked_indices(slice_axis(indices, -1, axis, axis + 1), length), flat.shape)
        flat = flat * length + part if axis else part
    return flat


def _scatter(x: Value, places: Value, updates: Value, reduction: Reduction) -> Value:
    """`[B, rows, width]` takes `[B, count, width]` at the rows `[B, count]`; -1 is no row."""
    if not updates.size:
        return x
    _, rows, width = x.shape
    if reduction == "none":
        source = _last_update(places, rows)
        chosen = take_clamped(reshape(updates, (places.size, width)), maximum(source, 0))
        return where(expand_dims(source >= 0, -1), chosen, x)

    function = _COMBINED[reduction]
    if x.dtype == BOOL:
        function = "maximum" if reduction in ("max", "add") else "minimum"
    is_few = places.size * rows * width <= _MOST_COMPARISONS
    combine = _combine_all if is_few else _combine_sorted
    is_whole_mean = reduction == "mean" and x.dtype.kind in "iu"
    start, terms = (convert(part, INT64) if is_whole_mean else widen(part) for part in (x, updates))
    total, count = combine(start, places, terms, function)
    if reduction == "mean" and x.dtype != BOOL:
        divisor = convert(count + 1, total.dtype)
        total = total / divisor if x.dtype.kind == "f" else floor_divide(total, divisor)
    return convert(total, x.dtype)


def _combine_all(x: Value, places: Value, updates: Value, function: str) -> tuple[Value, Value]:
    """`x` combined with each row's updates, and how many those are."""
    hits = expand_dims(_hits(places, x.shape[1]), -1)
    monoid, neutral = _MONOIDS[function]
    offered = where(
        hits, expand_dims(updates, 1), expand_dims(x, 2) if neutral is None else neutral
    )
    return elementwise(function, x, reduce(monoid, offered, 2)), reduce("sum", hits, 2)


def _combine_sorted(x: Value, places: Value, updates: Value, function: str) -> tuple[Value, Value]:
    """The same by a scan, after which the last of each row's updates stands for them all."""
    rows, (count, width) = _row_numbers(x.shape[1]), updates.shape[1:]
    keys, numbers = _sorted(places)
    totals = take_clamped(reshape(updates, (places.size, width)), numbers)
    for gap in (2**power for power in range((count - 1).bit_length())):
        earlier_keys, earlier = (
            pad_axis(slice_axis(part, 1, 0, -gap), 1, gap, 0, fill)
            for part, fill in ((keys, -1), (totals, 0))
        )
        same = expand_dims(equal(keys, earlier_keys), -1)
        totals = where(same, elementwise(function, earlier, totals), totals)
    ends = _count_up_to(keys, rows)
    counts = expand_dims(ends - _count_up_to(keys, rows - 1), -1)
    last = maximum(ends - 1, 0) + _line_starts(places)
    chosen = take_clamped(reshape(totals, (places.size, width)), last)
    return where(counts > 0, elementwise(function, x, chosen), x), counts


def _last_update(places: Value, rows: int) -> Value:
    """For each row, the flat number of the last update that names it, or -1."""
    batch, count = places.shape
    if places.is_constant and not is_open(rows):
        table = np.full((batch, rows + 1), -1, INT32)
        numbers = np.arange(places.size, dtype=INT32).reshape(batch, count)
        np.maximum.at(table, (np.arange(batch)[:, None], known(places)), numbers)
        return constant(table[:, :rows])
    if places.size * rows > _MOST_COMPARISONS:
        keys, order = _sorted(places)
        last = maximum(_count_up_to(keys, _row_numbers(rows)) - 1, 0)
        return where(
            equal(gather_rows(keys, last), _row_numbers(rows)), gather_rows(order, last), -1
        )
    offered = reshape(iota(places.size), (batch, 1, count))
    return reduce("max", where(_hits(places, rows), offered, -1), 2)


def _hits(places: Value, rows: int) -> Value:
    """Bool `[B, rows, count]`."""
    return equal(expand_dims(places, 1), expand_dims(iota(rows), 1))


def _row_numbers(rows: int) -> Value:
    return expand_dims(iota(rows), 0)


def _line_starts(places: Value) -> Value:
    """The flat number of the first update of each line."""
    batch, count = places.shape
    return expand_dims(iota(batch), 1) * count


def _sorted(places: Value) -> tuple[Value, Value]:
    """The places in order, and the flat number of the update that each belongs to."""
    count = places.shape[1]
    if count > MAX_SORTED:
        raise UnsupportedError(f"a scatter of {count} updates is over the limit of {MAX_SORTED}")
    keys, order = top_k(places, count, largest=False)
    return keys, order + _line_starts(places)


def _count_up_to(keys: Value, bounds: Value) -> Value:
    """How many of each line's sorted keys are at most each bound."""
    batch, count = keys.shape
    found = full((batch, bounds.shape[1]), 0, INT32)
    for power in reversed(range(count.bit_length())):
        further = minimum(found + 2**power, count)
        found = where(gather_rows(keys, further - 1) <= bounds, further, found)
    return found
