"""The tilings of the schedule `blocks`, and guesses at their times."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from tilework.core.capabilities import Capabilities
from tilework.kernels.codegen.blocks import PANEL
from tilework.kernels.contract.problem import Workload
from tilework.kernels.contract.tiles import Tiling
from tilework.kernels.family import ceil_div, spill_factor
from tilework.ops.blocks import ROW_UNIT, Blocks

_ITEMS_TO_FILL_A_UNIT, _LARGEST_GROUP, _MOST_SUMS = 256, 256, 24
# Rows, columns and slices of work-items.
_SLICED = [(1, x, y) for x in (2, 4, 8, 16) for y in (2, 4, 8, 16, 32, 64, 128) if x * y >= 32]
_TILED = [(16, 4, 1), (4, 16, 1), (4, 4, 4)]


class Kind(NamedTuple):
    """What a step multiplies, whatever its sizes."""

    blocks: Blocks
    matrices: int
    normalizes: bool


def block_tilings(kind: Kind, device: Capabilities, has_one_row: bool) -> Iterator[Tiling]:
    if device.shares_work:
        lanes, heights, widths = 4, [1, 2, 4], [1, 2]
        groups = _SLICED if has_one_row else _SLICED + _TILED
    else:
        lanes, heights, widths = device.vector_lanes, [2, 4, 6, 8, 12], [1, 2, 4]
        groups = [(1, 1, 1)]
    heights, unrolls = ([1], [8, 16, 32]) if has_one_row else (heights, [8])
    for rows, vectors, group, unroll in itertools.product(heights, widths, groups, unrolls):
        tiling = Tiling("blocks", rows, vectors, lanes, *group, unroll, 0, 1, device.walks_memory)
        sums = rows * vectors * kind.matrices + kind.normalizes
        fits = sums <= _MOST_SUMS and 16 * sums * tiling.group_size <= device.local_memory_bytes
        if fits and tiling.group_size <= min(device.max_group_size, _LARGEST_GROUP):
            yield tiling


def serial_cost(kind: Kind, work: Workload, tiling: Tiling, device: Capabilities) -> float:
    tiles = ceil_div(work.rows, tiling.height) * ceil_div(work.columns, tiling.width)
    per_iteration = (
        _operations(kind, tiling) + (0.4 * tiling.rows + kind.normalizes) * tiling.unroll
    )
    if tiling.rows == 1:
        # Each panel is a stream of reads, and over two of them only get in each other's way.
        per_iteration *= max(tiling.width * kind.matrices / (2 * PANEL), 1) ** 0.2
    registers = tiling.vectors * kind.matrices * (tiling.rows + 2) + 4
    crowding = max(registers / (32 if tiling.lanes == 16 else 16), 1) ** 2
    waves = ceil_div(tiles, device.compute_units)
    return waves * crowding * (work.cells / tiling.unroll * per_iteration + 100)


def parallel_cost(kind: Kind, work: Workload, tiling: Tiling, device: Capabilities) -> float:
    """A work-item's instructions, times the work-items of a compute unit."""
    cells = (tiling.rows + kind.normalizes) * tiling.unroll
    reads = cells / 4 + tiling.unroll * tiling.vectors * kind.matrices * kind.blocks.bits / 32
    # Narrow groups use only half of each line of the cache that they read.
    per_iteration = 4 * _operations(kind, tiling) + reads * (8 if tiling.column_items > 2 else 12)
    per_iteration += 2 * tiling.unroll * kind.normalizes + 40
    iterations = ceil_div(work.cells, tiling.depth * tiling.splits)
    merges = min(tiling.slices, 16) if device.fast_local_memory else 2 * tiling.slices
    per_item = iterations * per_iteration + 60 + tiling.sums * kind.matrices * (8 + merges)
    groups = ceil_div(work.rows, tiling.height) * ceil_div(work.columns, tiling.width)
    items = ceil_div(groups * tiling.splits, device.compute_units) * tiling.group_size
    misses = 1 + 0.1 / tiling.height + 0.1 / tiling.width
    spills = spill_factor(_registers(kind, tiling), device)
    return (items + _ITEMS_TO_FILL_A_UNIT) * per_item * misses * spills


def _operations(kind: Kind, tiling: Tiling) -> float:
    """On vectors, in one iteration."""
    blocks = kind.blocks
    unpacking = 2.2 + (tiling.rows > 1) + bool(blocks.high_bits)
    factors = 5 * len(blocks.factors) * ceil_div(tiling.unroll, math.gcd(blocks.block, ROW_UNIT))
    return kind.matrices * tiling.vectors * (tiling.unroll * (unpacking + tiling.rows) + factors)


def _registers(kind: Kind, tiling: Tiling) -> int:
    """Sums, the operands of an iteration, and addresses. It follows what Mesa's compilers take."""
    blocks, vectors = kind.blocks, tiling.vectors * kind.matrices
    words = ceil_div(tiling.unroll * blocks.low_bits, 32) + 2 * bool(blocks.high_bits)
    weights = 4 * vectors * (words + min(len(blocks.factors), 2) + 1)
    cells = (tiling.rows + kind.normalizes) * (tiling.unroll + 3)
    unpacked = 6 * (vectors - 1 + bool(blocks.high_bits) * (tiling.unroll // 8 - 1))
    # The epilogue of several rows has their residuals under way at once.
    sums = (4 if tiling.rows == 1 else 6) * vectors * tiling.rows
    return sums + cells + weights + unpacked + 8
