"""Element-wise arithmetic, comparisons, logic and casts."""

import functools
import math
from collections.abc import Callable
from typing import Literal

from tilework.core.errors import InputError, UnsupportedError
from tilework.core.types import FLOAT64, INT32
from tilework.graph import build as g
from tilework.graph.value import Value
from tilework.importers.onnx.arguments import TypeCode, as_exact_real, scalar
from tilework.importers.onnx.narrow import NARROW, rounded
from tilework.importers.onnx.operators import coded
from tilework.importers.onnx.registry import operator
from tilework.importers.onnx.tensors import tensor_type

_UNARY = {
    **{
        name: name.lower()
        for name in (
            *("Abs", "Ceil", "Floor", "Sqrt", "Exp", "Expm1", "Log", "Log1p", "Erf", "IsNaN"),
            *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan"),
            *("Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh", "Sigmoid"),
        )
    },
    "Neg": "negative",
    "Round": "round_even",
}
_BINARY = {
    "Add": "add",
    "Sub": "subtract",
    "Div": "divide",
    "Equal": "equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
    **{prefix + name: name.lower() for prefix in ("", "Bitwise") for name in ("And", "Or", "Xor")},
}
# A float32 holds every whole number up to here.
_EXACT = 2**24
_VARIADIC = {"Sum": "add", "Max": "maximum", "Min": "minimum"}


def _unary(function: str) -> Callable[..., Value]:
    def build(x: Value) -> Value:
        return g.elementwise(function, x)

    return build


def _binary(function: str) -> Callable[..., Value]:
    def build(a: Value, b: Value) -> Value:
        return g.elementwise(function, a, b)

    return build


def _variadic(function: str) -> Callable[..., Value]:
    def build(first: Value, *others: Value) -> Value:
        return functools.reduce(_binary(function), others, first)

    return build


for _make, _functions in ((_unary, _UNARY), (_binary, _BINARY), (_variadic, _VARIADIC)):
    for _name, _function in _functions.items():
        operator(_name)(_make(_function))


@operator("Mul")
def multiply(a: Value, b: Value) -> Value:
    accumulators, scale = coded.sharing_a_table(a, b)
    return accumulators * scale


@operator("Greater")
def greater(a: Value, b: Value) -> Value:
    return a > b


@operator("GreaterOrEqual")
def greater_or_equal(a: Value, b: Value) -> Value:
    return a >= b


@operator("Not")
@operator("BitwiseNot")
def invert(x: Value) -> Value:
    return ~x


@operator("BitShift")
def bit_shift(x: Value, y: Value, *, direction: Literal["LEFT", "RIGHT"]) -> Value:
    return x << y if direction == "LEFT" else x >> y


@operator("Reciprocal")
def reciprocal(x: Value) -> Value:
    return 1 / x


@operator("Sign")
def sign(x: Value) -> Value:
    positive = g.where(x > 0, 1, x)
    return positive if x.dtype.kind == "u" else g.where(x < 0, -1, positive)


@operator("IsInf")
def is_inf(x: Value, *, detect_negative: bool = True, detect_positive: bool = True) -> Value:
    return (g.equal(x, -math.inf) & detect_negative) | (g.equal(x, math.inf) & detect_positive)


@operator("Mean")
def mean(first: Value, *others: Value) -> Value:
    total = sum(map(g.widen, others), g.widen(first))
    return g.convert(total / (1 + len(others)), first.dtype)


@operator("Mod")
def mod(a: Value, b: Value, *, fmod: bool = False) -> Value:
    return g.elementwise("fmod", a, b) if fmod else g.remainder(a, b)


@operator("Pow")
def power(x: Value, y: Value) -> Value:
    if x.dtype.kind == "f":
        real = g.power(*g.as_reals(x, y))
        if y.dtype.kind != "f" and not (y.is_constant and (abs(g.known(y) / _EXACT) < 1).all()):
            # A large odd exponent is even as a float.
            real = g.where((x < 0) & g.equal(y & 1, 1), -g.elementwise("abs", real), real)
        return g.convert(real, x.dtype)
    whole = g.power(x, g.convert(y, x.dtype))
    if y.dtype.kind != "f" or (y.is_constant and (g.known(y) % 1 == 0).all()):
        return whole
    # A float power that is a hair short of a whole result would be truncated to the one below.
    real = g.convert(g.power(*g.as_reals(as_exact_real(x), y)), x.dtype)
    return g.where(g.equal(g.elementwise("floor", y), y), whole, real)


@operator("Where")
def where(condition: Value, x: Value, y: Value) -> Value:
    return g.where(condition, x, y)


@operator("Clip", since=6)
def clip_6(x: Value, *, min: float = -3.4028234e38, max: float = 3.4028234e38) -> Value:
    return g.convert(g.clip(g.widen(x), min, max), x.dtype)


@operator("Clip", since=11)
def clip(x: Value, min: Value | None = None, max: Value | None = None) -> Value:
    lowest, highest = (None if bound is None else scalar(bound) for bound in (min, max))
    return g.clip(x, lowest, highest)


# `round_mode` only concerns FLOAT8E8M0, which no cast may give.
@operator("Cast", since=6)
def cast(x: Value, *, to: TypeCode, saturate: bool = True, round_mode: str = "up") -> Value:
    return rounded(x, to, saturate) if to in NARROW else g.cast(x, tensor_type(to))


@operator("CastLike")
def cast_like(
    x: Value,
    target: Value,
    *,
    saturate: bool = True,
    round_mode: str = "up",
    narrow: dict[int, int],
) -> Value:
    return (
        cast(x, to=TypeCode(narrow[1]), saturate=saturate)
        if 1 in narrow
        else g.cast(x, target.dtype)
    )


@operator("BitCast")
def bit_cast(x: Value, *, to: int, narrow: dict[int, int]) -> Value:
    if narrow:
        raise UnsupportedError("the bits of a narrow float")
    dtype = tensor_type(to)
    if x.dtype.itemsize != dtype.itemsize:
        raise InputError(f"{x.dtype} and {dtype} differ in width")
    if x.dtype == dtype:
        return x
    if dtype.itemsize == INT32.itemsize or FLOAT64 in (x.dtype, dtype):
        return g.bitcast(x, dtype)
    if "f" in (x.dtype.kind, dtype.kind):
        raise UnsupportedError(f"from {x.dtype} to {dtype}")
    return g.convert(x, dtype)
