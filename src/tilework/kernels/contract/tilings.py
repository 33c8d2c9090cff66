"""The tilings that a kind of device can run, before a product's sizes are known."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

from tilework.core.capabilities import Capabilities
from tilework.kernels.contract.cooperative import CooperativeTiling
from tilework.kernels.contract.matrix import MatrixTiling
from tilework.kernels.contract.problem import Cell
from tilework.kernels.contract.tiles import Tiling

#: For the rows and vectors of a work-item: the rows, columns and slices of items in a group.
Shapes = Mapping[tuple[int, int], Sequence[tuple[int, int, int]]]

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
_FOR_ONE_ROW = {(1, 1): [(1, 16, 4), (1, 16, 8), (1, 8, 16), (1, 8, 32), (1, 4, 32), (1, 4, 64)]}
_DIRECT = dict.fromkeys(
    [(1, 1), (2, 1), (3, 1), (4, 1), (2, 2), (3, 2), (4, 2)],
    ((16, 4, 1), (32, 2, 1), (64, 1, 1), (4, 4, 4), (8, 2, 4), (2, 2, 16)),
)
_DIRECT_FOR_ONE_ROW = dict.fromkeys([(1, 1), (1, 2), (1, 4)], ((1, 16, 4), (1, 4, 16), (1, 2, 32)))
_ON_UNITS = {
    (4, 8): [(2, 2, 1), (4, 2, 1), (2, 4, 1)],
    (4, 4): [(2, 4, 1), (4, 2, 1), (2, 2, 1)],
    (3, 4): [(2, 4, 1), (2, 2, 1)],
    (2, 4): [(2, 2, 1), (4, 2, 1), (4, 1, 1), (2, 2, 2), (1, 2, 2), (1, 1, 4)],
    (1, 4): [(4, 1, 1), (2, 1, 2), (1, 1, 4)],
    (1, 2): [(4, 1, 1), (2, 2, 1), (1, 1, 4)],
}
# These keep a compute unit busier where it has only one group.
_EIGHT_WARPS = {
    (2, 4): [(2, 1, 4), (1, 2, 4)],
    (1, 4): [(2, 1, 4), (1, 1, 8)],
    (1, 2): [(2, 2, 2), (1, 1, 8)],
}
_IN_WARPS = {tile: [*groups, *_EIGHT_WARPS.get(tile, ())] for tile, groups in _ON_UNITS.items()}
_COOPERATIVE = _ON_UNITS | {x: [*_ON_UNITS[x], (1, 1, 8)] for x in ((1, 2), (1, 4))}
_IN_WARPGROUPS = {(1, vectors): [(4, 1, 1), (8, 1, 1)] for vectors in (4, 6, 8, 12, 16, 24, 32)}
_IN_WARPGROUPS |= {(1, n): [*_IN_WARPGROUPS[1, n], (4, 2, 1)] for n in (4, 6, 8, 12)}
# Instructions that a warp's tile takes in an iteration, and stages.
_PIPELINES = [(1, 2), (2, 2), (2, 3), (2, 4), (4, 2), (4, 3), (4, 4)]
_MOST_SUMS = 128

T = TypeVar("T", bound=Tiling)


def _tilings(
    kind: type[T], schedule: str, shapes: Shapes, lanes: int, unroll: int, stages: int
) -> Iterator[T]:
    for (rows, vectors), groups in shapes.items():
        for row_items, column_items, slices in groups:
            yield kind(
                schedule, rows, vectors, lanes, row_items, column_items, slices, unroll, stages, 1
            )


def parallel_tilings(
    device: Capabilities, chunk_cells: int | None, has_one_row: bool
) -> dict[Tiling, int]:
    """Each with the fewest cells of depth that it is worth trying on.

    `chunk_cells` is `None` for a product that matrix units cannot take.
    """
    found = dict.fromkeys(_tilings(Tiling, "registers", _IN_REGISTERS, 4, 4, 0), 0)
    if has_one_row:
        found |= dict.fromkeys(_tilings(Tiling, "registers", _FOR_ONE_ROW, 4, 4, 0), 0)
        # One row waits for its weights, so it gains by asking for many at once.
        found |= {x: x.depth for x in _tilings(Tiling, "registers", _FOR_ONE_ROW, 4, 16, 0)}
    for unroll, stages in itertools.product((8, 16), (1, 2)):
        for tiling in _tilings(Tiling, "staged", _STAGED, 4, unroll, stages):
            fewest = 0 if tiling.depth == 8 else tiling.depth // 2 + 1
            transposes = (
                "set_lane" in device.features and tiling.rows % 4 == 0 and tiling.depth <= 32
            )
            if transposes:
                found[tiling._replace(transposes=True)] = fewest
            if not transposes or tiling.rows < 8 or tiling.depth > 16:
                found[tiling] = fewest
    if chunk_cells:
        found.update((_cooperative if device.matrix_shapes else _on_units)(device, chunk_cells))
    return {
        tiling: fewest
        for tiling, fewest in found.items()
        if tiling.group_size <= device.max_group_size
        and tiling.local_vectors * 16 <= device.local_memory_bytes
    }


@functools.cache
def direct_tilings(has_one_row: bool, unpacks: bool) -> list[Tiling]:
    """Their groups are within what any device has."""
    shapes = _DIRECT_FOR_ONE_ROW if has_one_row else _DIRECT
    unrolls = (1, 2, 4) if unpacks else (8,) if has_one_row else (4, 8)
    return [x for n in unrolls for x in _tilings(Tiling, "registers", shapes, 4, n, 0)]


def _on_units(device: Capabilities, cells: int) -> Iterator[tuple[Tiling, int]]:
    for steps, stages in _PIPELINES:
        for tiling in _tilings(MatrixTiling, "matrix", _IN_WARPS, cells, 2 * steps * cells, stages):
            # Stages beyond the depth's own tiles would only take up local memory.
            is_smallest = tiling.depth * stages == 4 * cells
            yield tiling, 0 if is_smallest else int(tiling.depth * (stages - 1.5)) + 1
    for stages in (3, 4, 5, 8) if "warpgroup" in device.features else ():
        for tiling in _tilings(MatrixTiling, "warpgroup", _IN_WARPGROUPS, cells, 8 * cells, stages):
            yield tiling, 8 * cells * (1 if stages < 8 else 6)


def _cooperative(device: Capabilities, cells: int) -> Iterator[tuple[Tiling, int]]:
    size = device.subgroup_size
    for steps, stages in itertools.product((1, 2, 4), (1, 2)):
        unroll = 2 * steps * cells
        for tiling in _tilings(
            CooperativeTiling, "cooperative", _COOPERATIVE, cells, unroll, stages
        ):
            tiling = tiling._replace(subgroup_size=size)
            # The work-items must take whole lines, on the way in and on the way out.
            longest = max(tiling.depth // cells, tiling.width // 8)
            if longest <= tiling.group_size and tiling.sums <= _MOST_SUMS:
                yield tiling, 0 if tiling.depth == 2 * cells else tiling.depth // 2 + 1


def serial_tilings(widest: int, cell: Cell, has_one_row: bool) -> Iterator[Tiling]:
    # Wide instruction sets also have twice the registers.
    registers = 32 if widest == 16 else 16
    spare = 3 if cell == "uint" else 1
    for lanes, vectors in itertools.product({widest, max(widest // 2, 4), 4}, (1, 2, 3, 4)):
        # Each vector of words is held as its low and its high bytes.
        most = min((registers - spare) // vectors - spare // 3 - 1, 12)
        heights = {most, most - 1, most * 2 // 3, int(has_one_row)} - {0}
        for rows, unroll in itertools.product(heights, (1, 4)):
            for rows_first in (False, True):
                yield Tiling("registers", rows, vectors, lanes, 1, 1, 1, unroll, 0, 1, rows_first)
