"""The type that operands of different types are computed in: NumPy's, but float64 is never new."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from tilework.api.tensors import Tensor, TensorLike
from tilework.api.tracing import Term
from tilework.core.errors import InputError
from tilework.core.types import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT32,
    Array,
    DType,
    element_type,
    plain_array,
    real_type,
    taken_type,
    typed_scalar,
)
from tilework.graph import build as g

_SCALAR_TYPES: dict[type, DType] = {bool: BOOL, int: INT32, float: FLOAT32}
_KINDS = {"b": 0, "u": 1, "i": 1, "f": 2}


def is_scalar(operand: Any) -> bool:
    """Whether it is a Python number, which has no type of its own."""
    return type(operand) in _SCALAR_TYPES


@functools.cache
def promoted(*dtypes: DType) -> DType:
    dtype = element_type(np.result_type(*dtypes))
    return real_type(*dtypes) if dtype == FLOAT64 else dtype


def common_type(operands: Mapping[str, TensorLike]) -> DType:
    """A Python scalar takes the others' type, unless it is of a wider kind, as 0.5 is for int8."""
    typed = [_real_type(item, name) for name, item in operands.items() if not is_scalar(item)]
    dtype = promoted(*set(typed)) if typed else BOOL
    for item in operands.values():
        own = _SCALAR_TYPES.get(type(item), BOOL)
        if _KINDS[own.kind] > _KINDS[dtype.kind]:
            dtype = own
    return dtype


def with_typed_scalars(operands: Mapping[str, TensorLike], dtype: DType) -> dict[str, TensorLike]:
    """Scalars become inputs of the plan, so that a new value needs no new one."""
    return {
        name: typed_scalar(item, dtype, name) if is_scalar(item) else item
        for name, item in operands.items()
    }


def with_real_scalars(operands: Mapping[str, TensorLike]) -> dict[str, TensorLike]:
    """Scalars become float32, or float64 beside such a tensor."""
    dtypes = (item.dtype for item in operands.values() if isinstance(item, Tensor))
    return with_typed_scalars(operands, real_type(*dtypes))


def real(term: Term) -> g.Value:
    """The numbers that a term stands for: float32 if it is quantized."""
    if term.quant is None:
        return term.value
    return g.dequantize(term.value, *term.quant.arrays(term.value.ndim))


def floating(term: Term) -> g.Value:
    """As `real`, with integers converted to float32."""
    value = real(term)
    return value if value.dtype.kind == "f" else g.convert(value, FLOAT32)


def unified(*terms: Term) -> list[g.Value]:
    """The real values of terms, all in one type."""
    values = list(map(real, terms))
    dtype = promoted(*{value.dtype for value in values})
    return [g.convert(value, dtype) for value in values]


def int32_operand(operand: TensorLike, argument: str, limits: tuple[Any, Any]) -> Tensor | Array:
    """Integers that parameterise an operator. Those on the host are checked against `limits`."""
    given = operand if isinstance(operand, Tensor) else plain_array(operand, argument)
    if given.dtype.kind not in "iu":
        raise InputError(f"{argument} must be integers, not {given.dtype}")
    if isinstance(given, Tensor):
        return given
    if given.size and (given.min() < limits[0] or given.max() > limits[1]):
        raise InputError(f"{argument} must be from {limits[0]} to {limits[1]}, not {operand!r}")
    return given.astype(INT32)


def stored_type(operand: TensorLike, argument: str) -> DType:
    if isinstance(operand, Tensor):
        return operand.dtype
    if isinstance(operand, np.ndarray):
        return taken_type(operand, argument)
    return plain_array(operand, argument).dtype


def _real_type(operand: TensorLike, argument: str) -> DType:
    if isinstance(operand, Tensor):
        return FLOAT32 if operand.quant else operand.dtype
    return stored_type(operand, argument)
