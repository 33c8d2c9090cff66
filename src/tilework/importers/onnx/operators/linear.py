"""Matrix products and determinants."""

from tilework.core.errors import InputError
from tilework.core.types import real_type
from tilework.graph import build as g
from tilework.graph.value import Value
from tilework.importers.onnx.arguments import as_exact_real
from tilework.importers.onnx.operators import coded
from tilework.importers.onnx.operators.generators import counting
from tilework.importers.onnx.registry import operator
from tilework.importers.tracing import count_layers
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
    if b.ndim != 2:
        raise InputError(f"B {b.shape} must be a matrix")
    total = _scaled(_accumulate(a, b, transA and a.ndim > 1, transB), alpha)
    if c is not None and beta:
        term = _scaled(g.widen(c), beta)
        if broadcast_shapes(total.shape, term.shape) != total.shape:
            raise InputError(f"C {c.shape} does not broadcast to the product's {total.shape}")
        if total.dtype != term.dtype:
            total, term = g.as_reals(as_exact_real(total), as_exact_real(term))
        total = coded.exactly("add", total, term) if coded.dequantized_from(a) else total + term
    return g.convert(total, a.dtype)


@operator("Det")
def det(x: Value) -> Value:
    """Gaussian elimination, with the largest entry of each column as its pivot."""
    *batch, size, columns = x.shape
    if size != columns:
        raise InputError(f"the matrices {x.shape} are not square")
    count_layers(size)
    rest, product = g.widen(x), g.full((*batch, 1, 1), 1, real_type(x.dtype))
    for rows in range(size, 0, -1):
        best = g.reduce(
            "argmax", g.elementwise("abs", g.slice_axis(rest, -1, 0, 1)), -2, keepdims=True
        )
        chosen = g.equal(counting(rows, 1), best)
        pivot_row = g.reduce("sum", g.where(chosen, rest, 0), -2, keepdims=True)
        pivot = g.slice_axis(pivot_row, -1, 0, 1)
        product = product * g.where(best > 0, -pivot, pivot)
        others = g.slice_axis(g.where(chosen, g.slice_axis(rest, -2, 0, 1), rest), -2, 1, None)
        ratios = g.slice_axis(others, -1, 0, 1) / g.where(g.equal(pivot, 0), 1, pivot)
        rest = g.slice_axis(others - ratios * pivot_row, -1, 1, None)
    return g.convert(g.reshape(product, batch), x.dtype)


def _scaled(x: Value, factor: float) -> Value:
    if factor == 1:
        return x
    return x * factor if factor.is_integer() else as_exact_real(x) * factor


def _accumulate(a: Value, b: Value, transpose_a: bool = False, transpose_b: bool = False) -> Value:
    left, right = coded.dequantized_from(a), coded.dequantized_from(b)
    if left and right:
        left = left.transposed() if transpose_a else left
        right = right.transposed() if transpose_b else right
        if coded.suits_product(left, right):
            return coded.to_real(*coded.product(left, right))
    a = g.move_axis(a, -1, -2) if transpose_a else a
    return g.matmul(a, g.transpose(b) if transpose_b else b)
