"""Works out where a chain of moves takes each row from, by running it on the rows' numbers."""

import math
from typing import NamedTuple

import numpy as np

from tilework.core.symbols import gcd, has_open_sizes, is_open, same
from tilework.core.types import INT32, Array
from tilework.graph import build as g
from tilework.graph.graph import Readers
from tilework.graph.value import Value, ancestry, apply
from tilework.ops.movement import Concat, Pad, Reorder, Reshape, Slice, Span, Transpose

# A shorter row is read too soon to repay looking up its place.
_SHORTEST_ROW = 16
_PADDING = -1


class RowOrder(NamedTuple):
    """Each of a batch is moved alike, so one table serves any batch, and an open one."""

    source: Value
    batch: int
    #: The rows of `source` for each of the batch, and the one that each row of the result is.
    length: int
    places: Array
    #: Of the rows that are padding.
    fill: Value | None
    #: Nothing else reads `source` or the moves.
    is_private: bool
    #: No strides describe it, so a product would need a copy.
    is_tangled: bool

    def taken(self, x: Value) -> Value:
        """As `[batch, row, channel]`, the rows of a tensor that has as many as `source`."""
        rows = g.reshape(x, (self.batch, self.length, x.shape[-1]))
        return apply(Reorder(1), rows, g.constant(np.maximum(self.places, 0), INT32))

    def filled(self, rows: Value) -> Value:
        if self.fill is None:
            return rows
        return g.where(g.constant(self.places[:, None] == _PADDING), self.fill, rows)


def row_order(result: Value, readers: Readers) -> RowOrder | None:
    """If `result` is rows of one other tensor, each at most once, and perhaps padding."""
    if not _moves_rows(result) or result.shape[-1] < _SHORTEST_ROW:
        return None
    chain = ancestry([result], lambda x: not _moves_rows(x))
    moves = list(filter(_moves_rows, chain))
    fills = {x.inputs[1].digest: x.inputs[1] for x in moves if isinstance(x.op, Pad)}
    source, *others = (x for x in chain if x not in moves and x.digest not in fills)
    if others or len(fills) > 1 or source.is_constant:
        return None
    is_tangled = any(map(_tangles, moves))
    has_order = any(not isinstance(x.op, Reshape) for x in moves)
    if not (is_tangled or (has_order and same(source.size, result.size))):
        return None
    batch = gcd(*(x.shape[0] for x in (source, *moves))) if all(map(_keeps_batch, moves)) else 1
    if is_open(length := math.prod(source.shape[:-1]) // batch):
        return None
    numbers = {source: np.arange(length).reshape(-1, *source.shape[1:-1], 1)}
    for node in moves:
        numbers[node] = _moved(node, [numbers.get(x, np.array(_PADDING)) for x in node.inputs])
    places = numbers[result].ravel()
    uses = np.bincount(places[places != _PADDING], minlength=1)
    if uses.max() > 1:
        return None
    is_private = all(y in moves for x in (source, *moves[:-1]) for y in readers[x])
    fill = next(iter(fills.values())) if _PADDING in places else None
    return RowOrder(source, batch, length, places, fill, is_private, is_tangled)


def _moves_rows(node: Value) -> bool:
    if not isinstance(node.op, Reshape | Transpose | Slice | Concat | Pad) or node.is_constant:
        return False
    tensors = [node, *node.inputs[: 1 if isinstance(node.op, Pad) else None]]
    if any(x.ndim < 2 or has_open_sizes(x.shape[1:]) for x in tensors):
        return False
    if any(is_open(x.shape[0]) for x in tensors) and not _keeps_batch(node):
        return False
    match node.op:
        case Transpose(axes):
            return axes[-1] == node.ndim - 1
        case Slice(spans) if any(is_open(x.start) for x in spans) or spans[-1].step != 1:
            return False
        case Pad(widths) if has_open_sizes(widths) or not node.inputs[1].is_constant:
            return False
    return node.shape[-1] == node.inputs[0].shape[-1]


def _keeps_batch(move: Value) -> bool:
    """Whether it leaves the first axis alone, or only changes the axes' lengths."""
    match move.op:
        case Transpose(axes):
            return axes[0] == 0
        case Slice(spans):
            return same(spans[0], (0, move.inputs[0].shape[0], 1))
        case Concat() | Pad():
            return same(move.shape[0], move.inputs[0].shape[0])
    return True


def _tangles(move: Value) -> bool:
    if isinstance(move.op, Reshape):
        return isinstance(move.inputs[0].op, Transpose)
    return isinstance(move.op, Concat)


def _moved(move: Value, numbers: list[Array]) -> Array:
    """They have one channel, and of the first axis only the part for one of the batch."""
    match move.op:
        case Reshape(shape):
            return numbers[0].reshape(-1, *shape[1:-1], 1)
        case Slice(spans) if _keeps_batch(move):
            return Slice((Span(0, len(numbers[0])), *spans[1:])).reference(*numbers)
    return move.op.reference(*numbers)
