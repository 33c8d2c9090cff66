"""Gathers, scatters and masks. Every index that comes from a model's data is checked."""

import itertools
import math
from typing import Literal

from tilework.core.errors import InputError
from tilework.core.symbols import hint, is_open, same
from tilework.core.types import BOOL, INT32, INT64
from tilework.graph import build as g
from tilework.graph.build import scatter
from tilework.graph.build.indexing import checked_index
from tilework.graph.build.positions import corner_of_box
from tilework.graph.value import Value
from tilework.importers.limits import MAX_RANK
from tilework.importers.onnx.arguments import along, one_int, scalar
from tilework.importers.onnx.operators.generators import counting
from tilework.importers.onnx.registry import MICROSOFT, operator
from tilework.importers.tracing import count_generated
from tilework.ops.movement import Concat


@operator("Gather")
def gather(data: Value, indices: Value, *, axis: int = 0) -> Value:
    if indices.is_constant and indices.size == 1 and not g.is_block_quantized(data):
        # A slice needs no table of indices, and the passes can see through it.
        axis = g.axis_index(axis, data.ndim)
        start = checked_index(indices, data.shape[axis])
        shape = (*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :])
        if data.is_constant and data.ndim == 1 and data.size <= MAX_RANK:
            # One size of a shape, as exporters ask for again and again.
            return g.constant(g.known(data)[start].reshape(shape), data.dtype)
        if data.op == Concat(axis) and all(same(x.shape[axis], 1) for x in data.inputs):
            # A stack, such as that of keys and values, need not be made only to be taken apart.
            return g.reshape(data.inputs[start], shape)
        return g.reshape(g.slice_axis(data, axis, start, start + 1), shape)
    return g.take(data, indices, axis)


@operator("GatherElements")
def gather_elements(data: Value, indices: Value, *, axis: int = 0) -> Value:
    count_generated(sum(indices.shape))
    return g.take_along_axis(data, indices, axis)


@operator("GatherND")
def gather_nd(data: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    count_generated(math.prod(data.shape[:batch_dims]))
    return scatter.gather_nd(data, indices, batch_dims)


@operator("Scatter")
@operator("ScatterElements")
def scatter_elements(
    data: Value,
    indices: Value,
    updates: Value,
    *,
    axis: int = 0,
    reduction: scatter.Reduction = "none",
) -> Value:
    count_generated(indices.size + (data.size if indices.is_constant else data.shape[axis]))
    return scatter.scatter_elements(data, indices, updates, axis, reduction)


@operator("ScatterND")
def scatter_nd(
    data: Value, indices: Value, updates: Value, *, reduction: scatter.Reduction = "none"
) -> Value:
    if reduction == "none" and (assigned := _slice_assigned(data, indices, updates)) is not None:
        return assigned
    count_generated(indices.size + math.prod(data.shape[: indices.shape[-1]]))
    return scatter.scatter_nd(data, indices, updates, reduction)


def _slice_assigned(data: Value, indices: Value, updates: Value) -> Value | None:
    """Exporters write `mask[..., :n] = part` as a scatter to every place of the slice."""
    corner = None if indices.is_constant or not indices.ndim else corner_of_box(indices)
    if corner is None or (updates.ndim, updates.dtype) != (data.ndim, data.dtype):
        return None
    if updates.shape != indices.shape[:-1] + data.shape[len(corner) :]:
        return None
    starts = itertools.chain(corner, itertools.repeat(0))
    widths = [
        (at, n - at - part) for at, n, part in zip(starts, data.shape, updates.shape, strict=False)
    ]
    if any(after < 0 for _, after in widths):
        return None
    if not any(hint(width) for pair in widths for width in pair) and updates.shape == data.shape:
        return updates
    is_inside = g.pad(g.full(updates.shape, True, BOOL), widths, False)
    return g.where(is_inside, g.pad(updates, widths), data)


@operator("TensorScatter")
def tensor_scatter(
    past_cache: Value,
    update: Value,
    write_indices: Value | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Value:
    axis = g.axis_index(axis, past_cache.ndim)
    capacity, length = past_cache.shape[axis], update.shape[axis]
    if not update.size:
        return past_cache
    starts = g.constant(0, INT64) if write_indices is None else write_indices
    if mode == "linear":
        fits = (starts >= 0) & (starts <= capacity - length)
        starts = g.require(starts, fits, "write_indices: the update does not fit the cache")
    else:
        starts = g.remainder(starts, capacity)
    return g.write_rows(past_cache, update, starts, axis)


@operator("OneHot")
def one_hot_9(indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    places = g.expand_dims(g.convert(indices, INT64), axis)
    classes = counting(one_int(depth), places.ndim - 1 - g.axis_index(axis, places.ndim))
    off, on = (scalar(g.slice_axis(values, 0, index, index + 1)) for index in (0, 1))
    return g.where(g.equal(places, g.convert(classes, INT64)), on, off)


@operator("OneHot", since=11)
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    places = g.convert(indices, INT64)
    return one_hot_9(g.where(places < 0, places + one_int(depth), places), depth, values, axis=axis)


@operator("Trilu")
@operator("Trilu", domain=MICROSOFT)
def trilu(x: Value, k: Value | None = None, *, upper: bool = True) -> Value:
    rows, columns = x.shape[-2:]
    offset = 0 if k is None else g.convert(g.clip(scalar(k), -rows, columns), INT32)
    diagonal = counting(columns) - counting(rows, 1)
    return g.where(diagonal >= offset if upper else diagonal <= offset, x, 0)


@operator("ReverseSequence")
def reverse_sequence(
    x: Value, sequence_lens: Value, *, batch_axis: Literal[0, 1] = 1, time_axis: Literal[0, 1] = 0
) -> Value:
    if batch_axis == time_axis or sequence_lens.shape != (x.shape[batch_axis],):
        raise InputError(f"sequence_lens {sequence_lens.shape} do not suit the shape {x.shape}")
    lengths = along(checked_lengths(sequence_lens, x.shape[time_axis]), batch_axis, x.ndim)
    time = counting(x.shape[time_axis], x.ndim - 1 - time_axis)
    source = g.where(time < lengths, lengths - 1 - time, time)
    return g.take_along_axis(x, g.broadcast_to(source, x.shape), time_axis)


def checked_lengths(lengths: Value, steps: int) -> Value:
    fits = (lengths >= 0) & (lengths <= steps)
    most = "the number of steps" if is_open(steps) else steps
    return g.convert(g.require(lengths, fits, f"a sequence length is not from 0 to {most}"), INT32)
