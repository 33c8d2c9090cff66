"""Activation functions. They widen halves, keep their input's type and hold far from zero."""

import math

from tilework.core.errors import InputError
from tilework.core.types import real_type
from tilework.graph.build.arithmetic import as_real, clip, convert, relu, where
from tilework.graph.value import Operand, Value, as_value, elementwise


def sigmoid(x: Value) -> Value:
    return elementwise("sigmoid", x)


def silu(x: Value) -> Value:
    wide = _wide(x)
    return convert(wide * sigmoid(wide), x.dtype)


def gelu(x: Value, *, approximate: bool = False) -> Value:
    wide = _wide(x)
    if approximate:
        # (1 + tanh(u)) / 2 is sigmoid(2u), which cancels nothing below zero.
        slope = 2 * math.sqrt(2 / math.pi)
        share = sigmoid(wide * (wide * wide * (slope * 0.044715) + slope))
    else:
        share = elementwise("erf", wide * math.sqrt(0.5)) * 0.5 + 0.5
    return convert(wide * share, x.dtype)


def softplus(x: Value) -> Value:
    wide = _wide(x)
    rest = elementwise("log1p", elementwise("exp", -elementwise("abs", wide)))
    return convert(relu(wide) + rest, x.dtype)


def elu(x: Value, alpha: Operand = 1.0) -> Value:
    wide = _wide(x)
    return convert(where(wide < 0, elementwise("expm1", wide) * _factor(alpha, x), wide), x.dtype)


def leaky_relu(x: Value, slope: Operand) -> Value:
    """Also PReLU: `slope` may be a tensor that broadcasts against `x`, and both may be integers."""
    if x.dtype.kind != "f":
        return where(x < 0, x * slope, x)
    wide = _wide(x)
    return convert(where(wide < 0, wide * _factor(slope, x), wide), x.dtype)


def hard_sigmoid(x: Value, alpha: Operand = 0.2, beta: Operand = 0.5) -> Value:
    return convert(clip(_wide(x) * _factor(alpha, x) + _factor(beta, x), 0, 1), x.dtype)


def hard_swish(x: Value) -> Value:
    wide = _wide(x)
    return convert(wide * hard_sigmoid(wide, 1 / 6, 0.5), x.dtype)


def _wide(x: Value) -> Value:
    if x.dtype.kind != "f":
        raise InputError(f"x must be a float, not {x.dtype}")
    return as_real(x)


def _factor(operand: Operand, x: Value) -> Value:
    dtype = real_type(x.dtype)
    return convert(as_value(operand, dtype), dtype)
