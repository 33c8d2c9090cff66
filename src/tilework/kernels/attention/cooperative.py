"""Attention on cooperative matrices: which steps it takes, and how its local memory is laid out."""

from typing import NamedTuple

from tilework.core.capabilities import Capabilities
from tilework.core.types import FLOAT16
from tilework.graph.fused import Fused, widens_halves
from tilework.graph.value import Value
from tilework.ops.movement import Movement

#: The queries of a sub-group.
ROWS = 16
# The channels of a query, and of its result, that one work-item has registers for.
_MOST_CHANNELS = 64


def suits_matrices(step: Fused, device: Capabilities) -> bool:
    anchor, members = step.anchors[0], device.subgroup_size // ROWS
    if not (members and "shuffle" in device.features and device.matrix_shape("half")):
        return False
    depth, width = int(anchor.inputs[0].shape[3]), int(anchor.shape[3])
    is_whole = depth % 16 == width % max(16, 8 * members) == 0
    fits = is_whole and max(depth, width) <= _MOST_CHANNELS * members
    return fits and may_round_shares(step)


def may_round_shares(step: Fused) -> bool:
    """Matrix units take the softmax's shares as halves, which only a result in halves allows."""
    return step.root.dtype == FLOAT16 and all(map(_is_halves, step.anchors[0].inputs[:3]))


def _is_halves(value: Value) -> bool:
    if value.dtype == FLOAT16 or widens_halves(value):
        return True
    moved = (x for x in value.inputs if x.dtype == value.dtype)
    return isinstance(value.op, Movement) and bool(value.inputs) and all(map(_is_halves, moved))


class Tiles(NamedTuple):
    """Places count vectors of 16 bytes. Pitches are odd, so that lines start in different banks.

    The first part holds the queries, and then by turns the keys and the softmax's shares. The
    values follow it, and then the sums of either product.
    """

    queries: int
    keys: int
    depth: int
    width: int

    @property
    def values_start(self) -> int:
        return max(self.keys * (self.depth // 8 + 1), self.queries * (self.keys // 8 + 1))

    @property
    def sums_start(self) -> int:
        return self.values_start + self.keys * (self.width // 8 + 1)

    @property
    def sums_pitch(self) -> int:
        return max(self.keys, self.width) // 4 + 1

    @property
    def local_vectors(self) -> int:
        sums_end = self.sums_start + self.queries * self.sums_pitch
        return max(sums_end, self.queries * (self.depth // 8 + 1))
