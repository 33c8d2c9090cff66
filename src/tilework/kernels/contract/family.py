"""The contract family's parameter space."""

import itertools
from collections.abc import Iterator
from functools import cached_property

from tilework.graph.value import Value
from tilework.kernels.contract.costs import parallel_cost, serial_cost
from tilework.kernels.contract.matrix import MatrixTiles, MatrixTiling, chunk_cells
from tilework.kernels.contract.problem import Product
from tilework.kernels.contract.tiles import Tiles, Tiling
from tilework.kernels.family import Family, ceil_div

#: The most terms in one running sum: it bounds a loop, a float's error and an int's size.
MAX_DEPTH = 16384

# Rows and vectors of a work-item, then of a group's items, and its slices.
_STAGED = [
    *(
        (8, 2, *items)
        for items in [(16, 16, 1), (16, 8, 1), (8, 16, 1), (32, 8, 1), (8, 8, 2), (32, 4, 1)]
    ),
    *((7, 2, *items) for items in [(16, 16, 1), (16, 8, 1), (8, 16, 1)]),
    *(
        (8, 1, *items)
        for items in [(8, 16, 1), (16, 8, 1), (8, 16, 2), (8, 8, 2), (8, 8, 4), (4, 8, 4)]
    ),
    *((4, 2, *items) for items in [(32, 4, 1), (16, 8, 1)]),
    *((4, 3, *items) for items in [(16, 8, 1), (32, 4, 1), (64, 2, 1)]),
    *((4, 1, *items) for items in [(16, 16, 1), (16, 8, 1), (32, 4, 1), (8, 16, 2), (16, 8, 2)]),
    *((4, 1, *items) for items in [(8, 8, 2), (8, 8, 4), (4, 8, 4), (4, 8, 8), (4, 4, 8)]),
    *((2, 1, *items) for items in [(16, 8, 1), (8, 8, 4), (8, 4, 8)]),
]
_IN_REGISTERS = [
    *((8, 1, *items) for items in [(8, 8, 1), (16, 8, 1)]),
    *((4, 2, *items) for items in [(16, 4, 1), (8, 8, 1)]),
    *(
        (4, 1, *items)
        for items in [(16, 4, 1), (8, 8, 1), (8, 16, 1), (64, 1, 1), (4, 8, 4), (2, 8, 8)]
    ),
    *((2, 1, *items) for items in [(16, 8, 1), (32, 4, 1), (4, 8, 4), (2, 8, 8), (2, 4, 16)]),
    *((1, 1, *items) for items in [(16, 8, 1), (4, 8, 4), (2, 4, 16)]),
]
_ON_UNITS = [
    *((4, 8, *warps) for warps in [(2, 2, 1), (4, 2, 1), (2, 4, 1)]),
    *((4, 4, *warps) for warps in [(2, 4, 1), (4, 2, 1), (2, 2, 1), (2, 2, 2)]),
    *((3, 4, *warps) for warps in [(2, 4, 1), (2, 2, 1)]),
    *(
        (2, 4, *warps)
        for warps in [(2, 2, 1), (4, 2, 1), (4, 1, 1), (2, 2, 2), (1, 2, 2), (1, 1, 4)]
    ),
    *((1, 4, *warps) for warps in [(4, 1, 1), (2, 1, 2), (1, 1, 4)]),
    *((1, 2, *warps) for warps in [(4, 1, 1), (2, 2, 1), (1, 1, 4)]),
]
# Instructions that a warp's tile takes in a turn, and stages.
_PIPELINES = [(1, 2), (2, 2), (2, 3), (2, 4), (4, 2), (4, 3), (4, 4)]


class ContractFamily(Family):
    @cached_property
    def product(self) -> Product:
        return Product(self.step.anchors[0], self.capabilities)

    def space(self) -> Iterator[Tiling]:
        device, product = self.capabilities, self.product
        fewest = ceil_div(product.depth, MAX_DEPTH)
        if device.serial_groups:
            yield from (tiling._replace(splits=fewest) for tiling in self._serial_tilings())
            return
        for tiling in self._parallel_tilings():
            if tiling.group_size > device.max_group_size:
                continue
            if tiling.local_vectors * 16 > device.local_memory_bytes:
                continue
            groups = ceil_div(product.rows, tiling.height) * ceil_div(product.columns, tiling.width)
            room = 4 * device.compute_units // (groups * product.batches)
            most = min(room, product.cells // (2 * tiling.depth))
            for splits in (
                fewest,
                *(n for n in (2, 3, 4, 6, 8, 12, 16, 32, 64) if fewest < n <= most),
            ):
                yield tiling._replace(splits=splits)

    def _parallel_tilings(self) -> Iterator[Tiling]:
        for rows, vectors, *items in _IN_REGISTERS:
            yield Tiling("registers", rows, vectors, 4, items[0], items[1], items[2], 4, 0, 1)
        product, has_units = self.product, "matrix" in self.capabilities.features
        for (rows, vectors, *items), turn, stages in itertools.product(_STAGED, (8, 16), (1, 2)):
            tiling = Tiling(
                "staged", rows, vectors, 4, items[0], items[1], items[2], turn, stages, 1
            )
            if tiling.depth < 2 * product.cells or tiling.depth == 8:
                yield tiling
        if has_units and (cells := chunk_cells(product)):
            for (rows, vectors, *items), (steps, stages) in itertools.product(
                _ON_UNITS, _PIPELINES
            ):
                turn = 2 * steps * cells
                tiling = MatrixTiling(
                    "matrix", rows, vectors, cells, items[0], items[1], items[2], turn, stages, 1
                )
                if tiling.depth < 2 * product.cells or tiling.depth == 2 * cells:
                    yield tiling

    def _serial_tilings(self) -> Iterator[Tiling]:
        widest = self.capabilities.vector_lanes
        # Wide instruction sets also have twice the registers.
        registers = 32 if widest == 16 else 16
        for lanes, vectors in itertools.product({widest, max(widest // 2, 4), 4}, (1, 2, 3, 4)):
            most = min((registers - 1) // vectors - 1, 12)
            for rows, turn in itertools.product({most, most - 1, most * 2 // 3}, (1, 4)):
                for rows_first in (False, True):
                    yield Tiling("registers", rows, vectors, lanes, 1, 1, 1, turn, 0, 1, rows_first)

    def cost(self, choice: Tiling) -> float:
        estimate = serial_cost if self.capabilities.serial_groups else parallel_cost
        return estimate(self.product, choice, self.capabilities)

    def build(self, choice: Tiling) -> Value:
        cut = MatrixTiles if isinstance(choice, MatrixTiling) else Tiles
        return cut(self, self.product, choice).launch()
