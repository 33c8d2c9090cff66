"""The `registers` schedule on a GPU whose local memory is only a cache.

Such a GPU has few registers and slow integers, so the innermost loop only reads and multiplies.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tilework.core.symbols import gcd, is_multiple, is_open
from tilework.core.types import FLOAT16
from tilework.graph.value import Value
from tilework.kernels.codegen.block import Block
from tilework.kernels.codegen.index import ZERO, Index
from tilework.kernels.codegen.ranges import wrapped
from tilework.kernels.contract.epilogue import copier
from tilework.kernels.contract.loaders import ColumnLoader, RowLoader, Spot
from tilework.kernels.contract.problem import Product
from tilework.kernels.contract.sums import Sums
from tilework.kernels.contract.tiles import Tiles, Tiling
from tilework.kernels.family import Family

# A line of the cache, in cells.
_PANEL = 16
# More copies of an epilogue's operators than this are made by a loop.
_MOST_UNROLLED = 64
# Rounding to halves may take as long as so many of them.
_PACKING = 8


def panel_of(product: Product, tiling: Tiling) -> int | None:
    """Weights lie in narrow panels, so that a literal tells how far apart their cells are."""
    if not product.b.is_constant:
        return None
    columns = int(product.columns)
    widest = _PANEL if columns % _PANEL == 0 or columns > 8 * _PANEL else 8 if columns > 4 else 4
    return max(widest, tiling.vectors * tiling.lanes)


class Walk(NamedTuple):
    """How a work-item goes along a run, in cells."""

    length: int
    #: In one read of `a`, and in one iteration.
    piece: int
    unroll: int


def walk_of(product: Product, tiling: Tiling, registers: int) -> Walk:
    """An iteration is near the tiling's, and where possible divides the run."""
    length, wanted = product.cells // product.runs, tiling.unroll
    piece = gcd(product.cells // product.taps, min(wanted, 4))
    if tiling.splits > 1:
        return Walk(length, piece, gcd(wanted, length))
    near = () if is_open(length) else range(piece, 3 * wanted // 2 + 1, piece)
    whole = [x for x in near if length % x == 0 and 4 * x >= 3 * min(wanted, length)]
    whole = [x for x in whole if x <= wanted or registers_for(product, tiling, x) <= registers]
    return Walk(length, piece, min(whole, key=lambda x: abs(x - wanted), default=wanted))


def registers_for(product: Product, tiling: Tiling, unroll: int) -> int:
    """Sums, operands on their way, and addresses. It follows what Mesa's compilers take."""
    sums = tiling.sums * (2 if product.unpacks or product.in_pairs else 1)
    operands = tiling.rows * (min(unroll, 4) + 3) + 8 * tiling.vectors + unroll
    widens = product.cell == "float" and product.b.dtype.itemsize == 2
    operands += 4 * tiling.vectors * widens
    if product.is_masked and unroll > 4 and tiling.rows > 1:
        # Each row's mask stays while the reads of several pieces are on their way.
        operands += tiling.rows + (widens or tiling.slices > 1)
    return sums + operands + 14 * product.unpacks


class DirectTiles(Tiles):
    """A work-item's vectors are neighbours. Its loop goes along a run of `a`'s memory."""

    def __init__(self, family: Family, product: Product, tiling: Tiling) -> None:
        product = product.with_border(copier(family)) if product.has_border else product
        super().__init__(family, product, tiling)
        self.length, piece, self.unroll = walk_of(product, tiling, family.capabilities.registers)
        self.a = RowLoader(product, copier(family), piece)
        self.has_tail = not is_multiple(self.length, self.unroll)
        self.span = tiling.vectors * tiling.lanes
        self.b = ColumnLoader(product, copier(family), self.span, panel_of(product, tiling))

    def launch(self) -> Value:
        product, tiling, step = self.product, self.tiling, self.family.step
        packs = (
            step.root.dtype == FLOAT16 and "even_halves" not in self.family.capabilities.features
        )
        operators = 0 if self.epilogue.is_raw else len(step.nodes) + _PACKING * packs
        is_long = operators * tiling.rows * tiling.vectors > _MOST_UNROLLED
        return self.render(
            "direct",
            self.b.view.source,
            self.a,
            sums=Sums(product, tiling.rows, tiling.vectors, in_floats=True),
            # Unrolled, a quantized layer keeps its multipliers in registers from row to row.
            finishes_in_loop=is_long or product.accumulator == "int",
        )

    def starts(self, code: Block, rows: Sequence[Spot], run: Index) -> list[tuple[Index, str]]:
        """Of each row's run, and whether it is in the image. One outside reads the first pixel."""
        place = self.a.tap(code, run * (self.product.taps // self.product.runs))
        unit, found = self.a.piece * self.product.cell_depth, []
        for row in rows:
            start, inside = row.address + place.address, self.a.inside(code, row, place)
            if inside:
                choices = (code.integer(x // unit) for x in (start, ZERO + self.a.view.offset))
                start = code.ahead("{} ? {} : {}".format(inside, *choices), 0) * unit
            found.append((code.pinned(start, self.a.view.source.size, unit), inside))
        return found

    def advance(self, code: Block, cells: int) -> str:
        """What so many cells add to the position in `b`. It may wrap once the loop is over."""
        step = cells * self.b.view.strides[-3] // (self.span * self.product.cell_depth)
        if self.product.b.is_constant:
            return f"{step}u"
        return f"to_uint({code.signature.word('advance', wrapped(step), 'advance')})"
