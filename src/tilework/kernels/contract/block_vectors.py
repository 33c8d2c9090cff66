"""One row by block-quantized weights, with the norm before it and a second product beside it."""

import math
from functools import cached_property

import numpy as np

from tilework.graph.value import Value
from tilework.kernels.codegen.block import Block
from tilework.kernels.codegen.blocks import PANEL, Rows
from tilework.kernels.codegen.buffers import Storage
from tilework.kernels.codegen.expression import Expression
from tilework.kernels.codegen.index import Index
from tilework.kernels.codegen.vector import Vector
from tilework.kernels.contract.blocks import BlockLoader, OnBlocks
from tilework.kernels.contract.epilogue import copier
from tilework.kernels.contract.loaders import RowLoader, Spot
from tilework.kernels.contract.problem import Product
from tilework.kernels.contract.tiles import Tiling
from tilework.kernels.family import Family, ceil_div
from tilework.ops.blocks import BLOCK_UNIT, ROW_UNIT, BlockMatMul

# So many slices add up the others, where there are four times as many.
_MERGERS = 8


class VectorTiles(OnBlocks):
    """A work-item has a row of sums for each of the step's products, and then one of squares."""

    def __init__(self, family: Family, product: Product, tiling: Tiling) -> None:
        super().__init__(family, product, tiling)
        self._anchors, device = family.step.anchors, family.capabilities
        op = self._anchors[0].op
        assert isinstance(op, BlockMatMul)
        self.blocks, self.epsilon = op.blocks, op.epsilon
        self.loaders = [BlockLoader(x, tiling.lanes) for x in self._anchors]
        singly = device.broadcasts_loads and product.a.dtype.itemsize != 2 and op.epsilon is None
        widest = min(device.vector_lanes, BLOCK_UNIT)
        self.a = RowLoader(product, copier(family), 1 if singly else widest)

    def launch(self) -> Value:
        return self.render("block_vectors", self.loaders[0].panels, self.a)

    @property
    def mergers(self) -> int:
        is_repaid = (
            self.family.capabilities.fast_local_memory and self.tiling.slices >= 4 * _MERGERS
        )
        return _MERGERS if is_repaid else 1

    @cached_property
    def accumulators(self) -> list[str]:
        places = range(len(self._anchors)), range(self.tiling.vectors)
        sums = [f"acc_{i}_{j}_" for i in places[0] for j in places[1]]
        return sums + ["squares"] * (self.epsilon is not None)

    def columns(self, code: Block) -> list[list[str]]:
        """Of the work-item's vectors, in each matrix."""
        count, gap = self.tiling.vectors, self.tiling.column_items
        return [b.columns_of_item(code, self.batch, count, gap) for b in self.loaders]

    def iteration(self, code: Block, row: Spot, columns: list[list[str]], first: Index) -> str:
        """The statements that multiply `unroll` cells."""
        readers = [self.loaders[0].rows(code, column) for each in columns for column in each]
        length = math.gcd(self.blocks.block, self.tiling.unroll, ROW_UNIT)
        starts = range(0, self.tiling.unroll, length)
        return "\n".join(self._block(code, row, readers, first + x, length) for x in starts)

    def reads_ahead(self, code: Block, columns: list[list[str]]) -> str:
        """A CPU's window of instructions spans too few reads, so it asks for the next tile's."""
        if "read_ahead" not in self.family.capabilities.features:
            return ""
        tiling, panels, statements = self.tiling, self.loaders[0].panels, []
        size = tiling.width * panels.shape[1]
        lines = ceil_div(size * tiling.unroll, PANEL * self.product.cells)
        last = code.signature.argument("last_ahead", max(panels.size - lines * PANEL, 0))
        tile = code.signature.argument("tile_words", size)
        buffer = code.signature.storage(panels).buffer
        for column, *_ in columns:
            wanted = f"{column} * {tiling.lanes} + {tile} + iteration * {lines * PANEL}"
            ahead = code.let("int", 1, f"min({wanted}, {last})", "ahead")
            statements += [f"read_ahead({buffer}, {ahead} + {i * PANEL});" for i in range(lines)]
        return "\n".join([code.flush(), *statements])

    def finish(self, code: Expression, result: Storage, column: Index, number: int) -> str:
        """The statements that store the work-item's vector of that number."""
        lanes, scale = self.tiling.lanes, ""
        if self.epsilon is not None:
            total = " + ".join(
                Vector("squares", "float", lanes).part(i).text for i in range(self.a.piece)
            )
            depth = code.signature.scalar(np.array(self.blocks.depth, np.float32), "depth")
            epsilon = code.signature.scalar(np.array(self.epsilon, np.float32), "epsilon")
            scale = f" / {code.let('float', 1, f'sqrt(({total}) / {depth} + {epsilon})')}"
        totals = {
            anchor: code.let("float", lanes, f"acc_{i}_{number}_{scale}")
            for i, anchor in enumerate(self._anchors)
        }
        first = totals.pop(self._anchors[0])
        return self.store(code, result, code.ahead("row", 0), column, [first], totals)

    def _block(self, code: Block, row: Spot, readers: list[Rows], first: Index, length: int) -> str:
        """A block's sum is scaled, instead of each of its weights."""
        # A CPU has no other work-items to fill the wait for each sum.
        chains = max(4 // len(readers), 1) if self.family.capabilities.has_simd_compiler else 1
        sums: dict[tuple[int, int], Vector] = {}
        for k in range(length):
            cell = self._cells(code, row, first + (k - k % self.a.piece)).part(k % self.a.piece)
            for j, reader in enumerate(readers):
                level = reader.level(first + (k - k % BLOCK_UNIT), k % BLOCK_UNIT)
                before = f"{sums[j, k % chains]} + " if k >= chains else ""
                sums[j, k % chains] = code.let("float", level.lanes, f"{before}{cell} * {level}")
        places, statements = [first + k for k in range(0, length, self.a.piece)], []
        for j, (name, reader) in enumerate(zip(self.accumulators, readers, strict=False)):
            total = " + ".join(sums[j, chain].text for chain in range(chains))
            if zero := reader.factor("zero", first):
                total += f" - {self._sum(code, row, places)} * {zero}"
            statements.append(f"{name} += ({total}) * {reader.factor('scale', first)};")
            if offset := reader.factor("offset", first):
                statements.append(f"{name} += {self._sum(code, row, places)} * {offset};")
        if self.epsilon is not None:
            read = (self._read(code, row, x) for x in places)
            squares = Vector("squares", "float", self.tiling.lanes).part(0, self.a.piece)
            statements.append(f"{squares} += {' + '.join(f'{x} * {x}' for x in read)};")
        return "\n".join([code.flush(), *statements])

    def _sum(self, code: Block, row: Spot, places: list[Index]) -> Vector:
        pieces = " + ".join(self._cells(code, row, x).text for x in places)
        whole = code.let("float", self.a.piece, pieces)
        return code.let("float", 1, " + ".join(whole.part(i).text for i in range(whole.lanes)))

    def _read(self, code: Block, row: Spot, at: Index) -> Vector:
        return self.a.load(code, row, self.a.place(code, at), "")

    def _cells(self, code: Block, row: Spot, at: Index) -> Vector:
        """A piece of the row, times a norm's gains."""
        cells = self._read(code, row, at)
        for gains in self._anchors[0].inputs[2:]:
            factors = code.load_run(code.signature.storage(gains), at, cells.lanes)
            cells = code.let("float", cells.lanes, f"{cells} * {factors}")
        return cells
