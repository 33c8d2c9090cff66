"""A box of a reshaped tensor, which is seldom a box of the tensor itself."""

import math
from collections.abc import Callable, Iterator

from tilework.core.symbols import hint, same
from tilework.core.types import Shape
from tilework.graph import build as g
from tilework.graph.parts.boxes import Box, Joined, lengths, sliced, whole, with_span
from tilework.graph.value import Value
from tilework.ops.movement import Reshape, Span

Cut = Callable[[Value, Box], Value]


def _groups(before: Shape, after: Shape) -> Iterator[tuple[slice, slice]]:
    """The fewest axes of each shape that have the same elements, group by group."""
    starts, (i, j) = (0, 0), (0, 0)
    while (i, j) != (len(before), len(after)):
        left, right = math.prod(before[starts[0] : i]), math.prod(after[starts[1] : j])
        if j == len(after) or (i < len(before) and hint(left) <= hint(right)):
            left, i = left * before[i], i + 1
        else:
            right, j = right * after[j], j + 1
        if same(left, right) or (i, j) == (len(before), len(after)):
            yield slice(starts[0], i), slice(starts[1], j)
            starts = i, j


def spreads_parts(node: Value) -> bool:
    """Whether a reshape makes several axes of one that is in parts.

    A box of it could then lie around nearly all the tensor, so it gets parts of its own.
    """
    source = node.inputs[0]
    if not (isinstance(node.op, Reshape) and isinstance(source.op, Joined)):
        return False
    axis = source.op.axis
    axes = next(after for before, after in _groups(source.shape, node.shape) if axis < before.stop)
    return sum(hint(size) > 1 for size in node.shape[axes]) > 1


def box_of_reshape(x: Value, shape: Shape, box: Box, cut: Cut) -> Value:
    """In each group of axes, it is cut from the consecutive elements that lie around it."""
    groups = list(_groups(x.shape, shape))
    around: list[Span] = []
    within: list[Span] = []
    runs = []
    for _, axes in groups:
        spans, sizes = box[axes], shape[axes]
        count = next((i + 1 for i, s in enumerate(spans) if not same(s.length, 1)), len(spans))
        around += [*spans[:count], *whole(sizes[count:])]
        within += [*whole(lengths(spans[:count])), *spans[count:]]
        start = sum(s.start * math.prod(sizes[i + 1 :]) for i, s in enumerate(spans[:count]))
        runs.append(Span(start, math.prod(lengths(around[axes]))))
    flat = _runs(x, [axes for axes, _ in groups], tuple(runs), cut)
    return sliced(g.reshape(flat, lengths(around)), within)


def _runs(x: Value, groups: list[slice], runs: Box, cut: Cut) -> Value:
    """A box of `x` once each group of its axes is one axis."""
    around: list[Span] = []
    within = []
    for number, (axes, run) in enumerate(zip(groups, runs, strict=True)):
        spans, offset, row = _around(run, x.shape[axes])
        if hint(math.prod(lengths(spans))) > 2 * hint(run.length):
            # It has only a little of some long rows, so the first of them is cut by itself.
            head = Span(run.start, row - offset)
            tail = Span(run.start + head.length, run.length - head.length)
            both = [_runs(x, groups, with_span(runs, number, span), cut) for span in (head, tail)]
            return g.concat(both, number)
        around += spans
        within.append(Span(offset, run.length))
    sizes = [math.prod(lengths(around[axes])) for axes in groups]
    return sliced(g.reshape(cut(x, tuple(around)), sizes), within)


def _around(run: Span, sizes: Shape) -> tuple[Box, int, int]:
    """The fewest whole rows that hold a run of elements, its start in them, and a row's size."""
    spans: list[Span] = []
    start, row = run.start, math.prod(sizes)
    for axis in range(0 if same(run.length, row) else len(sizes)):
        row = math.prod(sizes[axis + 1 :])
        first, last = start // row, (start + run.length - 1) // row
        spans.append(Span(first, last - first + 1))
        start -= first * row
        if first != last:
            break
    return (*spans, *whole(sizes[len(spans) :])), start, row
