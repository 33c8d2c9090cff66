"""Products of narrow integers whose sums may pass 32 bits.

Those of bytes are halved until each part is exact. They give int32 if no part was needed, and
else int64.
"""

import math
from dataclasses import replace

from tilework.core.symbols import surely_at_most
from tilework.core.types import INT32, INT64
from tilework.graph.build import linear
from tilework.graph.build.arithmetic import convert
from tilework.graph.build.movement import pad, reshape, slice_axis
from tilework.graph.build.pooling import Window
from tilework.graph.build.totals import magnitude
from tilework.graph.value import Operand, Value

#: This many products of two centred bytes fit an int32.
EXACT_DEPTH = (2**31 - 1) // 255**2


def matmul_words(a: Value, b: Value) -> Value:
    """For integers of 16 bits, as int64. It accumulates in 32 bits if all sums provably fit."""
    reach = magnitude(a) * magnitude(b) * (a.shape[-1] if a.ndim else 1)
    dtype = INT32 if surely_at_most(reach, 2**31 - 1) else INT64
    return convert(linear.matmul(convert(a, dtype), convert(b, dtype)), INT64)


def matmul_integer(a: Value, b: Value, a_zero: Operand, b_zero: Operand) -> Value:
    whole = linear.matmul_integer(a, b, a_zero, b_zero)
    if a.shape[-1] <= EXACT_DEPTH:
        return whole
    first, second = (
        matmul_integer(
            slice_axis(a, -1, *part), slice_axis(b, -min(b.ndim, 2), *part), a_zero, b_zero
        )
        for part in _halves(a.shape[-1])
    )
    return convert(first, INT64) + convert(second, INT64)


def conv_integer(
    x: Value, weights: Value, window: Window, groups: int, x_zero: int, weight_zero: Operand
) -> Value:
    whole = linear.conv_integer(x, weights, window, groups, x_zero, weight_zero)
    if math.prod(weights.shape[1:]) <= EXACT_DEPTH or not whole.size:
        return whole
    padded = pad(x, ((0, 0), *window.padding, (0, 0)), x_zero)
    axis = max((3, 1, 2), key=weights.shape.__getitem__)
    length = weights.shape[axis]

    def part(start: int, stop: int) -> Value:
        if axis == 3:
            grouped = reshape(padded, (*padded.shape[:3], groups, length))
            image = reshape(slice_axis(grouped, 4, start, stop), (*padded.shape[:3], -1))
        else:
            gap = window.dilation[axis - 1]
            end = padded.shape[axis] - (length - stop) * gap
            image = slice_axis(padded, axis, start * gap, end)
        taps = slice_axis(weights, axis, start, stop)
        inside = replace(window, size=taps.shape[1:3], padding=((0, 0), (0, 0)))
        return convert(conv_integer(image, taps, inside, groups, x_zero, weight_zero), INT64)

    first, second = _halves(length)
    return part(*first) + part(*second)


def _halves(length: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """A long axis is cut at a multiple of 16, so that both parts are read in whole vectors."""
    middle = length // 32 * 16 or length // 2
    return (0, middle), (middle, length)
