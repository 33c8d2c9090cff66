"""The ways to compute a value in two halves: along one of its axes, or one that it sums over."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tilework.core.symbols import is_open
from tilework.core.types import FLOAT16, FLOAT32, INT32, INT64
from tilework.graph import build as g
from tilework.graph.parts.boxes import halves, whole, with_span
from tilework.graph.parts.cutting import cut
from tilework.graph.value import Value, at_run_time
from tilework.ops.blocks import BlockRows
from tilework.ops.contraction import Conv, MatMul
from tilework.ops.movement import Take
from tilework.ops.reduction import Reduce

Combine = Callable[..., Value]

_WORD = 4
_COMBINED = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}


class Partials(NamedTuple):
    """Values that each need half of the operands, and what makes the result of them."""

    values: list[Value]
    combine: Combine
    #: Of the axis that is halved.
    length: int


def can_halve(size: int) -> bool:
    return not is_open(size) and size > 1


def halved(x: Value, axis: int, in_vectors: bool = False) -> list[Value]:
    spans = halves(x.shape, axis, in_vectors)
    return [cut(x, with_span(whole(x.shape), axis, span)) for span in spans]


def partials_of(node: Value) -> Iterator[Partials]:
    """One way for each axis of its operands that an operator's result lacks."""
    op, x = node.op, node.inputs[0]
    if isinstance(op, MatMul) or (isinstance(op, Conv) and op.groups == 1):
        # Bytes are multiplied a word at a time.
        if can_halve(x.shape[-1]) and (x.dtype.kind == "f" or x.shape[-1] > _WORD):
            yield partial_products(node)
    elif isinstance(op, Take) and can_halve(x.shape[op.axis]):
        yield _lookups(node, op.axis)
    elif isinstance(op, BlockRows) and can_halve(x.shape[0]):
        yield _lookups(node, 0)
    elif isinstance(op, Reduce):
        x = g.convert(x, FLOAT32) if x.dtype == FLOAT16 else x
        long_axes = [axis for axis in op.axes if x.shape[axis] != 1]
        # An index counts through its axes in order.
        for axis in long_axes[:1] if op.gives_index else long_axes:
            if can_halve(x.shape[axis]):
                way = _places if op.gives_index else _totals
                yield Partials(*way(node, op, halved(x, axis)), x.shape[axis])


def partial_products(node: Value) -> Partials:
    """Of a matrix product, or of a convolution with one group."""
    a, b = node.inputs
    axis = b.ndim - 1 - isinstance(node.op, MatMul)
    pairs = zip(halved(a, a.ndim - 1), halved(b, axis, in_vectors=True), strict=True)
    return Partials([at_run_time(node.op, *pair) for pair in pairs], Value.__add__, a.shape[-1])


def _totals(node: Value, op: Reduce, parts: list[Value]) -> tuple[list[Value], Combine]:
    def total(x: Value) -> Value:
        if op.exact_terms and x.size // node.size <= op.exact_terms:
            return g.convert(at_run_time(replace(op, exact_terms=0), x), INT64)
        return at_run_time(op, x)

    def combine(first: Value, second: Value) -> Value:
        return g.convert(g.elementwise(_COMBINED[op.monoid], first, second), node.dtype)

    return list(map(total, parts)), combine


def _places(node: Value, op: Reduce, parts: list[Value]) -> tuple[list[Value], Combine]:
    extremum = replace(op, monoid="max" if op.monoid == "argmax" else "min")

    def combine(first: Value, second: Value, early: Value, late: Value) -> Value:
        wins = late > early if op.monoid == "argmax" else late < early
        if late.dtype.kind == "f":
            wins = (wins | g.elementwise("isnan", late)) & ~g.elementwise("isnan", early)
        return g.where(wins, second + parts[0].size // node.size, first)

    return [at_run_time(kind, x) for kind in (op, extremum) for x in parts], combine


def _lookups(node: Value, axis: int) -> Partials:
    """Each half of the table is read at all the indices, which it clamps."""
    op, (table, indices) = node.op, node.inputs
    # A product cuts the same blocks between vectors, and the two then share the parts.
    low, high = halved(table, axis, in_vectors=isinstance(op, BlockRows))
    middle = low.shape[axis]
    indices = g.convert(indices, INT32) if indices.dtype.itemsize < _WORD else indices
    is_low = g.reshape(indices < middle, indices.shape + (1,) * (node.ndim - axis - indices.ndim))
    rows = [
        at_run_time(op, low, indices),
        at_run_time(op, high, g.maximum(indices, middle) - middle),
    ]
    return Partials(rows, partial(g.where, is_low), table.shape[axis])
