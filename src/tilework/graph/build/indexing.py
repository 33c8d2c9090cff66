"""Gathers whose indices come from a user or a model, and so must be checked."""

import math

from tilework.core.errors import InputError
from tilework.core.symbols import is_open, same
from tilework.core.types import INT32, INT64, UINT32
from tilework.graph.build.arithmetic import convert, where
from tilework.graph.build.blocks import block_rows, is_block_quantized
from tilework.graph.build.movement import axis_index, iota, reshape, slice_axis, take_clamped
from tilework.graph.build.positions import first_of_run
from tilework.graph.build.reduction import reduce
from tilework.graph.evaluate import known
from tilework.graph.value import Operand, Value, apply, as_value, constant
from tilework.ops.base import Require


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
        raise InputError(_out_of_range(length))
    return number + length if number < 0 else int(number)


def checked_indices(indices: Operand, length: int) -> Value:
    """Int32 indices from 0. Negative ones count from the end; others are an `InputError`."""
    given = as_value(indices)
    if given.dtype.kind not in "iu":
        raise InputError(f"indices must be integers, not {given.dtype}")
    if given.is_constant and given.size == 1:
        return constant(checked_index(given, length), INT32, given.shape)
    wide = convert(given, INT64 if given.dtype in (INT64, UINT32) else INT32)
    fits = (wide >= -length) & (wide < length)
    narrow = convert(require(wide, fits, _out_of_range(length)), INT32)
    return where(narrow < 0, narrow + length, narrow)


def take(x: Value, indices: Operand, axis: int = 0) -> Value:
    axis, given = axis_index(axis, x.ndim), as_value(indices)
    if axis == 0 and is_block_quantized(x):
        return block_rows(x, checked_indices(given, x.shape[0]))
    first = None if given.is_constant else first_of_run(given)
    if first is not None and first <= x.shape[axis] - given.size:
        # Positions that follow from open sizes need neither a table nor a check in each run.
        rows = slice_axis(x, axis, first, first + given.size)
        return reshape(rows, (*x.shape[:axis], *given.shape, *x.shape[axis + 1 :]))
    return take_clamped(x, checked_indices(given, x.shape[axis]), axis)


def take_along_axis(x: Value, indices: Value, axis: int) -> Value:
    """The result has the shape of `indices`, whose other axes may be shorter than those of `x`."""
    axis = axis_index(axis, x.ndim)
    if indices.ndim != x.ndim or any(
        other != axis and indices.shape[other] > x.shape[other] for other in range(x.ndim)
    ):
        raise InputError(f"indices {indices.shape} do not suit the shape {x.shape}")
    flat = checked_indices(indices, x.shape[axis]) * math.prod(x.shape[axis + 1 :])
    for other, size in enumerate(indices.shape):
        if other != axis and not same(size, 1):
            grid = reshape(iota(size), (size, *[1] * (x.ndim - 1 - other)))
            flat = flat + grid * math.prod(x.shape[other + 1 :])
    return take_clamped(reshape(x, (x.size,)), flat)


def _out_of_range(length: int) -> str:
    """A plan serves many lengths, so its message cannot name an open one."""
    axis = "its axis" if is_open(length) else f"an axis of length {length}"
    return f"an index is out of range for {axis}"
