"""The schedule for cooperative matrices, whose elements a sub-group holds in no known order."""

from functools import cached_property

from tilework.core.capabilities import MatrixShape
from tilework.kernels.contract.epilogue import Epilogue
from tilework.kernels.contract.matrix import MatrixTiles, MatrixTiling
from tilework.kernels.contract.tiles import MOST_STORES


class CooperativeTiling(MatrixTiling):
    """Items are sub-groups. The device's own matrices make up their tiles."""

    @property
    def pitch(self) -> int:
        """It is odd, so that neighbouring rows start in different banks."""
        return self.depth // self.lanes + 1

    @property
    def strip(self) -> int:
        """The rows whose sums pass through local memory together."""
        return 16 * self.row_items

    @property
    def stage_vectors(self) -> int:
        # Lying row by row, halves of `b` have a pitch of their own.
        return (self.height + self.width) * self.pitch + max(8 * self.pitch - self.width, 0)

    @property
    def local_vectors(self) -> int:
        sums = self.slices * self.strip * (self.width // 4 + 1)
        return max(self.stages * self.stage_vectors, sums)


class CooperativeTiles(MatrixTiles):
    template = "cooperative"
    # Local memory puts the sums in order.
    interleaved = 1

    @property
    def matrix(self) -> MatrixShape | None:
        return self.family.capabilities.matrix_shape(self.product.operands)

    @cached_property
    def epilogue(self) -> Epilogue:
        is_small = self.tiling.height * self.tiling.width <= MOST_STORES * self.tiling.group_size
        return Epilogue(self.family, self.shape, 8, self.splits, 1 if is_small else 2)

    def copied_line(self, chunks: int) -> str:
        """Eight work-items store together. Lines that are `chunks` apart start in other banks."""
        line = f"({super().copied_line(chunks)})"
        if chunks >= 8 or self.tiling.group_size < 8 * chunks:
            return line
        bits = chunks.bit_length() - 1
        return f"({line} & ~7) + (({line} << {bits}) & 7) + (({line} & 7) >> {3 - bits})"
