"""Computes a box of a value from just those boxes of its operands that it depends on."""

from dataclasses import replace
from itertools import pairwise

from tilework.core.symbols import has_open_sizes, is_open, same
from tilework.graph import build as g
from tilework.graph.parts.boxes import Box, Joined, is_stored, joined, lengths, sliced, whole
from tilework.graph.parts.reshapes import box_of_reshape
from tilework.graph.recurrence import Recurrence
from tilework.graph.value import Value, apply, at_run_time
from tilework.ops.base import Constant, Op
from tilework.ops.blocks import BlockMatMul, BlockRows, OneOf, PackBlocks
from tilework.ops.contraction import Attention, Conv, MatMul
from tilework.ops.elementwise import Pointwise
from tilework.ops.movement import (
    Broadcast,
    Concat,
    Pad,
    Reshape,
    Sample,
    Slice,
    Span,
    Take,
    Transpose,
    Windows,
)
from tilework.ops.reduction import Reduce
from tilework.ops.sizes import Iota

# So that the host need not compute all of a large constant for each part, its recipe is cut too.
_FEW_ELEMENTS, _RECIPE_DEPTH = 1 << 12, 16


def cut(value: Value, box: Box) -> Value:
    """`value[box]`, with every slice moved back as far as it goes."""
    return _Cutter().cut(value, box)


def narrowed(value: Value) -> Value:
    """The same value, reading no more of its sources than it needs."""
    return cut(value, whole(value.shape))


class _Cutter:
    def __init__(self) -> None:
        self._made: dict[tuple[Value, Box], Value] = {}
        self._depth = 0

    def cut(self, node: Value, box: Box) -> Value:
        if is_stored(node):
            return sliced(node, box)
        if (node, box) not in self._made:
            rule = self._constant if node.is_constant else self._computed
            self._made[node, box] = rule(node, box)
        return self._made[node, box]

    def _constant(self, node: Value, box: Box) -> Value:
        if same(box, whole(node.shape)):
            return node
        is_plain = isinstance(node.op, Constant) or node.size < _FEW_ELEMENTS
        if not isinstance(node.op, Broadcast):
            if has_open_sizes(box):
                # Only the device knows where an open span lies.
                pairs = list(zip(box, whole(node.shape), strict=True))
                around = tuple(full if has_open_sizes(span) else span for span, full in pairs)
                within = [span if has_open_sizes(span) else Span(0, span.length) for span in box]
                return apply(Slice(tuple(within)), self.cut(node, around))
            if is_plain or self._depth == _RECIPE_DEPTH:
                return sliced(node, box)
        self._depth += 1
        result = self._computed(node, box)
        self._depth -= 1
        return result

    def _computed(self, node: Value, box: Box) -> Value:
        op, x = node.op, node.inputs[0]
        match op:
            case Iota(start):
                return g.iota(box[0].length, start + box[0].start)
            case Pointwise():
                return _like(node, op, *(self._spread(y, box) for y in node.inputs))
            case Broadcast():
                return g.broadcast_to(self._spread(x, box), lengths(box))
            case Transpose(axes):
                spans = tuple(box[axes.index(axis)] for axis in range(x.ndim))
                return g.transpose(self.cut(x, spans), axes)
            case Reshape():
                return box_of_reshape(x, node.shape, box, self.cut)
            case Slice(spans):
                around, within = zip(*map(_strided, spans, box), strict=True)
                return sliced(self.cut(x, around), within)
            case Pad(widths):
                spans, widths = zip(*map(_unpadded, box, x.shape, widths), strict=True)
                fill = self.cut(node.inputs[1], ())
                if 0 in lengths(spans):
                    return g.broadcast_to(fill, lengths(box))
                return g.pad(self.cut(x, spans), widths, fill)
            case Concat():
                return self._concat(node, op, box)
            case Sample():
                pixels = self.cut(x, (Span(0, x.shape[0]), box[-1]))
                return apply(op, pixels, self._spread(node.inputs[1], box))
            case Take():
                return self._take(op, x, node.inputs[1], box)
            case Windows():
                return self._windows(node, op, box)
            case Reduce(_, axes):
                spans = tuple(Span(0, n) if i in axes else box[i] for i, n in enumerate(x.shape))
                return _like(node, op, self.cut(x, spans))
            case MatMul():
                *batch, rows, columns = box
                depth = Span(0, x.shape[-1])
                a = self._spread(x, (*batch, rows, depth))
                return _like(node, op, a, self._spread(node.inputs[1], (*batch, depth, columns)))
            case BlockMatMul():
                a = self.cut(x, (*box[:-1], Span(0, x.shape[-1])))
                return _like(node, op, a, self._rows(node.inputs[1], box[-1]), *node.inputs[2:])
            case BlockRows():
                found = _like(node, op, x, self.cut(node.inputs[1], box[:-1]))
                return sliced(found, (*whole(found.shape[:-1]), box[-1]))
            case OneOf(number):
                return self.cut(node.inputs[number], box)
            case PackBlocks():
                words = apply(op, *(self._rows(y, box[0]) for y in node.inputs))
                return sliced(words, (Span(0, box[0].length), box[1]))
            case Conv():
                return self._conv(node, op, box)
            case Attention():
                return self._attention(node, box)
            case Recurrence():
                # Only the rows of its batch keep to themselves.
                sequence, states = (
                    self.cut(y, (*whole(y.shape[:-2]), box[2], Span(0, y.shape[-1])))
                    for y in node.inputs
                )
                steps = _like(node, op, sequence, states)
                return sliced(steps, (*box[:2], Span(0, box[2].length), box[3]))
        return sliced(_like(node, op, *(self.cut(y, whole(y.shape)) for y in node.inputs)), box)

    def _rows(self, matrix: Value, rows: Span) -> Value:
        return self.cut(matrix, (rows, Span(0, matrix.shape[1])))

    def _spread(self, x: Value, box: Box) -> Value:
        """Of an operand that is broadcast."""
        pairs = zip(x.shape, box[len(box) - x.ndim :], strict=True)
        return self.cut(x, tuple(Span(0, 1) if same(size, 1) else span for size, span in pairs))

    def _concat(self, node: Value, op: Concat, box: Box) -> Value:
        parts, axis, start = [], op.axis, 0
        for x in node.inputs:
            around = start, node.shape[axis] - start - x.shape[axis]
            span, _ = _unpadded(box[axis], x.shape[axis], around)
            if span.length:
                parts.append(self.cut(x, (*box[:axis], span, *box[axis + 1 :])))
            start += x.shape[axis]
        return joined(parts, axis) if isinstance(op, Joined) else g.concat(parts, axis)

    def _take(self, op: Take, x: Value, indices: Value, box: Box) -> Value:
        end, size = op.axis + indices.ndim, x.shape[op.axis]
        indices, span = self.cut(indices, box[op.axis : end]), Span(0, size)
        if indices.is_constant and not is_open(size):
            table = g.known(indices)
            first, last = (min(max(int(i), 0), size - 1) for i in (table.min(), table.max()))
            indices, span = indices - first if first else indices, Span(first, last - first + 1)
        return apply(op, self.cut(x, (*box[: op.axis], span, *box[end:])), indices)

    def _windows(self, node: Value, op: Windows, box: Box) -> Value:
        rank, x = len(op.size), node.inputs[0]
        places, cells = box[1 : 1 + rank], box[1 + rank : -1]
        image = list(map(_under, places, cells, op.stride, op.dilation))
        for axis in range(1, 1 + rank):
            if same(lengths(box[axis:-1:rank]), node.shape[axis:-1:rank]):
                image[axis - 1] = Span(0, x.shape[axis])
        return apply(replace(op, size=lengths(cells)), self.cut(x, (box[0], *image, box[-1])))

    def _conv(self, node: Value, op: Conv, box: Box) -> Value:
        (x, weights), filters = node.inputs, box[3]
        groups, depth = Span(0, 1), weights.shape[3]
        if op.groups > 1:
            each, start, stop = weights.shape[0] // op.groups, filters.start, sum(filters[:2])
            # Either whole groups, or some filters of one.
            ends = {-(-start // each) * each, stop // each * each}
            if inner := sorted(x for x in ends if start < x < stop):
                runs = (Span(a, b - a) for a, b in pairwise([start, *inner, stop]))
                return g.concat([self.cut(node, (*box[:3], run)) for run in runs], 3)
            groups = Span(start // each, -(-filters.length // each))
        image, padding = list(whole(x.shape[1:3])), list(op.padding)
        for i, places in enumerate(box[1:3]):
            if not same(places.length, node.shape[1 + i]):
                span = _under(places, Span(0, weights.shape[1 + i]), op.stride[i], op.dilation[i])
                image[i], padding[i] = _unpadded(span, x.shape[1 + i], op.padding[i])
        spans = (box[0], *image, Span(groups.start * depth, groups.length * depth))
        if 0 in lengths(image):
            sides = (span.length + sum(pair) for span, pair in zip(image, padding, strict=True))
            x = g.full((box[0].length, *sides, spans[3].length), op.fill, x.dtype)
            padding = [(0, 0), (0, 0)]
        else:
            x = self.cut(x, spans)
        op = replace(op, padding=tuple(padding), groups=groups.length)
        return _like(node, op, x, self.cut(weights, (filters, *whole(weights.shape[1:]))))

    def _attention(self, node: Value, box: Box) -> Value:
        batch, tokens, heads, channels = box
        operands = []
        for position, x in enumerate(node.inputs):
            rows = Span(0, x.shape[2]) if position in (1, 2) else tokens
            operands.append(self._spread(x, (batch, heads, rows, Span(0, x.shape[3]))))
        mixed = _like(node, node.op, *operands)
        return sliced(mixed, (*whole(mixed.shape[:3]), channels))


def _like(node: Value, op: Op, *inputs: Value) -> Value:
    """What was left to the device stays there, such as the widening of narrow weights."""
    return (apply if node.is_constant else at_run_time)(op, *inputs)


def _strided(kept: Span, span: Span) -> tuple[Span, Span]:
    """The consecutive indices around a span of those that a slice keeps, and its place in them."""
    first, reach = kept.start + span.start * kept.step, (span.length - 1) * abs(kept.step)
    back = reach if kept.step < 0 else 0
    return Span(first - back, reach + 1), Span(back, span.length, kept.step)


def _unpadded(span: Span, size: int, widths: tuple[int, int]) -> tuple[Span, tuple[int, int]]:
    """What a span of a padded axis has of the axis, and of the padding on either side."""
    if same(span.length, size + sum(widths)):
        return Span(0, size), widths
    start, stop = span.start - widths[0], span.start + span.length - widths[0]
    first, end = max(start, 0), min(stop, size)
    if end <= first:
        return Span(0, 0), (span.length, 0)
    return Span(first, end - first), (first - start, stop - end)


def _under(places: Span, cells: Span, stride: int, gap: int) -> Span:
    """What these cells of a window cover at these places."""
    length = (places.length - 1) * stride + (cells.length - 1) * gap + 1
    return Span(places.start * stride + cells.start * gap, length)
