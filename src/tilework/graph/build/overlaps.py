"""Finds the boxes that lie near each other on the host, in the time that it takes to sort them."""

from collections.abc import Iterator

import numpy as np

from tilework.core.types import Array

_BANDS, _GROUPS, _STEPS = 1 << 21, 1 << 10, 1 << 31
# So many pairs stay in a processor's cache.
_BATCH = 1 << 14


class Neighbours:
    """All the pairs of boxes of one group that touch, with some others, and some of them twice.

    The plane is cut into bands as high as a mean box, and the boxes are sorted along each band.
    """

    def __init__(self, sides: Array, groups: Array) -> None:
        """`sides` are finite, in rows of two low sides and two high ones."""
        corners = sides.reshape(2, 2, -1) - sides[:2].min(1, keepdims=True)
        heights, widths = corners[:, 0], corners[:, 1]
        band = np.diff(heights, axis=0).mean() or 1
        first, last = np.minimum(heights / band, _BANDS - 1).astype(np.int64)
        low, high = (widths * (_STEPS / (widths.max() or 1))).astype(np.int64)
        # A box has an entry in each band that it reaches.
        spans = last - first + 1
        boxes = np.repeat(np.arange(spans.size), spans)
        bands = (groups % _GROUPS * _BANDS + first - np.cumsum(spans) + spans)[boxes]
        bands = (bands + np.arange(boxes.size)) * (2 * _STEPS)
        order = np.argsort(bands + low[boxes])
        self._boxes, bands = boxes[order], bands[order]
        ends = (bands + low[self._boxes]).searchsorted(bands + high[self._boxes], "right")
        #: How many of the next entries start within each.
        self._counts = ends - np.arange(1, ends.size + 1)

    def __len__(self) -> int:
        return int(self._counts.sum())

    def batches(self) -> Iterator[tuple[Array, Array]]:
        totals = np.cumsum(self._counts)
        shifts = np.arange(1, totals.size + 1) - totals + self._counts
        cuts = np.flatnonzero(np.diff(totals // _BATCH)) + 1
        for start, stop in zip([0, *cuts], [*cuts, totals.size], strict=True):
            counts = self._counts[start:stop]
            others = np.repeat(shifts[start:stop], counts)
            others += np.arange(totals[stop - 1] - others.size, totals[stop - 1])
            yield np.repeat(self._boxes[start:stop], counts), self._boxes[others]
