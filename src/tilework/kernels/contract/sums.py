"""A work-item's multiplications, and the partial sums that some of them go through."""

from collections.abc import Sequence

from tilework.core.types import DType, extremes
from tilework.kernels.codegen.block import Block
from tilework.kernels.codegen.vector import Vector, suffix
from tilework.kernels.contract.problem import Product

#: Products in a sum of halves. Its error, 6e-4 of its size, grows with their square root.
HALF_TERMS = 16
_EXACT_IN_A_FLOAT = 1 << 24


class Sums:
    """Halves, and bytes that are multiplied `in_floats`, are summed for only `most_cells`."""

    def __init__(self, product: Product, rows: int, vectors: int, in_floats: bool = False) -> None:
        self._product = product
        self._in_floats = in_floats and product.unpacks
        self.most_cells = HALF_TERMS if product.in_pairs else 0
        if self._in_floats:
            largest = _largest(product.a.dtype) * _largest(product.b.dtype)
            self.most_cells = _EXACT_IN_A_FLOAT // largest // product.cell_depth
        self._places = [f"{i}_{j}_" for i in range(rows) for j in range(vectors)]

    def begin(self) -> str:
        """Declares the partial sums, if there are any."""
        kind = "float4" if self._in_floats else "uint4"
        return "\n".join(f"{kind} part_{x} = make_{kind}(0);" for x in self._partial)

    def end(self) -> str:
        word = "to_int" if self._in_floats else "pair_totals"
        return "\n".join(f"acc_{x} += {word}4(part_{x});" for x in self._partial)

    def watch(self, code: Block) -> str:
        """A sum of halves may overflow where the step's result would not show it."""
        if not self._product.in_pairs:
            return ""
        code.signature.watches_sums = True
        sizes = " + ".join(f"absolute4(acc_{x})" for x in self._places)
        return f"float4 sizes = {sizes};\nuint sum_bits = to_bits(dot(sizes, make_float4(1)));"

    def multiply(self, code: Block, cells: Sequence[Vector], vectors: Sequence[Vector]) -> str:
        """Adds each row's cell of `a` times each vector of `b`."""
        if not self._product.unpacks:
            return self._each(cells, vectors, code)
        statements = []
        for number in range(self._product.cell_depth):
            left = [self._byte(code, x, number, self._product.a.dtype) for x in cells]
            right = [self._byte(code, x, number, self._product.b.dtype) for x in vectors]
            statements.append(self._each(left, right, code))
        return "\n".join(statements)

    @property
    def _partial(self) -> list[str]:
        return self._places if self.most_cells else []

    def _each(self, cells: Sequence[Vector], vectors: Sequence[Vector], code: Block) -> str:
        name = "part" if self.most_cells else "acc"
        statement = multiply_add_mixed if self._product.mixes else multiply_add
        products = (
            statement(self._product, f"{name}_{i}_{j}_", a, b)
            for i, a in enumerate(cells)
            for j, b in enumerate(vectors)
        )
        return "\n".join([code.flush(), *products])

    def _byte(self, code: Block, words: Vector, number: int, dtype: DType) -> Vector:
        n, base = suffix(words.lanes), "float" if self._in_floats else "int"
        if dtype.kind == "i":
            byte = f"to_int{n}({words} << {24 - 8 * number}u) >> 24"
        else:
            byte = f"({words} >> {8 * number}u) & 255u"
        return code.let(base, words.lanes, f"to_{base}{n}({byte})")


def multiply_add(product: Product, total: str, a: Vector, b: Vector) -> str:
    """The statement that adds one cell of `a` times each cell of `b` to `total`."""
    if b.base != "uint":
        return f"{total} += {a} * {b};"
    word = "half_products" if product.in_pairs else f"dots_{product.signs}"
    return f"{total} = {word}{b.lanes}({a}, {b}, {total});"


def multiply_add_mixed(product: Product, total: str, a: Vector, b: Vector) -> str:
    """As `multiply_add`, where the product `mixes`. The caller takes off what a flip adds."""
    words = f"{a.spread(b.lanes)}{' ^ 0x80808080u' * product.flips}"
    unsigned, signed = (words, b) if product.signs[1] == "s" else (b, words)
    return f"{total} = mixed_dots{b.lanes}({unsigned}, {signed}, {total});"


def _largest(dtype: DType) -> int:
    return int(max(map(abs, extremes(dtype))))
