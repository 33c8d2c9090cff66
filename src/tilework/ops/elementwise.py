"""Operators that compute each element from the same element of their broadcast inputs."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilework.core import fixed_point
from tilework.core.errors import InputError
from tilework.core.spec import Form
from tilework.core.types import (
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    SUPPORTED,
    UINT32,
    Array,
    DType,
    Shape,
    extremes,
)
from tilework.ops.base import Op

FLOATS = (FLOAT32, FLOAT16, FLOAT64)
INTEGERS = tuple(dtype for dtype in SUPPORTED if dtype.kind in "iu")
NUMBERS = FLOATS + INTEGERS
BITS = (*INTEGERS, BOOL)


class Function(NamedTuple):
    reference: Callable[..., Any]
    accepts: tuple[DType, ...]
    is_test: bool = False


def _divide(a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        return a / b
    return (a - np.fmod(a, b)) // b


def _power(base: Array, exponent: Array) -> Array:
    if base.dtype.kind == "f":
        return np.power(base, exponent)
    whole = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, whole)


def _in_float64(function: Callable[..., Any]) -> Function:
    return Function(lambda x: function(x.astype(np.float64)), FLOATS)


FUNCTIONS: dict[str, Function] = {
    "negative": Function(np.negative, NUMBERS),
    "abs": Function(np.abs, NUMBERS),
    "add": Function(np.add, NUMBERS),
    "subtract": Function(np.subtract, NUMBERS),
    "multiply": Function(np.multiply, NUMBERS),
    # Integers round toward zero, the remainder has the dividend's sign, and both are 0 for b = 0.
    "divide": Function(_divide, NUMBERS),
    "fmod": Function(np.fmod, NUMBERS),
    "power": Function(_power, NUMBERS),
    "maximum": Function(np.maximum, SUPPORTED),
    "minimum": Function(np.minimum, SUPPORTED),
    # Correctly rounded and never fused with a neighbour, so the bits are the same everywhere.
    "add_exactly": Function(np.add, (FLOAT32, FLOAT16)),
    "subtract_exactly": Function(np.subtract, (FLOAT32, FLOAT16)),
    "multiply_exactly": Function(np.multiply, (FLOAT32,)),
    "divide_exactly": Function(np.divide, (FLOAT32,)),
    "sqrt_exactly": Function(np.sqrt, (FLOAT32,)),
    "floor": Function(np.floor, FLOATS),
    "ceil": Function(np.ceil, FLOATS),
    "trunc": Function(np.trunc, FLOATS),
    "round_even": Function(np.rint, FLOATS),
    "round_away": Function(lambda x: np.trunc(x) + np.trunc(2 * np.modf(x)[0]), FLOATS),
    "round_to_half": Function(lambda x: x.astype(FLOAT16), (FLOAT32, FLOAT16)),
    "sigmoid": _in_float64(lambda x: 1 / (1 + np.exp(-x))),
    "erf": _in_float64(np.vectorize(math.erf, otypes=[np.float64])),
    **{
        name: _in_float64(getattr(np, name))
        for name in (
            *("sqrt", "exp", "expm1", "log", "log1p"),
            *("sin", "cos", "tan", "asin", "acos", "atan"),
            *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
        )
    },
    "isnan": Function(np.isnan, FLOATS, is_test=True),
    "equal": Function(np.equal, SUPPORTED, is_test=True),
    "less": Function(np.less, SUPPORTED, is_test=True),
    "less_equal": Function(np.less_equal, SUPPORTED, is_test=True),
    "and": Function(np.bitwise_and, BITS),
    "or": Function(np.bitwise_or, BITS),
    "xor": Function(np.bitwise_xor, BITS),
    # A count beyond the type's width shifts every bit out.
    "shift_left": Function(np.left_shift, INTEGERS),
    "shift_right": Function(np.right_shift, INTEGERS),
    "leading_zeros": Function(lambda x: 32 - np.frexp(x.astype(np.float64))[1], (UINT32,)),
    "multiply_high": Function(lambda a, b: (a.astype(np.uint64) * b) >> 32, (UINT32,)),
    "multiply_fixed": Function(fixed_point.multiply_fixed, (INT32,)),
    "saturating_shift_left": Function(fixed_point.saturating_shift_left, (INT32,)),
    "rounding_shift_right": Function(fixed_point.rounding_shift_right, (INT32,)),
}


@functools.lru_cache(1024)
def broadcast_shapes(*shapes: Shape) -> Shape:
    sizes = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(sizes) - len(shape)):
            if sizes[axis] == 1:
                sizes[axis] = size
            elif size != 1 and size != sizes[axis]:
                listed = " and ".join(map(str, shapes))
                raise InputError(f"the shapes {listed} do not broadcast together")
    return tuple(sizes)


def fills(operand: Shape, result: Shape) -> bool:
    """Whether an operand broadcasts to `result` without repeating an element.

    It asks only whether sizes are 1, so open sizes that agree by chance make no guard.
    """
    return (1,) * (len(result) - len(operand)) + operand == result


class Pointwise(Op):
    """The operators of this module."""


@dataclass(frozen=True)
class Elementwise(Pointwise):
    """One of `FUNCTIONS`, on inputs of one type. Integers wrap; NaN wins an extremum."""

    function: str

    @property
    def name(self) -> str:
        return self.function

    def infer(self, *inputs: Form) -> Form:
        function, dtype = FUNCTIONS[self.function], _common_type(self.function, inputs)
        if dtype not in function.accepts:
            raise InputError(f"{self.function} does not take {dtype}")
        shape = broadcast_shapes(*(form.shape for form in inputs))
        return Form(shape, BOOL if function.is_test else dtype)

    def reference(self, *inputs: Array) -> Array:
        return FUNCTIONS[self.function].reference(*inputs)


@dataclass(frozen=True)
class Where(Pointwise):
    def infer(self, *inputs: Form) -> Form:
        if inputs[0].dtype != BOOL:
            raise InputError(f"the condition must be bool, not {inputs[0].dtype}")
        shape = broadcast_shapes(*(form.shape for form in inputs))
        return Form(shape, _common_type("where", inputs[1:]))

    def reference(self, *inputs: Array) -> Array:
        return np.where(inputs[0], inputs[1], inputs[2])


@dataclass(frozen=True)
class Convert(Pointwise):
    """Changes the type.

    Integers wrap. A float is truncated and saturated to 32 bits (64 for int64) and then wraps;
    NaN becomes 0. A half is rounded only when it is stored.
    """

    dtype: DType

    def infer(self, *inputs: Form) -> Form:
        return Form(inputs[0].shape, self.dtype)

    def reference(self, *inputs: Array) -> Array:
        (x,) = inputs
        if x.dtype.kind != "f" or self.dtype.kind not in "iu":
            return x
        wide = self.dtype if self.dtype.itemsize >= 4 else INT32
        lowest, highest = extremes(wide)
        real = np.where(np.isnan(x), 0, x).astype(np.float64)
        return np.where(real >= highest, highest, np.maximum(real, lowest).astype(wide))


@dataclass(frozen=True)
class Store(Convert):
    """A copy that is made once, for memory, where a plain `Convert` is left to each reader."""


@dataclass(frozen=True)
class Truncate(Convert):
    """To an integer type, from floats that are known to lie in its range. Nothing saturates."""


@dataclass(frozen=True)
class Bitcast(Pointwise):
    """Reads the bits of one 32-bit type as another, or of a float64 as an int64 and back."""

    dtype: DType

    def infer(self, *inputs: Form) -> Form:
        types = {inputs[0].dtype, self.dtype}
        if types != {FLOAT64, INT64} and any(dtype.itemsize != 4 for dtype in types):
            raise InputError(f"cannot read {inputs[0].dtype} as {self.dtype}")
        return Form(inputs[0].shape, self.dtype)

    def reference(self, *inputs: Array) -> Array:
        return inputs[0].view(self.dtype)


def _common_type(name: str, inputs: tuple[Form, ...]) -> DType:
    if any(form.dtype != inputs[0].dtype for form in inputs):
        listed = " and ".join(str(form.dtype) for form in inputs)
        raise InputError(f"{name} needs inputs of one type, not {listed}")
    return inputs[0].dtype
