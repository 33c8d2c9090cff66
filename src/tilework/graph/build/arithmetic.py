"""Element-wise functions beyond Python's operators."""

import numpy as np
from numpy.typing import DTypeLike

from tilework.core.types import FLOAT16, FLOAT32, element_type, real_type
from tilework.graph.evaluate import known
from tilework.graph.value import Operand, Value, apply, as_value, as_values, elementwise
from tilework.ops.elementwise import Bitcast, Convert, Where


def convert(x: Value, dtype: DTypeLike) -> Value:
    """Changes the type; a half stays unrounded until it is stored."""
    target = element_type(dtype)
    return x if x.dtype == target else apply(Convert(target), x)


def as_real(x: Value) -> Value:
    """`x` as float32, unless it is float64."""
    return convert(x, real_type(x.dtype))


def as_reals(*values: Value) -> list[Value]:
    """All as float32, or as float64 if one of them is."""
    dtype = real_type(*(x.dtype for x in values))
    return [convert(x, dtype) for x in values]


def cast(x: Value, dtype: DTypeLike) -> Value:
    """Changes the type as a user or a model asks for it: a half is rounded there and then."""
    if element_type(dtype) == FLOAT16 and x.dtype != FLOAT16:
        x = elementwise("round_to_half", convert(x, FLOAT32))
    return convert(x, dtype)


def bitcast(x: Value, dtype: DTypeLike) -> Value:
    return apply(Bitcast(element_type(dtype)), x)


def where(condition: Operand, if_true: Operand, if_false: Operand) -> Value:
    return apply(Where(), as_value(condition), *as_values(if_true, if_false))


def equal(a: Operand, b: Operand) -> Value:
    return elementwise("equal", a, b)


def maximum(a: Operand, b: Operand) -> Value:
    return elementwise("maximum", a, b)


def minimum(a: Operand, b: Operand) -> Value:
    return elementwise("minimum", a, b)


def clip(x: Value, lowest: Operand | None, highest: Operand | None) -> Value:
    x = x if lowest is None else maximum(x, lowest)
    return x if highest is None else minimum(x, highest)


def relu(x: Value) -> Value:
    return maximum(x, 0)


def power(base: Operand, exponent: Operand) -> Value:
    x, y = as_values(base, exponent)
    if y.is_constant and y.size == 1 and y.ndim <= x.ndim and x.dtype == y.dtype:
        small = known(y).item()
        if small in (1, 2, 3):
            return x if small == 1 else x * power(x, small - 1)
    return elementwise("power", x, y)


def remainder(dividend: Operand, divisor: Operand) -> Value:
    """Python's `%`: the result has the divisor's sign."""
    a, b = as_values(dividend, divisor)
    rest = elementwise("fmod", a, b)
    return where(_rounded_up(rest, b), rest + b, rest)


def floor_divide(dividend: Operand, divisor: Operand) -> Value:
    """Python's `//`."""
    a, b = as_values(dividend, divisor)
    rest = elementwise("fmod", a, b)
    borrow = convert(_rounded_up(rest, b), a.dtype)
    if a.dtype.kind != "f":
        return a / b - borrow
    return where(equal(b, np.float32(0)), a / b, elementwise("round_even", (a - rest) / b) - borrow)


def _rounded_up(rest: Value, divisor: Value) -> Value:
    """It never asks whether `rest` is above 0, which for an open size would be a guard."""
    return where(divisor < 0, 0 - rest, rest) < 0
