"""The fixed-point approximations that LiteRT takes from gemmlowp or builds on it, bit for bit.

A number in Qn has `n` whole bits: in a word of 32 bits, it stands for `raw * 2**(n - 31)`.
"""

import math
from dataclasses import dataclass

from tilework.core.types import INT32, UINT32
from tilework.graph import build as g
from tilework.graph.build import Operand, Value


@dataclass(frozen=True)
class Word:
    """Arithmetic on signed words of 16 or 32 bits, both held in int32."""

    bits: int

    @property
    def one(self) -> int:
        """The largest word, which Q0 takes for 1."""
        return 2 ** (self.bits - 1) - 1

    def raw(self, real: float, whole_bits: int) -> int:
        return round(real * 2 ** (self.bits - 1 - whole_bits))

    def multiply(self, a: Operand, b: Operand) -> Value:
        """Qm by Qn gives Q(m + n)."""
        if self.bits == 32:
            return g.elementwise("multiply_fixed", a, b)
        return g.minimum((g.elementwise("multiply", a, b) + 2**14) >> 15, self.one)

    def double(self, x: Value, times: Operand) -> Value:
        shifted = g.elementwise("saturating_shift_left", x, times)
        return shifted if self.bits == 32 else g.clip(shifted, -self.one - 1, self.one)

    def exp_of_negative(self, x: Value, whole_bits: int) -> Value:
        """`exp(x)` in Q0: a polynomial on the last quarter, and a factor for each bit above it."""
        point = self.bits - 1 - whole_bits
        quarter = 1 << point - 2
        last_quarter = (x & quarter - 1) - quarter
        result = self._exp_of_quarter(self.double(last_quarter, whole_bits))
        quarters = last_quarter - x
        for power in range(-2, min(whole_bits, 5)):
            scaled = self.multiply(result, self.raw(math.exp(-(2.0**power)), 0))
            result = g.where((quarters & 1 << point + power) > 0, scaled, result)
        if whole_bits > 5:
            result = g.where(x < self.raw(-32, whole_bits), 0, result)
        return g.where(g.equal(x, 0), self.one, result)

    def one_over_one_plus(self, x: Value) -> Value:
        """From Q0 to Q0."""
        return self.double(self._two_over_one_plus(x), 1)

    def logistic(self, x: Value, whole_bits: int) -> Value:
        above = self.one_over_one_plus(self.exp_of_negative(g.minimum(x, -x), whole_bits))
        return g.where(g.equal(x, 0), self.raw(1 / 2, 0), g.where(x > 0, above, self.one - above))

    def tanh(self, x: Value, whole_bits: int) -> Value:
        ratio = self._two_over_one_plus(self.exp_of_negative(g.minimum(x, -x), whole_bits + 1))
        return self.double(ratio - self.raw(1, 2), 2) * g.clip(x, -1, 1)

    def _exp_of_quarter(self, x: Value) -> Value:
        """Taylor's series to the fourth power around -1/8."""
        offset = x + self.raw(1 / 8, 0)
        square = self.multiply(offset, offset)
        higher = halve(self.multiply(square, square), 2) + self.multiply(square, offset)
        series = offset + halve(self.multiply(higher, self.raw(1 / 3, 0)) + square, 1)
        centre = self.raw(math.exp(-1 / 8), 0)
        return centre + g.minimum(self.multiply(series, centre), self.one - centre)

    def _two_over_one_plus(self, x: Value) -> Value:
        """`2 / (1 + x)` in Q2 for `x` in Q0, by three of Newton's steps."""
        half_divisor = (x >> 1) + self.raw(1 / 2, 0)
        guess = self.raw(48 / 17, 2) + self.multiply(half_divisor, self.raw(-32 / 17, 2))
        for _ in range(3):
            error = self.raw(1, 2) - self.multiply(half_divisor, guess)
            guess = guess + self.double(self.multiply(guess, error), 2)
        return guess


SHORT, LONG = Word(16), Word(32)

_multiply, _double, _raw = LONG.multiply, LONG.double, LONG.raw


def halve(x: Value, times: Operand) -> Value:
    return g.elementwise("rounding_shift_right", x, times)


def halve_far(x: Value, times: Value) -> Value:
    """`halve`, where `times` may pass 31. LiteRT then aborts or overflows; the answer is 0."""
    return g.where(times > 31, 0, halve(x, g.clip(times, 0, 31)))


def leading_zeros(x: Value) -> Value:
    return g.bitcast(g.elementwise("leading_zeros", g.bitcast(x, UINT32)), INT32)


def reciprocal(x: Value) -> tuple[Value, Value]:
    """For a positive `x` with `zeros` leading zeros, `2**(31 - zeros) / x` in Q0, and `zeros`."""
    zeros = leading_zeros(x)
    return LONG.one_over_one_plus(x << zeros & LONG.one), zeros


def inverse_root(x: Value) -> tuple[Value, Value]:
    """`1 / sqrt(x)` for a whole number, as a multiplier and a right shift. 0 counts as 1."""
    pairs = ((leading_zeros(x) - 1) >> 1) - 1
    normal = g.where(pairs < 0, x >> 2, x << g.maximum(pairs, 0) * 2)
    half = halve(normal >> 1, 1)
    guess = g.full(x.shape, _raw(1, 3), INT32)
    for _ in range(5):
        cube = _double(_multiply(_multiply(guess, guess), guess), 6)
        guess = _double(_multiply(guess, _raw(3 / 2, 3)) - _multiply(half, cube), 3)
    multiplier = _multiply(guess, _raw(math.sqrt(1 / 2), 0)) << g.maximum(pairs - 11, 0)
    return g.where(x <= 1, LONG.one, multiplier), g.where(x <= 1, 0, g.maximum(11 - pairs, 0))


def logarithm(x: Value, whole_bits: int, result_bits: int) -> Value:
    """`log(x)` for `x >= 1`: a power of the root of 2, and a rational function of what is left."""
    working_bits, root_half, fourth_root = result_bits + 1, _raw(math.sqrt(1 / 2), 0), 2**0.25
    quarter, point = _raw(1 / 4, working_bits), 31 - working_bits
    spare, lowered_spare = leading_zeros(x) - 1, leading_zeros(_multiply(x, root_half)) - 1
    rest = g.minimum(_double(_multiply(x << spare, root_half), 1), _double(x, lowered_spare))
    power = g.maximum(
        _double(whole_bits - 1 - spare, point) + quarter,
        _double(whole_bits - lowered_spare, point) - quarter,
    )
    centre = _raw(1 / fourth_root, 0)
    middle, offset = (rest >> 1) + (centre >> 1) + ((rest | centre) & 1), (rest - centre) * 2
    square = _multiply(offset, offset)
    cubic = _multiply(_multiply(offset, square), _raw(11 / 240 * fourth_root, 0))
    series = _raw(2 / fourth_root - fourth_root, 0) + offset
    series = series + _multiply(square, _raw(fourth_root / 20, 0))
    divisor = _multiply(middle, series) + _multiply(offset, _raw(fourth_root / 4, 0))
    dividend = halve(_multiply(offset, rest) + cubic, working_bits)
    fraction = _multiply(dividend, LONG.one_over_one_plus(divisor))
    return _double(_multiply(power, _raw(math.log(2), 0)) + fraction, 1)
