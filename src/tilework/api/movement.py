"""Operators that rearrange elements, with NumPy's arguments. Quantized tensors stay quantized."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilework.api.arguments import integers, is_integer, one_of
from tilework.api.dispatch import call, call_many
from tilework.api.indexing import selected
from tilework.api.promotion import stored_type, unified
from tilework.api.quantization import channel_axis, encode_scalar, on_axis, per_tensor
from tilework.api.runner import quant_of
from tilework.api.tensors import Tensor, TensorLike
from tilework.api.tracing import Term, current_tracer
from tilework.core.errors import InputError
from tilework.graph import build as g
from tilework.graph.build.borders import extend
from tilework.graph.value import placeholder
from tilework.runtime.resident import Resident, Slabs

Integers = int | Sequence[int]

_PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def reshape(x: TensorLike, shape: Integers) -> Tensor:
    """One size may be -1. A tensor on a device is not copied."""
    sizes = integers(shape, "shape", -1)
    return _view("reshape", _reshape, x, shape=sizes)


def squeeze(x: TensorLike, axis: Integers | None = None) -> Tensor:
    """Drops axes of length 1. A tensor on a device is not copied."""
    return _view("squeeze", _squeeze, x, axis=axis)


def expand_dims(x: TensorLike, axis: Integers) -> Tensor:
    """Adds axes of length 1. A tensor on a device is not copied."""
    return _view("expand_dims", _expand_dims, x, axis=axis)


def transpose(x: TensorLike, axes: Sequence[int] | None = None) -> Tensor:
    """Puts the axes in the given order, or reverses them."""
    return call("transpose", _transpose, {"x": x}, axes=axes)


def broadcast_to(x: TensorLike, shape: Integers) -> Tensor:
    """Repeats `x` along new axes and those of length 1."""
    return call("broadcast_to", _broadcast_to, {"x": x}, shape=integers(shape, "shape"))


def concatenate(arrays: Sequence[TensorLike], axis: int | None = 0) -> Tensor:
    """Joins along an axis, or flattened. Tensors that are quantized differently give floats."""
    return call("concatenate", _concatenate, _numbered(arrays), axis=axis)


def stack(arrays: Sequence[TensorLike], axis: int = 0) -> Tensor:
    """Joins along a new axis. Tensors that are quantized differently give floats."""
    return call("stack", _stack, _numbered(arrays), axis=axis)


def split(x: TensorLike, indices_or_sections: Integers, axis: int = 0) -> list[Tensor]:
    """Cuts an axis into a number of equal parts, or at the given indices."""
    return call_many("split", _split, {"x": x}, {"sections": indices_or_sections, "axis": axis})


def pad(
    x: TensorLike, pad_width: Any, mode: str = "constant", *, constant_values: float = 0
) -> Tensor:
    """NumPy's `pad` in the modes "constant", "edge", "reflect", "symmetric" and "wrap".

    `constant_values` is one real number, which must fit the type of `x`.
    """
    quant, rank = quant_of(x), x.ndim if isinstance(x, Tensor) else 0
    fill = encode_scalar(constant_values, stored_type(x, "x"), quant, rank, "constant_values")
    return call("pad", _pad, {"x": x, "constant_values": fill}, pad_width=pad_width, mode=mode)


def _view(name: str, builder: Callable[..., Term], x: TensorLike, **options: Any) -> Tensor:
    if isinstance(x, Tensor) and isinstance(x._data, Resident) and current_tracer.get() is None:
        value, quant = builder(Term(placeholder(x._data.form), x.quant), **options)
        if not isinstance(x._data, Slabs) or value.shape == x.shape:
            return Tensor(x._data.reshaped(value.shape), quant)
    return call(name, builder, {"x": x}, **options)


def _reshaped(x: Term, result: g.Value) -> Term:
    """Channels that have their own scales must still be one whole axis."""
    channels = channel_axis(x)
    if channels is None:
        return Term(result, x.quant)
    place = math.prod(x.value.shape[:channels]), x.value.shape[channels]
    for axis, size in enumerate(result.shape):
        if (math.prod(result.shape[:axis]), size) == place:
            return Term(result, on_axis(x.quant, axis))
    raise InputError(f"shape: {result.shape} mixes channels that have their own scales")


def _reshape(x: Term, *, shape: Sequence[int]) -> Term:
    return _reshaped(x, g.reshape(x.value, shape))


def _squeeze(x: Term, *, axis: Integers | None) -> Term:
    return _reshaped(x, g.squeeze(x.value, axis))


def _expand_dims(x: Term, *, axis: Integers) -> Term:
    if axis is None:
        raise InputError("axis must be an integer, not None")
    return _reshaped(x, g.expand_dims(x.value, axis))


def _transpose(x: Term, *, axes: Integers | None) -> Term:
    rank = x.value.ndim
    order = tuple(range(rank))[::-1] if axes is None else g.axis_indices(axes, rank, "axes")
    result, channels = g.transpose(x.value, order), channel_axis(x)
    return Term(result, x.quant if channels is None else on_axis(x.quant, order.index(channels)))


def _broadcast_to(x: Term, *, shape: Sequence[int]) -> Term:
    return Term(g.broadcast_to(x.value, shape), per_tensor(x, "x"))


def _numbered(arrays: Sequence[TensorLike]) -> dict[str, TensorLike]:
    if not isinstance(arrays, tuple | list) or not arrays:
        raise InputError("arrays must be a list or tuple of at least one tensor")
    return {f"arrays[{index}]": array for index, array in enumerate(arrays)}


def _joined(terms: Sequence[Term], join: Callable[[list[g.Value]], g.Value]) -> Term:
    kinds = {(term.value.dtype, term.quant) for term in terms}
    if len(kinds) == 1 and channel_axis(terms[0]) is None:
        return Term(join([term.value for term in terms]), terms[0].quant)
    return Term(join(unified(*terms)))


def _concatenate(*terms: Term, axis: int | None) -> Term:
    if axis is None:
        return _joined(terms, lambda parts: g.concat([g.reshape(x, (x.size,)) for x in parts], 0))
    return _joined(terms, lambda parts: g.concat(parts, axis))


def _stack(*terms: Term, axis: int) -> Term:
    position = g.axis_index(axis, terms[0].value.ndim + 1)
    return _joined(terms, lambda parts: g.stack(parts, position))


def _split(x: Term, *, sections: Integers, axis: int) -> list[Term]:
    axis = g.axis_index(axis, x.value.ndim)
    length = x.value.shape[axis]
    if is_integer(sections):
        (count,) = integers(sections, "indices_or_sections", 1)
        if length % count:
            raise InputError(f"indices_or_sections: {length} does not divide into {count} parts")
        cuts = tuple(length // count * part for part in range(1, count))
    else:
        cuts = integers(sections, "indices_or_sections", -length)
    whole = (slice(None),) * axis
    ends = itertools.pairwise((0, *cuts, length))
    return [selected(x, index=(*whole, slice(*pair))) for pair in ends]


def _pad(x: Term, fill: Term, *, pad_width: Any, mode: Any) -> Term:
    one_of(mode, _PAD_MODES, "mode")
    value, quant = x.value, per_tensor(x, "x")
    try:
        widths = np.broadcast_to(pad_width, (value.ndim, 2))
    except ValueError:
        raise InputError(f"pad_width {pad_width!r} does not suit the shape {value.shape}") from None
    pairs = [integers(row, "pad_width") for row in widths]
    if mode == "constant":
        return Term(g.pad(value, pairs, fill.value), quant)
    for axis, (before, after) in enumerate(pairs):
        if (before or after) and not value.shape[axis]:
            raise InputError('pad_width: only the mode "constant" extends an empty axis')
        value = extend(value, axis, before, after, mode)
    return Term(value, quant)
