"""The tilings that suit one product: on a CPU, and on a GPU."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tilework.core.capabilities import Capabilities
from tilework.core.symbols import is_multiple
from tilework.core.types import Array
from tilework.kernels.contract.costs import (
    Traits,
    direct_cost,
    parallel_cost,
    serial_cost,
    traits_of,
)
from tilework.kernels.contract.matrix import MatrixTiling, chunk_cells
from tilework.kernels.contract.problem import Cell, Product
from tilework.kernels.contract.tiles import Tiling
from tilework.kernels.contract.tilings import direct_tilings, parallel_tilings, serial_tilings
from tilework.kernels.family import LAST_RESORT, ceil_div, geometric_mean

_SMALL_WEIGHTS = 64 << 10
# A larger tile spills registers once it sums its rows too.
_SUMS_BESIDE_ROW_SUMS = 96
_SPLITS = (2, 3, 4, 6, 8, 12, 16, 32, 64)


def space_of(
    product: Product, device: Capabilities, fewest_splits: int, is_link: bool = False
) -> "Space":
    if not device.shares_work:
        return SerialSpace(product, device, fewest_splits)
    if device.reads_directly and not chunk_cells(product, device):
        return DirectSpace(product, device, fewest_splits)
    return ParallelSpace(product, device, fewest_splits, is_link=is_link)


class SerialSpace:
    def __init__(self, product: Product, device: Capabilities, fewest_splits: int) -> None:
        self._product, self._splits = product, fewest_splits
        self._tilings = _serial_tilings(device.vector_lanes, product.cell, product.has_one_row)
        # A few rows wait for the weights in any tile, so only the largest sizes count.
        self._work = product.workloads[-1]
        any_rows = self._work._replace(rows=1024, has_exact_rows=False)
        tilings = _serial_tilings(device.vector_lanes, product.cell, False)
        plain = (x for x in tilings if x.unroll == 1 and x.rows_first)
        #: The width in which weights are packed. It does not depend on the rows.
        self._panel = min(plain, key=functools.partial(serial_cost, product, any_rows)).width

    def __iter__(self) -> Iterator[Tiling]:
        return (x if self._splits == 1 else x._replace(splits=self._splits) for x in self._tilings)

    def default(self) -> Tiling:
        return min((x for x in self if x.unroll == 1 and self._panel % x.lanes == 0), key=self.cost)

    def cost(self, tiling: Tiling) -> float:
        cost = serial_cost(self._product, self._work, tiling)
        return cost * (1 if tiling.width == self._panel else 1.25)

    def panel(self, tiling: Tiling) -> int | None:
        is_shared = self._product.b.is_constant and self._panel % tiling.lanes == 0
        return self._panel if is_shared else tiling.width


class ParallelSpace:
    """A point is the number of a tiling in a table, and a count of splits."""

    def __init__(
        self,
        product: Product,
        device: Capabilities,
        fewest_splits: int,
        allows: Callable[[Tiling], bool] | None = None,
        *,
        is_link: bool = False,
    ) -> None:
        self._is_link = is_link
        self._product, self._device, self._fewest_splits = product, device, fewest_splits
        self._workloads = product.workloads
        gathers = not is_multiple(product.channels, 4)
        chunk = chunk_cells(product, device)
        self._table = _table(device, chunk, gathers, product.has_one_row)
        self._allowed = np.array(list(map(allows, self._table.tilings))) if allows else True

    def __iter__(self) -> Iterator[Tiling]:
        return map(self._tiling, *(column.tolist() for column in self._points()))

    def default(self) -> Tiling:
        numbers, splits = self._points()
        weights, on_units = self._product.b, self._table.on_units[numbers]
        # Matrix units have a layout of their own, so large weights go to them at every size.
        if weights.is_constant and weights.form.nbytes > _SMALL_WEIGHTS and on_units.any():
            numbers, splits = numbers[on_units], splits[on_units]
        traits = Traits(*(column[numbers] for column in self._table.traits))
        best = np.argmin(self._costs(traits, splits))
        return self._tiling(int(numbers[best]), int(splits[best]))

    def cost(self, tiling: Tiling) -> float:
        return float(self._costs(self._table.traits_of(tiling), tiling.splits))

    def panel(self, tiling: Tiling) -> int | None:
        return None

    def _costs(self, traits: Traits, splits: Any) -> Any:
        return geometric_mean(
            parallel_cost(self._product, x, traits, splits, self._device, self._is_link)
            for x in self._workloads
        )

    def _tiling(self, number: int, splits: int) -> Tiling:
        return self._table.tilings[number]._replace(splits=splits)

    def _points(self) -> tuple[Array, Array]:
        work, traits, fewest = self._workloads[0], self._table.traits, self._fewest_splits
        splits = np.array([fewest, *(n for n in _SPLITS if n > fewest)])
        groups = ceil_div(work.rows, traits.height) * ceil_div(work.columns, traits.width)
        room = 4 * self._device.compute_units // (groups * work.batches)
        most = np.maximum(np.minimum(room, work.cells // (2 * traits.depth)), fewest)
        suits = self._allowed & (self._table.fewest_cells <= self._workloads[-1].cells)
        numbers, chosen = np.nonzero(suits[:, None] & (splits <= most[:, None]))
        return numbers, splits[chosen]


class WholeRowsSpace(ParallelSpace):
    """For a step with row sums, which only the kernels for matrix units make, and never split."""

    def _points(self) -> tuple[Array, Array]:
        numbers, splits = super()._points()
        has_room = np.array([x.sums <= _SUMS_BESIDE_ROW_SUMS for x in self._table.tilings])
        suits = (self._table.on_units & has_room)[numbers] & (splits == 1)
        return numbers[suits], splits[suits]


class DirectSpace:
    """For a GPU whose local memory is a cache. Other GPUs' tilings come last, for the tuner."""

    def __init__(self, product: Product, device: Capabilities, fewest_splits: int) -> None:
        self._product, self._device, self._workloads = product, device, product.workloads
        tilings = direct_tilings(product.has_one_row, product.unpacks)
        self._own = dict.fromkeys(x._replace(splits=fewest_splits) for x in tilings)
        self._others = ParallelSpace(product, device, fewest_splits)

    def __iter__(self) -> Iterator[Tiling]:
        return itertools.chain(self._own, self._others)

    def default(self) -> Tiling:
        return min(self._own, key=self.cost)

    def cost(self, tiling: Tiling) -> float:
        if tiling._replace(images=0) not in self._own:
            return LAST_RESORT * self._others.cost(tiling)
        product, device = self._product, self._device
        return geometric_mean(direct_cost(product, x, tiling, device) for x in self._workloads)

    def panel(self, tiling: Tiling) -> int | None:
        return None


Space = SerialSpace | ParallelSpace | DirectSpace


class _Table:
    """A GPU's tilings as columns of numbers, so that a step prices a thousand of them at once."""

    def __init__(
        self, device: Capabilities, chunk: int | None, gathers: bool, has_one_row: bool
    ) -> None:
        found = parallel_tilings(device, chunk, has_one_row)
        self.tilings, self.fewest_cells = list(found), np.array(list(found.values()))
        self.on_units = np.array([isinstance(x, MatrixTiling) for x in found])
        self.traits_of = functools.partial(
            traits_of, device=device, gathers=gathers, has_units=bool(chunk)
        )
        self.traits = Traits(*map(np.array, zip(*map(self.traits_of, found), strict=True)))


_table = functools.cache(_Table)


@functools.cache
def _serial_tilings(widest: int, cell: Cell, has_one_row: bool) -> list[Tiling]:
    return list(serial_tilings(widest, cell, has_one_row))
