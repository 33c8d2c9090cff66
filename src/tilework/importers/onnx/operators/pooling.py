"""Pools, over windows and over whole images."""

import math
from dataclasses import replace

from tilework.core.symbols import maximum, minimum, surely_at_most
from tilework.core.types import INT32, INT64, Shape, extremes
from tilework.graph import build as g
from tilework.graph.build.scatter import scatter_elements
from tilework.graph.value import Value
from tilework.importers.limits import check_shape
from tilework.importers.onnx.arguments import Ints, shape_of
from tilework.importers.onnx.operators.generators import counting
from tilework.importers.onnx.operators.geometry import AutoPad, window_of
from tilework.importers.onnx.registry import operator
from tilework.importers.tracing import count_generated


@operator("MaxPool")
def max_pool(
    x: Value,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    dilations: Ints = (),
    kernel_shape: Ints,
    pads: Ints = (),
    storage_order: bool = False,
    strides: Ints = (),
    output_count: int,
) -> tuple[Value, ...]:
    window = window_of(x.shape[2:], kernel_shape, auto_pad, pads, strides, dilations)
    window = _overhanging(window, x.shape[2:]) if ceil_mode and auto_pad != "VALID" else window
    image = g.channels_last(x)
    peaks = g.max_pool(image, window)
    indices = [_peak_indices(image, peaks, window, storage_order)] if output_count > 1 else []
    return tuple(map(g.channels_first, (peaks, *indices)))


@operator("AveragePool", since=7)
def average_pool(
    x: Value,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    dilations: Ints = (),
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    padded = window_of(x.shape[2:], kernel_shape, auto_pad, pads, strides, dilations)
    window = _overhanging(padded, x.shape[2:]) if ceil_mode and auto_pad != "VALID" else padded
    image, count_padding = g.channels_last(x), count_include_pad
    ends = zip(window.padding, padded.padding, strict=True)
    overhang = replace(window, padding=tuple((0, maximum(a[1] - b[1], 0)) for a, b in ends))
    if count_include_pad and overhang.is_padded:
        # The pads count as cells, and the overhang does not.
        image = g.pad(image, ((0, 0), *padded.padding, (0, 0)))
        window, count_padding = overhang, False
    if not count_padding and window.is_padded:
        # The host counts the cells under each window.
        count_generated(2 * math.prod(g.windows(image, window).shape[1 : x.ndim - 1]))
    return g.channels_first(g.average_pool(image, window, count_padding=count_padding))


@operator("LpPool", since=2)
def lp_pool(
    x: Value,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    dilations: Ints = (),
    kernel_shape: Ints,
    p: int = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window = window_of(x.shape[2:], kernel_shape, auto_pad, pads, strides, dilations)
    window = _overhanging(window, x.shape[2:]) if ceil_mode and auto_pad != "VALID" else window
    sums = g.sum_pool(_powers(g.channels_last(x), p), window)
    return g.channels_first(g.convert(g.power(sums, 1 / p), x.dtype))


@operator("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return g.channels_first(g.mean(g.channels_last(x), _image_axes(x), keepdims=True))


@operator("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return g.channels_first(g.reduce("max", g.channels_last(x), _image_axes(x), keepdims=True))


@operator("GlobalLpPool", since=2)
def global_lp_pool(x: Value, *, p: int = 2) -> Value:
    sums = g.reduce("sum", _powers(g.channels_last(x), p), _image_axes(x), keepdims=True)
    return g.channels_first(g.convert(g.power(sums, 1 / p), x.dtype))


@operator("MaxUnpool")
def max_unpool(
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    if output_shape is None:
        window = window_of(x.shape[2:], kernel_shape, "NOTSET", pads, strides, ())
        axes = zip(x.shape[2:], window.stride, window.size, window.padding, strict=True)
        shape = (*x.shape[:2], *((n - 1) * step + size - sum(ends) for n, step, size, ends in axes))
    else:
        shape = shape_of(output_shape)
    check_shape(shape)
    count_generated(math.prod(shape) + x.size)
    zeros = g.full((math.prod(shape),), 0, x.dtype)
    places, updates = g.reshape(indices, (x.size,)), g.reshape(x, (x.size,))
    return g.reshape(scatter_elements(zeros, places, updates, 0), shape)


def _overhanging(window: g.Window, image: Shape) -> g.Window:
    """Pads the end for one more place, unless that would start beyond the image."""
    padding = []
    for length, size, stride, (before, after), gap in zip(
        image, window.size, window.stride, window.padding, window.dilation, strict=True
    ):
        reach = (size - 1) * gap + 1
        room = before + length + after - reach
        last = (room + stride - 1) // stride
        if not surely_at_most(after + stride, reach):
            last = maximum(minimum(last, (before + length - 1) // stride), last - 1)
        padding.append((before, maximum(after + last * stride - room, 0)))
    return replace(window, padding=tuple(padding))


def _peak_indices(image: Value, peaks: Value, window: g.Window, column_major: bool) -> Value:
    """Where the first peak of each window lies in the flattened, channels-first input."""
    batch, *size, channels = image.shape
    area, nowhere = math.prod(size), extremes(INT32)[1]
    cells = g.windows(image, window)
    wins = g.equal(cells, g.expand_dims(peaks, window.axes)) | ~g.equal(cells, cells)
    places = g.windows(g.reshape(counting(area), (1, *size, 1)), window, nowhere)
    first = g.reduce("min", g.where(wins, places, nowhere), window.axes)
    if column_major:
        renumbered = g.transpose(g.reshape(counting(area), size[::-1]))
        first = g.take_clamped(g.reshape(renumbered, (area,)), first)
    planes = counting(batch, len(size) + 1) * channels + counting(channels)
    return g.convert(planes * area + first, INT64)


def _powers(x: Value, p: int) -> Value:
    return g.power(g.elementwise("abs", g.widen(x)), p)


def _image_axes(x: Value) -> range:
    return range(1, x.ndim - 1)
