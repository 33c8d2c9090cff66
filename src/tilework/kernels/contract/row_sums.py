"""Sums along the rows of a tensor, which a product on matrix units makes for its epilogue."""

from collections.abc import Sequence

from tilework.core.types import FLOAT16
from tilework.graph.fused import Fused, behind_reshapes, behind_widening
from tilework.graph.value import Value, ancestry
from tilework.kernels.codegen.expression import Expression
from tilework.kernels.codegen.index import ZERO, Index, lane_index, unflatten
from tilework.kernels.codegen.packing import unpack
from tilework.kernels.codegen.vector import Vector
from tilework.kernels.contract.problem import Product
from tilework.ops.movement import Slice
from tilework.ops.reduction import Reduce


def row_sums_of(step: Fused) -> list[Value]:
    return [x for x in step.anchors if isinstance(x.op, Reduce)]


class RowSums:
    """Each sum's terms follow from a tensor of halves, and from the first element of its row."""

    def __init__(self, sums: Sequence[Value], product: Product) -> None:
        self.sums, self._rows = sums, product.rows
        (self._first,) = (x for x in ancestry(sums) if isinstance(x.op, Slice))
        self._source = self._first.inputs[0]
        self.length = self._source.shape[-1]
        #: It is the product's left operand, whose tiles are in local memory anyway.
        self.in_tiles = behind_reshapes(behind_widening(self._source)) is behind_reshapes(product.a)

    def row(self, code: Expression, distance: int, word: str) -> tuple[Index, Vector]:
        """A row that the work-item copies from, and its first element, from `word` if given."""
        row = code.clamped(code.ahead("tile_row", distance), self._rows)
        if word:
            return row, code.let("float", 1, unpack(word, FLOAT16, 1))
        return row, code.at(self._first, self._at(row, ZERO), 1)

    def terms(
        self, code: Expression, row: Index, first: Vector, chunk: Index, words: Vector | None
    ) -> list[Vector]:
        """For each sum, what eight elements add to it. They are read unless `words` has them."""
        halves = []
        for half in (0, 1):
            at = self._at(row, chunk * 8 + half * 4 + lane_index(4))
            given = {self._first: first}
            if words is not None:
                floats = unpack(words.part(2 * half, 2).text, FLOAT16, 4)
                given[self._source] = code.let("float", 4, floats)
            halves.append([code.at(x.inputs[0], at, 4, given) for x in self.sums])
        fours = (code.let("float", 4, f"{x} + {y}") for x, y in zip(*halves, strict=True))
        return list(map(code.quad_sum, fours))

    def found(self, name: str) -> dict[Value, Vector]:
        """The sums, from a variable with a lane for each."""
        return {x: Vector(name, "float", 4).part(i) for i, x in enumerate(self.sums)}

    def _at(self, row: Index, column: Index) -> tuple[Index, ...]:
        return *unflatten(row, self._source.shape[:-1]), column
