"""Products with block-quantized weights, in a schedule of their own or in the tiled ones."""

from collections.abc import Sequence

from tilework.core.types import FLOAT16
from tilework.graph.value import Value
from tilework.kernels.codegen.block import Block
from tilework.kernels.codegen.blocks import PANEL, Rows, in_panels, start_of
from tilework.kernels.codegen.buffers import Storage
from tilework.kernels.codegen.expression import Expression
from tilework.kernels.codegen.index import ZERO, Index
from tilework.kernels.codegen.signature import Signature
from tilework.kernels.codegen.vector import Vector, join
from tilework.kernels.codegen.views import View
from tilework.kernels.contract.cooperative import CooperativeTiles
from tilework.kernels.contract.epilogue import copier
from tilework.kernels.contract.loaders import RowLoader, Spot
from tilework.kernels.contract.matrix import MatrixTiles
from tilework.kernels.contract.sums import Sums
from tilework.kernels.contract.tiles import Tiles
from tilework.kernels.family import Family
from tilework.ops.blocks import BLOCK_UNIT, BlockMatMul

# So many slices add up the others, where there are four times as many.
_MERGERS = 8


class BlockLoader:
    """Reads `b` as a `ColumnLoader` does."""

    def __init__(self, family: Family, lanes: int) -> None:
        anchor = family.step.anchors[0]
        assert isinstance(anchor.op, BlockMatMul)
        self.blocks, self.panels, self._lanes = anchor.op.blocks, in_panels(anchor.inputs[1]), lanes

    def column(self, code: Block, batch: Index, column: Index) -> str:
        """A column past the end reads the last again."""
        column = code.clamped(column, self.panels.shape[0] * PANEL, self._lanes)
        return start_of(code, self.panels, column, self._lanes)

    def columns_of_item(self, code: Block, batch: Index, count: int, gap: int) -> list[str]:
        vectors = (code.ahead("column", i * gap) for i in range(count))
        return [self.column(code, batch, vector * self._lanes) for vector in vectors]

    def rows(self, code: Block, column: str, guard: str = "") -> Rows:
        return Rows(code, self.blocks, self.panels, column, self._lanes, guard)

    def load(self, code: Block, column: str, cell: Index, guard: str) -> Vector:
        return self.rows(code, column, guard).any_weight(cell)


class _OnBlocks(Tiles):
    @property
    def weights_tag(self) -> str:
        return f"q{BlockLoader(self.family, 1).blocks.bits}"

    def signature(self, weights: Value) -> Signature:
        """If a buffer is to spare the weights are alone in it, as a gather wants them."""
        step, device = self.family.step, self.family.capabilities
        if len(step.parameters) + 3 > device.max_buffers:
            return super().signature(weights)
        signature = Signature(device)
        signature.set_apart(weights)
        return signature


class BlockTiles(_OnBlocks):
    """The schedules `blocks` and `staged`."""

    @property
    def mergers(self) -> int:
        return _MERGERS if self.tiling.slices >= 4 * _MERGERS else 1

    def launch(self) -> Value:
        family, product, tiling = self.family, self.product, self.tiling
        singly = family.capabilities.broadcasts_loads and product.a.dtype.itemsize != 2
        self.a = RowLoader(product, copier(family), 1 if singly else 4)
        self.b = BlockLoader(family, tiling.lanes)
        self.sums = Sums(product, tiling.rows, tiling.vectors)
        return self.render(tiling.schedule, self.b.panels, self.a, b=self.b, sums=self.sums)

    def iteration(
        self, code: Block, rows: Sequence[Spot], columns: Sequence[str], first: Index
    ) -> str:
        """The statements that multiply `unroll` cells."""
        readers = [self.b.rows(code, column) for column in columns]
        if self.tiling.rows == 1:
            block = self.b.blocks.block
            length = next(x for x in (32, 16, 8) if block % x == 0 and x <= self.tiling.unroll)
            starts = range(0, self.tiling.unroll, length)
            return "\n".join(self._block(code, rows[0], readers, first + x, length) for x in starts)
        statements = []
        for start in range(0, self.tiling.unroll, BLOCK_UNIT):
            for k in range(BLOCK_UNIT):
                cells = [self._cell(code, row, first, start + k) for row in rows]
                weights = [x.weight(first + start, k) for x in readers]
                statements.append(self.sums.multiply(code, cells, weights))
        return "\n".join(statements)

    def _block(
        self, code: Block, row: Spot, readers: Sequence[Rows], first: Index, length: int
    ) -> str:
        """With one row, a block's sum is scaled instead of each of its weights."""
        # A CPU has no other work-items to fill the wait for each sum.
        chains = max(4 // len(readers), 1) if self.family.capabilities.has_simd_compiler else 1
        sums: dict[tuple[int, int], Vector] = {}
        for k in range(length):
            cell = self._cell(code, row, first, k)
            for j, reader in enumerate(readers):
                level = reader.level(first + (k - k % BLOCK_UNIT), k % BLOCK_UNIT)
                before = f"{sums[j, k % chains]} + " if k >= chains else ""
                sums[j, k % chains] = code.let("float", level.lanes, f"{before}{cell} * {level}")
        statements = []
        for j, reader in enumerate(readers):
            total = " + ".join(sums[j, chain].text for chain in range(chains))
            statements.append(f"acc_0_{j}_ += ({total}) * {reader.factor('scale', first)};")
            if offset := reader.factor("offset", first):
                cells = [self._cell(code, row, first, k).text for k in range(length)]
                fours = (" + ".join(cells[k : k + 4]) for k in range(0, length, 4))
                total = code.let("float", 1, " + ".join(f"({x})" for x in fours)).text
                statements.append(f"acc_0_{j}_ += {total} * {offset};")
        return "\n".join([code.flush(), *statements])

    def _cell(self, code: Block, row: Spot, first: Index, k: int) -> Vector:
        lane = k % self.a.piece
        return self.a.load(code, row, self.a.place(code, first + (k - lane)), "").part(lane)


class BlockMatrixTiles(_OnBlocks, MatrixTiles):
    """Eight codes become a chunk of halves on their way to local memory."""

    def launch(self) -> Value:
        self.b = BlockLoader(self.family, 1)
        return self.render(
            self.template,
            self.b.panels,
            a=RowLoader(self.product, copier(self.family), self.tiling.lanes),
            # A line's address is then its column, in chunks.
            b=View(self.b.panels, 0, (BLOCK_UNIT, 1)),
            b_origin=ZERO,
            chunk_elements=BLOCK_UNIT,
        )

    def line_words(
        self, code: Expression, b: Storage, origin: Index, line: Vector, cell: Index, stride: int
    ) -> Vector:
        start = start_of(code, self.b.panels, origin // stride, 1)
        rows = self.b.rows(code, start, f"{code.integer(cell)} < end")
        weights = [rows.weight(cell, k) for k in range(BLOCK_UNIT)]
        return join([code.packed(join(weights[k : k + 4]), FLOAT16) for k in (0, 4)])

    def line_copy(
        self,
        code: Expression,
        b: Storage,
        origin: Index,
        line: Vector,
        cell: Index,
        stride: int,
        slot: str,
    ) -> str:
        return f"tile[{slot}] = {self.line_words(code, b, origin, line, cell, stride)};"


class BlockCooperativeTiles(BlockMatrixTiles, CooperativeTiles):
    pass
