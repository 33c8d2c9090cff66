"""Folds a layer norm's gains and bias into the dense layers after it, for `row_norms.py`.

That is done at any size, so that all of a model's plans share their weights.
"""

import math
from collections.abc import Iterator

import numpy as np

from tilework.core.capabilities import Capabilities
from tilework.core.symbols import same
from tilework.core.types import FLOAT16, FLOAT32
from tilework.graph import build as g
from tilework.graph.graph import Graph, Readers, rewrite
from tilework.graph.passes.folding import is_huge
from tilework.graph.passes.halves import CHUNK, suits_halves
from tilework.graph.passes.matching import same_floats, with_constant
from tilework.graph.passes.row_norms import row_norm
from tilework.graph.value import Value, apply, layer
from tilework.ops.contraction import MatMul
from tilework.ops.movement import Concat, Reshape, Slice, Transpose


def fold_gains(graph: Graph, capabilities: Capabilities, precision: str) -> Graph:
    if precision != "fp16" or not capabilities.has_wide_units:
        return graph
    readers = graph.readers()
    # For a norm's result and each move of its rows: the same without the gains and the bias.
    bare: dict[Value, tuple[Value, Value, Value | None]] = {}
    shifts: dict[Value, Value] = {}

    def rule(node: Value, inputs: tuple[Value, ...]) -> Value | None:
        if _affine(node) and _feeds_products(node, readers):
            if found := _affine(node.reading(inputs)):
                bare[node] = found
        elif bare.keys().isdisjoint(node.inputs):
            product, bias = with_constant(node, "add")
            if product in shifts and bias is not None:
                return inputs[node.inputs.index(product)] + (shifts[product] + bias)
        elif _keeps_rows(node) and all(x in bare for x in node.inputs):
            with layer(*node.inputs[0].layers):
                moved = apply(node.op, *(bare[x][0] for x in node.inputs))
            _, gains, bias = bare[node] = (moved, *bare[node.inputs[0]][1:])
            if node.dtype == FLOAT16 and same_floats(node):
                # A residual sum then reads the same halves as the products, so one step makes them.
                scaled = g.widen(moved) * g.reshape(gains, (-1,))
                return g.convert(
                    scaled if bias is None else scaled + g.reshape(bias, (-1,)), FLOAT16
                )
        elif _is_dense(node):
            (rows, gains, bias), weights = bare[node.inputs[0]], g.widen(inputs[1])
            scaled = weights * g.reshape(gains, (-1, 1))
            shift = None if bias is None else g.matmul(g.reshape(bias, (1, -1)), weights)
            if not suits_halves(scaled) or (shift is not None and is_huge(shift)):
                return None
            product = apply(node.op, rows, g.convert(scaled, inputs[1].dtype))
            if shift is None:
                return product
            if not _has_bias(node, readers):
                return product + g.reshape(shift, (-1,))
            shifts[node] = g.reshape(shift, (-1,))
            return product
        return None

    return rewrite(graph, rule)


def _affine(node: Value) -> tuple[Value, Value, Value | None] | None:
    """The standardized rows, the gains and the bias, if `node` ends a layer norm."""
    scaled, bias = with_constant(node, "add")
    rows, gains = with_constant(scaled, "multiply")
    if (
        gains is None
        or node.dtype != FLOAT32
        or not same(rows.form, node.form)
        or not row_norm(rows)
    ):
        return None
    vectors = [x for x in (gains, bias) if x is not None]
    are_by_channel = all(same((x.size,) * 2, x.shape[-1:] + node.shape[-1:]) for x in vectors)
    return (rows, gains, bias) if are_by_channel and not _may_cancel(gains, bias) else None


def _may_cancel(gains: Value, bias: Value | None) -> bool:
    """Whether a channel's bias far outweighs a whole row, and an outlier there can undo it.

    Folded, the outlier would meet rounded weights and the bias exact ones.
    """
    if bias is None:
        return False
    factors, offsets = (np.abs(g.known(x), dtype=np.float64).ravel() for x in (gains, bias))
    # No standardized element is beyond the root of its row's length.
    is_in_reach = offsets < 2 * math.sqrt(factors.size) * factors
    return bool((is_in_reach & (offsets > 2 * np.linalg.norm(factors))).any())


def _keeps_rows(node: Value) -> bool:
    """Whether each of its rows is one of an input's."""
    match node.op:
        case Transpose(axes) if axes[-1] != node.ndim - 1:
            return False
        case Slice(spans) if not same(spans[-1].step, 1):
            return False
    moves = isinstance(node.op, Reshape | Transpose | Slice | Concat) or same_floats(node)
    return moves and all(same(x.shape[-1:], node.shape[-1:]) for x in node.inputs)


def _is_dense(node: Value) -> bool:
    if not isinstance(node.op, MatMul) or node.dtype != FLOAT32:
        return False
    weights = node.inputs[1]
    return weights.is_constant and weights.ndim == 2 and weights.shape[1] % CHUNK == 0


def _uses(rows: Value, readers: Readers) -> Iterator[Value | None]:
    seen, waiting = {rows}, [rows]
    while waiting:
        for reader in readers[waiting.pop()]:
            if reader is None or not _keeps_rows(reader):
                yield reader
            elif reader not in seen:
                seen.add(reader)
                waiting.append(reader)
    yield from (None for x in seen - {rows} if not seen.issuperset(x.inputs))


def _feeds_products(node: Value, readers: Readers) -> bool:
    """One residual sum may read it too, and then applies the gains itself."""
    uses = list(_uses(node, readers))
    others = [x for x in uses if x is None or not _is_dense(x)]
    are_residuals = all(x is not None and x.op.name == "add" for x in others)
    return are_residuals and len(others) <= 1 and len(others) < len(uses)


def _has_bias(product: Value, readers: Readers) -> bool:
    first, *others = readers[product]
    bias = None if others or first is None else with_constant(first, "add")[1]
    return bias is not None and bias.shape == product.shape[-1:] and not is_huge(bias)
