"""Guesses at a tiling's time in cycles. They pick the default, and the tuner's first tries."""

import math

from tilework.core.capabilities import Capabilities
from tilework.kernels.contract.problem import Product
from tilework.kernels.contract.tiles import Tiling
from tilework.kernels.family import ceil_div

_CACHED_BYTES = 512 << 10


def serial_cost(product: Product, tiling: Tiling, device: Capabilities) -> float:
    tiles = ceil_div(product.rows, tiling.height) * ceil_div(product.columns, tiling.width)
    sums, loads = tiling.rows * tiling.vectors, tiling.rows + tiling.vectors
    per_cell = max(sums, 8) / 2 + 0.15 * loads + 1 / tiling.turn + 0.3 * max(tiling.rows - 8, 0)
    stores = sums * tiling.lanes / math.gcd(product.columns, tiling.lanes)
    per_tile = product.cells * per_cell + 3 * stores + 4 * tiling.rows * product.taps + 40
    # Weights that overflow the cache are better kept there one panel at a time.
    weights_stay = product.depth * product.columns * product.b.dtype.itemsize <= _CACHED_BYTES
    return tiles * per_tile * (1.1 if tiling.rows_first == weights_stay else 1)


def parallel_cost(product: Product, tiling: Tiling, device: Capabilities) -> float:
    tiles = ceil_div(product.rows, tiling.height) * ceil_div(product.columns, tiling.width)
    groups = ceil_div(tiles * product.batches * tiling.splits, device.compute_units)
    turns = ceil_div(product.cells, tiling.depth * tiling.splits)
    sums = tiling.rows * tiling.vectors * 4
    loads = tiling.rows / 4 + tiling.vectors
    if tiling.schedule == "matrix":
        steps = tiling.turn / (2 * tiling.lanes)
        copies = tiling.stage_vectors / tiling.group_size
        per_turn = steps * (2 * sums + 16 * (tiling.rows + tiling.vectors / 2)) + 30 * copies + 30
    elif tiling.stages:
        copies = (tiling.height + tiling.width) * tiling.depth / (4 * tiling.group_size)
        per_turn = tiling.turn * (sums + 4 * loads) + 24 * copies + 40 / tiling.stages
        per_turn *= 1 if device.fast_local_memory else 3
    else:
        per_turn = tiling.turn * (sums + (16 if device.fast_local_memory else 6) * loads) + 20
    work = turns * per_turn + sums * (6 + 2 * tiling.slices) + 150
    registers = 1.3 * sums + 4 * tiling.rows + 32
    if not device.fast_local_memory and registers > 100:
        work *= 1.5
    by_memory = max(
        device.local_memory_bytes, min(4 * device.local_memory_bytes, 192 << 10)
    ) // max(16 * tiling.local_vectors, 1)
    resident = max(min(groups, 65536 // (registers * tiling.group_size), by_memory, 16), 1)
    issuing = groups * work * tiling.group_size / 128
    waiting = ceil_div(groups, int(resident)) * (
        turns * max(600 / max(tiling.stages - 1, 1), 1.5 * per_turn) + 1500
    )
    merging = (
        6000 + product.anchor.size * tiling.splits / device.compute_units
        if tiling.splits > 1
        else 0
    )
    return max(issuing, waiting) + 0.3 * min(issuing, waiting) + merging
