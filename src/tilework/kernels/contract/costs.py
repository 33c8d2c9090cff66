"""Guesses at a tiling's time in cycles. They pick the default, and the tuner's first tries."""

import math
from typing import Any, NamedTuple

from tilework.core.capabilities import Capabilities
from tilework.core.symbols import hint
from tilework.kernels.contract.direct import registers_for, walk_of
from tilework.kernels.contract.problem import Product, Workload
from tilework.kernels.contract.tiles import Tiling
from tilework.kernels.family import ceil_div, spill_factor

_ON_UNITS = ("matrix", "warpgroup", "cooperative")
_CACHED_BYTES, _CACHED_SUMS = 512 << 10, 4 << 20
_ITEMS_TO_FILL_A_UNIT, _BUSY_SHARE = 256, 0.61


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


def direct_cost(product: Product, work: Workload, tiling: Tiling, device: Capabilities) -> float:
    """The instructions that a compute unit issues, where a read counts as several."""
    _, piece, unroll = walk_of(product, tiling, device.registers)
    is_masked = product.is_masked
    per_read = 2 if product.cell == "float" and product.b.dtype.itemsize == 2 else 1
    reads = tiling.rows * unroll / piece + ceil_div(tiling.vectors, per_read) * unroll
    products = tiling.sums * unroll * (4 if product.unpacks else 1)
    unpacking: float = (tiling.rows + 4 * tiling.vectors) * unroll * 4 * product.unpacks
    if product.cell == "float" and product.a.dtype.itemsize == 2:
        unpacking = 1.2 * tiling.rows * unroll
    instructions = products + unpacking + 2 * reads + tiling.rows * (1 + unroll * is_masked) + 8
    # A thin tile leaves the multipliers idle, and slices fill the device as well as it does.
    vectors = ceil_div(work.columns, tiling.lanes) * min(work.columns / tiling.lanes, 1)
    wanted = products * min(vectors / tiling.vectors, 1)
    shortfall = 0 if product.unpacks else _BUSY_SHARE * (instructions - products + wanted) / wanted
    per_iteration = instructions + 4 * reads
    iterations = ceil_div(work.cells, product.runs * unroll * tiling.slices * tiling.splits)
    per_run = iterations * per_iteration + 10 + 25 * tiling.rows * is_masked
    per_item = product.runs * per_run + 100 + tiling.sums * (12 + tiling.slices / 2)
    exactly = work.has_exact_rows or work.rows < 4 * tiling.height
    row_tiles = ceil_div(work.rows, tiling.height) if exactly else work.rows / tiling.height
    groups = row_tiles * ceil_div(work.columns, tiling.width) * work.batches * tiling.splits
    # A group's work-items find each other's operands in the cache.
    misses = 1 + 1 / tiling.height + 1 / tiling.width
    items = max(groups * tiling.group_size / device.compute_units, _ITEMS_TO_FILL_A_UNIT)
    return (
        items
        * per_item
        * misses
        * (6 * shortfall**8 if shortfall > 1 else 1)
        * spill_factor(registers_for(product, tiling, unroll), device)
    )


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
    #: The cycles of a launch that adds up splits.
    merging: Any


def traits_of(tiling: Tiling, *, device: Capabilities, gathers: bool, has_units: bool) -> Traits:
    """`gathers`: the channels are not whole vectors. `has_units`: matrix units could serve."""
    sums, on_units = tiling.sums, tiling.schedule in _ON_UNITS
    per_iteration, latency, registers = _iteration(tiling, 6 if gathers else 1)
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
        handicap=(1.3 if has_units and not on_units else 1)
        * spill_factor(registers + sums, device),
        # These finish a small product sooner than their driver queues a launch.
        merging=22000 if tiling.schedule in ("matrix", "warpgroup") else 14000,
    )


def parallel_cost(
    product: Product,
    work: Workload,
    tiling: Traits,
    splits: Any,
    device: Capabilities,
    is_link: bool = False,
) -> Any:
    """A soft maximum of the time to issue instructions, to move bytes and to wait for them.

    The constants are rounded from a fit to the layers of several networks on a desktop GPU.
    In a chain, a compute unit's groups take turns, and a further launch costs little.
    """
    # Other rows are rounded up to two significant bits.
    unit = 1 if work.has_exact_rows else 1 << max(work.rows.bit_length() - 2, 0)
    rows, depth = ceil_div(work.rows, unit) * unit, work.cells * product.cell_depth
    tiles = ceil_div(rows, tiling.height) * ceil_div(work.columns, tiling.width)
    groups = ceil_div(tiles * work.batches * splits, device.compute_units)
    iterations = ceil_div(work.cells, tiling.depth * splits)
    waves = groups if is_link else ceil_div(groups, tiling.resident)
    itemsize = product.b.dtype.itemsize
    elements = rows * (work.columns + depth // product.taps) + work.columns * depth
    terms = (
        groups * (iterations * tiling.per_iteration + tiling.ends) * tiling.group_size / 128,
        groups * (tiling.height + tiling.width) * depth * itemsize / (58 * splits),
        waves * (iterations * (tiling.wait + 0.7 * tiling.per_iteration) + 2 * tiling.ends),
        elements * work.batches * itemsize / (18 * device.compute_units),
    )
    raw = work.batches * work.rows * work.columns * splits
    longest = sum(term**1.6 for term in terms) ** (1 / 1.6)
    if is_link:
        merging = 1350 + 1.45 * raw / device.compute_units
        return tiling.handicap * (longest + merging * (splits > 1) + 1950 * groups)
    # Raw sums that outgrow the cache go to memory and back.
    merging = tiling.merging + (0.2 + 0.5 * raw / (raw + _CACHED_SUMS)) * raw / device.compute_units
    return tiling.handicap * (longest + merging * (splits > 1) + 15000)


def _iteration(tiling: Tiling, gathering: int) -> tuple[float, int, int]:
    """A work-item's cycles and wait for memory in one iteration, and its operands' registers."""
    sums = tiling.sums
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
        return cycles, 170, registers + 16
    return tiling.unroll * (1.8 * sums + 3 * loads + 2 * gathering * tiling.rows), 420, registers
