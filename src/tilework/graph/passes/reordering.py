"""Lets window partitions and rolls ride on the reads of a step that runs anyway.

Together such moves only put a tensor's rows in another order. A product cannot write in that order,
but a normalisation can read so, and so can a product and the residual of its epilogue.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tilework.core.symbols import same
from tilework.graph import build as g
from tilework.graph.fused import widens_halves
from tilework.graph.graph import Graph, Readers, rewrite
from tilework.graph.passes.row_orders import RowOrder, row_order
from tilework.graph.value import Value, ancestry, apply
from tilework.ops.contraction import MatMul
from tilework.ops.elementwise import Pointwise
from tilework.ops.reduction import Reduce

#: For each value that has been read so far, what has taken its place.
Made = Mapping[Value, Value]


def reorder_rows(graph: Graph) -> Graph:
    readers = graph.readers()
    made: dict[Value, Value] = {}

    def rule(node: Value, inputs: tuple[Value, ...]) -> Value | None:
        made.update(zip(node.inputs, inputs, strict=True))
        if node.op.name == "add":
            return _residual_sum(node, readers, made)
        users = [x for x in readers[node] if x is not None and _takes_rows(x, node, readers)]
        if not users or (order := row_order(node, readers)) is None:
            return None
        is_multiplied = any(isinstance(x.op, MatMul) for x in users)
        if is_multiplied and order.is_private and (norm := _normalisation(order.source, readers)):
            rows = _normalised(norm, order, made)
        elif order.is_tangled:
            rows = order.taken(made[order.source])
        else:
            return None
        return g.reshape(order.filled(rows), node.shape)

    return rewrite(graph, rule)


def _takes_rows(node: Value, x: Value, readers: Readers) -> bool:
    if widens_halves(node):
        return any(y is not None and _takes_rows(y, node, readers) for y in readers[node])
    if isinstance(node.op, Reduce):
        return node.op.axes == (x.ndim - 1,)
    return isinstance(node.op, MatMul) and node.inputs[0] is x and node.inputs[1].ndim == 2


def _residual_sum(node: Value, readers: Readers, made: Made) -> Value | None:
    """The sum is made in the product's order, and its readers put that right."""
    for moved, residual in (node.inputs, node.inputs[::-1]):
        if len(readers[moved]) > 1 or residual.is_constant or not same(moved.shape, residual.shape):
            continue
        order = row_order(moved, readers)
        if order and order.is_private and order.fill is None and _is_product(order.source, readers):
            # A row that is cropped afterwards may get any residual.
            places = np.zeros(order.length, int)
            places[order.places] = np.arange(order.places.size)
            inverse = order._replace(places=places, length=order.places.size)
            other = g.reshape(inverse.taken(made[residual]), order.source.shape)
            return g.reshape(order.taken(made[order.source] + other), node.shape)
    return None


def _normalised(norm: list[Value], order: RowOrder, made: Made) -> Value:
    """The same operators on the rows in their new order."""
    new: dict[Value, Value] = {}
    for node in norm:
        with g.layer(*node.layers):
            for x in node.inputs:
                if x not in new:
                    new[x] = g.reshape(x, x.shape[-1:]) if x.is_constant else order.taken(made[x])
            op = replace(node.op, axes=(2,)) if isinstance(node.op, Reduce) else node.op
            new[node] = apply(op, *(new[x] for x in node.inputs))
    return new[order.source]


def _normalisation(result: Value, readers: Readers) -> list[Value]:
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
    return [x for x in earlier if x in found] if result in found and is_closed else []


def _is_product(x: Value, readers: Readers) -> bool:
    """With no more than constants in its epilogue."""
    while isinstance(x.op, Pointwise):
        sources = [y for y in x.inputs if not y.is_constant]
        if len(sources) != 1 or len(readers[sources[0]]) > 1:
            return False
        x = sources[0]
    return isinstance(x.op, MatMul)
