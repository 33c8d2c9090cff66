"""Lays out tensors so that those never alive together share memory."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

# Tensors are indexed by stretches of this many launches, so that long graphs plan in linear time.
_EPOCH = 32

#: Bytes by the number of a tensor.
Sizes = Mapping[int, int] | Sequence[int]


class Life(NamedTuple):
    """From the launch that writes a tensor to the last that reads it."""

    first: int
    last: int


class Slot(NamedTuple):
    tensor: int
    life: Life
    #: The tensors that are alive with it and lie lower. It starts where the highest of them ends.
    above: tuple[int, ...]


class Place(NamedTuple):
    block: int
    offset: int


@dataclass(frozen=True)
class Layout:
    """Says only what lies above what, so it serves all sizes. The lowest come first."""

    slots: tuple[Slot, ...]

    def places(self, nbytes: Sizes, block_limit: int) -> tuple[dict[int, Place], list[int]]:
        """Where each tensor lies, and the size of each block."""
        ends: dict[int, int] = {}
        places, blocks = {}, [0] * bool(self.slots)
        for tensor, _, above in self.slots:
            size = nbytes[tensor]
            block, offset = divmod(max([ends[x] for x in above], default=0), block_limit)
            if offset + size > block_limit:
                block, offset = block + 1, 0
            places[tensor], ends[tensor] = Place(block, offset), block * block_limit + offset + size
            blocks += [0] * (block + 1 - len(blocks))
            blocks[block] = max(blocks[block], offset + size)
        return places, blocks

    def largest_live_set(self, nbytes: Sizes) -> int:
        changes: dict[int, int] = defaultdict(int)
        for tensor, life, _ in self.slots:
            changes[life.first] += nbytes[tensor]
            changes[life.last + 1] -= nbytes[tensor]
        return max(accumulate(changes[moment] for moment in sorted(changes)), default=0)


def lay_out(lives: Mapping[int, Life], nbytes: Sizes) -> Layout:
    """Largest first, each tensor takes the lowest gap that it has at these sizes."""
    offsets: dict[int, int] = {}
    neighbours: dict[int, list[int]] = {}
    placed: dict[int, list[int]] = defaultdict(list)
    for tensor in sorted(lives, key=lambda tensor: -nbytes[tensor]):
        life = lives[tensor]
        epochs = range(life.first // _EPOCH, life.last // _EPOCH + 1)
        others = {
            other
            for epoch in epochs
            for other in placed[epoch]
            if lives[other].first <= life.last and life.first <= lives[other].last
        }
        offset, neighbours[tensor] = 0, sorted(others, key=offsets.__getitem__)
        for other in neighbours[tensor]:
            if offset + nbytes[tensor] <= offsets[other]:
                break
            offset = max(offset, offsets[other] + nbytes[other])
        offsets[tensor] = offset
        for other in others:
            neighbours[other].append(tensor)
        for epoch in epochs:
            placed[epoch].append(tensor)
    return Layout(
        tuple(
            Slot(x, lives[x], tuple(y for y in neighbours[x] if offsets[y] < offsets[x]))
            for x in sorted(lives, key=offsets.__getitem__)
        )
    )
