"""Convolutions of any rank, and transposed ones, lowered onto the two-dimensional primitive.

Images are `[batch, *image, channels]` and weights `[filters, *size, channels / groups]`.
"""

import math
from collections.abc import Callable, Sequence

from tilework.core.errors import InputError
from tilework.graph.build.linear import conv
from tilework.graph.build.movement import (
    expand_dims,
    move_axis,
    pad,
    pad_axis,
    reshape,
    slice_axis,
    squeeze,
    strided_slice,
    transpose,
)
from tilework.graph.build.pooling import Window, windows
from tilework.graph.value import Operand, Value

Convolve = Callable[[Value, Value, Window, int], Value]


def conv_nd(
    x: Value,
    weights: Value,
    window: Window,
    groups: int = 1,
    convolve: Convolve = conv,
    fill: Operand = 0,
) -> Value:
    """`convolve`, which takes two-dimensional images and pads with `fill`, for any rank."""
    _check_ranks(x, weights, len(window.size))
    if x.ndim == 4:
        return convolve(x, weights, window, groups)
    if x.ndim == 3:
        row = Window(
            (1, *window.size), (1, *window.stride), ((0, 0), *window.padding), (1, *window.dilation)
        )
        return squeeze(convolve(expand_dims(x, 1), expand_dims(weights, 1), row, groups), 1)

    # The first axis's places join the batch, and its cells join each group's channels.
    batch, length, *image, channels = x.shape
    slabs = windows(
        reshape(x, (batch, length, math.prod(image) * channels)), _part(window, slice(1)), fill
    )
    _, places, cells, _ = slabs.shape
    grouped = reshape(slabs, (batch * places, cells, *image, groups, channels // groups))
    folded = reshape(move_axis(grouped, 1, -2), (batch * places, *image, cells * channels))
    filters = reshape(move_axis(weights, 1, -2), (weights.shape[0], *window.size[1:], -1))
    result = conv_nd(folded, filters, _part(window, slice(1, None)), groups, convolve, fill)
    return reshape(result, (batch, places, *result.shape[1:]))


def conv_transpose(
    x: Value,
    weights: Value,
    stride: Sequence[int],
    dilation: Sequence[int],
    crop: Sequence[int],
    image: Sequence[int],
    groups: int = 1,
    convolve: Convolve = conv,
    weight_zero: Operand = 0,
) -> Value:
    """The `image` that starts `crop` cells into the full transposed convolution.

    Outputs that lie a stride apart meet the same taps. So each phase of the stride is a plain
    convolution by those taps, and no product with an inserted zero is ever computed.
    """
    rank = len(stride)
    _check_ranks(x, weights, rank)
    if any(n < 1 for n in (*stride, *dilation, *image, groups)) or weights.shape[0] % groups:
        raise InputError("stride, dilation, output size and groups must be positive and must fit")
    gaps = [gap if step == 1 else 1 for step, gap in zip(stride, dilation, strict=True)]
    for axis, (gap, kept) in enumerate(zip(dilation, gaps, strict=True), 1):
        weights = _spread(weights, axis, gap // kept, weight_zero)
    phased = _filters_by_phase(weights, stride, groups, weight_zero)

    size = phased.shape[1:-1]
    padding = [
        ((taps - 1) * gap - start // step, (start + length - 1) // step - (given - 1))
        for taps, gap, start, step, length, given in zip(
            size, gaps, crop, stride, image, x.shape[1:-1], strict=True
        )
    ]
    x = strided_slice(x, [slice(None), *(slice(max(-a, 0), min(b, 0) or None) for a, b in padding)])
    borders = tuple((max(before, 0), max(after, 0)) for before, after in padding)
    result = conv_nd(x, phased, Window(size, (1,) * rank, borders, tuple(gaps)), groups, convolve)

    starts = (start % step for start, step in zip(crop, stride, strict=True))
    wanted = (slice(start, start + length) for start, length in zip(starts, image, strict=True))
    return strided_slice(_interleave_phases(result, stride, groups), [slice(None), *wanted])


def _check_ranks(x: Value, weights: Value, rank: int) -> None:
    if rank < 1 or not x.ndim == weights.ndim == rank + 2:
        raise InputError(f"x {x.shape} and weights {weights.shape} do not suit a {rank}-D window")


def _part(window: Window, axes: slice) -> Window:
    return Window(
        window.size[axes], window.stride[axes], window.padding[axes], window.dilation[axes]
    )


def _spread(weights: Value, axis: int, gap: int, zero: Operand) -> Value:
    """Writes a dilation out, as zeros between the taps."""
    taps = weights.shape[axis]
    spaced = pad_axis(expand_dims(weights, axis + 1), axis + 1, 0, gap - 1, zero)
    merged = reshape(spaced, (*weights.shape[:axis], taps * gap, *weights.shape[axis + 1 :]))
    return slice_axis(merged, axis, 0, (taps - 1) * gap + 1)


def _filters_by_phase(weights: Value, stride: Sequence[int], groups: int, zero: Operand) -> Value:
    """Flipped filters in the order `[group, *phase, filter]`."""
    filters, *size, depth = weights.shape
    rank = len(stride)
    taps = [-(-cells // step) for cells, step in zip(size, stride, strict=True)]
    extra = ((0, -cells % step) for cells, step in zip(size, stride, strict=True))
    pairs = (n for pair in zip(taps, stride, strict=True) for n in pair)
    padded = pad(weights, ((0, 0), *extra, (0, 0)), zero)
    split = reshape(padded, (groups, filters // groups, *pairs, depth))
    order = (0, *range(3, 2 * rank + 2, 2), 1, *range(2, 2 * rank + 2, 2), 2 * rank + 2)
    phased = reshape(transpose(split, order), (filters * math.prod(stride), *taps, depth))
    return strided_slice(phased, [slice(None), *[slice(None, None, -1)] * rank])


def _interleave_phases(x: Value, stride: Sequence[int], groups: int) -> Value:
    batch, *places, channels = x.shape
    rank, filters = len(stride), channels // math.prod(stride)
    split = reshape(x, (batch, *places, groups, *stride, filters // groups))
    pairs = (axis for place in range(1, rank + 1) for axis in (place, place + rank + 1))
    image = (count * step for count, step in zip(places, stride, strict=True))
    return reshape(transpose(split, (0, *pairs, rank + 1, 2 * rank + 2)), (batch, *image, filters))
