"""Operators on batches of images: patches, pooling and resizing."""

import math
from typing import Any

from tilework.api.arguments import Padding, Pair, from_nhwc, one_of, pair, to_nhwc, window
from tilework.api.dispatch import call
from tilework.api.promotion import floating
from tilework.api.quantization import per_tensor, zero_code
from tilework.api.tensors import Tensor, TensorLike
from tilework.api.tracing import Term
from tilework.core.errors import InputError
from tilework.core.symbols import same
from tilework.core.types import BOOL, FLOAT32, INT32, DType
from tilework.graph import build as g
from tilework.graph.build import totals
from tilework.graph.build.resize import average, half_pixel, interpolate, pick


def im2col(
    x: TensorLike,
    kernel: Pair,
    *,
    stride: Pair = 1,
    padding: Padding = 0,
    dilation: Pair = 1,
    layout: str = "NHWC",
) -> Tensor:
    """Every patch as a row: `[N, OH*OW, KH*KW*C]`. The border is a real zero.

    Columns run (ky, kx, c) for NHWC and (c, ky, kx) for NCHW, as `conv2d`'s weights do.
    """
    geometry = {"kernel": kernel, "stride": stride, "padding": padding, "dilation": dilation}
    return call("im2col", _im2col, {"x": x}, layout=layout, **geometry)


def max_pool(
    x: TensorLike,
    kernel: Pair,
    *,
    stride: Pair = 1,
    padding: Padding = 0,
    dilation: Pair = 1,
    layout: str = "NHWC",
) -> Tensor:
    """The largest element of each window. The border never wins."""
    geometry = {"kernel": kernel, "stride": stride, "padding": padding, "dilation": dilation}
    return call("max_pool", _max_pool, {"x": x}, layout=layout, **geometry)


def average_pool(
    x: TensorLike,
    kernel: Pair,
    *,
    stride: Pair = 1,
    padding: Padding = 0,
    dilation: Pair = 1,
    count_include_pad: bool = False,
    layout: str = "NHWC",
) -> Tensor:
    """The mean of each window. The border counts, as zeros, only if `count_include_pad`."""
    geometry = {"kernel": kernel, "stride": stride, "padding": padding, "dilation": dilation}
    options = {"layout": layout, "count_padding": bool(count_include_pad)}
    return call("average_pool", _average_pool, {"x": x}, **options, **geometry)


def resize(
    x: TensorLike,
    size: Pair,
    *,
    mode: str = "linear",
    antialias: bool = False,
    layout: str = "NHWC",
) -> Tensor:
    """Images resampled to `size`, `(height, width)`, in their own type.

    `mode` is "nearest", "linear", "cubic" or "area". Pixel centres are at halves.
    """
    options = {"size": size, "mode": mode, "antialias": bool(antialias), "layout": layout}
    return call("resize", _resize, {"x": x}, **options)


def _im2col(x: Term, *, layout: str, **geometry: Any) -> Term:
    images = to_nhwc(x.value, layout)
    patches = g.windows(images, window(images, **geometry), zero_code(x, "x"))
    if layout == "NCHW":
        patches = g.move_axis(patches, -1, 3)
    shape = patches.shape[0], math.prod(patches.shape[1:3]), math.prod(patches.shape[3:])
    return Term(g.reshape(patches, shape), x.quant)


def _max_pool(x: Term, *, layout: str, **geometry: Any) -> Term:
    images = to_nhwc(x.value, layout)
    pooled = g.max_pool(images, window(images, **geometry))
    return Term(from_nhwc(pooled, layout), per_tensor(x, "x"))


def _average_pool(x: Term, *, layout: str, count_padding: bool, **geometry: Any) -> Term:
    zero = zero_code(x, "x")
    images = to_nhwc(g.centre(x.value, zero) if x.quant else floating(x), layout)
    sliding = window(images, **geometry)
    if x.quant is None:
        return Term(from_nhwc(g.average_pool(images, sliding, count_padding=count_padding), layout))
    inside = g.convert(sliding.overlap(images.shape[1:3]), FLOAT32)
    cells = math.prod(sliding.size) if count_padding else inside
    codes = g.quantize(totals.window_sums(images, sliding), cells, zero, x.value.dtype)
    return Term(from_nhwc(codes, layout), x.quant)


def _resize(x: Term, *, size: Pair, mode: Any, antialias: bool, layout: str) -> Term:
    one_of(mode, ("nearest", "linear", "cubic", "area"), "mode")
    if antialias and mode in ("nearest", "area"):
        raise InputError('antialias needs the mode "linear" or "cubic"')
    images, dtype = to_nhwc(x.value, layout), x.value.dtype
    if mode != "nearest" and dtype == BOOL:
        raise InputError('x is bool, which only the mode "nearest" takes')
    for axis, outputs in enumerate(pair(size, "size"), start=1):
        batch, _, *row = images.shape
        if axis == 1 and layout == "NHWC" and (antialias or mode == "area"):
            # Whole rows are summed in vectors, however few the channels.
            rows = g.reshape(images, (batch, images.shape[1], math.prod(row)))
            images = g.reshape(_resized(rows, 1, outputs, mode, antialias), (batch, outputs, *row))
        else:
            images = _resized(images, axis, outputs, mode, antialias)
    return Term(from_nhwc(restored(images, dtype), layout), per_tensor(x, "x"))


def _resized(x: g.Value, axis: int, outputs: int, mode: Any, antialias: bool) -> g.Value:
    length = x.shape[axis]
    places = half_pixel(length, outputs)
    if mode == "nearest" or same(outputs, length) or not length:
        return pick(x, axis, places.rounded("round_prefer_floor"))
    if mode == "area":
        return average(x, axis, outputs)
    if not antialias:
        return interpolate(x, axis, places, mode)
    # The filters of Pillow, which most published models were trained behind.
    stretch = length, outputs
    return interpolate(
        x, axis, places, mode, stretch=stretch, cubic_coefficient=-0.5, exclude_outside=True
    )


def restored(images: g.Value, dtype: DType) -> g.Value:
    if images.dtype != FLOAT32 or dtype.kind == "f":
        return g.convert(images, dtype)
    whole = g.elementwise("round_even", images)
    return (
        g.saturate(whole, 0, dtype) if dtype.itemsize < INT32.itemsize else g.convert(whole, dtype)
    )
