"""Gathers whose indices come from a user or a model, and so must be checked."""

import math

import numpy as np

from tilework.core.errors import InputError
from tilework.core.types import INT32, INT64, UINT32
from tilework.graph.build.arithmetic import convert, where
from tilework.graph.build.movement import axis_index, reshape, take_clamped
from tilework.graph.build.reduction import reduce
from tilework.graph.evaluate import known
from tilework.graph.value import Operand, Value, apply, as_value, constant
from tilework.ops.base import Require

_OUT_OF_RANGE = "an index is out of range for an axis of length {}"


def require(x: Value, condition: Value, message: str) -> Value:
    """`x`, provided that all of `condition` holds; else the run raises `InputError(message)`."""
    if condition.is_constant:
        if not known(condition).all():
            raise InputError(message)
        return x
    return apply(Require(message), x, reduce("min", condition))


def checked_index(index: Value, length: int) -> int:
    """As `checked_indices`, for one constant. Shape arithmetic is full of these."""
    number = known(index).item()
    if index.dtype.kind not in "iu":
        raise InputError(f"indices must be integers, not {index.dtype}")
    if not -length <= number < length:
        raise InputError(_OUT_OF_RANGE.format(length))
    return int(number % length)


def checked_indices(indices: Operand, length: int) -> Value:
    """Int32 indices from 0. Negative ones count from the end; others are an `InputError`."""
    given = as_value(indices)
    if given.dtype.kind not in "iu":
        raise InputError(f"indices must be integers, not {given.dtype}")
    message = _OUT_OF_RANGE.format(length)
    if given.is_constant and given.size == 1:
        return constant(np.full(given.shape, checked_index(given, length), INT32))
    wide = convert(given, INT64 if given.dtype in (INT64, UINT32) else INT32)
    narrow = convert(require(wide, (wide >= -length) & (wide < length), message), INT32)
    return where(narrow < 0, narrow + length, narrow)


def take(x: Value, indices: Operand, axis: int = 0) -> Value:
    axis = axis_index(axis, x.ndim)
    return take_clamped(x, checked_indices(indices, x.shape[axis]), axis)


def take_along_axis(x: Value, indices: Value, axis: int) -> Value:
    """The result has the shape of `indices`, whose other axes may be shorter than those of `x`."""
    axis = axis_index(axis, x.ndim)
    if indices.ndim != x.ndim or any(
        other != axis and indices.shape[other] > x.shape[other] for other in range(x.ndim)
    ):
        raise InputError(f"indices {indices.shape} do not suit the shape {x.shape}")
    flat = checked_indices(indices, x.shape[axis]) * math.prod(x.shape[axis + 1 :])
    for other, grid in enumerate(np.indices(indices.shape, sparse=True)):
        if other != axis and grid.size > 1:
            flat = flat + grid * math.prod(x.shape[other + 1 :])
    return take_clamped(reshape(x, (x.size,)), flat)
