"""Multiplies two tensors of bytes as floats, less their zero points, as in quantized attention.

Bytes would need the sums of their rows and columns, and copies in whole words, each a launch.
Halves hold any difference of two bytes, and a float adds up small integers exactly.
"""

import math

import numpy as np

from tilework.core.capabilities import Capabilities
from tilework.core.symbols import is_open
from tilework.core.types import BYTES, FLOAT16, FLOAT32, INT32
from tilework.graph import build as g
from tilework.graph.graph import Graph, Readers, rewrite
from tilework.graph.passes.matching import number_of, with_constant
from tilework.graph.passes.scores import MOST_OPERATORS
from tilework.graph.value import Value
from tilework.ops.contraction import MatMul
from tilework.ops.elementwise import Convert, Elementwise
from tilework.ops.reduction import Reduce

_EXACT_FLOATS = 2**24


def centre_products(graph: Graph, capabilities: Capabilities) -> Graph:
    """Cooperative matrices promise no precision, so only the feature "matrix" will do."""
    if "matrix" not in capabilities.features:
        return graph

    def rule(node: Value, inputs: tuple[Value, ...]) -> Value | None:
        if node.dtype != INT32 or (found := _centred(node.reading(inputs))) is None:
            return None
        product, *zeros = found
        operands = list(zip(product.inputs, zeros, strict=True))
        if (
            product.inputs[0].shape[-1] * _reach(*operands[0]) * _reach(*operands[1])
            > _EXACT_FLOATS
        ):
            return None
        with g.layer(*product.layers):
            halves = (g.convert(g.centre(x, zero), FLOAT16) for x, zero in operands)
            return g.convert(g.matmul(*halves), INT32)

    return rewrite(graph, rule, Elementwise)


def dequantize_scores(graph: Graph) -> Graph:
    """Attention that rounds neither its scores nor its shares is one kernel, on floats."""
    readers = graph.readers()

    def rule(node: Value, inputs: tuple[Value, ...]) -> Value | None:
        if node.op.name != "multiply_exactly" or inputs[0].op != Convert(FLOAT32):
            return None
        (total,), scale = inputs[0].inputs, number_of(inputs[1]) or 0
        product, *zeros = _centred(total) or (total, 0, 0)
        if not isinstance(product.op, MatMul) or product.dtype != INT32 or scale <= 0:
            return None
        if any(x.is_constant for x in product.inputs) or not _stays_real(node, readers):
            return None
        operands = zip(product.inputs, zeros, strict=True)
        real = g.matmul(*(g.dequantize(x, math.sqrt(scale), zero) for x, zero in operands))
        return g.reshape(real, node.shape)

    return rewrite(graph, rule, Elementwise)


def _stays_real(scores: Value, readers: Readers) -> bool:
    """Whether all that follows them is a softmax, and then a product of floats."""
    found: list[Value] = [scores]
    for x in found:
        for reader in () if isinstance(x.op, MatMul) else readers[x]:
            if reader is None or reader.dtype.kind in "iu" or len(found) > MOST_OPERATORS:
                return False
            if reader not in found:
                found.append(reader)
    return {"max", "exp", "sum"} <= {x.op.name for x in found}


def _centred(total: Value) -> tuple[Value, int, int] | None:
    """The product and its two zero points, if `g.matmul_integer` ended with `total`."""
    product = total
    terms: list[tuple[Value, Value | None]] = []
    while product.op.name == "subtract" and len(terms) < 2:
        terms.append(with_constant(product.inputs[1], "multiply"))
        product = product.inputs[0]
    if not isinstance(product.op, MatMul) or not terms:
        return None
    (a, b), depth = product.inputs, product.inputs[0].shape[-1]
    zeros = [int(number_of(zero) or 0) if zero is not None else 0 for _, zero in terms]
    if a.dtype not in BYTES or a.is_constant or b.is_constant or is_open(depth) or not all(zeros):
        return None
    match [sums for sums, _ in terms]:
        case [sums] if _is_sum(sums, a, -1):
            return product, 0, zeros[0]
        case [sums] if _is_sum(sums, b, -2):
            return product, zeros[0], 0
        case [rows, columns] if _is_sum(rows, a, -1) and columns.op.name == "subtract":
            sums, offset = columns.inputs
            if _is_sum(sums, b, -2) and number_of(offset) == zeros[0] * depth:
                return product, zeros[1], zeros[0]
    return None


def _is_sum(sums: Value, codes: Value, axis: int) -> bool:
    if sums.op != Reduce("sum", (codes.ndim + axis,)):
        return False
    return sums.inputs[0].op == Convert(INT32) and sums.inputs[0].inputs[0] is codes


def _reach(codes: Value, zero: int) -> float:
    """The largest difference from a zero point that is itself a code."""
    limits = np.iinfo(codes.dtype)
    return max(zero - limits.min, limits.max - zero) if limits.min <= zero <= limits.max else np.inf
