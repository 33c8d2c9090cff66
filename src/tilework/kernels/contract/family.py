"""The contract family's parameter space."""

import itertools
from collections.abc import Iterator
from functools import cached_property, partial
from typing import TypeVar

from tilework.graph.value import Value
from tilework.kernels.contract.costs import parallel_cost, serial_cost
from tilework.kernels.contract.matrix import MatrixTiles, MatrixTiling, chunk_cells
from tilework.kernels.contract.problem import Product
from tilework.kernels.contract.tiles import Tiles, Tiling
from tilework.kernels.family import Family, ceil_div

#: The most terms in one running sum: it bounds a loop, a float's error and an int's size.
MAX_DEPTH = 16384

#: For the rows and vectors of a work-item: the rows, columns and slices of items in a group.
Shapes = dict[tuple[int, int], list[tuple[int, int, int]]]

_STAGED = {
    (8, 2): [(16, 16, 1), (16, 8, 1), (8, 16, 1), (8, 8, 2), (32, 4, 1)],
    (7, 2): [(16, 16, 1), (16, 8, 1)],
    (8, 1): [(8, 16, 1), (16, 8, 1), (8, 16, 2), (8, 8, 2), (8, 8, 4), (4, 8, 4)],
    (4, 3): [(16, 8, 1), (32, 4, 1), (64, 2, 1)],
    (4, 2): [(16, 8, 1)],
    (4, 1): [
        (16, 8, 1),
        (32, 4, 1),
        (8, 16, 2),
        (8, 8, 2),
        (8, 8, 4),
        (4, 8, 4),
        (4, 8, 8),
        (4, 4, 8),
    ],
    (2, 1): [(16, 8, 1), (8, 8, 4), (8, 4, 8)],
}
_IN_REGISTERS = {
    (8, 1): [(8, 8, 1), (16, 8, 1)],
    (4, 2): [(16, 4, 1), (8, 8, 1)],
    (4, 1): [(16, 4, 1), (8, 8, 1), (8, 16, 1), (64, 1, 1), (4, 8, 4), (2, 8, 8)],
    (2, 1): [(16, 8, 1), (32, 4, 1), (4, 8, 4), (2, 8, 8), (2, 4, 16)],
    (1, 1): [(16, 8, 1), (4, 8, 4), (2, 4, 16)],
}
_ON_UNITS = {
    (4, 8): [(2, 2, 1), (4, 2, 1), (2, 4, 1)],
    (4, 4): [(2, 4, 1), (4, 2, 1), (2, 2, 1)],
    (3, 4): [(2, 4, 1), (2, 2, 1)],
    (2, 4): [(2, 2, 1), (4, 2, 1), (4, 1, 1), (2, 2, 2), (1, 2, 2), (1, 1, 4)],
    (1, 4): [(4, 1, 1), (2, 1, 2), (1, 1, 4)],
    (1, 2): [(4, 1, 1), (2, 2, 1), (1, 1, 4)],
}
_IN_WARPGROUPS = {(1, vectors): [(4, 1, 1), (8, 1, 1)] for vectors in (8, 16, 32)}
# Instructions that a warp's tile takes in a turn, and stages.
_PIPELINES = [(1, 2), (2, 2), (2, 3), (2, 4), (4, 2), (4, 3), (4, 4)]

T = TypeVar("T", bound=Tiling)


def _tilings(
    kind: type[T], schedule: str, shapes: Shapes, lanes: int, turn: int, stages: int
) -> Iterator[T]:
    for (rows, vectors), groups in shapes.items():
        for row_items, column_items, slices in groups:
            yield kind(
                schedule, rows, vectors, lanes, row_items, column_items, slices, turn, stages, 1
            )


class ContractFamily(Family):
    @cached_property
    def product(self) -> Product:
        return Product(self.step.anchors[0], self.capabilities)

    @cached_property
    def _panel(self) -> int:
        """The width that suits the weights, so that all of a CPU's plans share one packed copy."""
        return min(
            self._serial_tilings(), key=partial(serial_cost, self.product, for_any_rows=True)
        ).width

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
        yield from _tilings(Tiling, "registers", _IN_REGISTERS, 4, 4, 0)
        depth, features = self.product.cells, self.capabilities.features
        for turn, stages in itertools.product((8, 16), (1, 2)):
            for tiling in _tilings(Tiling, "staged", _STAGED, 4, turn, stages):
                if tiling.depth < 2 * depth or tiling.depth == 8:
                    transposes = (
                        "set_lane" in features and tiling.rows % 4 == 0 and tiling.depth <= 32
                    )
                    if transposes:
                        yield tiling._replace(transposes=True)
                    if not transposes or tiling.rows < 8 or tiling.depth > 16:
                        yield tiling
        if "matrix" not in features or not (cells := chunk_cells(self.product)):
            return
        for steps, stages in _PIPELINES:
            for tiling in _tilings(
                MatrixTiling, "matrix", _ON_UNITS, cells, 2 * steps * cells, stages
            ):
                # Stages beyond the depth's own tiles would only take up local memory.
                if tiling.depth * (stages - 1.5) < depth or tiling.depth * stages == 4 * cells:
                    yield tiling
        for stages in (3, 4, 5) if "warpgroup" in features and depth >= 8 * cells else ():
            yield from _tilings(MatrixTiling, "warpgroup", _IN_WARPGROUPS, cells, 8 * cells, stages)

    def _serial_tilings(self) -> Iterator[Tiling]:
        widest = self.capabilities.vector_lanes
        # Wide instruction sets also have twice the registers.
        registers = 32 if widest == 16 else 16
        spare = 3 if self.product.cell == "uint" else 1
        for lanes, vectors in itertools.product({widest, max(widest // 2, 4), 4}, (1, 2, 3, 4)):
            # Each vector of words is held as its low and its high bytes.
            most = min((registers - spare) // vectors - spare // 3 - 1, 12)
            for rows, turn in itertools.product({most, most - 1, most * 2 // 3} - {0}, (1, 4)):
                for rows_first in (False, True):
                    yield Tiling("registers", rows, vectors, lanes, 1, 1, 1, turn, 0, 1, rows_first)

    def cost(self, choice: Tiling) -> float:
        if self.capabilities.serial_groups:
            return serial_cost(self.product, choice) * (1 if choice.width == self._panel else 1.25)
        # Where matrix units can take a product, the other schedules seldom win.
        has_units = "matrix" in self.capabilities.features and chunk_cells(self.product)
        handicap = 1.3 if has_units and not isinstance(choice, MatrixTiling) else 1
        return handicap * parallel_cost(self.product, choice, self.capabilities)

    def build(self, choice: Tiling) -> Value:
        cut = MatrixTiles if isinstance(choice, MatrixTiling) else Tiles
        return cut(self, self.product, choice).launch()
