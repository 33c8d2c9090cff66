"""Element-wise operators, with NumPy's broadcasting. Quantized operands count as real values."""

from collections.abc import Callable
from functools import partial

from numpy.typing import DTypeLike

from tilework.api.dispatch import call
from tilework.api.promotion import (
    common_type,
    floating,
    is_scalar,
    promoted,
    real,
    unified,
    with_typed_scalars,
)
from tilework.api.tensors import Tensor, TensorLike
from tilework.api.tracing import Term
from tilework.core.types import BOOL, FLOAT32, INT32, INT64, DType, element_type, extremes
from tilework.graph import build as g

_COMPARISONS = ("less", "less_equal", "equal", "not_equal")
_ON_BOOLS = {"add": "or", "multiply": "and"}
_COMPOSED: dict[str, Callable[..., g.Value]] = {
    "floor_divide": g.floor_divide,
    "remainder": g.remainder,
    "power": g.power,
    "not_equal": lambda a, b: ~g.equal(a, b),
    "invert": lambda x: ~x,
}


def add(a: TensorLike, b: TensorLike) -> Tensor:
    """`a + b`. Integers wrap."""
    return binary("add", a, b)


def subtract(a: TensorLike, b: TensorLike) -> Tensor:
    """`a - b`. Integers wrap."""
    return binary("subtract", a, b)


def multiply(a: TensorLike, b: TensorLike) -> Tensor:
    """`a * b`. Integers wrap."""
    return binary("multiply", a, b)


def divide(a: TensorLike, b: TensorLike) -> Tensor:
    """`a / b`. The quotient of integers is float32."""
    return binary("divide", a, b)


def power(a: TensorLike, b: TensorLike) -> Tensor:
    """`a ** b`."""
    return binary("power", a, b)


def maximum(a: TensorLike, b: TensorLike) -> Tensor:
    """The larger of each pair; NaN wins."""
    return binary("maximum", a, b)


def minimum(a: TensorLike, b: TensorLike) -> Tensor:
    """The smaller of each pair; NaN wins."""
    return binary("minimum", a, b)


def abs(x: TensorLike) -> Tensor:
    """The magnitude of each element."""
    return unary("abs", x)


def sqrt(x: TensorLike) -> Tensor:
    """The square root of each element."""
    return float_function("sqrt", x)


def exp(x: TensorLike) -> Tensor:
    """`e ** x`."""
    return float_function("exp", x)


def log(x: TensorLike) -> Tensor:
    """The natural logarithm."""
    return float_function("log", x)


def sin(x: TensorLike) -> Tensor:
    """The sine of angles in radians."""
    return float_function("sin", x)


def cos(x: TensorLike) -> Tensor:
    """The cosine of angles in radians."""
    return float_function("cos", x)


def tanh(x: TensorLike) -> Tensor:
    """The hyperbolic tangent."""
    return float_function("tanh", x)


def erf(x: TensorLike) -> Tensor:
    """The error function."""
    return float_function("erf", x)


def floor(x: TensorLike) -> Tensor:
    """Rounds down."""
    return call("floor", _rounded, {"x": x}, function="floor")


def ceil(x: TensorLike) -> Tensor:
    """Rounds up."""
    return call("ceil", _rounded, {"x": x}, function="ceil")


def round(x: TensorLike) -> Tensor:
    """Rounds to the nearest whole number, ties to even."""
    return call("round", _rounded, {"x": x}, function="round_even")


def clip(x: TensorLike, min: TensorLike | None = None, max: TensorLike | None = None) -> Tensor:
    """`x` held within bounds, either of which may be `None`. NaN stays."""
    bounds = {name: bound for name, bound in (("min", min), ("max", max)) if bound is not None}
    operands = {"x": x, **bounds}
    operands = with_typed_scalars(operands, common_type(operands))
    return call("clip", _clip, operands, bounds=tuple(bounds))


def where(condition: TensorLike, x: TensorLike, y: TensorLike) -> Tensor:
    """`x` where `condition` is not zero, else `y`."""
    branches = {"x": x, "y": y}
    operands = {"condition": condition, **with_typed_scalars(branches, common_type(branches))}
    return call("where", _where, operands)


def astype(x: Tensor, dtype: DTypeLike) -> Tensor:
    return call("astype", _astype, {"x": x}, dtype=element_type(dtype))


def unary(function: str, x: TensorLike) -> Tensor:
    return call(function, _unary, {"x": x}, function=function)


def float_function(function: str, x: TensorLike) -> Tensor:
    return call(function, _float_function, {"x": x}, function=function)


def binary(function: str, a: TensorLike, b: TensorLike) -> Tensor:
    operands = {"a": a, "b": b}
    dtype = common_type(operands)
    if dtype.kind != "f":
        if function == "divide":
            dtype = FLOAT32
        elif function in _COMPARISONS:
            dtype = _holding(dtype, [item for item in (a, b) if is_scalar(item)])
    if function == "power" and is_scalar(b) and b in (2, 3):
        # Products are exact where a driver's power is not.
        return call(function, _small_power, {"a": a}, exponent=b, dtype=dtype)
    operands = with_typed_scalars(operands, dtype)
    return call(function, _binary, operands, function=function, dtype=dtype)


def _holding(dtype: DType, scalars: list) -> DType:
    """A type that also holds the scalars, so that `bytes < 300` has an answer."""
    for wider in (dtype, promoted(dtype, INT32)):
        lowest, highest = extremes(wider)
        if all(lowest <= scalar <= highest for scalar in scalars):
            return wider
    return INT64


def _function(name: str) -> Callable[..., g.Value]:
    return _COMPOSED.get(name) or partial(g.elementwise, name)


def _binary(a: Term, b: Term, *, function: str, dtype: DType) -> g.Value:
    name = _ON_BOOLS.get(function, function) if dtype == BOOL else function
    return _function(name)(g.convert(real(a), dtype), g.convert(real(b), dtype))


def _small_power(a: Term, *, exponent: float, dtype: DType) -> g.Value:
    return g.power(g.convert(real(a), dtype), exponent)


def _unary(x: Term, *, function: str) -> g.Value:
    return _function(function)(real(x))


def _float_function(x: Term, *, function: str) -> g.Value:
    return g.elementwise(function, floating(x))


def _rounded(x: Term, *, function: str) -> g.Value:
    value = real(x)
    return g.elementwise(function, value) if value.dtype.kind == "f" else value


def _clip(*terms: Term, bounds: tuple[str, ...]) -> g.Value:
    x, *values = unified(*terms)
    given = dict(zip(bounds, values, strict=True))
    return g.clip(x, given.get("min"), given.get("max"))


def _where(condition: Term, x: Term, y: Term) -> g.Value:
    return g.where(g.convert(real(condition), BOOL), *unified(x, y))


def _astype(x: Term, *, dtype: DType) -> g.Value:
    return g.cast(x.value, dtype)
