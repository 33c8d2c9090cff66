"""Reading a product's operands in cells: matrices, implicit im2col, and packed weights."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilework.core.symbols import gcd, is_multiple, same, surely_at_most
from tilework.core.types import DType
from tilework.graph import build as g
from tilework.graph.fused import behind_reshapes
from tilework.graph.value import Value
from tilework.kernels.codegen.block import Block
from tilework.kernels.codegen.expression import Expression
from tilework.kernels.codegen.index import ZERO, Index, broadcast_from, unflatten, variable
from tilework.kernels.codegen.ranges import held, wrapped
from tilework.kernels.codegen.vector import Vector, join, zero
from tilework.kernels.codegen.views import View, view_of
from tilework.kernels.contract.problem import Product
from tilework.ops.movement import Reorder

#: Gives a contiguous copy of a value, made by a launch of its own.
Copy = Callable[[Value], Value]

# Below this many channels, as in an NCHW photo, gathering them costs less than a copy.
_GATHERED_CHANNELS = 4


class Spot(NamedTuple):
    """A row of `a`, or a place along its depth: an element lies at the sum of one of each."""

    address: Index
    #: In the image, for each axis that is padded.
    pixel: tuple[str, ...] = ()


def viewed(value: Value, copy: Copy, suits: Callable[[View], bool]) -> View:
    view = view_of(value)
    if view is None or not suits(view):
        view = view_of(copy(value))
    assert view is not None
    return view


class RowLoader:
    """Reads `a`. A convolution's rows are its windows, and its border is a bounds check."""

    def __init__(self, product: Product, copy: Copy, most_cells: int) -> None:
        self._product, self._conv = product, product.conv
        channels, cell = product.channels, product.cell_depth

        def suits(view: View) -> bool:
            if cell == 1 and surely_at_most(channels, _GATHERED_CHANNELS):
                return True
            return same(view.strides[-1], 1) and view.run(channels, 4) == gcd(channels, 4)

        rows = behind_reshapes(product.a)
        are_rows = isinstance(rows.op, Reorder) and same(rows.shape[-1], channels)
        self._reorder = rows if are_rows and not product.batch_shape else None
        self.view = viewed(product.a if self._reorder is None else rows.inputs[0], copy, suits)
        #: Cells in one access.
        self.piece = self.view.run(channels, most_cells * cell) // cell
        self._unit = self.piece * cell
        padding = self._conv.padding if self._conv else ()
        self._padded = [axis for axis, widths in enumerate(padding) if not same(widths, (0, 0))]

    @property
    def is_padded(self) -> bool:
        return bool(self._padded)

    def row(self, code: Expression, batch: Index, row: Index) -> Spot:
        """A row past the end reads the last again."""
        product = self._product
        row = code.clamped(row, product.rows)
        at = list(unflatten(row, product.row_shape))
        if self._reorder is not None:
            source, order = self._reorder.inputs
            image, place = unflatten(row, self._reorder.shape[:2])
            at = [image, code.index(code.at(order, (place,), 1), source.shape[1])]
        elif self._conv is None:
            at = [*unflatten(batch, product.batch_shape), *at]
        else:
            for axis in (0, 1):
                at[1 + axis] = at[1 + axis] * self._conv.stride[axis] - self._conv.padding[axis][0]
            at.append(batch)
        address = code.pinned(self.view.distance(at) + self.view.offset, unit=self._unit)
        return Spot(address, tuple(code.integer(at[1 + axis]) for axis in self._padded))

    def rows_of_item(self, code: Expression, batch: Index, count: int, gap: int) -> list[Spot]:
        """`count` rows, `gap` apart, from the template's `row`."""
        return [self.row(code, batch, code.ahead("row", i * gap)) for i in range(count)]

    def tap(self, code: Block, tap: Index) -> Spot:
        """The first channel of one cell of the window."""
        if self._conv is None or self._product.taps == 1:
            return Spot(ZERO, ("0",) * len(self._padded))
        cells = unflatten(tap, self._product.window)
        at = [cell * gap for cell, gap in zip(cells, self._conv.dilation, strict=True)]
        address = code.pinned(self.view.distance([ZERO, *at]), unit=self._unit)
        return Spot(address, tuple(code.integer(at[axis]) for axis in self._padded))

    def deeper(self, tap: Spot, cell: Index) -> Spot:
        step = self._product.cell_depth * self.view.strides[-1]
        return tap._replace(address=tap.address + cell * step)

    def place(self, code: Block, cell: Index) -> Spot:
        """The place of a cell, counted through the whole depth."""
        if self._product.taps == 1:
            return self.deeper(self.tap(code, ZERO), cell)
        pieces = self._product.channels // self._unit
        position = code.integer(cell // self.piece)
        tap = code.let("int", 1, code.signature.any_quotient(position, pieces, "tap"), "tap").text
        rest = code.let(
            "int", 1, f"{position} - {tap} * {code.signature.argument('pieces', pieces)}", "i"
        )
        # A tile's last cells may lie beyond the last tap.
        first = self.tap(code, variable(tap, held(cell // self.piece).highest // pieces + 1))
        return self.deeper(first, variable(rest.text, pieces) * self.piece)

    def inside(self, code: Block, row: Spot, place: Spot, guard: str = "") -> str:
        """A `bool` for `guard` and the element being in the image; empty if that is sure."""
        tests = [guard] if guard else []
        for axis, corner, cell in zip(self._padded, row.pixel, place.pixel, strict=True):
            limit = code.signature.argument(
                ("height", "width")[axis], self._product.a.shape[1 + axis]
            )
            tests.append(f"to_uint({corner}) + to_uint({cell}) < to_uint({limit})")
        return code.let("bool", 1, " && ".join(tests), "inside").text if tests else ""

    def each_inside(self, code: Block, rows: Sequence[Spot], place: Spot) -> list[str]:
        return [self.inside(code, row, place) for row in rows]

    def load_each(
        self, code: Block, rows: Sequence[Spot], place: Spot, guards: Sequence[str]
    ) -> list[Vector]:
        return [self.load(code, row, place, x) for row, x in zip(rows, guards, strict=True)]

    def load(self, code: Block, row: Spot, place: Spot, guard: str) -> Vector:
        """One piece. Outside `guard` it is the border's value."""
        cells = _load(
            code, self._product, self.view, row.address + place.address, self.piece, guard
        )
        if not (guard and self.is_padded and self._conv and self._conv.fill):
            return cells
        border = self.border(code).spread(self.piece)
        return code.let(cells.base, cells.lanes, f"{guard} ? {cells} : {border}")

    def load_masked(
        self, code: Block, starts: Sequence[tuple[Index, str]], depth: Index
    ) -> list[Vector]:
        """A piece of each run, with no branch. Unless the run's test holds, it is the border."""
        pieces = []
        for start, inside in starts:
            cells = _load(code, self._product, self.view, start + depth, self.piece, "")
            masked = f"{inside} ? {cells} : {self.border(code).spread(self.piece)}"
            pieces.append(code.let(cells.base, cells.lanes, masked) if inside else cells)
        return pieces

    def border(self, code: Block) -> Vector:
        fill = self._conv.fill if self._conv and self.is_padded else 0
        if not fill:
            return zero(self._product.cell)
        if self._product.cell == "int":
            return Vector(code.signature.argument("border", fill), "int", 1)
        word = code.signature.argument("border", wrapped(fill % 256 * 0x01010101))
        return Vector(f"to_uint({word})", "uint", 1)

    def chunk(self, code: Block, row: Spot, cell: Index, count: int, end: str) -> Vector:
        """`count` cells from `cell`; nothing is read from `end` on."""
        pieces = []
        for first in range(0, count, self.piece):
            place = self.place(code, cell + first)
            guard = self.inside(code, row, place, f"{code.integer(cell + first)} < {end}")
            pieces.append(self.load(code, row, place, guard))
        return code.named(join(pieces))

    def is_whole_chunk(self, dtype: DType) -> bool:
        """Whether one access is 16 bytes that local memory can take as they are."""
        stored = self.view.source.dtype
        return stored.itemsize == dtype.itemsize and self._unit * stored.itemsize == 16

    def copy(self, code: Block, row: Spot, cell: Index, slot: str, exists: str) -> str:
        """Statements that start such a chunk on its way to `tile[slot]`, if its row `exists`."""
        buffer, position, guard = self._whole_chunk(code, row, cell)
        guard += f" && {exists}" * bool(exists)
        copy = f"copy_async(tile, {slot}, {buffer}, {position}, {guard});"
        if not (self.is_padded and self._conv and self._conv.fill):
            return copy
        return f"if ({guard}) {{\n{copy}\n}}\nelse tile[{slot}] = {self.border(code).spread(4)};"

    def words(self, code: Block, row: Spot, cell: Index, dtype: DType) -> Vector:
        """The 16 bytes from `cell` on, as matrix units take them: bytes, or else halves."""
        if self._product.cell == "uint":
            return self.chunk(code, row, cell, 4, "end")
        if not self.is_whole_chunk(dtype):
            halves = [self.chunk(code, row, cell + first, 4, "end") for first in (0, 4)]
            return join([code.packed(part, dtype) for part in halves])
        buffer, position, guard = self._whole_chunk(code, row, cell)
        return code.words(buffer, position, 4, guard)

    def _whole_chunk(self, code: Block, row: Spot, cell: Index) -> tuple[str, str, str]:
        place = self.place(code, cell)
        guard = self.inside(code, row, place, f"{code.integer(cell)} < end")
        storage = code.signature.storage(self.view.source)
        position = code.integer((row.address + place.address + storage.offset) // self._unit)
        return storage.buffer, position, guard


class ColumnLoader:
    """Reads `b` as `[*batch, panels, cells, panel, cell_depth]`, which is how weights are packed.

    A CPU streams narrow panels through its cache, and a GPU has one panel. Neither need be as wide
    as a tile, so one copy of the weights serves every tiling.
    """

    def __init__(self, product: Product, copy: Copy, lanes: int, panel: int | None) -> None:
        self._product, self._lanes = product, lanes
        self.columns = -(-product.columns // (panel or lanes)) * (panel or lanes)
        self._panel, self._has_panels = panel or self.columns, panel is not None
        *batch, _, _ = product.b.shape
        padded = g.pad_axis(product.b, -1, 0, self.columns - product.columns)
        panels = self.columns // self._panel
        split = g.reshape(padded, (*batch, product.cells, product.cell_depth, panels, self._panel))
        rank = len(batch)
        self.packed = g.transpose(split, [*range(rank), rank + 2, rank, rank + 3, rank + 1])

        def suits(view: View) -> bool:
            unit = lanes * product.cell_depth
            inner = same(view.strides[-2:], (product.cell_depth, int(product.cell_depth > 1)))
            streams = panel is None or surely_at_most(view.strides[-3], 4 * panel)
            aligned = all(is_multiple(x, unit) for x in (view.offset, *view.strides[:-2]))
            return inner and aligned and (streams or self.packed.is_constant)

        self.view = viewed(self.packed, copy, suits)

    def column(self, code: Block, batch: Index, column: Index) -> Index:
        """The address of a vector's first cells. A column past the end reads the last again."""
        if column.terms:
            column = code.clamped(column, self.columns, self._lanes)
        panel = column // self._panel if self._has_panels else ZERO
        return self._start(code, batch, panel, column - panel * self._panel)

    def _start(self, code: Block, batch: Index, panel: Index, column: Index) -> Index:
        batches = unflatten(batch, self._product.batch_shape)
        at = (*broadcast_from(batches, self.packed.shape[:-4]), panel, ZERO, column)
        unit = self._lanes * self._product.cell_depth
        return code.pinned(self.view.distance(at) + self.view.offset, unit=unit)

    def columns_of_item(self, code: Block, batch: Index, count: int, gap: int) -> list[Index]:
        """The addresses of `count` vectors, `gap` apart, from the template's `column`."""
        if not self._has_panels or count * self._lanes != self._panel:
            vectors = (code.ahead("column", i * gap) for i in range(count))
            return [self.column(code, batch, vector * self._lanes) for vector in vectors]
        first = self._start(code, batch, variable("column_tile", self.columns // self._panel), ZERO)
        return [first + i * self._lanes * self._product.cell_depth for i in range(count)]

    def address(self, column: Index, cell: Index) -> Index:
        return column + cell * self.view.strides[-3]

    def load(self, code: Block, column: Index, cell: Index, guard: str = "") -> Vector:
        return _load(code, self._product, self.view, self.address(column, cell), self._lanes, guard)

    def load_neighbours(self, code: Block, at: Index, lanes: int) -> list[Vector]:
        """The columns from an address on, as several vectors."""
        starts = (at + x * self._product.cell_depth for x in range(0, self._lanes, lanes))
        return [_load(code, self._product, self.view, x, lanes, "") for x in starts]

    def load_each(self, code: Block, columns: Sequence[Index], cell: Index) -> list[Vector]:
        return [self.load(code, column, cell) for column in columns]


def _load(code: Block, product: Product, view: View, at: Index, cells: int, guard: str) -> Vector:
    storage = code.signature.storage(view.source)
    if product.cell != "uint":
        return code.load_run(storage, at, cells, guard)
    return code.words(
        storage.buffer,
        code.integer((at + storage.offset) // (product.cell_depth * cells)),
        cells,
        guard,
    )
