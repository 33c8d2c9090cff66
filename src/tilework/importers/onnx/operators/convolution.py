"""Convolutions. ONNX's images are channels first; the primitives' are channels last."""

import math
from operator import add, mul

import numpy as np

from tilework.core.errors import InputError
from tilework.core.symbols import maximum
from tilework.core.types import FLOAT32
from tilework.graph import build as g
from tilework.graph.build.convolution import conv_nd, conv_transpose
from tilework.graph.value import Value
from tilework.importers.limits import check_limit, check_shape
from tilework.importers.onnx.arguments import Ints, as_exact_real, shape_of
from tilework.importers.onnx.operators import coded
from tilework.importers.onnx.operators.geometry import AutoPad, paired, per_axis, window_of
from tilework.importers.onnx.registry import operator
from tilework.ops.movement import window_count

_MAX_BLOCK_CELLS = 4096


@operator("Conv")
def conv(
    x: Value,
    w: Value,
    b: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window = window_of(x.shape[2:], kernel_of(w, kernel_shape), auto_pad, pads, strides, dilations)
    image, weights = coded.dequantized_from(x), coded.dequantized_from(w)
    if image and weights and coded.suits_convolution(image, weights):
        return g.channels_first(coded.to_real(*coded.convolution(image, weights, window, group), b))
    return finish(conv_nd(g.channels_last(x), g.channels_last(w), window, group), b, x)


@operator("ConvTranspose")
def conv_transpose_(
    x: Value,
    w: Value,
    b: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    rank, size = x.ndim - 2, kernel_of(w, kernel_shape)
    strides, dilations = per_axis(strides, rank, "strides"), per_axis(dilations, rank, "dilations")
    axes = zip(x.shape[2:], strides, size, dilations, output_padding or (0,) * rank, strict=True)
    full = [(n - 1) * step + (cells - 1) * gap + 1 + more for n, step, cells, gap, more in axes]
    if output_shape or auto_pad.startswith("SAME"):
        image = list(output_shape[-rank:] or map(mul, x.shape[2:], strides))
        excess = [whole - kept for whole, kept in zip(full, image, strict=True)]
        # An output_shape that is larger than the full one grows at its end.
        excess = [maximum(n, 0) for n in excess] if output_shape else excess
        crop = [n // 2 if auto_pad == "SAME_UPPER" else n - n // 2 for n in excess]
    else:
        padding = paired(() if auto_pad == "VALID" else pads, rank)
        crop = [before for before, _ in padding]
        image = [whole - sum(pair) for whole, pair in zip(full, padding, strict=True)]
    check_shape(list(map(add, full, strides)))

    channels, filters = w.shape[:2]
    grouped = g.move_axis(g.reshape(w, (group, channels // group, filters, *size)), 1, -1)
    weights = g.reshape(grouped, (group * filters, *size, channels // group))
    total = conv_transpose(g.channels_last(x), weights, strides, dilations, crop, image, group)
    return finish(total, b, x)


@operator("Col2Im")
def col2im(
    x: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    image = shape_of(image_shape)
    window = window_of(image, shape_of(block_shape), "NOTSET", pads, strides, dilations)
    padded = (length + sum(pair) for length, pair in zip(image, window.padding, strict=True))
    places = map(window_count, padded, window.size, window.stride, window.dilation)
    batch, rows, _ = x.shape
    cells = math.prod(window.size)
    check_limit(cells, _MAX_BLOCK_CELLS, "cells in a block")
    # Each channel is a group whose one filter sends every row to its own cell.
    spread = g.constant(np.eye(cells, dtype=FLOAT32).reshape(*window.size, cells))
    total = conv_transpose(
        g.channels_last(g.reshape(as_exact_real(x), (batch, rows, *places))),
        g.broadcast_to(spread, (rows // cells, *spread.shape)),
        window.stride,
        window.dilation,
        [before for before, _ in window.padding],
        image,
        rows // cells,
    )
    return finish(total, None, x)


def kernel_of(w: Value, kernel_shape: Ints) -> Ints:
    if kernel_shape not in ((), w.shape[2:]):
        raise InputError(f"kernel_shape {list(kernel_shape)} does not suit the weights {w.shape}")
    return w.shape[2:]


def finish(total: Value, bias: Value | None, x: Value) -> Value:
    """From channels-last accumulators to a result like `x`."""
    if bias is not None:
        total = total + g.reshape(g.widen(bias), total.shape[-1:])
    return g.channels_first(g.convert(total, x.dtype))
