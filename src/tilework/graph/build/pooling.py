"""Sliding windows over channels-last images of any rank: im2col and pooling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilework.core.types import INT32, Array, Shape, extremes
from tilework.graph.build.arithmetic import as_real, convert
from tilework.graph.build.movement import pad
from tilework.graph.build.reduction import reduce
from tilework.graph.value import Operand, Value, apply
from tilework.ops.movement import Padding, Windows, window_count


@dataclass(frozen=True)
class Window:
    """A window's geometry, with one entry for each axis of the image."""

    size: Shape
    stride: Shape
    padding: Padding
    dilation: Shape

    @property
    def axes(self) -> range:
        """The axes of `windows` that run through one window."""
        return range(1 + len(self.size), 1 + 2 * len(self.size))

    def overlap(self, image: Shape) -> Array:
        """How many of each window's cells lie in the image: int32 `[*places, 1]`."""
        counts = np.ones((), INT32)
        for length, size, stride, (before, after), dilation in zip(
            image, self.size, self.stride, self.padding, self.dilation, strict=True
        ):
            places = np.arange(window_count(before + length + after, size, stride, dilation))
            cells = places[:, None] * stride - before + np.arange(size) * dilation
            counts = counts[..., None] * ((cells >= 0) & (cells < length)).sum(1, dtype=INT32)
        return counts[..., None]


def same_padding(
    image: Sequence[int], size: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> Padding:
    """The padding that gives `ceil(image / stride)` places, with the extra cell at the end."""
    totals = (
        max((-(-length // step) - 1) * step + (cells - 1) * gap + 1 - length, 0)
        for length, cells, step, gap in zip(image, size, stride, dilation, strict=True)
    )
    return tuple((total // 2, total - total // 2) for total in totals)


def windows(x: Value, window: Window, fill: Operand = 0) -> Value:
    """`[batch, *image, channels]` to `[batch, *places, *window.size, channels]`."""
    padded = pad(x, ((0, 0), *window.padding, (0, 0)), fill)
    return apply(Windows(window.size, window.stride, window.dilation), padded)


def max_pool(x: Value, window: Window) -> Value:
    return reduce("max", windows(x, window, extremes(x.dtype)[0]), window.axes)


def sum_pool(x: Value, window: Window, fill: Operand = 0) -> Value:
    return reduce("sum", windows(x, window, fill), window.axes)


def average_pool(x: Value, window: Window, *, count_padding: bool = False) -> Value:
    counts_all = count_padding or not np.any(window.padding)
    cells = math.prod(window.size) if counts_all else window.overlap(x.shape[1:-1])
    return convert(sum_pool(as_real(x), window) / cells, x.dtype)
