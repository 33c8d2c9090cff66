"""The contract family's parameter space."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from tilework.core.capabilities import Capabilities
from tilework.core.symbols import is_multiple
from tilework.core.types import Array
from tilework.graph.value import Value
from tilework.kernels.contract.costs import Traits, parallel_cost, serial_cost, traits_of
from tilework.kernels.contract.matrix import MatrixTiles, MatrixTiling, chunk_cells
from tilework.kernels.contract.problem import Cell, Product, Workload
from tilework.kernels.contract.tiles import Tiles, Tiling
from tilework.kernels.contract.tilings import parallel_tilings, serial_tilings
from tilework.kernels.family import Family, ceil_div, geometric_mean, upper_bound

#: The most terms in one running sum: it bounds a loop, a float's error and an int's size.
MAX_DEPTH = 16384

_SMALL_WEIGHTS = 64 << 10
_SPLITS = (2, 3, 4, 6, 8, 12, 16, 32, 64)


class _Table:
    """A GPU's tilings as columns of numbers, so that a step prices a thousand of them at once."""

    def __init__(
        self, device: Capabilities, chunk: int | None, gathers: bool, has_one_row: bool
    ) -> None:
        found = parallel_tilings(device, chunk, has_one_row)
        self.tilings, self.fewest_cells = list(found), np.array(list(found.values()))
        self.on_units = np.array([isinstance(x, MatrixTiling) for x in found])
        has_units = bool(chunk) and "matrix" in device.features
        self.traits_of = functools.partial(
            traits_of, device=device, gathers=gathers, has_units=has_units
        )
        self.traits = Traits(*map(np.array, zip(*map(self.traits_of, found), strict=True)))


_table = functools.cache(_Table)


@functools.cache
def _serial_tilings(widest: int, cell: Cell, has_one_row: bool) -> list[Tiling]:
    return list(serial_tilings(widest, cell, has_one_row))


class ContractFamily(Family):
    @functools.cached_property
    def product(self) -> Product:
        return Product(self.step.anchors[0], self.capabilities)

    @functools.cached_property
    def _parallel(self) -> _Table:
        gathers = not is_multiple(self.product.channels, 4)
        return _table(
            self.capabilities, chunk_cells(self.product), gathers, self.product.has_one_row
        )

    @functools.cached_property
    def _workloads(self) -> list[Workload]:
        return self.product.workloads

    @functools.cached_property
    def _fewest_splits(self) -> int:
        return ceil_div(upper_bound(self.product.depth, MAX_DEPTH), MAX_DEPTH)

    @functools.cached_property
    def _serial(self) -> list[Tiling]:
        return _serial_tilings(
            self.capabilities.vector_lanes, self.product.cell, self.product.has_one_row
        )

    @functools.cached_property
    def _panel(self) -> int:
        """The width in which a CPU's weights are packed. It does not depend on the rows."""
        work = self._workloads[-1]._replace(rows=1024, has_exact_rows=False)
        cost = functools.partial(serial_cost, self.product, work)
        tilings = _serial_tilings(self.capabilities.vector_lanes, self.product.cell, False)
        return min((x for x in tilings if x.turn == 1 and x.rows_first), key=cost).width

    def space(self) -> Iterator[Tiling]:
        if self.capabilities.serial_groups:
            fewest = self._fewest_splits
            return (x if fewest == 1 else x._replace(splits=fewest) for x in self._serial)
        return map(self._tiling, *(column.tolist() for column in self._points()))

    def default(self) -> Any:
        if self.capabilities.serial_groups:
            sharing = (x for x in self.space() if x.turn == 1 and self._panel % x.lanes == 0)
            return min(sharing, key=self.cost)
        numbers, splits = self._points()
        weights, on_units = self.product.b, self._parallel.on_units[numbers]
        # Matrix units have a layout of their own, so large weights go to them at every size.
        if weights.is_constant and weights.form.nbytes > _SMALL_WEIGHTS and on_units.any():
            numbers, splits = numbers[on_units], splits[on_units]
        traits = Traits(*(column[numbers] for column in self._parallel.traits))
        best = np.argmin(self._parallel_cost(traits, splits))
        return self._tiling(int(numbers[best]), int(splits[best]))

    def cost(self, choice: Tiling) -> float:
        if self.capabilities.serial_groups:
            # A few rows wait for the weights in any tile, so only the largest sizes count.
            cost = serial_cost(self.product, self._workloads[-1], choice)
            return cost * (1 if choice.width == self._panel else 1.25)
        return float(self._parallel_cost(self._parallel.traits_of(choice), choice.splits))

    expected_cost = cost

    def unrolled(self, choice: Tiling) -> tuple[int, ...]:
        # A CPU finishes its rows in a loop.
        rows = 1 if self.capabilities.serial_groups else choice.rows
        return rows * choice.vectors, choice.lanes

    def build(self, choice: Tiling) -> Value:
        if isinstance(choice, MatrixTiling):
            return MatrixTiles(self, self.product, choice).launch()
        panel = None
        if self.capabilities.serial_groups:
            is_shared = self.product.b.is_constant and self._panel % choice.lanes == 0
            panel = self._panel if is_shared else choice.width
        return Tiles(self, self.product, choice, panel).launch()

    def _parallel_cost(self, traits: Traits, splits: Any) -> Any:
        product, device = self.product, self.capabilities
        return geometric_mean(
            parallel_cost(product, x, traits, splits, device) for x in self._workloads
        )

    def _tiling(self, number: int, splits: int) -> Tiling:
        return self._parallel.tilings[number]._replace(splits=splits)

    def _points(self) -> tuple[Array, Array]:
        """A GPU's space: numbers of tilings, and the splits that go with each."""
        work, traits, fewest = self._workloads[0], self._parallel.traits, self._fewest_splits
        splits = np.array([fewest, *(n for n in _SPLITS if n > fewest)])
        groups = ceil_div(work.rows, traits.height) * ceil_div(work.columns, traits.width)
        room = 4 * self.capabilities.compute_units // (groups * work.batches)
        most = np.maximum(np.minimum(room, work.cells // (2 * traits.depth)), fewest)
        is_deep_enough = self._parallel.fewest_cells <= self._workloads[-1].cells
        numbers, chosen = np.nonzero(is_deep_enough[:, None] & (splits <= most[:, None]))
        return numbers, splits[chosen]
