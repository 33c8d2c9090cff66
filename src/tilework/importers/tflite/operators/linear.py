"""Convolutions and matrix products, on floats, on floats with 8-bit weights, and on codes."""

import numpy as np

from tilework.core.errors import InputError, UnsupportedError
from tilework.core.types import FLOAT32, INT8, INT32, UINT8, Array
from tilework.graph import build as g
from tilework.graph.build import Value
from tilework.importers.tflite import rounding
from tilework.importers.tflite.geometry import window
from tilework.importers.tflite.model import Node, Tensor
from tilework.importers.tflite.registry import CODES, FLOAT, operator


def real_weights(weights: Value, tensor: Tensor) -> Value:
    """Float32 weights. Those of a dynamic-range file are signed, even when typed uint8."""
    if weights.dtype.kind == "f":
        return g.convert(weights, FLOAT32)
    if weights.dtype.itemsize != 1:
        raise UnsupportedError(f"weights of type {tensor.type}")
    return g.dequantize(g.convert(weights, INT8), tensor.quant.arrays(weights.ndim)[0], 0)


@operator("CONV_2D", FLOAT + CODES)
def conv_2d(node: Node, x: Value, weights: Value, bias: Value | None = None) -> Value:
    if x.dtype == FLOAT32:
        weights = real_weights(weights, node.input(1))
    return _convolve(node, x, weights, bias, x.shape[-1] // weights.shape[-1], filter_axis=0)


@operator("DEPTHWISE_CONV_2D", FLOAT + CODES)
def depthwise_conv_2d(node: Node, x: Value, weights: Value, bias: Value | None = None) -> Value:
    if x.dtype == FLOAT32:
        weights = real_weights(weights, node.input(1))
    return _convolve(node, x, g.transpose(weights, (3, 1, 2, 0)), bias, x.shape[-1], filter_axis=3)


@operator("FULLY_CONNECTED", FLOAT + CODES)
def fully_connected(node: Node, x: Value, weights: Value, bias: Value | None = None) -> Value:
    if node.options.weights_format:
        raise UnsupportedError("shuffled weights")
    if weights.ndim != 2:
        raise InputError(f"the weights {weights.shape} must have two axes")
    rows = x if node.options.keep_num_dims else g.reshape(x, (-1, weights.shape[1]))
    if x.dtype == FLOAT32:
        product = g.matmul(rows, g.transpose(real_weights(weights, node.input(1))))
        return rounding.activate(node, _biased(product, bias))
    _check_codes(node)
    scales, zero = _weight_quantization(node.input(1), filter_axis=0)
    acc = _biased(g.matmul_integer(rows, g.transpose(weights), node.input().zero, zero), bias)
    steps = rounding.scale_once(acc, float(node.input().scale) * scales / float(node.output.scale))
    return rounding.to_codes(steps, node.output, rounding.fused_bounds(node))


def _convolve(
    node: Node, x: Value, weights: Value, bias: Value | None, groups: int, filter_axis: int
) -> Value:
    options = node.options
    dilation = options.dilation_h_factor, options.dilation_w_factor
    geometry = window(options.padding, x, weights.shape[1:3], _stride(node), dilation)
    if x.dtype == FLOAT32:
        return rounding.activate(node, _biased(g.conv(x, weights, geometry, groups), bias))
    _check_codes(node)
    scales, zero = _weight_quantization(node.input(1), filter_axis)
    acc = g.conv_integer(x, weights, geometry, groups, node.input().zero, zero)
    return _requantized(node, node.input(), _biased(acc, bias), scales)


def _requantized(node: Node, source: Tensor, acc: Value, scales: Array) -> Value:
    product = float(source.scale) * scales
    if source.dtype == UINT8:
        product = product.astype(FLOAT32).astype(np.float64)
    real = product / float(node.output.scale)
    return rounding.requantize(acc, real, node.output, rounding.fused_bounds(node))


def _stride(node: Node) -> tuple[int, int]:
    return node.options.stride_h, node.options.stride_w


def _check_codes(node: Node, source: int = 0) -> None:
    x, weights, output = node.input(source), node.input(1), node.output
    if not x.dtype == weights.dtype == output.dtype:
        raise UnsupportedError(f"{x.type} by {weights.type} weights to {output.type}")


def _weight_quantization(weights: Tensor, filter_axis: int) -> tuple[Array, int]:
    """The float64 scale, which may be one for each filter, and the one zero point."""
    quant = weights.quant
    if quant.axis is None:
        return np.array(quant.scale), weights.zero
    if quant.axis != filter_axis or quant.zero_point != 0:
        raise UnsupportedError("weights with scales across their filters, or many zero points")
    return np.array(quant.scale), 0


def _biased(acc: Value, bias: Value | None) -> Value:
    if bias is None:
        return acc
    if acc.dtype == INT32 and bias.dtype != INT32:
        raise UnsupportedError(f"a bias of type {bias.dtype}")
    return acc + g.reshape(g.widen(bias), acc.shape[-1:])
