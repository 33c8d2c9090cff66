"""Sliding windows over channels-last images of any rank: im2col and pooling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilework.core.symbols import maximum, same
from tilework.core.types import INT32, Shape, extremes
from tilework.graph.build.arithmetic import as_real, clip, convert
from tilework.graph.build.movement import expand_dims, iota, pad
from tilework.graph.build.reduction import reduce
from tilework.graph.value import Operand, Value, apply, as_value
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

    @property
    def is_padded(self) -> bool:
        """Whether it is at some size."""
        return not all(same(pair, (0, 0)) for pair in self.padding)

    def overlap(self, image: Shape) -> Value:
        """How many of each window's cells lie in the image: int32 `[*places, 1]`."""
        counts = as_value(1, INT32)
        for length, size, stride, (before, after), gap in zip(
            image, self.size, self.stride, self.padding, self.dilation, strict=True
        ):
            starts = (
                iota(window_count(before + length + after, size, stride, gap)) * stride - before
            )
            inside = _cells_within(length - starts, size, gap) - _cells_within(-starts, size, gap)
            counts = expand_dims(counts, -1) * inside
        return expand_dims(counts, -1)


def _cells_within(distance: Value, size: int, gap: int) -> Value:
    """How many of a window's cells lie less than `distance` from its start."""
    reached = clip(distance, 0, (size - 1) * gap + 1)
    return reached if gap == 1 or size == 1 else (reached + (gap - 1)) / gap


def same_padding(
    image: Sequence[int], size: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> Padding:
    """The padding that gives `ceil(image / stride)` places, with the extra cell at the end."""
    padding = []
    for length, cells, step, gap in zip(image, size, stride, dilation, strict=True):
        beyond = (cells - 1) * gap
        total = beyond - (length - 1) % step if beyond else 0
        total = total if beyond >= step - 1 else maximum(total, 0)
        padding.append((total // 2, total - total // 2))
    return tuple(padding)


def windows(x: Value, window: Window, fill: Operand = 0) -> Value:
    """`[batch, *image, channels]` to `[batch, *places, *window.size, channels]`."""
    padded = pad(x, ((0, 0), *window.padding, (0, 0)), fill)
    return apply(Windows(window.size, window.stride, window.dilation), padded)


def max_pool(x: Value, window: Window) -> Value:
    return reduce("max", windows(x, window, extremes(x.dtype)[0]), window.axes)


def sum_pool(x: Value, window: Window, fill: Operand = 0) -> Value:
    return reduce("sum", windows(x, window, fill), window.axes)


def average_pool(x: Value, window: Window, *, count_padding: bool = False) -> Value:
    total = sum_pool(as_real(x), window)
    if count_padding or not window.is_padded:
        return convert(total / math.prod(window.size), x.dtype)
    return convert(total / convert(window.overlap(x.shape[1:-1]), total.dtype), x.dtype)
