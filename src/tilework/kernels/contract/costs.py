"""Guesses at a tiling's time in cycles. They pick the default, and the tuner's first tries."""

import math
from typing import Any, NamedTuple

from tilework.core.capabilities import Capabilities
from tilework.core.symbols import hint
from tilework.kernels.contract.problem import Product, Workload
from tilework.kernels.contract.tiles import Tiling
from tilework.kernels.family import ceil_div

_ON_UNITS = ("matrix", "warpgroup", "cooperative")
_CACHED_BYTES = 512 << 10


def serial_cost(product: Product, work: Workload, tiling: Tiling) -> float:
    exactly = work.has_exact_rows or work.rows < 16
    row_tiles = ceil_div(work.rows, tiling.height) if exactly else work.rows / tiling.height
    tiles = row_tiles * ceil_div(work.columns, tiling.width)
    sums, loads = tiling.rows * tiling.vectors, tiling.rows + tiling.vectors
    # Compilers load all of an iteration's cells at once, and run out of registers.
    per_cell = max(sums, 8) / 2 + 0.15 * loads + 0.1 * tiling.unroll + 0.3 * max(tiling.rows - 8, 0)
    stores = sums * tiling.lanes / math.gcd(work.alignment, tiling.lanes)
    per_tile = work.cells * per_cell + 3 * stores + 4 * tiling.rows * product.taps + 40
    # Weights that overflow the cache, or outweigh the image, are better kept one panel at a time.
    weights = hint(product.b.size)
    weights_stay = weights * product.b.dtype.itemsize <= _CACHED_BYTES
    weights_stay &= not product.conv or weights <= hint(product.a.size)
    return tiles * per_tile * (1.1 if tiling.rows_first == weights_stay else 1)


class Traits(NamedTuple):
    """A tiling's side of its cost. Each is a number, or an array for many tilings."""

    height: Any
    width: Any
    depth: Any
    group_size: Any
    #: A work-item's cycles and its wait for memory in one iteration, and its other cycles.
    per_iteration: Any
    wait: Any
    ends: Any
    #: Groups that one compute unit holds at once.
    resident: Any
    handicap: Any


def traits_of(tiling: Tiling, *, device: Capabilities, gathers: bool, has_units: bool) -> Traits:
    """`gathers`: the channels are not whole vectors. `has_units`: matrix units could serve."""
    sums, on_units = _sums(tiling), tiling.schedule in _ON_UNITS
    per_iteration, latency, registers = _iteration(tiling, device, 6 if gathers else 1)
    local = max(device.local_memory_bytes, min(2 * device.local_memory_bytes, 96 << 10))
    by_memory = local // max(16 * tiling.local_vectors, 1)
    by_registers = min(65536 // (registers + sums + 32), 2048) // tiling.group_size
    return Traits(
        *(tiling.height, tiling.width, tiling.depth, tiling.group_size),
        per_iteration=per_iteration,
        wait=latency / max(tiling.stages - 1, 1),
        ends=17 * sums + (160 if on_units else 18),
        resident=max(min(by_memory, by_registers), 1),
        # Where matrix units can take a product, the other schedules seldom win.
        handicap=1.3 if has_units and not on_units else 1,
    )


def parallel_cost(
    product: Product, work: Workload, tiling: Traits, splits: Any, device: Capabilities
) -> Any:
    """A soft maximum of the time to issue instructions, to move bytes and to wait for them.

    The constants are rounded from a fit to the layers of several networks on a desktop GPU.
    """
    # Other rows are rounded up to two significant bits.
    unit = 1 if work.has_exact_rows else 1 << max(work.rows.bit_length() - 2, 0)
    rows, depth = ceil_div(work.rows, unit) * unit, work.cells * product.cell_depth
    tiles = ceil_div(rows, tiling.height) * ceil_div(work.columns, tiling.width)
    groups = ceil_div(tiles * work.batches * splits, device.compute_units)
    iterations = ceil_div(work.cells, tiling.depth * splits)
    waves = ceil_div(groups, tiling.resident)
    itemsize = product.b.dtype.itemsize
    elements = rows * (work.columns + depth // product.taps) + work.columns * depth
    terms = (
        groups * (iterations * tiling.per_iteration + tiling.ends) * tiling.group_size / 128,
        groups * (tiling.height + tiling.width) * depth * itemsize / (58 * splits),
        waves * (iterations * (tiling.wait + 0.7 * tiling.per_iteration) + 2 * tiling.ends),
        elements * work.batches * itemsize / (18 * device.compute_units),
    )
    merging = 14000 + 0.2 * work.batches * work.rows * work.columns * splits / device.compute_units
    longest = sum(term**1.6 for term in terms) ** (1 / 1.6)
    return tiling.handicap * (longest + merging * (splits > 1) + 15000)


def _sums(tiling: Tiling) -> int:
    """Those that a work-item holds."""
    return tiling.height * tiling.width * tiling.slices // tiling.group_size


def _iteration(tiling: Tiling, device: Capabilities, gathering: int) -> tuple[float, int, int]:
    """A work-item's cycles and wait for memory in one iteration, and its operands' registers."""
    sums = _sums(tiling)
    copies = (
        gathering
        * (tiling.height + tiling.width)
        * tiling.depth
        / (tiling.lanes * tiling.group_size)
    )
    if tiling.schedule in _ON_UNITS:
        steps, loads = tiling.unroll // (2 * tiling.lanes), tiling.rows + tiling.vectors // 2
        if tiling.schedule == "warpgroup":
            return max(steps * sums, 40 * copies) + 65, 550, 8
        if tiling.schedule == "cooperative":
            cycles = steps * (0.3 * sums + 12 * loads) + 42 * copies
            in_flight = int(4 * copies / gathering)
            return cycles + (90 if tiling.stages == 1 else 50), 370, 4 * loads + in_flight
        return steps * (0.3 * sums + 12 * loads) + 38 * copies + 65, 370, 8 * loads
    loads, registers = ceil_div(tiling.rows, 4) + tiling.vectors, 4 * tiling.rows
    if tiling.stages:
        cycles = tiling.unroll * ((0.88 if tiling.transposes else 0.95) * sums + 2 * loads)
        cycles += 8 * copies + (90 if tiling.stages == 1 else 50)
        cycles += 3 * tiling.height * tiling.depth / tiling.group_size * tiling.transposes
        return cycles * (1 if device.fast_local_memory else 3), 170, registers + 16
    # A GPU without fast local memory also has few registers for each work-item.
    per_sum = 1.8 if device.fast_local_memory or sums > 32 else 1
    return (
        tiling.unroll * (per_sum * sums + 3 * loads + 2 * gathering * tiling.rows),
        420,
        registers,
    )
