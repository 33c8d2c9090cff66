"""The fixed-point arithmetic of quantized operators, on the host."""

import numpy as np
from numpy.typing import ArrayLike

from tilework.core.types import INT32, Array, extremes


def round_away(x: ArrayLike) -> Array:
    """To the nearest whole number, ties away from zero, in float64."""
    wide = np.asarray(x, np.float64)
    return np.trunc(wide + np.copysign(0.5, wide))


def quantize_multiplier(real: ArrayLike) -> tuple[Array, Array]:
    """The int32 `multiplier` and right `shift` with `real = multiplier * 2**(-31 - shift)`."""
    fraction, exponent = np.frexp(np.asarray(real, np.float64))
    multiplier = np.floor(fraction * 2**31 + 0.5).astype(np.int64)
    carried = multiplier == 2**31
    multiplier, shift = multiplier >> carried, -exponent - carried
    vanishes = shift > 31
    return np.where(vanishes, 0, multiplier).astype(INT32), np.where(vanishes, 0, shift).astype(
        INT32
    )


def saturating_shift_left(x: Array, shift: Array) -> Array:
    """`x * 2**shift`, clamped to int32, for shifts from 0 to 31."""
    return np.clip(x.astype(np.int64) << shift, *extremes(INT32)).astype(INT32)


def multiply_fixed(a: Array, b: Array) -> Array:
    """`a * b / 2**31` to nearest, ties upward. Only `-2**31` squared wraps."""
    return ((a.astype(np.int64) * b + 2**30) >> 31).astype(INT32)


def rounding_shift_right(x: Array, shift: Array) -> Array:
    """`x / 2**shift` to nearest, ties away from zero, for shifts from 0 to 31."""
    wide = x.astype(np.int64)
    half = (np.int64(1) << shift) >> 1
    return (np.sign(wide) * ((np.abs(wide) + half) >> shift)).astype(INT32)
