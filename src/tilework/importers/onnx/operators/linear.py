"""Matrix products."""

from tilework.core.errors import InputError
from tilework.core.types import FLOAT32
from tilework.graph import build as g
from tilework.graph.value import Value
from tilework.importers.onnx.operators import coded
from tilework.importers.onnx.registry import operator
from tilework.ops.elementwise import broadcast_shapes


@operator("MatMul")
def matmul(a: Value, b: Value) -> Value:
    return g.convert(_accumulate(a, b), a.dtype)


@operator("Gemm", since=7)
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Value:
    if a.ndim != 2 or b.ndim != 2:
        raise InputError(f"A {a.shape} and B {b.shape} must be matrices")
    total = _scaled(_accumulate(a, b, transA, transB), alpha)
    if c is not None and beta:
        term = _scaled(g.widen(c), beta)
        if broadcast_shapes(total.shape, term.shape) != total.shape:
            raise InputError(f"C {c.shape} does not broadcast to the product's {total.shape}")
        if total.dtype != term.dtype:
            total, term = (g.convert(part, FLOAT32) for part in (total, term))
        total = coded.exactly("add", total, term) if coded.dequantized_from(a) else total + term
    return g.convert(total, a.dtype)


def _scaled(x: Value, factor: float) -> Value:
    if factor == 1:
        return x
    return x * factor if factor.is_integer() else g.convert(x, FLOAT32) * factor


def _accumulate(a: Value, b: Value, transpose_a: bool = False, transpose_b: bool = False) -> Value:
    left, right = coded.dequantized_from(a), coded.dequantized_from(b)
    if left and right:
        left = left.transposed() if transpose_a else left
        right = right.transposed() if transpose_b else right
        if coded.suits_product(left, right):
            return coded.to_real(*coded.product(left, right))
    return g.matmul(g.transpose(a) if transpose_a else a, g.transpose(b) if transpose_b else b)
