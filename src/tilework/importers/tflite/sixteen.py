"""Arithmetic on int16 activations ("16x8"), with the bits of LiteRT's reference kernels."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from tilework.core.errors import UnsupportedError
from tilework.core.fixed_point import quantize_multiplier, round_away
from tilework.core.types import INT8, INT16, INT32, INT64, Array
from tilework.graph import build as g
from tilework.graph.build import Value
from tilework.importers.tflite import gemmlowp

LOWEST, HIGHEST = -(2**15), 2**15 - 1

# A product of a double's 53 bits is made of three limbs of this width.
_LIMB = 18
# LiteRT takes a scale for a power of two if its logarithm is this close to a whole number.
_POWER_TOLERANCE = 1e-3


def exponent_of(scale: float) -> int | None:
    """That of a scale that is a power of two."""
    exponent = float(np.log2(scale))
    return round(exponent) if abs(exponent - round(exponent)) < _POWER_TOLERANCE else None


def by_bytes(product: Callable[[Value, int], Value], x: Value, zero: int) -> Value:
    """A linear function of `x - zero`, which takes bytes and their zero point.

    Each byte of an int16 goes through the 8-bit kernels, and the sums meet in an int64.
    """
    if x.dtype != INT16:
        return product(x, zero)
    wide = g.convert(x, INT32)
    high = product(g.convert(wide >> 8, INT8), zero >> 8)
    low = product(g.convert((wide & 255) - 128, INT8), (zero & 255) - 128)
    return (g.convert(high, INT64) << 8) + g.convert(low, INT64)


def rescale(acc: Value, real: ArrayLike) -> Value:
    """`acc * real` for an int64, by a multiplier of 15 bits that rounds once."""
    multiplier, shift = (part.astype(INT64) for part in quantize_multiplier(real))
    if np.any(shift < -7):
        raise UnsupportedError("sums of int16 products that rescale by over 128")
    short = np.minimum((multiplier + 2**15) >> 16, HIGHEST)
    return g.convert((acc * short + (1 << shift + 14)) >> shift + 15, INT32)


def scale_once(acc: Value, real: ArrayLike) -> Value:
    """`round_half_away(float64(acc) * real)` for an int64; beyond 2**17 it may saturate.

    The product is exact. Float64 would round it to 53 bits first, which only matters where that
    lifts it onto a tie, so half a unit of that last place is added before the one rounding.
    """
    factor = np.clip(np.asarray(real, np.float64), 2.0**-45, 2.0**16 - 1)
    fraction, exponent = np.frexp(factor)
    digits, point = np.ldexp(fraction, 53).astype(INT64), 53 - exponent.astype(INT64)
    size = g.minimum(g.elementwise("abs", acc), np.minimum(2**17 / factor, 2**43).astype(INT64))
    low, middle, high = (size * (digits >> _LIMB * n & 2**_LIMB - 1) for n in range(3))

    def halves(nudge: g.Operand) -> Value:
        return (high + ((middle + ((low + nudge) >> _LIMB)) >> _LIMB)) >> point - 2 * _LIMB - 1

    tie = g.convert(halves(0), INT32) | 1
    place = g.convert(32 - gemmlowp.leading_zeros(tie), INT64) + (point - 55)
    steps = g.convert(halves(g.where(place < 0, 0, 1 << g.relu(place))) + 1 >> 1, INT32)
    return g.where(acc < 0, -steps, steps)


def interpolate(
    x: Value, function: Callable[[Array], Array], scale: np.floating, zero: int, out: np.floating
) -> Value:
    """A function of codes, from 513 samples. Their arithmetic has the type of the scales.

    Each sample is moved to halve the error at the middle of its span. `out` is the result's scale.
    """
    real = type(scale)
    first, last = scale * real(LOWEST - zero), scale * real(HIGHEST - zero)
    step, inverse = (last - first) / real(512), real(2**16) / (out * real(HIGHEST) - out * LOWEST)
    starts = first + np.arange(513, dtype=real) * step
    ends, middles = (function(at).astype(real) * inverse for at in (starts, starts[:-1] + step / 2))
    samples = round_away(ends[:-1])
    error = round_away((ends[1:] + samples.astype(real)) / 2) - round_away(middles)
    end = round_away(function(np.array([last])).astype(real) * inverse)
    table = np.append(samples - round_away(error / 2), end)
    codes = np.clip(np.nan_to_num(table, nan=HIGHEST), LOWEST, HIGHEST).astype(INT32)
    slopes = np.diff(codes).astype(INT16)
    wide = g.convert(x, INT32)
    base, slope = (g.take_clamped(g.constant(t, INT32), (wide >> 7) + 256) for t in (codes, slopes))
    return g.convert(base + ((slope * (wide & 127) + 64) >> 7), INT16)


def logistic(x: Value, scale: float) -> Value:
    steps = _in_thirds(x, scale, exact=(-12,))
    size = _logistic_of_size(steps, 9, HIGHEST << 10)
    return g.convert(g.where(steps < 0, 2**25 + 2**9 - 1 - size, size + 2**9) >> 10, INT16)


def tanh(x: Value, scale: float) -> Value:
    steps = _in_thirds(x, scale, exact=(-12, -11))
    size = _logistic_of_size(steps, 8, 0xFFFF << 8) - 2**23
    return g.convert(g.where(steps < 0, 2**7 - 1 - size, size + 2**7) >> 8, INT16)


def softmax(below_peak: Value, step: float) -> Value:
    """`step` is the real distance between two codes. Exponentials stop at -10."""
    span, out = np.float64(2**16 - 1), np.float64(np.float32(2 / (2**16 - 1)))
    distances = g.clip(g.rescale(-below_peak, step / (10 / span)), -(2**16), 0) + HIGHEST
    scales = (np.float64(np.float32(x / span)) for x in (10, 1))
    powers = interpolate(g.maximum(distances, LOWEST), np.exp, next(scales), HIGHEST, out)
    total = g.reduce("sum", powers, -1, keepdims=True)
    zeros = gemmlowp.leading_zeros(total)
    normal = g.minimum(((total << zeros - 1 >> 13) + 1 >> 1) - (2**15 + 2**16), HIGHEST)
    inverse = interpolate(normal, lambda x: 1 / (1 + x), next(scales), LOWEST, out)
    shares = gemmlowp.halve(g.convert(powers, INT32) * g.convert(inverse, INT32), 31 - zeros)
    return g.convert(g.clip(shares, 0, HIGHEST), INT16)


def _in_thirds(x: Value, scale: float, exact: tuple[int, ...]) -> Value:
    """In steps of `1 / (3 * 4096)`. The scales with an `exact` exponent need no multiplier."""
    wide, exponent = g.convert(x, INT32), exponent_of(scale)
    if exponent is not None and exponent in exact:
        return wide * (3 << exponent + 12)
    multiplier, shift = scale * 4096 * 3, 0
    while multiplier <= HIGHEST / 2 and shift <= 30:
        multiplier, shift = multiplier * 2, shift + 1
    if multiplier >= 2**16:
        raise UnsupportedError(f"int16 codes with the scale {scale}")
    return (wide * int(multiplier) + (1 << shift >> 1)) >> shift


def _logistic_of_size(steps: Value, bits: int, beyond: int) -> Value:
    """From samples at every 1/24, each moved to halve the error at the middle of its span."""
    at, middle, after = (2**16 / (1 + np.exp(-(np.arange(256) + n) / 24)) for n in (0, 0.5, 1))
    table = np.round(at + (middle - (at + after) / 2) / 2)
    table[-1] = 0xFFFF
    size = g.elementwise("abs", steps)
    base, slope = (
        g.take_clamped(g.constant(part, INT32), size >> bits) for part in (table, np.diff(table))
    )
    return g.where(size >> bits >= 255, beyond, (base << bits) + (size & 2**bits - 1) * slope)
