"""Functions that rearrange a tensor. They take NumPy's arguments, negative axes included."""

import math
from collections.abc import Iterable, Sequence
from contextvars import ContextVar

import numpy as np

from tilework.core.errors import InputError
from tilework.core.symbols import as_size, is_integer, is_open, same
from tilework.core.types import INT32, DType
from tilework.graph.value import Operand, Value, apply, as_value, constant
from tilework.ops.movement import Broadcast, Concat, Pad, Reshape, Slice, Span, Take, Transpose
from tilework.ops.sizes import Iota, Sizes

Axes = int | Iterable[int] | None

#: Collects the bounds of slices that lie beyond their axis, and so would matter on a longer one.
overreaching_bounds: ContextVar[set[int] | None] = ContextVar("overreaching_bounds", default=None)


def axis_index(axis: int, rank: int, argument: str = "axis") -> int:
    if isinstance(axis, bool) or not is_integer(axis):
        raise InputError(f"{argument} must be an integer, not {axis!r}")
    if not -rank <= axis < rank:
        raise InputError(f"{argument} {axis} is out of range for a tensor with {rank} axes")
    return int(axis) % rank


def axis_indices(axes: Axes, rank: int, argument: str = "axis") -> tuple[int, ...]:
    """Distinct axes from 0, in the order given. `None` means all."""
    if axes is None:
        return tuple(range(rank))
    listed = list(axes) if isinstance(axes, Iterable) else [axes]
    indices = tuple(axis_index(axis, rank, argument) for axis in listed)
    if len(set(indices)) < len(indices):
        raise InputError(f"{argument} {axes} names an axis twice")
    return indices


def reshape(x: Value, shape: Iterable[int]) -> Value:
    """One size may be -1."""
    sizes = tuple(map(as_size, shape))
    others = -math.prod(sizes)
    if sizes.count(-1) == 1 and others > 0 and x.size % others == 0:
        sizes = tuple(x.size // others if size == -1 else size for size in sizes)
    if same(sizes, x.shape):
        return x
    Reshape(sizes).infer(x.form)
    if isinstance(x.op, Reshape):
        return reshape(x.inputs[0], sizes)
    return apply(Reshape(sizes), x)


def expand_dims(x: Value, axes: int | Sequence[int]) -> Value:
    rank = x.ndim + int(np.size(axes))
    added, sizes = axis_indices(axes, rank), iter(x.shape)
    return reshape(x, [1 if axis in added else next(sizes) for axis in range(rank)])


def squeeze(x: Value, axes: Axes = None) -> Value:
    if axes is None:
        return reshape(x, [size for size in x.shape if size != 1])
    dropped = axis_indices(axes, x.ndim)
    if any(x.shape[axis] != 1 for axis in dropped):
        raise InputError(f"axis: cannot drop {axes} from the shape {x.shape}")
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def transpose(x: Value, axes: Iterable[int] | None = None) -> Value:
    order = tuple(range(x.ndim))[::-1] if axes is None else axis_indices(axes, x.ndim, "axes")
    if order == tuple(range(x.ndim)):
        return x
    Transpose(order).infer(x.form)
    if isinstance(x.op, Transpose):
        return transpose(x.inputs[0], [x.op.axes[axis] for axis in order])
    return apply(Transpose(order), x)


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = list(range(x.ndim))
    order.insert(axis_index(destination, x.ndim), order.pop(axis_index(source, x.ndim)))
    return transpose(x, order)


def broadcast_to(x: Value, shape: Iterable[int]) -> Value:
    sizes = tuple(map(as_size, shape))
    return x if same(sizes, x.shape) else apply(Broadcast(sizes), x)


def iota(length: int, start: int = 0) -> Value:
    """Consecutive int32s. Unlike `np.arange`, it leaves its sizes open."""
    return apply(Iota(as_size(start), as_size(length)), as_value(0, INT32))


def full(shape: Iterable[int], value: Operand, dtype: DType) -> Value:
    return broadcast_to(as_value(value, dtype), shape)


def strided_slice(x: Value, slices: Sequence[slice]) -> Value:
    """`x[*slices]`, with Python's clamping; axes beyond the slices stay whole."""
    if len(slices) > x.ndim:
        raise InputError(f"{len(slices)} indices are too many for the shape {x.shape}")
    if any(part.step == 0 for part in slices):
        raise InputError("a slice's step must not be 0")
    parts = [*slices, *[slice(None)] * (x.ndim - len(slices))]
    spans = tuple(map(_span, parts, x.shape))
    if (overreaching := overreaching_bounds.get()) is not None:
        for size, part in zip(x.shape, parts, strict=True):
            overreaching.update(abs(n) for n in (part.start, part.stop) if n and abs(n) > size)
    is_whole = all(same(span, (0, size, 1)) for span, size in zip(spans, x.shape, strict=True))
    if is_whole:
        return x
    if isinstance(x.op, Sizes) and x.ndim == 1 and not any(map(is_open, spans[0])):
        # The fixed sizes of a shape are constants, which builders can look into.
        start, length, step = spans[0]
        return constant(x.op.entries[start::step][:length], x.dtype)
    return apply(Slice(spans), x)


def _span(part: slice, size: int) -> Span:
    step = 1 if part.step is None else int(part.step)
    lowest, highest = (0, size) if step > 0 else (-1, size - 1)

    def place(bound: int | None, default: int) -> int:
        if bound is None:
            return default
        bound = bound + size if bound < 0 else as_size(bound)
        return lowest if bound < lowest else highest if bound > highest else as_size(bound)

    ends = (lowest, highest) if step > 0 else (highest, lowest)
    start, stop = place(part.start, ends[0]), place(part.stop, ends[1])
    length = max(-((start - stop) // step), 0)
    return Span(start, length, step if step == 1 or length > 1 else 1)


def slice_axis(
    x: Value, axis: int, start: int | None, stop: int | None, step: int | None = None
) -> Value:
    return strided_slice(x, [slice(None)] * axis_index(axis, x.ndim) + [slice(start, stop, step)])


def pad(x: Value, widths: Iterable[Sequence[int]], fill: Operand = 0) -> Value:
    """`widths` has a `(before, after)` for every axis."""
    pairs = tuple((as_size(before), as_size(after)) for before, after in widths)
    if same(pairs, ((0, 0),) * x.ndim):
        return x
    return apply(Pad(pairs), x, reshape(as_value(fill, x.dtype), ()))


def pad_axis(x: Value, axis: int, before: int, after: int, fill: Operand = 0) -> Value:
    widths = [(0, 0)] * x.ndim
    widths[axis] = (before, after)
    return pad(x, widths, fill)


def concat(parts: Sequence[Value], axis: int) -> Value:
    if not parts:
        raise InputError("there is nothing to join")
    op = Concat(axis_index(axis, parts[0].ndim))
    op.infer(*(part.form for part in parts))
    filled = [part for part in parts if part.shape[op.axis]] or parts[:1]
    return filled[0] if len(filled) == 1 else apply(op, *filled)


def stack(parts: Sequence[Value], axis: int) -> Value:
    return concat([expand_dims(part, axis) for part in parts], axis)


def take_clamped(x: Value, indices: Operand, axis: int = 0) -> Value:
    """`take` for indices that are right by construction, such as a table's. None is negative."""
    return apply(Take(axis_index(axis, x.ndim)), x, as_value(indices))


def repeated_heads(x: Value, heads: int) -> Value:
    """A view of keys or values, with each head once for every head of queries that shares it."""
    batch, own, *rest = x.shape
    copies = broadcast_to(expand_dims(x, 2), (batch, own, heads // own, *rest))
    return reshape(copies, (batch, heads, *rest))
