"""Lets window partitions and rolls ride on the reads of a step that runs anyway.

Together such moves only put a tensor's rows in another order. A product cannot write in
that order, but a normalisation can read so, and so can the residual of a product's epilogue.
"""

import functools
from typing import NamedTuple

import numpy as np

from tilework.core.symbols import is_open, same
from tilework.core.types import INT32, Array
from tilework.graph import build as g
from tilework.graph.graph import Graph, Readers, rewrite
from tilework.graph.value import Value, ancestry, apply
from tilework.ops.contraction import MatMul
from tilework.ops.elementwise import Pointwise
from tilework.ops.movement import Concat, Reorder, Reshape, Slice, Transpose
from tilework.ops.reduction import Reduce

# A shorter row is read too soon to repay looking up its place.
_SHORTEST_ROW = 16


class _Moves(NamedTuple):
    source: Value
    #: The row of `source` that each row of the result is.
    order: Array


def reorder_rows(graph: Graph) -> Graph:
    readers = graph.readers()
    # The results of moves that are dropped; the reads that take their place; and residual sums.
    dropped: dict[Value, Value] = {}
    reads: dict[Value, dict[Value, Array]] = {}
    sums: dict[Value, Array] = {}
    for node in graph.nodes():
        if isinstance(node.op, MatMul) and (moves := _moves(node.inputs[0], readers)):
            if (norm := _normalisation(moves.source, readers)) and norm.isdisjoint(sums):
                dropped[node.inputs[0]] = moves.source
                for y in norm:
                    outside = (x for x in y.inputs if not (x in norm or x.is_constant))
                    reads[y] = dict.fromkeys(outside, moves.order)
        elif node.op.name == "add" and same(*(x.shape for x in node.inputs)):
            for moved, residual in (node.inputs, node.inputs[::-1]):
                if len(readers[moved]) > 1 or node in reads or residual.is_constant:
                    continue
                if (moves := _moves(moved, readers)) and _is_product(moves.source, readers):
                    dropped[moved], sums[node] = moves.source, moves.order
                    reads[node] = {residual: np.argsort(moves.order)}
    made: dict[Value, Value] = {}
    # A norm reads its rows twice, and they must stay one value.
    once = functools.cache(_reordered)

    def reordered(x: Value, order: Array | None) -> Value:
        return x if order is None else once(x, g.constant(order, INT32))

    def rule(node: Value, inputs: tuple[Value, ...]) -> Value | None:
        made.update(zip(node.inputs, inputs, strict=True))
        if node in dropped:
            return g.reshape(made[dropped[node]], node.shape)
        if node not in reads:
            return None
        orders = map(reads[node].get, node.inputs)
        return reordered(apply(node.op, *map(reordered, inputs, orders)), sums.get(node))

    return rewrite(graph, rule) if dropped else graph


def _reordered(x: Value, order: Value) -> Value:
    return g.reshape(apply(Reorder(0), g.reshape(x, (order.size, -1)), order), x.shape)


def _moves(result: Value, readers: Readers) -> _Moves | None:
    """If `result` is another tensor's rows in a new order, and nothing else reads those."""
    if not _moves_rows(result) or result.shape[-1] < _SHORTEST_ROW:
        return None
    source, *moves = ancestry([result], lambda x: not _moves_rows(x))
    if not all(map(_moves_rows, moves)) or all(isinstance(x.op, Reshape) for x in moves):
        return None
    if source.size != result.size or any(
        y not in moves for x in (source, *moves[:-1]) for y in readers[x]
    ):
        return None
    every = np.arange(source.size // source.shape[-1])
    rows = {source: every.reshape(*source.shape[:-1], 1)}
    for node in moves:
        op = Reshape((*node.shape[:-1], 1)) if isinstance(node.op, Reshape) else node.op
        rows[node] = op.reference(*(rows[x] for x in node.inputs))
    order = rows[result].ravel()
    return _Moves(source, order) if np.array_equal(np.sort(order), every) else None


def _moves_rows(node: Value) -> bool:
    if not isinstance(node.op, Reshape | Transpose | Slice | Concat) or node.is_constant:
        return False
    if any(x.ndim < 2 or is_open(x.size) for x in (node, *node.inputs)):
        return False
    match node.op:
        case Transpose(axes):
            return axes[-1] == node.ndim - 1
        case Slice(spans) if any(is_open(x.start) for x in spans) or spans[-1].step != 1:
            return False
    return node.shape[-1] == node.inputs[0].shape[-1]


def _normalisation(result: Value, readers: Readers) -> set[Value]:
    """The operators from a reduction of each row to `result`, if they treat all rows alike."""

    def is_by_row(node: Value) -> bool:
        if isinstance(node.op, Reduce):
            return node.op.axes == (node.ndim - 1,) and same(node.shape[:-1], result.shape[:-1])
        return isinstance(node.op, Pointwise) and all(
            x.shape[-1:] in ((), (x.size,))
            if x.is_constant
            else same(x.shape[:-1], result.shape[:-1])
            for x in node.inputs
        )

    earlier = ancestry([result], lambda x: x.is_constant or not is_by_row(x))
    private = {result}
    for node in reversed(earlier):
        if all(x in private for x in readers.get(node, [None])) and not node.is_constant:
            private.add(node)
    found: set[Value] = set()
    for node in filter(is_by_row, (x for x in earlier if x in private)):
        if isinstance(node.op, Reduce) or not found.isdisjoint(node.inputs):
            found.add(node)
    is_closed = all(x in found for node in found - {result} for x in readers[node])
    return found if result in found and is_closed else set()


def _is_product(x: Value, readers: Readers) -> bool:
    """With no more than constants in its epilogue."""
    while isinstance(x.op, Pointwise):
        sources = [y for y in x.inputs if not y.is_constant]
        if len(sources) != 1 or len(readers[sources[0]]) > 1:
            return False
        x = sources[0]
    return isinstance(x.op, MatMul)
