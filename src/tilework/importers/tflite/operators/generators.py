"""Operators that describe a shape or fill one."""

import math
from typing import Any

import numpy as np

from tilework.core.errors import InputError
from tilework.core.symbols import maximum, minimum
from tilework.core.types import INT32, INT64
from tilework.graph import build as g
from tilework.graph.build import Value
from tilework.importers.tflite.geometry import along, integer, positions, shape_of
from tilework.importers.tflite.model import Node
from tilework.importers.tflite.registry import (
    ANY,
    FLOAT,
    INDICES,
    REAL,
    Complex,
    movement,
    operator,
)


@operator("SHAPE", ANY)
def shape(node: Node, x: Value | Complex) -> Value:
    return g.constant(x.shape, INT64 if node.output.dtype == INT64 else INT32)


@operator("RANK", ANY)
def rank(node: Node, x: Value | Complex) -> Value:
    return g.constant(len(x.shape), INT32)


@operator("BROADCAST_ARGS", INDICES)
def broadcast_args(node: Node, a: Value, b: Value) -> Value:
    sample = g.full(shape_of(a), 0, INT32) + g.full(shape_of(b), 0, INT32)
    return g.constant(sample.shape, a.dtype)


@movement("FILL", typed_by=1)
def fill(node: Node, sizes: Value, value: Value) -> Value:
    return g.broadcast_to(g.reshape(value, ()), shape_of(sizes))


@operator("ZEROS_LIKE", (*FLOAT, *INDICES, "complex64"), moves=True)
def zeros_like(node: Node, x: Value) -> Value:
    return g.full(x.shape, 0, x.dtype)


@operator("RANGE", FLOAT + INDICES)
def range_(node: Node, start: Value, limit: Value, delta: Value) -> Value:
    """Floats advance by repeated addition, as LiteRT's do."""
    if not start.dtype == limit.dtype == delta.dtype:
        raise InputError(f"a range from {start.dtype} to {limit.dtype} in steps of {delta.dtype}")
    if start.dtype.kind == "f":
        first, last, step = (g.known(g.reshape(x, ()))[()] for x in (start, limit, delta))
        _check_steps(last - first, step)
        numbers = g.known(positions(math.ceil((last - first) / step)))
        return g.constant(np.cumsum(np.where(numbers == 0, first, step), dtype=start.dtype))
    # Only the length is a shape: a start that moves from run to run needs no new plan.
    origin, end = (g.convert(g.reshape(x, ()), INT64) for x in (start, limit))
    distance, stride = integer(end - origin), int(integer(delta))
    _check_steps(distance, stride)
    offsets = g.convert(positions(-(-distance // stride)), start.dtype)
    return g.reshape(start, ()) + offsets * stride


def _check_steps(distance: Any, step: Any) -> None:
    if not step or not (distance >= 0 if step > 0 else distance <= 0):
        raise InputError(f"steps of {step} do not lead over a distance of {distance}")


@operator("ONE_HOT", REAL, typed_by=2)
def one_hot(node: Node, indices: Value, depth: Value, on: Value, off: Value) -> Value:
    axis, count = g.axis_index(node.options.axis, indices.ndim + 1), integer(depth)
    if count < 0:
        raise InputError(f"the depth {count} is negative")
    classes = along(g.convert(positions(count), indices.dtype), axis, indices.ndim + 1)
    hot = g.equal(g.expand_dims(indices, axis), classes)
    return g.where(hot, g.reshape(on, ()), g.reshape(off, ()))


@movement("MATRIX_DIAG")
def matrix_diag(node: Node, diagonal: Value) -> Value:
    zeros = g.full((*diagonal.shape, diagonal.shape[-1]), 0, diagonal.dtype)
    return matrix_set_diag(node, zeros, diagonal)


@movement("MATRIX_SET_DIAG")
def matrix_set_diag(node: Node, x: Value, diagonal: Value) -> Value:
    *batch, rows, columns = x.shape
    if diagonal.shape != (*batch, minimum(rows, columns)):
        raise InputError(f"the diagonal {diagonal.shape} does not suit the shape {x.shape}")
    by_column = g.expand_dims(g.pad_axis(diagonal, -1, 0, maximum(columns - rows, 0)), -2)
    is_diagonal = g.equal(g.expand_dims(positions(rows), 1), positions(columns))
    return g.where(is_diagonal, by_column, x)
