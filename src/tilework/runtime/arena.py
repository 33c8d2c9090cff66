"""Lays out tensors so that those never alive together share memory."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from itertools import accumulate
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T", bound=Hashable)

# Tensors are indexed by stretches of this many launches, so that long graphs plan in linear time.
_EPOCH = 32


class Life(NamedTuple):
    """From the launch that writes a tensor to the last that reads it."""

    first: int
    last: int
    nbytes: int


class Place(NamedTuple):
    block: int
    offset: int


class Arena(Generic[T]):
    """Largest first, each tensor takes the lowest gap. No block exceeds `block_limit` bytes."""

    def __init__(self, lives: Mapping[T, Life], block_limit: int) -> None:
        self.lives = lives
        self.places: dict[T, Place] = {}
        self.blocks: list[int] = []
        placed: dict[int, list[T]] = defaultdict(list)
        for tensor, life in sorted(lives.items(), key=lambda item: -item[1].nbytes):
            epochs = range(life.first // _EPOCH, life.last // _EPOCH + 1)
            taken = {
                (self.places[other], lives[other].nbytes)
                for epoch in epochs
                for other in placed[epoch]
                if lives[other].first <= life.last and life.first <= lives[other].last
            }
            block, offset = self.places[tensor] = _lowest_gap(
                sorted(taken), life.nbytes, block_limit
            )
            self.blocks += [0] * (block + 1 - len(self.blocks))
            self.blocks[block] = max(self.blocks[block], offset + life.nbytes)
            for epoch in epochs:
                placed[epoch].append(tensor)

    @property
    def largest_live_set(self) -> int:
        changes: dict[int, int] = defaultdict(int)
        for life in self.lives.values():
            changes[life.first] += life.nbytes
            changes[life.last + 1] -= life.nbytes
        return max(accumulate(changes[moment] for moment in sorted(changes)), default=0)


def _lowest_gap(taken: list[tuple[Place, int]], nbytes: int, block_limit: int) -> Place:
    free = Place(0, 0)
    for place, size in taken:
        if Place(free.block, free.offset + nbytes) <= place:
            break
        free = max(free, Place(place.block, place.offset + size))
        if free.offset + nbytes > block_limit:
            free = Place(free.block + 1, 0)
    return free
