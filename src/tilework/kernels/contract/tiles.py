"""How a product is cut among groups and work-items, and what its template is given."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from tilework.core.symbols import gcd, is_open, same, surely_at_most
from tilework.graph.value import Value
from tilework.kernels.codegen.arithmetic import over
from tilework.kernels.codegen.buffers import Storage
from tilework.kernels.codegen.expression import Expression
from tilework.kernels.codegen.index import Index, variable
from tilework.kernels.codegen.signature import Signature
from tilework.kernels.codegen.vector import Vector, lane_of
from tilework.kernels.contract.epilogue import Epilogue, copier
from tilework.kernels.contract.loaders import ColumnLoader, RowLoader, Spot
from tilework.kernels.contract.problem import Product
from tilework.kernels.contract.sums import Sums, multiply_add_mixed
from tilework.kernels.family import Family, ceil_div, type_tag

# More separate stores than this in one work-item compile slowly.
MOST_STORES = 48


class Tiling(NamedTuple):
    #: "registers" reads operands straight from memory; "staged" shares them through local memory,
    #: and "matrix", "warpgroup" and "cooperative" do that for the matrix units.
    #: "blocks" is as "registers", for block-quantized weights.
    schedule: str
    #: A work-item's accumulators: `rows` by `vectors` of `lanes`.
    rows: int
    vectors: int
    lanes: int
    #: A group is `slices` layers of `row_items` by `column_items`. Each takes part of the depth.
    row_items: int
    column_items: int
    slices: int
    #: Cells of the depth that a slice takes in one iteration.
    unroll: int
    #: Tiles that local memory holds at once.
    stages: int
    #: Parts of the depth that go to different groups.
    splits: int
    #: Neighbouring groups share their columns rather than their rows.
    rows_first: bool = False
    #: A staged tile of `a` is stored transposed, so that one read gives four rows of one cell.
    transposes: bool = False
    #: On matrix units, the work-items that act as one item.
    subgroup_size: int = 32
    #: The side of the tiles of a Winograd convolution, whose product the other fields describe.
    winograd: int = 0
    #: So many of the operands, `a` first, are read through images.
    images: int = 0

    @property
    def height(self) -> int:
        return self.rows * self.row_items

    @property
    def width(self) -> int:
        return self.vectors * self.lanes * self.column_items

    @property
    def group_size(self) -> int:
        return self.row_items * self.column_items * self.slices

    @property
    def depth(self) -> int:
        return self.unroll * self.slices

    @property
    def sums(self) -> int:
        """Those that a work-item holds."""
        return self.height * self.width * self.slices // self.group_size

    @property
    def row_distances(self) -> list[int]:
        """Of a work-item's rows from its first. Work-items alternate, a row or four at a time."""
        run = 4 if self.transposes else 1
        return [i // run * run * self.row_items + i % run for i in range(self.rows)]

    @property
    def pitch(self) -> int:
        """Vectors from one line of a staged tile to the next: neighbours get different banks."""
        if self.transposes:
            return self.height // 4 + 1
        chunks = self.depth // 4
        return chunks + (chunks % 2 == 0 and (chunks >= 8 or self.column_items < 8))

    @property
    def stage_vectors(self) -> int:
        lines = self.depth if self.transposes else self.height
        return lines * self.pitch + self.depth * self.width // 4

    @property
    def local_vectors(self) -> int:
        merged = (self.slices - 1) * self.height * self.width // self.lanes
        return max(self.stages * self.stage_vectors, merged)


class Tiles:
    """One tiling of one product."""

    def __init__(
        self, family: Family, product: Product, tiling: Tiling, panel: int | None = None
    ) -> None:
        """`panel` is the width of the panels that `b` is read in, if it has several."""
        self.family, self.product, self.tiling, self._panel = family, product, tiling, panel
        self.share = ceil_div(ceil_div(product.cells, tiling.splits), tiling.depth) * tiling.depth
        # Of an open depth, the last splits may get nothing.
        self.splits = tiling.splits if is_open(self.share) else ceil_div(product.cells, self.share)
        self.row_tiles = ceil_div(product.rows, tiling.height)
        self.column_tiles = ceil_div(product.columns, tiling.width)
        #: Work-items count columns and cells past the ends, but never as far as these.
        self.column_reach = self.column_tiles * tiling.width
        beyond = tiling.stages + 2 + self.splits * is_open(self.share)
        self.cell_reach = product.cells + beyond * tiling.depth + tiling.group_size
        outer = (product.rows, product.batches) if product.conv else (product.batches, product.rows)
        self.shape = (*outer, product.columns)
        self.batch, self.split = variable("batch", product.batches), variable("split", self.splits)

    @cached_property
    def epilogue(self) -> Epilogue:
        lanes, narrowest = self.tiling.lanes, ceil_div(self.tiling.sums, MOST_STORES)
        return Epilogue(self.family, self.shape, lanes, self.splits, min(narrowest, lanes))

    def launch(self) -> Value:
        family, product, tiling = self.family, self.product, self.tiling
        singly = family.capabilities.broadcasts_loads and product.a.dtype.itemsize != 2
        most_cells = 1 if singly else min(tiling.unroll, 4)
        a = RowLoader(product, copier(family), most_cells)
        b = ColumnLoader(product, copier(family), tiling.lanes, self._panel)
        sums = Sums(product, tiling.rows, tiling.vectors)
        return self.render(tiling.schedule, b.view.source, a=a, b=b, sums=sums)

    @property
    def axes(self) -> list[tuple[str, int]]:
        """What the work-groups count through, fastest first."""
        sides = [("column_tile", self.column_tiles), ("row_tile", self.row_tiles)]
        others = [("batch", self.product.batches), ("split", self.splits)]
        return sides[:: -1 if self.tiling.rows_first else 1] + [
            x for x in others if not same(x[1], 1)
        ]

    def unroll_within_taps(self, piece: int) -> int:
        """The most cells, up to the tiling's, that never run from one tap into the next."""
        per_tap = self.product.cells // self.product.taps
        if not is_open(per_tap) and per_tap < 4 and self.tiling.slices == self.splits == 1:
            return per_tap
        return max(gcd(self.tiling.unroll, per_tap), piece)

    def _rounds(self, count: int, at_once: int, counter: str) -> list[tuple[int, str]]:
        """Where each round of a work-group's copies starts, and the test of a last, partial one."""
        return [
            (first, f"{counter} < {count - first}" if first + at_once > count else "")
            for first in range(0, count, at_once)
        ]

    def copied_line(self, chunks: int) -> str:
        """The first that a work-item copies from, if lines have so many chunks."""
        return over("item_index()", chunks)

    def copied_rows(
        self, code: Expression, a: RowLoader, chunks: int
    ) -> list[tuple[int, str, Spot]]:
        """The distance, the condition and the place of each row that a work-item copies from."""
        rounds = self._rounds(self.tiling.height, self.tiling.group_size // chunks, "copied_row")
        return [
            (first, wanted, a.row(code, self.batch, code.ahead("tile_row", first)))
            for first, wanted in rounds
        ]

    def copied_vectors(
        self, code: Expression, b: ColumnLoader
    ) -> list[tuple[int, str, Index, str]]:
        """The same for the vectors of a staged `b`, each with its line of the tile."""
        size, vectors, copies = self.tiling.group_size, self.tiling.width // 4, []
        for first, wanted in self._rounds(self.tiling.depth * vectors, size, "item_index()"):
            skipped, rest = (first // vectors, 0) if size % vectors == 0 else (0, first)
            item = f"item_index() + {rest}"
            line = code.let("int", 1, code.signature.quotient(item, vectors, True), "i")
            column = code.let("int", 1, f"(column_tile - {line}) * {vectors} + {item}", "i")
            address = b.column(code, self.batch, code.ahead(column.text, 0) * 4)
            copies.append((first, wanted, address, f"{line} + {skipped}"))
        return copies

    def staged_operands(self, k: int) -> tuple[list[Vector], list[Vector]]:
        """The template's names for cell `k` of a chunk: in each row, and in each vector."""
        tiling, cell = self.tiling, self.product.cell
        places = (
            (f"a_{k}_{i // 4}_", i % 4) if tiling.transposes else (f"a_{i}_", k)
            for i in range(tiling.rows)
        )
        cells = [Vector(name, cell, 4).part(lane) for name, lane in places]
        return cells, [Vector(f"b_{k}_{j}_", cell, 4) for j in range(tiling.vectors)]

    @property
    def weights_tag(self) -> str:
        return type_tag(self.product.b.dtype)

    @property
    def mergers(self) -> int:
        """The slices that each add up some of the others, before the first adds up those."""
        return 1

    def last_merges(self, signature: Signature) -> str:
        """How many sums the first slice adds to its own."""
        return str((self.mergers if self.mergers > 1 else self.tiling.slices) - 1)

    @cached_property
    def accumulators(self) -> list[str]:
        """The names of those that slices add up."""
        return [
            f"acc_{i}_{j}_" for i in range(self.tiling.rows) for j in range(self.tiling.vectors)
        ]

    def signature(self, weights: Value) -> Signature:
        return self.epilogue.signature(weights)

    def render(self, template: str, weights: Value, a: RowLoader, **fields: object) -> Value:
        product, tiling = self.product, self.tiling
        signature = self.signature(weights)
        signature.read_as_images([a.view.source, weights][: tiling.images])
        kind = "matmul" if product.conv is None else "conv"
        launch = signature.launch(
            f"contract/{template}.jinja",
            f"{kind}_{self.weights_tag}_{tiling.schedule}_{tiling.height}x{tiling.width}",
            self.epilogue.form,
            self.row_tiles * self.column_tiles * product.batches * self.splits,
            tiling.group_size,
            code=Expression(signature),
            product=product,
            tiling=tiling,
            tiles=self,
            a=a,
            variable=variable,
            Vector=Vector,
            lane_of=lane_of,
            multiply_add_mixed=multiply_add_mixed,
            same=same,
            surely_at_most=surely_at_most,
            **fields,
        )
        return self.epilogue.finish(launch)

    def store(
        self,
        code: Expression,
        result: Storage,
        row: Index,
        column: Index,
        totals: Sequence[Vector],
        beside: Mapping[Value, Vector] | None = None,
    ) -> str:
        """Statements for consecutive accumulators. Those past an edge are computed, not stored."""
        product, epilogue = self.product, self.epilogue
        rows = code.signature.argument("rows", product.rows)
        columns = code.signature.argument("columns", epilogue.columns)
        line = code.clamped(row, product.rows)
        if product.conv is None:
            line += self.batch * product.rows
        else:
            line = line * product.batches + self.batch
        lanes = min(epilogue.piece, totals[0].lanes)
        parts = [x.part(first, lanes) for x in totals for first in range(0, x.lanes, lanes)]
        together, stores = epilogue.piece // lanes, []
        for first in range(0, len(parts), together):
            at = column + first * lanes
            start = line * epilogue.columns + code.clamped(at, epilogue.columns, epilogue.piece)
            writes = epilogue.store(
                code, result, start, parts[first:][:together], self.split, beside
            )
            wanted = f"{code.integer(row)} < {rows} && {code.integer(at)} < {columns}"
            stores.append(f"if (writes && {wanted}) {{\n{writes}\n}}")
        return "\n".join(stores)
