"""Gathers and scatters, and the operators whose size depends on their data."""

import math
from functools import partial

import numpy as np

from tilework.core.errors import InputError
from tilework.core.spec import Form
from tilework.core.types import BOOL, FLOAT32, INT32, INT64, Array, extremes
from tilework.graph import build as g
from tilework.graph.build import Value, boxes, scatter, selection
from tilework.graph.value import apply
from tilework.importers.limits import check_shape
from tilework.importers.tflite.geometry import (
    along,
    indices_within,
    integer,
    positions,
    shape_of,
)
from tilework.importers.tflite.model import PACKED, Node
from tilework.importers.tflite.registry import (
    ANY,
    FLOAT,
    INDICES,
    NUMBERS,
    REAL,
    movement,
    operator,
)
from tilework.importers.tflite.weights import real_weights
from tilework.importers.tracing import count_generated
from tilework.ops.base import Host

_SEGMENT_REDUCTIONS: dict[str, scatter.Reduction] = {
    "UNSORTED_SEGMENT_SUM": "add",
    "UNSORTED_SEGMENT_PROD": "mul",
    "UNSORTED_SEGMENT_MAX": "max",
    "UNSORTED_SEGMENT_MIN": "min",
}


@operator("GATHER", (*ANY, *PACKED), moves=True)
def gather(node: Node, x: Value, indices: Value) -> Value:
    axis, shared = g.axis_index(node.options.axis, x.ndim), node.options.batch_dims
    shared += indices.ndim if shared < 0 else 0
    if not 0 <= shared <= axis or indices.shape[:shared] != x.shape[:shared]:
        raise InputError(f"indices {indices.shape} and x {x.shape} differ in their batch axes")
    places = indices_within(indices, x.shape[axis])
    if not shared:
        return g.take_clamped(x, places, axis)
    lines, picks = x.shape[:axis], indices.shape[shared:]
    starts = g.reshape(positions(math.prod(lines)) * x.shape[axis], lines + (1,) * len(picks))
    rows = g.reshape(x, (math.prod(x.shape[: axis + 1]), *x.shape[axis + 1 :]))
    return g.take_clamped(rows, g.expand_dims(places, range(shared, axis)) + starts)


@movement("GATHER_ND")
def gather_nd(node: Node, x: Value, indices: Value) -> Value:
    depth = indices.shape[-1]
    rows = g.reshape(x, (math.prod(x.shape[:depth]), *x.shape[depth:]))
    return g.take_clamped(rows, _flattened(indices, x.shape))


@operator("EMBEDDING_LOOKUP", (*NUMBERS, *PACKED), typed_by=1)
def embedding_lookup(node: Node, ids: Value, table: Value) -> Value:
    places = indices_within(ids, table.shape[0])
    if node.output.dtype == FLOAT32:
        return real_weights(node, 1, table, rows=places)
    return g.take_clamped(table, places)


@movement("REVERSE_SEQUENCE")
def reverse_sequence(node: Node, x: Value, lengths: Value) -> Value:
    time, batch = g.axis_indices((node.options.seq_dim, node.options.batch_dim), x.ndim)
    ends = indices_within(lengths, x.shape[time] + 1)
    ends = g.reshape(ends, (x.shape[batch],) + (1,) * (x.ndim - 1 - batch))
    steps = along(positions(x.shape[time]), time, x.ndim)
    sources = g.where(ends > steps, ends - 1 - steps, steps)
    return g.take_along_axis(x, g.broadcast_to(sources, x.shape), time)


@operator("SCATTER_ND", REAL, typed_by=1)
def scatter_nd(node: Node, indices: Value, updates: Value, shape: Value) -> Value:
    zeros = g.full(shape_of(shape), 0, updates.dtype)
    return _scattered(zeros, indices, updates, "add")


@operator("SPARSE_TO_DENSE", REAL, typed_by=2)
def sparse_to_dense(node: Node, indices: Value, shape: Value, values: Value, fill: Value) -> Value:
    dense = g.broadcast_to(g.reshape(fill, ()), shape_of(shape))
    tuples = indices if indices.ndim == 2 else g.reshape(indices, (indices.size, 1))
    return _scattered(dense, tuples, g.broadcast_to(values, tuples.shape[:1]), "none")


@operator("SEGMENT_SUM", FLOAT + INDICES)
def segment_sum(node: Node, x: Value, ids: Value) -> Value:
    count = integer(g.reduce("max", ids)) + 1 if ids.size else 0
    return _scattered(_filled(count, x, ids, 0), g.expand_dims(ids, -1), x, "add")


def unsorted_segments(node: Node, x: Value, ids: Value, segments: Value) -> Value:
    """Negative ids are left out: they go to an extra first row."""
    reduction = _SEGMENT_REDUCTIONS[node.operator]
    lowest, highest = np.nan_to_num(np.array(extremes(x.dtype), x.dtype))
    neutral = {"add": 0, "mul": 1, "max": lowest, "min": highest}[reduction]
    rows = g.expand_dims(g.relu(ids + 1), -1)
    result = _scattered(_filled(integer(segments) + 1, x, ids, neutral), rows, x, reduction)
    return g.slice_axis(result, 0, 1, None)


for _name in _SEGMENT_REDUCTIONS:
    operator(_name, (*FLOAT, "int32"))(unsorted_segments)


@operator("WHERE", REAL)
def where(node: Node, x: Value) -> Value:
    count_generated(x.size)
    return g.convert(g.transpose(selection.true_places(g.convert(x, BOOL))), INT64)


@operator("UNIQUE", NUMBERS)
def unique(node: Node, x: Value) -> tuple[Value, Value]:
    (length,) = x.shape
    count_generated(length)
    found = apply(Host("unique", _unique, Form((2, length), INT32), takes_any_size=True), x)
    firsts, numbers = map(partial(g.take_clamped, found), range(2))
    values = g.take_clamped(x, boxes.without_filling(firsts))
    return values, g.convert(numbers, INT64) if node.outputs[1].dtype == INT64 else numbers


def _flattened(indices: Value, shape: tuple[int, ...]) -> Value:
    """One number for each tuple along the last axis of `indices`."""
    lengths = shape[: indices.shape[-1]]
    if len(lengths) != indices.shape[-1]:
        raise InputError(f"indices {indices.shape} do not suit the shape {shape}")
    strides = [math.prod(lengths[axis + 1 :]) for axis in range(len(lengths))]
    return g.reduce("sum", indices_within(indices, lengths) * g.constant(strides, INT32), -1)


def _scattered(x: Value, indices: Value, updates: Value, reduction: scatter.Reduction) -> Value:
    lengths = x.shape[: indices.shape[-1]]
    count_generated(math.prod(lengths))
    return scatter.scatter_nd(x, indices_within(indices, lengths), updates, reduction)


def _filled(count: int, x: Value, ids: Value, neutral: g.Operand) -> Value:
    shape = (count, *x.shape[ids.ndim :])
    check_shape(shape)
    return g.full(shape, neutral, x.dtype)


def _unique(x: Array) -> Array:
    """Where each distinct value first appears, filled up with -1, and each element's number."""
    _, firsts, inverse = np.unique(x, return_index=True, return_inverse=True, equal_nan=False)
    places = np.pad(np.sort(firsts), (0, x.size - firsts.size), constant_values=-1)
    return np.stack([places, np.argsort(np.argsort(firsts))[inverse]])
