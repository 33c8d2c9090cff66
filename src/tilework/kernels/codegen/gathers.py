"""Reads of vectors whose lanes are not neighbours in memory."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tilework.core.symbols import is_multiple, is_open
from tilework.kernels.codegen.buffers import Storage
from tilework.kernels.codegen.index import Index
from tilework.kernels.codegen.vector import Vector, join, picked

if TYPE_CHECKING:
    from tilework.kernels.codegen.block import Block

_MOST_RUNS = 4


def picked_from_runs(
    code: Block, storage: Storage, places: list[Index], guard: str
) -> Vector | None:
    """Elements that lie close together, as every third does, from a few whole vectors."""
    # An open offset, such as that of a frame's second plane, is a part of where they all start.
    base, lanes = places[0].constant if is_open(places[0].constant) else 0, len(places)
    first, offsets = Index(places[0].terms, base), [x.constant - base for x in places]
    if code.ragged or not code.signature.capabilities.gathers_slowly or storage.dtype.itemsize > 4:
        return None
    if any(map(is_open, offsets)) or any(Index(x.terms, base) != first for x in places):
        return None
    unit = first.alignment(lanes)
    # An aligned vector that holds one of the elements ends within the tensor's padding.
    low, high = min(offsets) // unit * unit, (max(offsets) // unit + 1) * unit
    if not 4 <= high - low <= _MOST_RUNS * lanes or (unit < 4 and not code.moves_freely(first)):
        return None
    length = min(lanes, 1 << (high - low).bit_length() - 1)
    picks = []
    for offset in offsets:
        start = min(offset - (offset - low) % length, high - length)
        picks.append((code.load_run(storage, first + start, length, guard), offset - start))
    return picked(picks)


def gathered_bytes(
    code: Block, storage: Storage, start: Index, chosen: Vector, stride: int, count: int, guard: str
) -> Vector:
    """Words whose low bytes are the `count` from `start + chosen * stride` on."""
    lanes, signature, buffer = chosen.lanes, code.signature, storage.buffer
    start += storage.offset
    step = signature.argument("pixel_stride", stride)
    at = code.let("int", lanes, f"{chosen} * {step} + {code.integer(start)}")
    if "unaligned" in signature.capabilities.features:
        # The last pixel is read with the bytes before it, since there may be none after.
        last = signature.argument("last_word", (storage.offset + storage.size - 1) // 4 * 4)
        inside = code.let("int", lanes, f"min({at}, {last})")
        reads = (f"read_uchars4({buffer}, to_uint({inside.part(i)}))" for i in range(lanes))
        found = code.named(join([code.guarded(read, 1, guard) for read in reads]))
        return code.let("uint", lanes, f"{found} >> to_uint{lanes}(({at} - {inside}) * 8)")

    def words(byte: str) -> Vector:
        places = code.let("int", lanes, f"{byte} >> 2")
        return code.named(
            join([code.words(buffer, places.part(i).text, 1, guard) for i in range(lanes)])
        )

    shift = code.let("uint", lanes, f"to_uint{lanes}(({at} & 3) * 8)")
    low = f"{words(at.text)} >> {shift}"
    if count != 3 and start.alignment(count) == count and is_multiple(stride, count):
        return code.let("uint", lanes, low)
    # With no shift, this is the same word again.
    high = words(f"({at} + {count - 1})")
    return code.let("uint", lanes, f"({low}) | ({high} << ((32u - {shift}) & 31u))")
