"""NumPy's indexing, and gathers. An index out of range is an `InputError`."""

import math
from typing import Any

import numpy as np

from tilework.api.arguments import is_integer
from tilework.api.dispatch import call
from tilework.api.quantization import channel_axis, on_axis, per_tensor
from tilework.api.tensors import Tensor, TensorLike
from tilework.api.tracing import Term
from tilework.core.errors import InputError
from tilework.core.spec import Quant
from tilework.core.types import BOOL, INT64, Array, plain_array
from tilework.graph import build as g
from tilework.ops.elementwise import broadcast_shapes

# In an index's pattern, the place of an array. The arrays are inputs of the plan.
_ARRAY = "array"


def take(x: TensorLike, indices: TensorLike, axis: int | None = None) -> Tensor:
    """The elements at `indices` along an axis, or of the flattened `x`."""
    return call("take", _take, {"x": x, "indices": _index_array(indices)}, axis=axis)


def take_along_axis(x: TensorLike, indices: TensorLike, axis: int = -1) -> Tensor:
    """For each line along `axis`, the elements at that line's `indices`."""
    operands = {"x": x, "indices": _index_array(indices)}
    return call("take_along_axis", _take_along_axis, operands, axis=axis)


def select(x: TensorLike, index: Any) -> Tensor:
    """`x[index]`. A mask decides the result's size, so it is read on the host."""
    arrays: list[TensorLike] = []
    lengths: list[int | None] = []
    pattern: list[Any] = []
    for item in index if isinstance(index, tuple) else (index,):
        if item is None or item is Ellipsis or is_integer(item):
            pattern.append(item)
        elif isinstance(item, slice):
            ends = item.start, item.stop, item.step
            if not all(end is None or is_integer(end) for end in ends):
                raise InputError(f"index: a slice takes integers, not {item}")
            pattern.append(item)
        else:
            array = _index_array(item)
            is_mask = array.dtype == BOOL and array.ndim > 0
            parts = np.asarray(array).nonzero() if is_mask else [array]
            arrays += parts
            lengths += array.shape if is_mask else [None]
            pattern += [_ARRAY] * len(parts)
    operands = {"x": x} | {f"index {number}": array for number, array in enumerate(arrays)}
    return call("index", selected, operands, index=pattern, lengths=lengths)


def _index_array(indices: TensorLike) -> Tensor | Array:
    if isinstance(indices, Tensor | np.ndarray):
        return indices
    array = plain_array(indices, "indices")
    return array if array.size else array.astype(INT64)


def _take(x: Term, indices: Term, *, axis: int | None) -> Term:
    if axis is None:
        flat = g.reshape(x.value, (x.value.size,))
        return Term(g.take(flat, indices.value), per_tensor(x, "x"))
    return selected(x, indices, index=(slice(None),) * g.axis_index(axis, x.value.ndim) + (_ARRAY,))


def _take_along_axis(x: Term, indices: Term, *, axis: int) -> Term:
    value, positions = x.value, indices.value
    axis = g.axis_index(axis, value.ndim)
    if positions.ndim != value.ndim:
        raise InputError(f"indices must have {value.ndim} axes, not the shape {positions.shape}")
    lines = broadcast_shapes(
        *((*v.shape[:axis], 1, *v.shape[axis + 1 :]) for v in (value, positions))
    )
    value, positions = (
        g.broadcast_to(part, (*lines[:axis], part.shape[axis], *lines[axis + 1 :]))
        for part in (value, positions)
    )
    return Term(g.take_along_axis(value, positions, axis), per_tensor(x, "x"))


def selected(
    x: Term, *arrays: Term, index: tuple[Any, ...], lengths: tuple[int | None, ...] = (None,)
) -> Term:
    """`lengths` has, for each array that comes from a mask, the mask's length on that axis."""
    items = _spelled_out(index, x.value.ndim)
    value = g.expand_dims(x.value, [axis for axis, item in enumerate(items) if item is None])
    value = g.strided_slice(value, list(map(_as_slice, items, value.shape)))
    picked = [axis for axis, item in enumerate(items) if item == _ARRAY or is_integer(item)]
    others = [axis for axis in range(len(items)) if axis not in picked]
    if not arrays:
        return Term(g.squeeze(value, picked), _selected_quant(x, items, others))
    # As in NumPy, the arrays' axes stay in place unless something stands between the arrays.
    given = [place for place, item in enumerate(index) if item == _ARRAY or is_integer(item)]
    place = picked[0] if given[-1] - given[0] == len(given) - 1 else 0
    gathered = [axis for axis in picked if items[axis] == _ARRAY]
    flat = None
    for axis, (array, _), length in zip(gathered, arrays, lengths, strict=True):
        size = value.shape[axis]
        if length not in (None, size):
            raise InputError(f"index: a mask of length {length} does not suit an axis of {size}")
        checked = g.checked_indices(array, size)
        flat = checked if flat is None else flat * size + checked
    assert flat is not None
    sizes = [value.shape[axis] for axis in others]
    sizes.insert(place, math.prod(value.shape[axis] for axis in picked))
    merged = g.reshape(g.transpose(value, others[:place] + picked + others[place:]), sizes)
    origins = others[:place] + [-1] * flat.ndim + others[place:]
    return Term(g.take_clamped(merged, flat, place), _selected_quant(x, items, origins))


def _spelled_out(index: tuple[Any, ...], rank: int) -> list[Any]:
    """An item for every axis, and a `None` for every new one."""
    named = sum(item is not None and item is not Ellipsis for item in index)
    if named > rank or index.count(Ellipsis) > 1:
        raise InputError(f"index: too many indices, or more than one `...`, for {rank} axes")
    place = index.index(Ellipsis) if Ellipsis in index else len(index)
    return [*index[:place], *[slice(None)] * (rank - named), *index[place + 1 :]]


def _as_slice(item: Any, length: int) -> slice:
    if not is_integer(item):
        return item if isinstance(item, slice) else slice(None)
    if not -length <= item < length:
        raise InputError(f"index {item} is out of range for an axis of length {length}")
    start = int(item) + (length if item < 0 else 0)
    return slice(start, start + 1)


def _selected_quant(x: Term, items: list[Any], origins: list[int]) -> Quant | None:
    """`origins` says which item each axis of the result comes from."""
    channels = channel_axis(x)
    if x.quant is None or channels is None:
        return x.quant
    place = [place for place, item in enumerate(items) if item is not None][channels]
    if place in origins:
        return on_axis(x.quant, origins.index(place), items[place])
    if items[place] == _ARRAY:
        raise InputError("indices cannot gather channels that have their own scales")
    scale, zero = np.broadcast_arrays(*x.quant.arrays(1))
    return Quant(scale[items[place]], zero[items[place]])
