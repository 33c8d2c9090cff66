"""Gathers by tuples of indices, and scatters, in which each output searches the updates."""

import math
from typing import Literal

import numpy as np

from tilework.core.errors import InputError, UnsupportedError
from tilework.core.types import BOOL, INT32
from tilework.graph.build.arithmetic import convert, equal, floor_divide, maximum, minimum, where
from tilework.graph.build.indexing import checked_indices
from tilework.graph.build.movement import (
    axis_index,
    expand_dims,
    full,
    move_axis,
    pad,
    reshape,
    slice_axis,
    take_clamped,
)
from tilework.graph.build.reduction import reduce, widen
from tilework.graph.evaluate import known
from tilework.graph.value import Value, constant

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]

_MAX_COMPARISONS = 2**31 - 1


def gather_nd(x: Value, indices: Value, batch_dims: int = 0) -> Value:
    """The slices of `x` at the tuples along the last axis of `indices`."""
    if not 0 <= batch_dims < indices.ndim or indices.shape[:batch_dims] != x.shape[:batch_dims]:
        raise InputError(f"indices {indices.shape} and x {x.shape} differ in their batch axes")
    places = _flat_indices(indices, x.shape[batch_dims:])
    split = batch_dims + indices.shape[-1]
    if batch_dims:
        batch = x.shape[:batch_dims]
        starts = np.arange(math.prod(batch)) * math.prod(x.shape[batch_dims:split])
        places = places + starts.reshape(batch + (1,) * (places.ndim - batch_dims))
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

    hits = expand_dims(_hits(places, rows, width), -1)
    offered = expand_dims(updates, 1)
    if reduction in ("max", "min") or x.dtype == BOOL:
        larger = reduction in ("max", "add")
        best = reduce("max" if larger else "min", where(hits, offered, expand_dims(x, 2)), 2)
        return maximum(x, best) if larger else minimum(x, best)
    if reduction == "mul":
        return convert(widen(x) * reduce("prod", where(hits, widen(offered), 1), 2), x.dtype)
    total = widen(x) + reduce("sum", where(hits, widen(offered), 0), 2)
    if reduction == "mean":
        count = convert(reduce("sum", hits, 2) + 1, total.dtype)
        total = total / count if x.dtype.kind == "f" else floor_divide(total, count)
    return convert(total, x.dtype)


def _last_update(places: Value, rows: int) -> Value:
    """For each row, the flat number of the last update that names it, or -1."""
    batch, count = places.shape
    numbers = np.arange(places.size, dtype=INT32).reshape(batch, count)
    if not places.is_constant:
        return reduce("max", where(_hits(places, rows), constant(numbers[:, None]), -1), 2)
    table = np.full((batch, rows + 1), -1, INT32)
    np.maximum.at(table, (np.arange(batch)[:, None], known(places)), numbers)
    return constant(table[:, :rows])


def _hits(places: Value, rows: int, width: int = 1) -> Value:
    """Bool `[B, rows, count]`."""
    if places.size * rows * width > _MAX_COMPARISONS:
        raise UnsupportedError(f"a scatter of {places.size} updates into {rows} rows is too large")
    return equal(expand_dims(places, 1), np.arange(rows)[:, None])
