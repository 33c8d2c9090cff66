"""Softmax and the other operators that normalise along the last axis."""

import math

import numpy as np

from tilework.core.errors import UnsupportedError
from tilework.core.fixed_point import quantize_multiplier
from tilework.core.types import FLOAT32, INT8, INT16, INT32, UINT8, extremes
from tilework.graph import build as g
from tilework.graph.build import Value
from tilework.importers.tflite import gemmlowp, sixteen
from tilework.importers.tflite.gemmlowp import LONG
from tilework.importers.tflite.model import Node
from tilework.importers.tflite.registry import CODES, FLOAT, SIXTEEN, operator

# The whole bits of a distance below the row's peak, and of the sum of the row's exponentials.
_DISTANCE_BITS, _SUM_BITS = 5, 12
_SMALLEST_NORM = 1e-6


@operator("SOFTMAX", FLOAT + CODES + SIXTEEN)
def softmax(node: Node, x: Value) -> Value:
    beta, dtype = node.options.beta, node.output.dtype
    if x.dtype == FLOAT32:
        return g.softmax(x if beta == 1 else x * beta)
    if x.dtype == INT16:
        if not beta >= 0:
            raise UnsupportedError("a negative beta on codes")
        return sixteen.softmax(_below_peak(x), float(node.input().scale * np.float32(beta)))
    powers, total = _exponentials(_below_peak(x), beta * node.input().step)
    inverse, zeros = gemmlowp.reciprocal(total)
    shift = _SUM_BITS + 31 - 8 * dtype.itemsize - zeros
    steps = gemmlowp.halve_far(LONG.multiply(inverse, powers), shift)
    return g.saturate(steps, extremes(dtype)[0], dtype)


@operator("LOG_SOFTMAX", FLOAT + CODES)
def log_softmax(node: Node, x: Value) -> Value:
    if x.dtype == FLOAT32:
        return g.log_softmax(x)
    step, below = node.input().step, _below_peak(x)
    logarithm = gemmlowp.logarithm(_exponentials(below, step)[1], _SUM_BITS, _DISTANCE_BITS)
    distances, radius = _distances(step)
    multiplier, shift = map(int, quantize_multiplier(_distance_factor(step)))
    # From here down, subtracting the logarithm would leave Q5.
    floor = g.rescale(logarithm + -(2**31), 2.0 ** (31 + shift) / multiplier)
    steps = gemmlowp.halve(g.take_clamped(distances, below) - logarithm, 27 - _DISTANCE_BITS)
    fits = (below <= radius) & (-below > floor)
    return g.saturate(g.where(fits, steps, -255), extremes(x.dtype)[1], x.dtype)


@operator("L2_NORMALIZATION", FLOAT + CODES)
def l2_normalization(node: Node, x: Value) -> Value:
    if node.options.fused_activation_function:
        raise UnsupportedError("a fused activation")
    if x.dtype != FLOAT32:
        x = g.centre(x, node.input().zero)
    squares = g.reduce("sum", x * x, -1, keepdims=True)
    if x.dtype == FLOAT32:
        return x / g.maximum(g.elementwise("sqrt", squares), _SMALLEST_NORM)
    multiplier, shift = gemmlowp.inverse_root(squares)
    if node.input().dtype == UINT8:
        return g.saturate(g.scale_fixed(x * 128, multiplier, shift), 128, UINT8)
    return g.saturate(g.scale_fixed(x, multiplier, shift - 7), 0, INT8)


@operator("LOCAL_RESPONSE_NORMALIZATION", FLOAT)
def local_response_normalization(node: Node, x: Value) -> Value:
    """Over `2 * radius + 1` channels, as TensorFlow defines it and LiteRT's default kernel does."""
    options = node.options
    radius = min(options.radius, x.shape[-1])
    neighbours = g.Window((2 * radius + 1,), (1,), ((radius, radius),), (1,))
    squares = g.sum_pool(g.reshape(x * x, (math.prod(x.shape[:-1]), x.shape[-1], 1)), neighbours)
    return x * g.power(g.reshape(squares, x.shape) * options.alpha + options.bias, -options.beta)


def _below_peak(x: Value) -> Value:
    wide = g.convert(x, INT32)
    return g.reduce("max", wide, -1, keepdims=True) - wide


def _distance_factor(step: float) -> float:
    """LiteRT aborts on a factor below 1, where every element has the same share anyway."""
    if not step >= 0:
        raise UnsupportedError("a negative beta on codes")
    return min(max(step * 2 ** (31 - _DISTANCE_BITS), 1), LONG.one)


def _distances(step: float) -> tuple[Value, int]:
    """`-n * step` in Q5 for each `n` below 256, and the last `n` that is sure to fit."""
    factor = _distance_factor(step)
    radius = (2**_DISTANCE_BITS - 1 << 31 - _DISTANCE_BITS) >> -int(quantize_multiplier(factor)[1])
    return g.rescale(g.constant(-np.arange(256), INT32), factor), radius


def _exponentials(below_peak: Value, step: float) -> tuple[Value, Value]:
    """Each element's in Q0, and each row's sum in Q12."""
    distances, radius = _distances(step)
    table = g.where(np.arange(256) <= radius, LONG.exp_of_negative(distances, _DISTANCE_BITS), 0)
    powers = g.take_clamped(table, below_peak)
    return powers, g.reduce("sum", gemmlowp.halve(powers, _SUM_BITS), -1, keepdims=True)
