"""The element types that tensors may have, and scalars that fit them."""

import math
from collections.abc import Callable
from contextvars import copy_context
from typing import Any, TypeGuard, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tilework.core.errors import InputError

Array = NDArray[Any]
DType = np.dtype[Any]
Shape = tuple[int, ...]
Scalar = bool | int | float
R = TypeVar("R")

BOOL: DType = np.dtype("bool")
INT8: DType = np.dtype("int8")
UINT8: DType = np.dtype("uint8")
INT16: DType = np.dtype("int16")
UINT16: DType = np.dtype("uint16")
INT32: DType = np.dtype("int32")
UINT32: DType = np.dtype("uint32")
INT64: DType = np.dtype("int64")
FLOAT16: DType = np.dtype("float16")
FLOAT32: DType = np.dtype("float32")
FLOAT64: DType = np.dtype("float64")

SUPPORTED = (FLOAT32, FLOAT16, FLOAT64, INT64, INT32, UINT32, INT16, UINT16, INT8, UINT8, BOOL)
BYTES = (INT8, UINT8)
NUMBERS = frozenset(SUPPORTED) - {BOOL}
_TAKEN_AS_GIVEN = NUMBERS - {FLOAT64}
_MOST_ELEMENTS = 2**31 - 1


class Doubles(np.ndarray):
    """A view of float64 numbers that are meant as such, and not just by NumPy's default."""


def element_type(dtype: DTypeLike, argument: str = "dtype") -> DType:
    """The supported type that `dtype` names, in native byte order."""
    try:
        native = np.dtype(dtype).newbyteorder("=")
    except (TypeError, ValueError, SyntaxError):
        raise InputError(f"{argument}: {dtype!r} is not a type") from None
    if native not in SUPPORTED:
        names = ", ".join(map(str, SUPPORTED))
        raise InputError(f"{argument}: the type {native} is not supported; use one of {names}")
    return SUPPORTED[SUPPORTED.index(native)]


def real_type(*dtypes: DType) -> DType:
    """The float that real arithmetic on these types is done in."""
    return FLOAT64 if FLOAT64 in dtypes else FLOAT32


def taken_type(array: Array, argument: str = "array") -> DType:
    """The type that a user's array counts as: float64 is narrowed, unless it is `Doubles`."""
    dtype = element_type(array.dtype, argument)
    return FLOAT32 if dtype == FLOAT64 and not isinstance(array, Doubles) else dtype


def unnarrowed(array: Array) -> Array:
    """`array`, marked so that `plain_array` keeps its type."""
    return array.view(Doubles) if array.dtype.type is np.float64 else array


def is_plain(value: Any) -> TypeGuard[Array]:
    """Whether `plain_array` gives it back as it is."""
    if type(value) is not np.ndarray or value.dtype not in _TAKEN_AS_GIVEN:
        return False
    flags = value.flags
    return flags.c_contiguous and flags.aligned


def array_of(value: Any) -> Array:
    """`np.asarray`, also for what speaks only DLPack. It fails with a type or a value error."""
    try:
        if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
            return np.from_dlpack(value)
        return np.asarray(value)
    except (BufferError, RuntimeError) as error:
        # PyTorch refuses a tensor that needs gradients so.
        raise ValueError(str(error)) from None


def plain_array(value: Any, argument: str = "array") -> Array:
    """`value` as an aligned, C-ordered array of its `taken_type`. Copies only if it must."""
    if is_plain(value):
        return value
    try:
        array = array_of(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"{argument} is not an array: {error}") from None
    if array is not value and isinstance(value, np.ndarray) and np.ma.is_masked(value):
        raise InputError(f"{argument} has masked elements: give them values with its filled()")
    if array.size > _MOST_ELEMENTS:
        raise InputError(f"{argument} has {array.size} elements; the limit is {_MOST_ELEMENTS}")
    if array.dtype == BOOL:
        # Any byte but 0 is true to NumPy, and Pillow writes 255. Kernels count on 1.
        array = array.view(UINT8).astype(BOOL)
    dtype = taken_type(value if isinstance(value, Doubles) else array, argument)
    return quietly(np.require, array, dtype, ("C", "A"))


def quietly(function: Callable[..., R], *arguments: Any) -> R:
    """Without NumPy's warnings about floats. An exception cannot leave them off for the caller."""
    return copy_context().run(_without_warnings, function, arguments)


def _without_warnings(function: Callable[..., R], arguments: tuple[Any, ...]) -> R:
    with np.errstate(all="ignore"):
        return function(*arguments)


def extremes(dtype: DType) -> tuple[Scalar, Scalar]:
    """The lowest and highest value of a type; the infinities for a float."""
    if dtype.kind == "f":
        return -math.inf, math.inf
    if dtype == BOOL:
        return False, True
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


def typed_scalar(value: Any, dtype: DType, argument: str = "value") -> Array:
    """`value` as a 0-d array. A float type rounds it; no type wraps, truncates or overflows it."""
    number = value.item() if isinstance(value, np.generic | np.ndarray) else value
    if not isinstance(number, bool | int | float):
        raise InputError(f"{argument} must be a real number, not {value!r}")
    if dtype.kind == "f":
        largest = np.finfo(dtype).max
        overflow = float(largest) + float(largest - np.nextafter(largest, dtype.type(0))) / 2
        # No float overflows a double, but a Python integer may.
        fits = not min(overflow, 2**1024 - 2**970) <= abs(number) < math.inf
    else:
        lowest, highest = extremes(dtype)
        fits = lowest <= number <= highest and number == int(number)
    if not fits:
        raise InputError(f"{argument}: {number!r} does not fit {dtype}")
    return unnarrowed(np.array(number, dtype))
