"""The family of products with block-quantized weights."""

import itertools
import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from tilework.core.capabilities import Capabilities
from tilework.core.symbols import is_open
from tilework.core.types import FLOAT16
from tilework.graph import build as g
from tilework.graph.value import Value, apply, at_run_time
from tilework.kernels.contract.blocks import BlockCooperativeTiles, BlockMatrixTiles, BlockTiles
from tilework.kernels.contract.cooperative import CooperativeTiling
from tilework.kernels.contract.family import MAX_DEPTH
from tilework.kernels.contract.matrix import MatrixTiling, chunk_cells
from tilework.kernels.contract.problem import Product, Workload
from tilework.kernels.contract.spaces import ParallelSpace
from tilework.kernels.contract.tiles import Tiling
from tilework.kernels.family import Family, ceil_div, geometric_mean, spill_factor
from tilework.ops.blocks import BlockMatMul, Blocks, Unblocked
from tilework.ops.contraction import MatMul

# Up to so many rows, reading the weights is most of the work.
_FEW_ROWS = 8
_LAST = 1e9
_ITEMS_TO_FILL_A_UNIT = 256


class BlockFamily(Family):
    @cached_property
    def blocks(self) -> Blocks:
        op = self.step.anchors[0].op
        assert isinstance(op, BlockMatMul)
        return op.blocks

    @cached_property
    def product(self) -> Product:
        """Its `b` only gives sizes, and the type in which a tile holds the weights."""
        (a, words), blocks = self.step.anchors[0].inputs, self.blocks
        b = g.transpose(apply(Unblocked(blocks), words))
        b = g.pad_axis(b, 0, 0, blocks.padded_depth - blocks.depth)
        # Only a watched step can notice that a weight is too large for a half.
        b = g.convert(b, FLOAT16) if self.step.is_watched else b
        return Product(at_run_time(MatMul(), a, b), self.capabilities)

    @cached_property
    def _splits(self) -> int:
        return ceil_div(self.product.depth, MAX_DEPTH)

    @cached_property
    def _own(self) -> list[Tiling]:
        found = _tilings(self.capabilities, self.product.has_one_row)
        return [x._replace(splits=self._splits) for x in found]

    @cached_property
    def _tiled(self) -> ParallelSpace | None:
        product, device = self.product, self.capabilities
        if product.has_one_row or not (device.fast_local_memory or chunk_cells(product, device)):
            return None
        return ParallelSpace(product, device, self._splits, lambda x: x.stages > 0)

    @property
    def _has_few_rows(self) -> bool:
        return not is_open(self.product.rows) and self.product.rows <= _FEW_ROWS

    def space(self) -> Iterator[Tiling]:
        return itertools.chain(self._own, self._tiled or ())

    def default(self) -> Any:
        if self._tiled is None or self._has_few_rows:
            return min(self._own, key=self.cost)
        return self._tiled.default()

    def cost(self, choice: Tiling) -> float:
        if self._tiled and choice.schedule != "blocks":
            return self._tiled.cost(choice) * (_LAST if self._has_few_rows else 1)
        cost = _parallel_cost if self.capabilities.shares_work else _serial_cost
        workloads = self.product.workloads
        mean = geometric_mean(cost(self.blocks, x, choice, self.capabilities) for x in workloads)
        return mean * (1 if self._has_few_rows else _LAST)

    expected_cost = cost

    def unrolled(self, choice: Tiling) -> tuple[int, ...]:
        return choice.rows * choice.vectors, choice.unroll, choice.lanes

    def build(self, choice: Tiling) -> Value:
        if isinstance(choice, CooperativeTiling):
            return BlockCooperativeTiles(self, self.product, choice).launch()
        tiles = BlockMatrixTiles if isinstance(choice, MatrixTiling) else BlockTiles
        return tiles(self, self.product, choice).launch()


def _tilings(device: Capabilities, has_one_row: bool) -> Iterator[Tiling]:
    unrolls = (8, 16, 32) if has_one_row else (8,)
    if device.shares_work:
        lanes, heights, widths = 4, [1, 2, 4], [1, 2]
        groups = [(1, x, y) for x in (2, 4, 16) for y in (2, 4, 8, 16, 32, 64, 128) if x * y >= 32]
        groups += [] if has_one_row else [(16, 4, 1), (4, 16, 1), (4, 4, 4)]
    else:
        lanes, heights, widths, groups = (
            device.vector_lanes,
            [2, 4, 6, 8, 12],
            [1, 2, 4],
            [(1, 1, 1)],
        )
    for rows, vectors, group, unroll in itertools.product(
        (1,) if has_one_row else heights, widths, groups, unrolls
    ):
        tiling = Tiling(
            "blocks", rows, vectors, lanes, *group, unroll, 0, 1, not device.shares_work
        )
        fits = tiling.local_vectors * 16 <= device.local_memory_bytes and rows * vectors <= 24
        if fits and tiling.group_size <= min(device.max_group_size, 256):
            yield tiling


def _per_iteration(blocks: Blocks, tiling: Tiling) -> float:
    """Operations on vectors."""
    unpacking = 2.2 + (tiling.rows > 1) + bool(blocks.high_bits)
    factors = 5 * len(blocks.factors) * ceil_div(tiling.unroll, math.gcd(blocks.block, 32))
    return tiling.vectors * (tiling.unroll * (unpacking + tiling.rows) + factors)


def _serial_cost(blocks: Blocks, work: Workload, tiling: Tiling, device: Capabilities) -> float:
    tiles = ceil_div(work.rows, tiling.height) * ceil_div(work.columns, tiling.width)
    per_iteration = _per_iteration(blocks, tiling) + 0.4 * tiling.rows * tiling.unroll
    registers = tiling.vectors * (tiling.rows + 3) + 6
    crowding = max(registers / (32 if tiling.lanes == 16 else 16), 1) ** 2
    waves = ceil_div(tiles, device.compute_units)
    return waves * crowding * (work.cells / tiling.unroll * per_iteration + 100)


def _parallel_cost(blocks: Blocks, work: Workload, tiling: Tiling, device: Capabilities) -> float:
    """A work-item's instructions, times the work-items of a compute unit."""
    reads = tiling.unroll * (tiling.rows / 4 + tiling.vectors * blocks.bits / 32)
    # Narrow groups use only half of each line of the cache that they read.
    per_iteration = 4 * _per_iteration(blocks, tiling) + reads * (
        8 if tiling.column_items > 2 else 12
    )
    iterations = ceil_div(work.cells, tiling.depth * tiling.splits)
    per_item = iterations * (per_iteration + 40) + 60 + tiling.sums * (8 + min(tiling.slices, 16))
    groups = ceil_div(work.rows, tiling.height) * ceil_div(work.columns, tiling.width)
    items = ceil_div(groups * tiling.splits, device.compute_units) * tiling.group_size
    misses = 1 + 0.1 / tiling.height + 0.1 / tiling.width
    spills = spill_factor(_registers(blocks, tiling), device)
    return (items + _ITEMS_TO_FILL_A_UNIT) * per_item * misses * spills


def _registers(blocks: Blocks, tiling: Tiling) -> int:
    """Sums, the operands of an iteration, and addresses. It follows what Mesa's compilers take."""
    words = ceil_div(tiling.unroll * blocks.low_bits, 32) + 2 * bool(blocks.high_bits)
    cells = tiling.rows * (tiling.unroll + 1)
    return tiling.sums + cells + 4 * tiling.vectors * (words + len(blocks.factors) + 1) + 8
