"""The fixed-point approximations that LiteRT takes from gemmlowp, bit for bit.

A number in Qn is an int32 with `n` whole bits, so that it stands for `raw * 2**(n - 31)`.
"""

import math

from tilework.core.types import INT32, UINT32
from tilework.graph import build as g
from tilework.graph.build import Operand, Value

ONE = 2**31 - 1


def multiply(a: Operand, b: Operand) -> Value:
    """Qm by Qn gives Q(m + n)."""
    return g.elementwise("multiply_fixed", a, b)


def halve(x: Value, times: Operand) -> Value:
    return g.elementwise("rounding_shift_right", x, times)


def double(x: Value, times: Operand) -> Value:
    return g.elementwise("saturating_shift_left", x, times)


def leading_zeros(x: Value) -> Value:
    return g.bitcast(g.elementwise("leading_zeros", g.bitcast(x, UINT32)), INT32)


def exp_of_negative(x: Value, whole_bits: int) -> Value:
    """`exp(x)` in Q0: a polynomial on the last quarter, and a factor for each bit above it."""
    point = 31 - whole_bits
    quarter = 1 << point - 2
    last_quarter = (x & quarter - 1) - quarter
    result = _exp_of_quarter(double(last_quarter, whole_bits))
    quarters = last_quarter - x
    for power in range(-2, min(whole_bits, 5)):
        scaled = multiply(result, _raw(math.exp(-(2.0**power)), 0))
        result = g.where((quarters & 1 << point + power) > 0, scaled, result)
    return g.where(g.equal(x, 0), g.as_value(ONE, INT32), result)


def reciprocal(x: Value) -> tuple[Value, Value]:
    """For a positive `x` with `zeros` leading zeros, `2**(31 - zeros) / x` in Q0, and `zeros`."""
    zeros = leading_zeros(x)
    return double(_two_over_one_plus(x << zeros & ONE), 1), zeros


def _exp_of_quarter(x: Value) -> Value:
    """Taylor's series to the fourth power around -1/8."""
    offset = x + _raw(1 / 8, 0)
    square = multiply(offset, offset)
    higher = halve(multiply(square, square), 2) + multiply(square, offset)
    series = offset + halve(multiply(higher, _raw(1 / 3, 0)) + square, 1)
    centre = _raw(math.exp(-1 / 8), 0)
    return centre + multiply(series, centre)


def _two_over_one_plus(x: Value) -> Value:
    """`2 / (1 + x)` in Q2 for `x` in Q0, by three of Newton's steps."""
    half_divisor = (x >> 1) + _raw(1 / 2, 0)
    guess = _raw(48 / 17, 2) + multiply(half_divisor, _raw(-32 / 17, 2))
    for _ in range(3):
        error = _raw(1, 2) - multiply(half_divisor, guess)
        guess = guess + double(multiply(guess, error), 2)
    return guess


def _raw(real: float, whole_bits: int) -> int:
    return round(real * 2 ** (31 - whole_bits))
