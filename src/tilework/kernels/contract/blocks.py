"""Products with block-quantized weights, in a schedule of their own or in the tiled ones."""

from collections.abc import Sequence

from tilework.core.types import FLOAT16
from tilework.graph import build as g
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
from tilework.kernels.family import ceil_div
from tilework.ops.blocks import BLOCK_UNIT, BlockMatMul, OneOf


class BlockLoader:
    """Reads `b` as a `ColumnLoader` does."""

    def __init__(self, anchor: Value, lanes: int) -> None:
        assert isinstance(anchor.op, BlockMatMul)
        self.blocks, self._lanes, words = anchor.op.blocks, lanes, anchor.inputs[1]
        self._columns = ceil_div(words.shape[0], PANEL) * PANEL
        self._first = words.op.number * self._columns if isinstance(words.op, OneOf) else 0
        self.panels = in_panels(g.concat(words.inputs, 0) if isinstance(words.op, OneOf) else words)

    def column(self, code: Block, batch: Index, column: Index) -> str:
        """A column past the end reads the last again."""
        return self.start(code, code.clamped(column, self._columns, self._lanes))

    def start(self, code: Block, column: Index) -> str:
        # As an argument, so that siblings share a program.
        first = code.signature.argument("first_column", self._first // self._lanes)
        moved = code.ahead(f"{code.integer(column // self._lanes)} + {first}", 0)
        return start_of(code, self.panels, moved * self._lanes, self._lanes)

    def columns_of_item(self, code: Block, batch: Index, count: int, gap: int) -> list[str]:
        vectors = (code.ahead("column", i * gap) for i in range(count))
        return [self.column(code, batch, vector * self._lanes) for vector in vectors]

    def rows(self, code: Block, column: str, guard: str = "") -> Rows:
        return Rows(code, self.blocks, self.panels, column, self._lanes, guard)

    def load(self, code: Block, column: str, cell: Index, guard: str) -> Vector:
        return self.rows(code, column, guard).any_weight(cell)


class OnBlocks(Tiles):
    @property
    def weights_tag(self) -> str:
        return f"q{BlockLoader(self.family.step.anchors[0], 1).blocks.bits}"

    def last_merges(self, signature: Signature) -> str:
        """A compiler that knew the number would read all the sums at once, and spill them."""
        count = super().last_merges(signature)
        is_small = self.family.capabilities.reads_directly
        return signature.argument("merges", int(count)) if is_small else count

    def signature(self, weights: Value) -> Signature:
        """The weights are alone in their buffer, where every plan and a gather find them.

        Only where no buffer is left for a bias do they share theirs with it, as other weights do.
        """
        step, device = self.family.step, self.family.capabilities
        anchor = step.anchors[0]
        may_share = len(anchor.inputs) == 2 and not isinstance(anchor.inputs[1].op, OneOf)
        if may_share and len(step.parameters) + 3 > device.max_buffers:
            return super().signature(weights)
        signature = Signature(device)
        signature.set_apart(weights)
        return signature


class BlockTiles(OnBlocks):
    """The schedules `blocks` and `staged`, for several rows."""

    def launch(self) -> Value:
        family, product, tiling = self.family, self.product, self.tiling
        singly = family.capabilities.broadcasts_loads and product.a.dtype.itemsize != 2
        self.a = RowLoader(product, copier(family), 1 if singly else 4)
        self.b = BlockLoader(family.step.anchors[0], tiling.lanes)
        self.sums = Sums(product, tiling.rows, tiling.vectors)
        return self.render(tiling.schedule, self.b.panels, self.a, b=self.b, sums=self.sums)

    def iteration(
        self, code: Block, rows: Sequence[Spot], columns: Sequence[str], first: Index
    ) -> str:
        """The statements that multiply `unroll` cells."""
        readers = [self.b.rows(code, column) for column in columns]
        statements = []
        for start in range(0, self.tiling.unroll, BLOCK_UNIT):
            for k in range(BLOCK_UNIT):
                cells = [self._cell(code, row, first, start + k) for row in rows]
                weights = [x.weight(first + start, k) for x in readers]
                statements.append(self.sums.multiply(code, cells, weights))
        return "\n".join(statements)

    def _cell(self, code: Block, row: Spot, first: Index, k: int) -> Vector:
        lane = k % self.a.piece
        return self.a.load(code, row, self.a.place(code, first + (k - lane)), "").part(lane)


class BlockMatrixTiles(OnBlocks, MatrixTiles):
    """Eight codes become a chunk of halves on their way to local memory."""

    unpacks = True

    def launch(self) -> Value:
        self.b = BlockLoader(self.family.step.anchors[0], 1)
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
        start = self.b.start(code, origin // stride)
        rows = self.b.rows(code, start, f"{code.integer(cell)} < end")
        weights = [rows.weight(cell, k) for k in range(BLOCK_UNIT)]
        return join([code.packed(join(weights[k : k + 4]), FLOAT16) for k in (0, 4)])


class BlockCooperativeTiles(BlockMatrixTiles, CooperativeTiles):
    pass
