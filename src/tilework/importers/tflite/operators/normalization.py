"""Softmax and the other operators that normalise along the last axis."""

import numpy as np

from tilework.core.errors import ModelError
from tilework.core.fixed_point import quantize_multiplier
from tilework.core.types import FLOAT32, INT32, extremes
from tilework.graph import build as g
from tilework.graph.build import Value
from tilework.importers.tflite import gemmlowp
from tilework.importers.tflite.model import Node
from tilework.importers.tflite.registry import CODES, FLOAT, operator

# The whole bits of a distance below the row's peak, and of the sum of the row's exponentials.
_DISTANCE_BITS, _SUM_BITS = 5, 12


@operator("SOFTMAX", FLOAT + CODES)
def softmax(node: Node, x: Value) -> Value:
    beta, dtype = node.options.beta, node.output.dtype
    if x.dtype == FLOAT32:
        return g.softmax(x if beta == 1 else x * beta)
    powers = g.take_clamped(_exponentials(beta * float(node.input().scale)), _below_peak(x))
    total = g.reduce("sum", gemmlowp.halve(powers, _SUM_BITS), -1, keepdims=True)
    inverse, zeros = gemmlowp.reciprocal(total)
    shift = _SUM_BITS + 31 - 8 * dtype.itemsize - zeros
    # LiteRT aborts on a sum that needs a longer shift; every share of it rounds to nothing.
    steps = g.where(
        shift > 31, 0, gemmlowp.halve(gemmlowp.multiply(inverse, powers), g.minimum(shift, 31))
    )
    return g.saturate(steps, extremes(dtype)[0], dtype)


def _below_peak(x: Value) -> Value:
    wide = g.convert(x, INT32)
    return g.reduce("max", wide, -1, keepdims=True) - wide


def _distances(step: float) -> tuple[Value, int]:
    """`-n * step` in Q5 for each `n` below 256, and the last `n` that is sure to fit."""
    real = min(step * 2 ** (31 - _DISTANCE_BITS), gemmlowp.ONE)
    if not real > 1:
        raise ModelError(f"beta times the input's scale, {step}, is too small")
    radius = (2**_DISTANCE_BITS - 1 << 31 - _DISTANCE_BITS) >> -int(quantize_multiplier(real)[1])
    return g.rescale(g.constant(-np.arange(256), INT32), real), radius


def _exponentials(step: float) -> Value:
    distances, radius = _distances(step)
    powers = gemmlowp.exp_of_negative(distances, _DISTANCE_BITS)
    return g.where(np.arange(256) <= radius, powers, 0)
