"""Attention on the matrix units of warps: the steps that it takes, its memory and its cost."""

import math
from typing import NamedTuple

from tilework.core.capabilities import Capabilities
from tilework.graph.fused import Fused
from tilework.graph.passes.attention import attends_by_warps
from tilework.kernels.attention.cooperative import may_round_shares
from tilework.kernels.family import ceil_div

WARP = 32
#: The work-items that hold a row of sums between them.
MEMBERS = 4
# Of a compute unit.
_SCHEDULERS, _REGISTERS = 4, 1 << 16


def suits_warps(step: Fused, device: Capabilities) -> bool:
    return attends_by_warps(device) and may_round_shares(step)


class WarpTiles(NamedTuple):
    """Places count vectors of 16 bytes. Pitches are odd, so that lines start in different banks.

    Each of two stages holds a block of keys and then its values.
    """

    warps: int
    #: A warp's tiles of 16 queries.
    rows: int
    keys: int
    #: Both are padded to multiples of 16.
    depth: int
    width: int

    @property
    def queries(self) -> int:
        return 16 * self.rows * self.warps

    @property
    def stage_vectors(self) -> int:
        return self.keys * ((self.depth + self.width) // 8 + 2)

    @property
    def local_vectors(self) -> int:
        return self.stage_vectors + max(self.stage_vectors, self.queries * (self.depth // 8 + 1))

    @property
    def registers(self) -> int:
        """For queries, scores, results and their softmax, and for addresses."""
        return self.rows * (self.depth // 4 + self.keys // 2 + self.width // 2 + 10) + 44

    def cycles(self, heads: int, tokens: int, length: int, device: Capabilities) -> float:
        """Of the busiest compute unit. One warp waits for its own results, and several overlap."""
        channels = self.depth + self.width
        products = self.rows * self.keys * channels / 20
        softmax = self.rows * (3 * self.keys + self.width / 2 + 30)
        reads, copies = self.keys * channels / 16, self.keys * channels / (24 * self.warps)
        # The start and the end take as long as 96 keys, and half a block goes by at a lower rate.
        blocks = (length + 96) / self.keys + 0.5
        groups = ceil_div(heads * ceil_div(tokens, self.queries), device.compute_units)
        resident = min(
            _REGISTERS // (WARP * self.warps * self.registers),
            device.local_memory_bytes // (16 * self.local_vectors),
        )
        alone = products + softmax + reads + copies + 200
        busy = (max(products, softmax + copies) + reads) * self.warps / _SCHEDULERS
        # The warps of one group are in step, so they all want the same unit at once.
        turns = ceil_div(groups, max(resident, 1)) * alone * (1 if resident > 1 else 1.2)
        return blocks * math.hypot(turns, groups * busy)
