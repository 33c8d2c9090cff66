"""Writes new rows into a cache, in a form that the runtime can recognise and do in place."""

from tilework.core.types import INT32
from tilework.graph.build.arithmetic import convert
from tilework.graph.build.movement import reshape
from tilework.graph.value import Value, apply
from tilework.ops.growth import Append


def append(x: Value, rows: Value, starts: Value, axis: int, length: int) -> Value:
    """`x` up to `starts`, then `rows`, then zeros. The caller has required that they fit."""
    return apply(Append(axis, length), x, rows, _flat(starts))


def write_rows(x: Value, rows: Value, starts: Value, axis: int) -> Value:
    """`x` with `rows` from `starts`, which lie inside it. They wrap around at its end."""
    return apply(Append(axis, x.shape[axis], keeps_tail=True), x, rows, _flat(starts))


def _flat(starts: Value) -> Value:
    return reshape(convert(starts, INT32), (starts.size,))
