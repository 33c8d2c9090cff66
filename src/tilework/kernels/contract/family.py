"""The family of matrix products and dense convolutions."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, Self

from tilework.core.types import FLOAT16
from tilework.graph.value import Value
from tilework.kernels.contract.cooperative import CooperativeTiles, CooperativeTiling
from tilework.kernels.contract.direct import DirectTiles
from tilework.kernels.contract.matrix import MatrixTiles, MatrixTiling, chunk_cells
from tilework.kernels.contract.problem import Product
from tilework.kernels.contract.row_sums import row_sums_of
from tilework.kernels.contract.scaling import with_scaled_weights
from tilework.kernels.contract.spaces import Space, WholeRowsSpace, space_of
from tilework.kernels.contract.tiles import Tiles, Tiling
from tilework.kernels.contract.winograd import Winograd, winograds
from tilework.kernels.family import Family, ceil_div, upper_bound

#: The most terms in one running sum: it bounds a loop, a float's error and an int's size.
MAX_DEPTH = 16384
_LARGEST_TILE = 128 * 192


class ContractFamily(Family):
    @cached_property
    def product(self) -> Product:
        # Only a watched step can notice an overflow, and its result is rounded to halves anyway.
        may_pair = self.step.is_watched and self.step.root.dtype == FLOAT16
        return Product(
            self.step.anchors[0], self.capabilities, self.capabilities.reads_directly, may_pair
        )

    @cached_property
    def _space(self) -> Space:
        if row_sums_of(self.step):
            return WholeRowsSpace(self.product, self.capabilities, 1, is_link=self._is_link)
        fewest_splits = ceil_div(upper_bound(self.product.depth, MAX_DEPTH), MAX_DEPTH)
        return space_of(self.product, self.capabilities, fewest_splits, self._is_link)

    @property
    def _is_link(self) -> bool:
        """A chain pays even if it needs larger tiles: for light steps, and on matrix units."""
        device = self.capabilities
        is_quick = self.most_rounds > (0 if chunk_cells(self.product, device) else 1)
        return is_quick and self.step.anchors[0].size <= _LARGEST_TILE * device.compute_units

    @cached_property
    def _winograds(self) -> dict[int, Winograd]:
        return winograds(self)

    def space(self) -> Iterator[Tiling]:
        for tiling in self._space:
            yield tiling
            if tiling.schedule == "registers":
                yield from (tiling._replace(images=count) for count in self.image_counts[1:])
        for winograd in self._winograds.values():
            yield from winograd.space()

    def is_for_tuner(self, choice: Tiling) -> bool:
        return bool(choice.winograd or choice.images)

    def default(self) -> Any:
        return self._space.default()

    def cost(self, choice: Tiling) -> float:
        if choice.winograd:
            return self._winograds[choice.winograd].cost(choice)
        return self._space.cost(choice)

    expected_cost = cost

    def unrolled(self, choice: Tiling) -> tuple[int, ...]:
        if choice.winograd:
            # After every direct sum, so that one of those can take its place.
            return (choice.winograd,)
        rows = 1 if self.capabilities.prefers_loops else choice.rows
        return 0, rows * choice.vectors, choice.lanes

    def build(self, choice: Tiling) -> Value:
        if choice.winograd:
            return self._winograds[choice.winograd].build(choice)
        return (self._scaled if self.product.in_pairs else self)._launches(choice)

    @cached_property
    def _scaled(self) -> Self:
        return type(self)(with_scaled_weights(self.step), self.capabilities, self.constants)

    def _launches(self, choice: Tiling) -> Value:
        if isinstance(choice, CooperativeTiling):
            return CooperativeTiles(self, self.product, choice).launch()
        if isinstance(choice, MatrixTiling):
            return MatrixTiles(self, self.product, choice).launch()
        is_direct = self.capabilities.reads_directly or self.product.in_pairs
        if is_direct and choice.schedule == "registers":
            return DirectTiles(self, self.product, choice).launch()
        return Tiles(self, self.product, choice, self._space.panel(choice)).launch()
