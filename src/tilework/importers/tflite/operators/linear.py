"""Convolutions and matrix products, on floats, on floats with 8-bit weights, and on codes."""

import math
from functools import partial

import numpy as np

from tilework.core.errors import InputError, ModelError, UnsupportedError
from tilework.core.types import FLOAT32, INT8, INT16, INT32, INT64, Array, Shape
from tilework.graph import build as g
from tilework.graph.build import Value, convolution
from tilework.importers.limits import check_limit
from tilework.importers.tflite import rounding, sixteen
from tilework.importers.tflite.consistency import check_symmetric
from tilework.importers.tflite.geometry import SAME, shape_of, window
from tilework.importers.tflite.model import Node, Tensor
from tilework.importers.tflite.registry import CODES, FLOAT, SIXTEEN, operator
from tilework.importers.tflite.weights import real_weights

_INT32_TYPE = 2
_MAX_SPREAD = 2**28
# How far LiteRT lets a bias's scale lie from the accumulator's, in steps of the output.
_BIAS_SCALE_TOLERANCE = 0.02


@operator("CONV_2D", FLOAT + CODES + SIXTEEN)
def conv_2d(node: Node, x: Value, weights: Value, bias: Value | None = None) -> Value:
    if x.dtype == FLOAT32:
        weights = real_weights(node, 1, weights)
    return _convolve(node, x, weights, bias, x.shape[-1] // weights.shape[-1], filter_axis=0)


@operator("DEPTHWISE_CONV_2D", FLOAT + CODES + SIXTEEN)
def depthwise_conv_2d(node: Node, x: Value, weights: Value, bias: Value | None = None) -> Value:
    if x.dtype == FLOAT32:
        weights = real_weights(node, 1, weights)
    return _convolve(node, x, g.transpose(weights, (3, 1, 2, 0)), bias, x.shape[-1], filter_axis=3)


@operator("FULLY_CONNECTED", FLOAT + CODES + SIXTEEN)
def fully_connected(node: Node, x: Value, weights: Value, bias: Value | None = None) -> Value:
    if node.options.weights_format:
        raise UnsupportedError("shuffled weights")
    if weights.ndim != 2:
        raise InputError(f"the weights {weights.shape} must have two axes")
    rows = x if node.options.keep_num_dims else g.reshape(x, (-1, weights.shape[1]))
    if x.dtype == FLOAT32:
        product = g.matmul(rows, g.transpose(real_weights(node, 1, weights)))
        return rounding.activate(node, _biased(product, bias))
    scales, zero = _weight_quantization(node, filter_axis=0)
    acc = _biased(_product(rows, g.transpose(weights), node.input().zero, zero), bias)
    steps = rounding.scale_once(acc, node.input().step * scales / node.output.step)
    return rounding.to_codes(steps, node.output, rounding.fused_bounds(node))


@operator("BATCH_MATMUL", (*FLOAT, "int8", *SIXTEEN))
def batch_matmul(node: Node, a: Value, b: Value) -> Value:
    if a.dtype == FLOAT32:
        b = real_weights(node, 1, b)
    if min(a.ndim, b.ndim) < 2:
        raise InputError(f"a {a.shape} and b {b.shape} must each have two axes")
    a = g.move_axis(a, -1, -2) if node.options.adj_x else a
    b = g.move_axis(b, -1, -2) if node.options.adj_y else b
    if a.dtype == FLOAT32:
        return g.matmul(a, b)
    if node.output.dtype == INT32 and a.dtype == INT8:
        check_symmetric(*node.inputs, node.output)
        return g.matmul(a, b)
    _check_codes(node)
    first, second = node.input(0), node.input(1)
    real = first.step * second.step / node.output.step
    acc = _product(a, b, first.zero, second.zero)
    if acc.dtype == INT64:
        return rounding.to_codes(sixteen.rescale(acc, real), node.output)
    return rounding.requantize(acc, real, node.output)


@operator("CONV_3D", FLOAT)
def conv_3d(node: Node, x: Value, weights: Value, bias: Value | None = None) -> Value:
    geometry = window(node.options.padding, x, weights.shape[:3], *_spacing_3d(node))
    acc = convolution.conv_nd(x, g.move_axis(real_weights(node, 1, weights), 4, 0), geometry)
    return rounding.activate(node, _biased(acc, bias))


@operator("TRANSPOSE_CONV", FLOAT + CODES + SIXTEEN, typed_by=2)
def transpose_conv(
    node: Node, shape: Value, weights: Value, x: Value, bias: Value | None = None
) -> Value:
    geometry = node.options.padding, shape_of(shape)[1:-1], _stride(node), (1, 1)
    if x.dtype == FLOAT32:
        acc = _transposed(x, real_weights(node, 1, weights), *geometry)
        return rounding.activate(node, _biased(acc, bias))
    scales, zero = _weight_quantization(node, filter_axis=0, source=2)

    def transposed(codes: Value, x_zero: int) -> Value:
        convolve = partial(g.conv_integer, x_zero=x_zero, weight_zero=zero)
        return _transposed(codes, weights, *geometry, convolve, zero)

    acc = sixteen.by_bytes(transposed, x, node.input(2).zero)
    return _requantized(node, node.input(2), acc, bias, scales)


@operator("CONV_3D_TRANSPOSE", FLOAT, typed_by=2)
def conv_3d_transpose(
    node: Node, shape: Value, weights: Value, x: Value, bias: Value | None = None
) -> Value:
    geometry = node.options.padding, shape_of(shape)[1:-1], *_spacing_3d(node)
    acc = _transposed(x, g.move_axis(real_weights(node, 1, weights), 3, 0), *geometry)
    return rounding.activate(node, _biased(acc, bias))


@operator("Convolution2DTransposeBias", FLOAT)
def transpose_conv_with_bias(node: Node, x: Value, weights: Value, bias: Value) -> Value:
    """MediaPipe's operator. Its options are raw words, which number the paddings from 1."""
    padding, across, down = np.frombuffer(node.custom_options, "<i4", 3).tolist()
    padding, stride = padding - 1, (down, across)
    image = node.output.shape[1:-1]
    if x.shape[1:3] != node.input().shape[1:3] or len(image) != 2:
        ends = stride if padding == SAME else weights.shape[1:3]
        axes = zip(x.shape[1:3], stride, ends, strict=True)
        image = tuple((length - 1) * step + end for length, step, end in axes)
    weights = real_weights(node, 1, weights)
    return _biased(_transposed(x, weights, padding, image, stride, (1, 1)), bias)


def _transposed(
    x: Value,
    weights: Value,
    padding: int,
    image: Shape,
    stride: Shape,
    dilation: Shape,
    convolve: convolution.Convolve = g.conv,
    weight_zero: int = 0,
) -> Value:
    """The transpose of the convolution that would take an `image` to the shape of `x`."""
    result = g.full((x.shape[0], *image, weights.shape[0]), 0, x.dtype)
    forward = window(padding, result, weights.shape[1:-1], stride, dilation)
    if g.windows(result, forward).shape[1 : x.ndim - 1] != x.shape[1:-1]:
        raise InputError(f"the output {result.shape} does not suit the input {x.shape}")
    check_limit(weights.size * math.prod(stride + dilation), _MAX_SPREAD, "spread weights")
    crop = [before for before, _ in forward.padding]
    return convolution.conv_transpose(
        x, weights, stride, dilation, crop, image, 1, convolve, weight_zero
    )


def _spacing_3d(node: Node) -> tuple[Shape, Shape]:
    options = node.options
    dilation = options.dilation_d_factor, options.dilation_h_factor, options.dilation_w_factor
    return (options.stride_d, *_stride(node)), dilation


def _convolve(
    node: Node, x: Value, weights: Value, bias: Value | None, groups: int, filter_axis: int
) -> Value:
    options = node.options
    dilation = options.dilation_h_factor, options.dilation_w_factor
    geometry = window(options.padding, x, weights.shape[1:3], _stride(node), dilation)
    if x.dtype == FLOAT32:
        return rounding.activate(node, _biased(g.conv(x, weights, geometry, groups), bias))
    scales, zero = _weight_quantization(node, filter_axis)

    def convolved(codes: Value, x_zero: int) -> Value:
        return g.conv_integer(codes, weights, geometry, groups, x_zero, zero)

    acc = sixteen.by_bytes(convolved, x, node.input().zero)
    return _requantized(node, node.input(), acc, bias, scales)


def _product(a: Value, b: Value, a_zero: int, b_zero: int) -> Value:
    def by_columns(rows: Value, row_zero: int) -> Value:
        return sixteen.by_bytes(
            lambda x, zero: g.matmul_integer(rows, x, row_zero, zero), b, b_zero
        )

    return sixteen.by_bytes(by_columns, a, a_zero)


def _requantized(
    node: Node, source: Tensor, acc: Value, bias: Value | None, scales: Array
) -> Value:
    """The bias's type, or else an option, says whether sums of int16 products have 32 bits."""
    real, bounds = source.step * scales / node.output.step, rounding.fused_bounds(node)
    if source.dtype == INT16:
        check_symmetric(source, node.input(1), node.output)
        stated = (node.options.fields or {}).get("quantized_bias_type")
        if stated != _INT32_TYPE if bias is None else bias.dtype == INT64:
            return rounding.to_codes(sixteen.rescale(_biased(acc, bias), real), node.output, bounds)
    return rounding.requantize(_biased(acc, bias), real, node.output, bounds)


def _stride(node: Node) -> tuple[int, int]:
    return node.options.stride_h, node.options.stride_w


def _check_codes(node: Node, source: int = 0) -> None:
    x, weights, output = node.input(source), node.input(1), node.output
    is_16x8 = (x.dtype, weights.dtype) == (INT16, INT8)
    if x.dtype != output.dtype or not (is_16x8 or x.dtype == weights.dtype):
        raise UnsupportedError(f"{x.type} by {weights.type} weights to {output.type}")


def _weight_quantization(node: Node, filter_axis: int, source: int = 0) -> tuple[Array, int]:
    """The float64 scale, which may be one for each filter, and the one zero point."""
    _check_codes(node, source)
    weights = node.input(1)
    if weights.dtype == INT8 and node.operator in ("DEPTHWISE_CONV_2D", "TRANSPOSE_CONV"):
        check_symmetric(weights)
    quant = weights.quant
    if quant.axis is not None and (quant.axis != filter_axis or quant.zero_point != 0):
        raise UnsupportedError("weights with scales across their filters, or many zero points")
    scales = np.array(quant.scale)
    _check_bias(node, node.input(source).step * scales, position=max(source, 1) + 1)
    return scales, weights.zero if quant.axis is None else 0


def _check_bias(node: Node, scales: Array, position: int) -> None:
    """Its codes are added to the accumulator's, so they must have the same `scales`."""
    for bias in filter(None, node.inputs[position:]):
        check_symmetric(bias)
        tolerance = _BIAS_SCALE_TOLERANCE * node.output.step
        if bias.is_quantized and np.any(np.abs(bias.scales - scales) > tolerance):
            raise ModelError(f"the scale of the bias {bias} is not the input's times the weights'")


def _biased(acc: Value, bias: Value | None) -> Value:
    if bias is None:
        return acc
    if bias.dtype not in (INT32, acc.dtype) if acc.dtype.kind == "i" else bias.dtype.kind != "f":
        raise UnsupportedError(f"a bias of type {bias.dtype}")
    return acc + g.reshape(g.convert(bias, acc.dtype), acc.shape[-1:])
