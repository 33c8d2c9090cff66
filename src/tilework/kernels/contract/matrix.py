"""The schedule for matrix units, on which warps of 32 work-items multiply halves or bytes."""

from functools import cached_property

from tilework.core.capabilities import Capabilities
from tilework.core.symbols import is_multiple
from tilework.graph import build as g
from tilework.graph.fused import widens_halves
from tilework.graph.passes.halves import may_round_input
from tilework.graph.value import Value
from tilework.kernels.codegen.arithmetic import plus
from tilework.kernels.codegen.buffers import Storage
from tilework.kernels.codegen.expression import Expression
from tilework.kernels.codegen.index import Index, broadcast_from, unflatten
from tilework.kernels.codegen.vector import Vector, join
from tilework.kernels.codegen.views import View, view_of
from tilework.kernels.contract.epilogue import Epilogue, copier
from tilework.kernels.contract.loaders import RowLoader, viewed
from tilework.kernels.contract.problem import Product
from tilework.kernels.contract.row_sums import RowSums, row_sums_of
from tilework.kernels.contract.tiles import Tiles, Tiling
from tilework.kernels.family import Family

_CHUNK_BYTES = 16


class MatrixTiling(Tiling):
    """Items are warps. One has `rows` tiles of 16 rows by `vectors` tiles of 8 columns.

    `lanes` is the number of cells in 16 bytes, and one instruction takes twice that.
    """

    @property
    def height(self) -> int:
        return 16 * self.rows * self.row_items

    @property
    def width(self) -> int:
        return 8 * self.vectors * self.column_items

    @property
    def group_size(self) -> int:
        return self.subgroup_size * self.row_items * self.column_items * self.slices

    @property
    def drains(self) -> bool:
        """A warpgroup with few stages awaits its products at once, to free one for a copy."""
        return self.stages <= (4 if self.sums <= 64 else 3)

    @property
    def ahead(self) -> int:
        """Tiles on their way. A warpgroup's units may still be reading the last but one."""
        return self.stages - (2 if self.schedule == "warpgroup" and not self.drains else 1)

    @property
    def stage_vectors(self) -> int:
        return (self.height + self.width) * self.depth // self.lanes

    @property
    def local_vectors(self) -> int:
        merged = (self.slices > 1) * self.slices * self.height * self.width // 4
        return max(self.stages * self.stage_vectors, merged)


def chunk_cells(product: Product, device: Capabilities) -> int | None:
    """The cells in 16 bytes, if the device's matrix units can take this product."""
    if not ("matrix" in device.features or device.matrix_shape(product.operands)):
        return None
    if product.cell == "uint":
        return None if product.in_pairs or product.unpacks else 4
    # A photo may be rounded to halves on the way, if the model is stored in halves.
    weights = product.anchor.inputs[1]
    in_halves = widens_halves(weights) and not weights.is_constant and product.b.is_constant
    rounds = in_halves and may_round_input(product.anchor)
    halves = product.cell == "float" and product.b.dtype.itemsize == 2
    return 8 if halves and (product.a.dtype.itemsize == 2 or rounds) else None


class MatrixTiles(Tiles):
    template = "units"
    #: The weights pass through registers, as `line_words` gives them.
    unpacks = False

    def __init__(self, family: Family, product: Product, tiling: Tiling) -> None:
        super().__init__(family, product, tiling)
        self._chunk = _CHUNK_BYTES // product.b.dtype.itemsize
        view = None if product.b.is_constant else view_of(product.b)
        #: Halves that lie row by row are transposed as they leave local memory, not by a copy.
        self.transposes = (
            view is not None
            and product.cell == "float"
            and tiling.width in (64, 128, 256)
            and (tiling.schedule != "warpgroup" or tiling.vectors % 8 == 0)
            and view.run(product.columns, self._chunk) == self._chunk
        )

    @cached_property
    def interleaved(self) -> int:
        """Tiles whose columns are interleaved, so that a work-item's results are neighbours."""
        return 1 if self.transposes else 4 if self.tiling.vectors % 4 == 0 else 2

    @cached_property
    def epilogue(self) -> Epilogue:
        return Epilogue(self.family, self.shape, 2 * self.interleaved, self.splits, 2)

    @cached_property
    def row_sums(self) -> RowSums | None:
        sums = row_sums_of(self.family.step)
        return RowSums(sums, self.product) if sums else None

    def sums_of_row(self, distance: int) -> dict[Value, Vector]:
        return self.row_sums.found(f"row_sums_{distance}_") if self.row_sums else {}

    def launch(self) -> Value:
        product, copy = self.product, copier(self.family)
        b = product.b
        if not self.transposes:
            b = g.pad_axis(g.move_axis(b, -1, -2), -1, 0, -product.depth % self._chunk)

        def suits(view: View) -> bool:
            return view.run(b.shape[-1], self._chunk) == self._chunk

        view = viewed(b, copy, suits)
        batch = broadcast_from(unflatten(self.batch, product.batch_shape), b.shape[:-2])
        return self.render(
            self.template,
            view.source,
            a=RowLoader(
                product, copy, min(self.tiling.lanes, _CHUNK_BYTES // product.a.dtype.itemsize)
            ),
            b=view,
            b_origin=view.distance(batch) + view.offset,
            chunk_elements=self._chunk,
        )

    def row_exists(self, code: Expression, distance: int) -> str:
        """Asynchronous copies pass no cache of the compute unit's. If all those beyond an edge
        read its last line again, they would queue for that one place in memory.
        """
        if is_multiple(self.product.rows, self.tiling.height):
            return ""
        return (
            f"{plus('tile_row', distance)} < {code.signature.argument('rows', self.product.rows)}"
        )

    def copied_lines(
        self, code: Expression, origin: Index, stride: int, chunks: int
    ) -> list[tuple[int, Vector, str, Index, str]]:
        """For each line of `b` that it copies: its distance, number, condition and address, and
        the test of its column, as `row_exists` has of a row.
        """
        tiling, columns, together, copies = self.tiling, self.product.columns, self.interleaved, []
        count, at_once = (
            tiling.depth if self.transposes else tiling.width,
            tiling.group_size // chunks,
        )
        for first in range(0, count, at_once):
            line = code.let("int", 1, f"({self.copied_line(chunks)}) + {first}", "i")
            if self.transposes:
                wanted_column = code.ahead(f"column_tile * {chunks} + b_chunk", 0) * 8
                column = code.clamped(wanted_column, columns, 8)
            else:
                shuffled = (
                    line.text
                    if together == 1
                    else (
                        f"({line} & ~{8 * together - 1}) + ({line} & 6) * {together}"
                        f" + (({line} >> 2) & {2 * together - 2}) + ({line} & 1)"
                    )
                )
                wanted_column = code.ahead(f"column_tile * {tiling.width} + {shuffled}", 0)
                column = code.clamped(wanted_column, columns) * stride
            wanted = f"{line} < {count}" if first + at_once > count else ""
            address, exists = code.pinned(origin + column, unit=self._chunk), ""
            if self.template == "units" and not is_multiple(columns, tiling.width):
                limit = code.signature.argument("weight_columns", columns)
                exists = f"{code.integer(wanted_column)} < {limit}"
            copies.append((first, line, wanted, address, exists))
        return copies

    def line_chunk(
        self, code: Expression, origin: Index, line: Vector, cell: Index, stride: int
    ) -> tuple[str, str]:
        """Where the chunk of such a line lies in tile number `copied`, and whether it exists."""
        depth, step = cell, self.product.cell_depth
        if self.transposes:
            depth = code.ahead(f"copied * {self.tiling.depth} + {line}", 0, self.cell_reach)
            step = stride
        return code.integer((origin + depth * step) // self._chunk), f"{code.integer(depth)} < end"

    def line_words(
        self, code: Expression, b: Storage, origin: Index, line: Vector, cell: Index, stride: int
    ) -> Vector:
        position, guard = self.line_chunk(code, origin, line, cell, stride)
        return code.words(b.buffer, position, 4, guard)

    def neighbours(self, code: Expression, row: int, first: int) -> list[Vector]:
        """A work-item's sums in one row of the interleaved tiles from `first` on."""
        pairs = [
            Vector(f"acc_{row // 2}_{tile}_", self.product.accumulator, 4).part(row % 2 * 2, 2)
            for tile in range(first, first + self.interleaved)
        ]
        return [code.named(join(pairs[i : i + 2])) for i in range(0, len(pairs), 2)]
