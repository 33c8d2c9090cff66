"""A point in the depthwise family's space."""

from typing import NamedTuple

from tilework.core.types import Shape
from tilework.kernels.family import ceil_div


class DepthwiseChoice(NamedTuple):
    """A work-item makes `height` by `width` pixels of `lanes` channels."""

    height: int
    width: int
    lanes: int
    group_size: int
    #: So many of the operands, the input first, are read through images.
    images: int = 0
    #: Unless they are 0, a work-item makes only one of those rows, from local memory. Its group has
    #: all of them, for `strips` such tiles side by side and for `vectors` of channels.
    strips: int = 0
    vectors: int = 0

    def grid(self, shape: Shape) -> list[int]:
        """The work-items along each axis of the result, or the groups if it is staged."""
        tile = self.height, self.width * (self.strips or 1), self.lanes * (self.vectors or 1)
        return list(map(ceil_div, shape, (1, *tile)))
