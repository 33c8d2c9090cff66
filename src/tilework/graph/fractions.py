"""Floats that are made from open sizes, as fractions of them.

A sum or a product is followed only while its float holds it exactly. A quotient may be rounded,
and can then only be made a whole number: with a numerator that the float holds, the rounding
cannot carry it as far as the next one.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilework.core.symbols import gcd, hint, is_open, maximum, minimum
from tilework.core.types import DType

# Far from where floats underflow.
_LARGEST_DENOMINATOR = 2**64


class InexactError(ArithmeticError):
    """Only the float arithmetic itself can give the answer."""


@dataclass(frozen=True)
class Fraction:
    numerator: int
    #: It is positive.
    denominator: int = 1


def of_float(number: float) -> Fraction:
    if not math.isfinite(number):
        raise InexactError
    return Fraction(*float(number).as_integer_ratio())


def stored(x: Fraction, dtype: DType) -> Fraction:
    """A result in its lowest terms, if `dtype` has the digits for its numerator."""
    shared, most = gcd(x.numerator, x.denominator), 2 ** np.finfo(dtype).nmant
    numerator, denominator = x.numerator // shared, x.denominator // shared
    # Giving up is right at any size, so only going on makes guards.
    fits = abs(hint(numerator)) <= most and -most <= numerator <= most
    if not (fits and denominator <= _LARGEST_DENOMINATOR):
        raise InexactError
    return Fraction(numerator, denominator)


def exact(x: Fraction) -> Fraction:
    """`x`, unless it is a quotient that its float may have rounded."""
    if is_open(x.denominator) or x.denominator.bit_count() > 1:
        raise InexactError
    return x


def is_nonzero(x: Fraction) -> bool:
    return x.numerator != 0


def truncated(x: Fraction) -> int:
    return _floor(x) if x.numerator >= 0 else _ceil(x)


def _floor(x: Fraction) -> int:
    return x.numerator // x.denominator


def _ceil(x: Fraction) -> int:
    return (x.numerator + x.denominator - 1) // x.denominator


def _aligned(a: Fraction, b: Fraction) -> tuple[int, int]:
    """The numerators over one denominator."""
    return exact(a).numerator * b.denominator, exact(b).numerator * a.denominator


def _on_numerators(function: Callable[[int, int], int]) -> Callable[..., Fraction]:
    return lambda a, b: Fraction(function(*_aligned(a, b)), a.denominator * b.denominator)


def _product(a: Fraction, b: Fraction) -> Fraction:
    return Fraction(exact(a).numerator * exact(b).numerator, a.denominator * b.denominator)


def _quotient(a: Fraction, b: Fraction) -> Fraction:
    dividend, divisor = _aligned(a, b)
    if divisor == 0:
        raise InexactError
    return Fraction(dividend, divisor) if divisor > 0 else Fraction(-dividend, -divisor)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "negative": lambda x: Fraction(-x.numerator, x.denominator),
    "floor": lambda x: Fraction(_floor(x)),
    "ceil": lambda x: Fraction(_ceil(x)),
    "trunc": lambda x: Fraction(truncated(x)),
    "add": _on_numerators(lambda a, b: a + b),
    "subtract": _on_numerators(lambda a, b: a - b),
    "maximum": _on_numerators(maximum),
    "minimum": _on_numerators(minimum),
    "multiply": _product,
    "divide": _quotient,
    "divide_exactly": _quotient,
}
