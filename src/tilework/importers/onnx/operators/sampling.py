"""Operators that read an image at coordinates that are themselves data."""

import functools
import itertools
import math
from collections.abc import Sequence
from operator import and_, mul
from typing import Literal

import numpy as np

from tilework.core.errors import InputError
from tilework.core.symbols import maximum
from tilework.core.types import FLOAT32, INT32, Shape, real_type
from tilework.graph import build as g
from tilework.graph.value import Value, apply
from tilework.importers.limits import check_shape
from tilework.importers.onnx.arguments import Ints, as_exact_real, one_int, shape_of
from tilework.importers.onnx.operators.control import at
from tilework.importers.onnx.operators.convolution import finish, kernel_of
from tilework.importers.onnx.operators.generators import counting
from tilework.importers.onnx.operators.geometry import window_of
from tilework.importers.onnx.registry import MICROSOFT, operator
from tilework.importers.tracing import count_generated
from tilework.ops.movement import Sample, window_count

Mode = Literal["linear", "nearest", "cubic", "bilinear", "bicubic"]
Border = Literal["zeros", "border", "reflection"]
#: Along one axis: a whole float coordinate, and its weight.
Tap = tuple[Value, Value]

_CUBIC_A = -0.75
_MAX_GRID_RANK = 3


# ONNX's own definition fails for a batch of one, and divides by zero for a side of one.
@operator("AffineGrid", since=20)
def affine_grid(theta: Value, size: Value, *, align_corners: bool = False) -> Value:
    shape = shape_of(size)
    image, rank = shape[2:], len(shape) - 2
    if rank not in (2, 3) or theta.shape != (shape[0], rank, rank + 1):
        raise InputError(f"theta {theta.shape} does not suit the size {list(shape)}")
    matrices = g.expand_dims(g.widen(theta), tuple(range(1, 1 + rank)))
    grid = at(matrices, -1, rank)
    for axis, length in enumerate(image):
        cells = g.convert(counting(length, rank - axis), grid.dtype)
        if align_corners:
            # A single cell is both corners. It lies at 1, as in ONNX Runtime.
            places = 1 - 2 * (length - 1 - cells) / maximum(length - 1, 1)
        else:
            places = (2 * cells + 1 - length) / length
        grid = grid + at(matrices, -1, rank - 1 - axis) * places
    return g.convert(grid, theta.dtype)


@operator("GridSample")
@operator("GridSample", domain=MICROSOFT)
def grid_sample(
    x: Value,
    grid: Value,
    *,
    align_corners: bool = False,
    mode: Mode = "linear",
    padding_mode: Border = "zeros",
) -> Value:
    rank = x.ndim - 2
    if not 1 <= rank <= _MAX_GRID_RANK or (grid.shape[0], grid.shape[-1]) != (x.shape[0], rank):
        raise InputError(f"the grid {grid.shape} does not suit the image {x.shape}")
    real = real_type(as_exact_real(x).dtype, grid.dtype)
    (batch, channels, *image), places = x.shape, grid.shape[1:-1]
    reach = range(1) if mode == "nearest" else range(2) if mode.endswith("linear") else range(-1, 3)
    # For each axis, how far each tap lies from the cell of its place.
    steps = np.array(list(itertools.product(reach, repeat=rank))).T
    taps = (batch, *places, steps.shape[1], 1)
    check_shape(terms := (*taps[:-1], channels))

    def located(axis: int, shape: Shape) -> tuple[Value, Value, Value]:
        """Each tap's cell, its weight, and whether it is in the image.

        All have the whole `shape` from the start, so that none is worth a launch of its own.
        """
        length, given = image[axis], g.expand_dims(at(grid, -1, rank - 1 - axis), (-2, -1))
        unit = g.convert(g.broadcast_to(given, shape), real) + 1
        place = unit / 2 * (length - 1) if align_corners else (unit * length - 1) / 2
        if not mode.endswith("cubic"):
            place = _brought_inside(place, length, padding_mode, align_corners)
        cell, weight = _tap(place, g.constant(steps[axis, :, None], real), mode)
        cell = _brought_inside(cell, length, padding_mode, align_corners)
        return cell, weight, (cell >= 0) & (cell < length)

    index = g.broadcast_to(counting(batch, len(taps) - 1), taps)
    for axis, length in enumerate(image):
        index = index * length + g.clip(g.convert(located(axis, taps)[0], INT32), 0, length - 1)
    pixels = g.reshape(g.channels_last(x), (-1, channels))
    term = g.convert(apply(Sample(0), pixels, index), real)
    _, weights, tests = zip(*(located(axis, terms) for axis in range(rank)), strict=True)
    term = g.where(functools.reduce(and_, tests), term * functools.reduce(mul, weights), 0)
    return finish(g.reduce("sum", term, -2), None, x)


@operator("RoiAlign", since=10)
def roi_align_10(
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    corners = g.widen(rois) * spatial_scale
    return _pool_regions(
        x, corners, batch_indices, mode, (output_height, output_width), sampling_ratio, 1
    )


@operator("RoiAlign", since=16)
def roi_align(
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    shift, least = (0.5, None) if coordinate_transformation_mode == "half_pixel" else (0, 1)
    corners = g.widen(rois) * spatial_scale - shift
    return _pool_regions(
        x, corners, batch_indices, mode, (output_height, output_width), sampling_ratio, least
    )


def _pool_regions(
    x: Value, corners: Value, batch: Value, mode: str, bins: Ints, ratio: int, least: int | None
) -> Value:
    """The samples are laid out as `[region, bin row, bin column, row, column, channel]`."""
    regions = corners.shape[0]
    if not regions:
        return g.full((0, x.shape[1], *bins), 0, x.dtype)
    real = corners.dtype
    divide = "divide_exactly" if real == FLOAT32 else "divide"
    taps, cells, used = [], g.constant(1, real), g.constant(True)
    for axis, (length, count) in enumerate(zip(x.shape[2:], bins, strict=True)):
        start, end = (g.reshape(at(corners, 1, i - axis), (regions, 1, 1, 1, 1)) for i in (1, 3))
        step = g.elementwise(divide, g.clip(end - start, least, None), count)
        samples = g.constant(ratio, real) if ratio > 0 else g.elementwise("ceil", step)
        # Each region may have its own number of samples; the most that any has is a shape.
        most = ratio if ratio > 0 else one_int(g.maximum(g.reduce("max", samples), 1))
        bin_, sample = (g.convert(counting(n, t - axis), real) for n, t in ((count, 3), (most, 1)))
        place = start + bin_ * step + (sample + 0.5) * step / g.maximum(samples, 1)
        counted = (sample < samples) & (place >= -1) & (place <= length)
        linear = _linear_taps(g.clip(place, 0, length - 1))
        taps.append([(g.where(counted, cell, -1), weight) for cell, weight in linear])
        cells, used = cells * g.maximum(samples, 1), used & (sample < g.maximum(samples, 1))
    batch = g.reshape(g.checked_indices(batch, x.shape[0]), (regions, 1, 1, 1, 1))
    terms = _samples(g.channels_last(x), batch, taps)
    if mode == "avg":
        return finish(g.reduce("sum", _add(terms) / g.expand_dims(cells, -1), (3, 4)), None, x)
    peaks = g.maximum(g.maximum(*terms[:2]), g.maximum(*terms[2:]))
    return finish(
        g.reduce("max", g.where(g.expand_dims(used, -1), peaks, -math.inf), (3, 4)), None, x
    )


@operator("MaxRoiPool")
def max_roi_pool(x: Value, rois: Value, *, pooled_shape: Ints, spatial_scale: float = 1.0) -> Value:
    corners = g.convert(g.elementwise("round_away", g.widen(rois) * spatial_scale), INT32)
    peaks = g.take(x, g.convert(at(rois, 1, 0), INT32))
    for axis, count in zip((2, 3), pooled_shape, strict=True):
        start, end = (g.reshape(at(corners, 1, i - axis), (rois.shape[0], 1, 1)) for i in (4, 6))
        span, bins = g.maximum(end - start + 1, 1), counting(count, 1)
        cells = counting(x.shape[axis]) - start
        inside = (cells >= bins * span / count) & (cells * count < (bins + 1) * span)
        lines = g.expand_dims(g.move_axis(peaks, axis, -1), -2)
        masked = g.where(g.expand_dims(inside, (1, 2)), lines, -math.inf)
        peaks = g.move_axis(g.reduce("max", masked, -1), -1, axis)
    return g.where(g.equal(peaks, -math.inf), 0, peaks)


@operator("DeformConv")
def deform_conv(
    x: Value,
    w: Value,
    offset: Value,
    b: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window = window_of(x.shape[2:], kernel_of(w, kernel_shape), "NOTSET", pads, strides, dilations)
    batch, channels, *image = x.shape
    rank, cells = len(image), math.prod(window.size)
    padded = (length + sum(pair) for length, pair in zip(image, window.padding, strict=True))
    places = tuple(map(window_count, padded, window.size, window.stride, window.dilation))
    planes, area = batch * offset_group, math.prod(places)
    offsets = g.reshape(g.widen(offset), (planes, cells, rank, area))
    count_generated(2 * cells * rank * area)
    steps = np.indices(window.size).reshape(rank, cells, 1)
    taps = []
    for axis, (count, (before, _)) in enumerate(zip(places, window.padding, strict=True)):
        starts = g.broadcast_to(counting(count, rank - 1 - axis) * window.stride[axis], places)
        regular = g.reshape(starts, (area,)) + (steps[axis] * window.dilation[axis] - before)
        taps.append(_linear_taps(at(offsets, 2, axis) + g.convert(regular, offsets.dtype)))
    images = g.channels_last(g.reshape(x, (planes, channels // offset_group, *image)))
    patches = _add(_samples(images, counting(planes, 2), taps))
    if mask is not None:
        patches = patches * g.reshape(g.widen(mask), (planes, cells, area, 1))

    grouped = g.reshape(patches, (batch, offset_group, cells, area, channels // offset_group))
    by_place = g.transpose(grouped, (0, 3, 1, 4, 2))
    rows = g.reshape(by_place, (batch, area, 1, channels * cells))
    point = g.Window((1, 1), (1, 1), ((0, 0), (0, 0)), (1, 1))
    total = g.conv(rows, g.reshape(w, (w.shape[0], 1, 1, -1)), point, group)
    return finish(g.reshape(total, (batch, *places, w.shape[0])), b, x)


def _tap(place: Value, step: Value, mode: Mode) -> Tap:
    """The one that lies `step` cells beyond the cell of `place`."""
    if mode == "nearest":
        return g.elementwise("round_even", place), g.constant(1, place.dtype)
    below = g.elementwise("floor", place)
    d = g.elementwise("abs", place - below - step)
    if mode.endswith("linear"):
        return below + step, 1 - d
    near = ((_CUBIC_A + 2) * d - (_CUBIC_A + 3)) * d * d + 1
    return below + step, g.where(d < 1, near, (((d - 5) * d + 8) * d - 4) * _CUBIC_A)


def _linear_taps(place: Value) -> list[Tap]:
    below = g.elementwise("floor", place)
    t = place - below
    return [(below, 1 - t), (below + 1, t)]


def _brought_inside(place: Value, length: int, border: Border, align_corners: bool) -> Value:
    if border == "zeros":
        return place
    low, span = (0, length - 1) if align_corners else (-0.5, length)
    if border == "reflection" and span:
        phase = g.elementwise("fmod", g.elementwise("abs", place - low), 2 * span)
        place = g.minimum(phase, 2 * span - phase) + low
    return g.clip(place, 0, length - 1)


def _samples(images: Value, batch: Value, taps: Sequence[Sequence[Tap]]) -> list[Value]:
    """The weighted pixels at every combination of the axes' taps; zero outside the image."""
    pixels = g.reshape(images, (-1, images.shape[-1]))
    real, terms = taps[0][0][1].dtype, []
    for corner in itertools.product(*taps):
        index, weight, inside = batch, g.constant(1, real), g.constant(True)
        for (cell, factor), length in zip(corner, images.shape[1:-1], strict=True):
            index = index * length + g.clip(g.convert(cell, INT32), 0, length - 1)
            weight, inside = weight * factor, inside & (cell >= 0) & (cell < length)
        term = g.convert(g.take_clamped(pixels, index), real) * g.expand_dims(weight, -1)
        check_shape(term.shape)
        terms.append(g.where(g.expand_dims(inside, -1), term, 0))
    return terms


def _add(terms: list[Value]) -> Value:
    return sum(terms[1:], terms[0])
