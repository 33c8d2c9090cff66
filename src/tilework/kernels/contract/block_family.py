"""The family of products with block-quantized weights."""

import itertools
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from tilework.core.symbols import is_open
from tilework.core.types import FLOAT16
from tilework.graph import build as g
from tilework.graph.value import Value, apply, at_run_time
from tilework.kernels.contract.block_costs import Kind, block_tilings, parallel_cost, serial_cost
from tilework.kernels.contract.block_vectors import VectorTiles
from tilework.kernels.contract.blocks import BlockCooperativeTiles, BlockMatrixTiles, BlockTiles
from tilework.kernels.contract.cooperative import CooperativeTiling
from tilework.kernels.contract.family import MAX_DEPTH
from tilework.kernels.contract.matrix import MatrixTiling, chunk_cells
from tilework.kernels.contract.problem import Product
from tilework.kernels.contract.spaces import ParallelSpace
from tilework.kernels.contract.tiles import Tiling
from tilework.kernels.family import LAST_RESORT, Family, ceil_div, geometric_mean
from tilework.ops.blocks import BlockMatMul, Unblocked
from tilework.ops.contraction import MatMul

# Up to so many rows, reading the weights is most of the work.
_FEW_ROWS = 8


class BlockFamily(Family):
    @cached_property
    def _kind(self) -> Kind:
        op = self.step.anchors[0].op
        assert isinstance(op, BlockMatMul)
        return Kind(op.blocks, len(self.step.anchors), op.epsilon is not None)

    @cached_property
    def product(self) -> Product:
        """Its `b` only gives sizes, and the type in which a tile holds the weights."""
        (a, words), blocks = self.step.anchors[0].inputs[:2], self._kind.blocks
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
        found = block_tilings(self._kind, self.capabilities, self.product.has_one_row)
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
            return self._tiled.cost(choice) * (LAST_RESORT if self._has_few_rows else 1)
        cost = parallel_cost if self.capabilities.shares_work else serial_cost
        workloads = self.product.workloads
        mean = geometric_mean(cost(self._kind, x, choice, self.capabilities) for x in workloads)
        return mean * (1 if self._has_few_rows else LAST_RESORT)

    expected_cost = cost

    def unrolled(self, choice: Tiling) -> tuple[int, ...]:
        return choice.rows * choice.vectors, choice.unroll, choice.lanes

    def build(self, choice: Tiling) -> Value:
        if isinstance(choice, CooperativeTiling):
            return BlockCooperativeTiles(self, self.product, choice).launch()
        if self.product.has_one_row:
            return VectorTiles(self, self.product, choice).launch()
        tiles = BlockMatrixTiles if isinstance(choice, MatrixTiling) else BlockTiles
        return tiles(self, self.product, choice).launch()
