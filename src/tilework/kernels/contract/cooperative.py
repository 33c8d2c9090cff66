"""The schedule for cooperative matrices, whose elements a sub-group holds in no known order."""

from tilework.kernels.contract.epilogue import Epilogue
from tilework.kernels.contract.matrix import MatrixTiles, MatrixTiling
from tilework.kernels.contract.problem import Product
from tilework.kernels.contract.tiles import MOST_STORES
from tilework.kernels.family import Family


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

    def __init__(self, family: Family, product: Product, tiling: CooperativeTiling) -> None:
        super().__init__(family, product, tiling)
        self.matrix = family.capabilities.matrix_shape(product.operands)
        # Local memory puts the sums in order, so no columns are interleaved.
        self.interleaved = 1
        is_small = tiling.height * tiling.width <= MOST_STORES * tiling.group_size
        self.epilogue = Epilogue(family, self.shape, 8, self.splits, 1 if is_small else 2)
