"""Activation functions. On codes, most are tables."""

import math

import numpy as np

from tilework.core.errors import ModelError
from tilework.core.fixed_point import quantize_multiplier
from tilework.core.types import FLOAT32, INT16, Array
from tilework.graph import build as g
from tilework.graph.build import Value, activation
from tilework.importers.tflite import rounding, sixteen
from tilework.importers.tflite.consistency import check_symmetric
from tilework.importers.tflite.gemmlowp import SHORT, halve
from tilework.importers.tflite.model import Node
from tilework.importers.tflite.registry import CODES, FLOAT, SIXTEEN, operator
from tilework.importers.tflite.rounding import as_float32, tabulate
from tilework.importers.tflite.weights import real_weights

_CLAMPS = {"RELU": (0, None), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}


@operator("RELU", FLOAT + CODES + SIXTEEN)
@operator("RELU6", FLOAT + CODES + SIXTEEN)
@operator("RELU_N1_TO_1", FLOAT + CODES)
@operator("RELU_0_TO_1", FLOAT + CODES)
def clamp(node: Node, x: Value) -> Value:
    bounds, source, output = _CLAMPS[node.operator], node.input(), node.output
    if x.dtype == FLOAT32:
        return g.clip(x, *bounds)
    steps = g.centre(x, source.zero)
    return rounding.requantize(steps, source.step / output.step, output, bounds)


@operator("LEAKY_RELU", FLOAT + CODES + SIXTEEN)
def leaky_relu(node: Node, x: Value) -> Value:
    slope, source, output = node.options.alpha, node.input(), node.output
    if x.dtype == FLOAT32:
        return activation.leaky_relu(x, slope)
    if not math.isfinite(slope):
        raise ModelError(f"its slope is {slope}")

    def table(codes: Value) -> Value:
        steps = g.centre(codes, source.zero)
        below = g.rescale(steps, source.step * abs(slope) / output.step)
        return _rectified(node, steps, -below if slope < 0 else below)

    return rounding.look_up(x, table)


@operator("PRELU", FLOAT + CODES + SIXTEEN)
def prelu(node: Node, x: Value, slopes: Value) -> Value:
    if x.dtype == FLOAT32:
        return activation.leaky_relu(x, real_weights(node, 1, slopes))
    source, slope = node.input(0), node.input(1)
    steps, real = g.centre(x, source.zero), source.step * slope.step / node.output.step
    return _rectified(node, steps, g.rescale(steps * g.centre(slopes, slope.zero), real))


@operator("LOGISTIC", FLOAT + CODES + SIXTEEN)
def logistic(node: Node, x: Value) -> Value:
    if x.dtype == FLOAT32:
        return activation.sigmoid(x)
    if x.dtype == INT16:
        check_symmetric(node.input())
        return sixteen.logistic(x, node.input().step)
    return tabulate(node, x, lambda real: 1 / (1 + as_float32(np.exp, -real)))


@operator("TANH", FLOAT + CODES + SIXTEEN)
def tanh(node: Node, x: Value) -> Value:
    if x.dtype == FLOAT32:
        return g.elementwise("tanh", x)
    if x.dtype == INT16:
        check_symmetric(node.input())
        return sixteen.tanh(x, node.input().step)
    return tabulate(node, x, lambda real: as_float32(np.tanh, real))


@operator("ELU", (*FLOAT, "int8"))
def elu(node: Node, x: Value) -> Value:
    if x.dtype == FLOAT32:
        return activation.elu(x)
    return tabulate(node, x, lambda real: np.where(real < 0, as_float32(np.expm1, real), real))


@operator("GELU", FLOAT + CODES + SIXTEEN)
def gelu(node: Node, x: Value) -> Value:
    if x.dtype == FLOAT32:
        return activation.gelu(x, approximate=node.options.approximate)
    return tabulate(node, x, _gelu_by_tanh if node.options.approximate else _gelu)


@operator("HARD_SWISH", FLOAT + CODES)
def hard_swish(node: Node, x: Value) -> Value:
    if x.dtype == FLOAT32:
        return activation.hard_swish(x)
    return rounding.look_up(x, lambda codes: _hard_swish_codes(node, codes))


def _rectified(node: Node, steps: Value, below_zero: Value) -> Value:
    above_zero = g.rescale(steps, node.input().step / node.output.step)
    return rounding.to_codes(g.where(steps < 0, below_zero, above_zero), node.output)


def _gelu(x: Array) -> Array:
    return 0.5 * x * as_float32(np.vectorize(math.erfc), x * -math.sqrt(0.5))


def _gelu_by_tanh(x: Array) -> Array:
    return 0.5 * x * (1 + as_float32(np.tanh, math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def _hard_swish_codes(node: Node, codes: Value) -> Value:
    """In 16-bit fixed point: the input, times a gate that runs from 0 at -3 to 1 at 3."""
    fine, scale = g.centre(codes, node.input().zero) * 128, node.input().scale / 128
    multiplier, shift = _short_multiplier(scale / node.output.scale)
    if shift < 0:
        raise ModelError("its input's scale is more than 128 times its output's")
    gate_multiplier, gate_shift = _short_multiplier(scale / np.float32(3 / 32768))
    if gate_shift < 0:
        raised = SHORT.double(fine, min(-gate_shift - 1, 31))
        gate = SHORT.double(SHORT.multiply(raised, gate_multiplier), 1)
    else:
        gate = halve(SHORT.multiply(fine, gate_multiplier), gate_shift)
    product = ((gate + 2**15) >> 1) * SHORT.multiply(fine, multiplier) / 2**15
    return rounding.to_codes(halve(product, shift), node.output)


def _short_multiplier(real: np.float32) -> tuple[int, int]:
    multiplier, shift = map(int, quantize_multiplier(real))
    return min((multiplier + 2**15) >> 16, SHORT.one), shift
