"""Operators that rearrange elements and compute nothing."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tilework.core.errors import InputError
from tilework.core.spec import Form
from tilework.core.types import Array, Shape
from tilework.ops.base import Op
from tilework.ops.elementwise import broadcast_shapes

Padding = tuple[tuple[int, int], ...]


def is_negative(padding: Padding) -> bool:
    return any(width < 0 for pair in padding for width in pair)


_SHORT_ROW_BYTES = 256


def _without_gaps(x: Array) -> Array:
    """NumPy copies short rows, such as blocks of codes, far faster as single elements."""
    has_gaps = x.ndim == 2 and x.size and x.strides[1] == x.itemsize < x[0].nbytes < x.strides[0]
    if has_gaps and x[0].nbytes <= _SHORT_ROW_BYTES:
        return x.view(f"V{x[0].nbytes}").copy().view(x.dtype)
    return x


class Movement(Op):
    """The operators of this module."""


@dataclass(frozen=True)
class Reshape(Movement):
    shape: Shape
    moves_halves = True

    def infer(self, *inputs: Form) -> Form:
        (x,) = inputs
        if any(size < 0 for size in self.shape) or math.prod(self.shape) != x.size:
            raise InputError(f"shape: cannot reshape {x.shape} to {self.shape}")
        return Form(self.shape, x.dtype)

    def reference(self, *inputs: Array) -> Array:
        return _without_gaps(inputs[0]).reshape(self.shape)


@dataclass(frozen=True)
class Transpose(Movement):
    axes: tuple[int, ...]
    moves_halves = True

    @property
    def traits(self) -> object:
        return self.axes

    def infer(self, *inputs: Form) -> Form:
        (x,) = inputs
        if sorted(self.axes) != list(range(len(x.shape))):
            raise InputError(f"axes: {self.axes} is not an order of {len(x.shape)} axes")
        return Form(tuple(x.shape[axis] for axis in self.axes), x.dtype)

    def reference(self, *inputs: Array) -> Array:
        return inputs[0].transpose(self.axes)


@dataclass(frozen=True)
class Broadcast(Movement):
    shape: Shape

    def infer(self, *inputs: Form) -> Form:
        (x,) = inputs
        if broadcast_shapes(x.shape, self.shape) != self.shape:
            raise InputError(f"shape: cannot broadcast {x.shape} to {self.shape}")
        return Form(self.shape, x.dtype)

    def reference(self, *inputs: Array) -> Array:
        return np.broadcast_to(inputs[0], self.shape)


class Span(NamedTuple):
    """Python's `range`, for sizes that may be open."""

    start: int
    length: int
    step: int = 1


@dataclass(frozen=True)
class Slice(Movement):
    """Keeps one span of indices on each axis."""

    spans: tuple[Span, ...]
    moves_halves = True

    def infer(self, *inputs: Form) -> Form:
        return Form(tuple(span.length for span in self.spans), inputs[0].dtype)

    def reference(self, *inputs: Array) -> Array:
        tails = inputs[0][tuple(slice(span.start, None, span.step) for span in self.spans)]
        return tails[tuple(slice(span.length) for span in self.spans)]


@dataclass(frozen=True)
class Pad(Movement):
    """Surrounds its first input with its second, a 0-d tensor."""

    widths: Padding

    def infer(self, *inputs: Form) -> Form:
        x, fill = inputs
        if len(self.widths) != len(x.shape) or is_negative(self.widths):
            raise InputError(f"padding: {self.widths} does not suit the shape {x.shape}")
        if fill != Form((), x.dtype):
            raise InputError(f"the pad value must be one {x.dtype}, not {fill}")
        sizes = (size + sum(pair) for size, pair in zip(x.shape, self.widths, strict=True))
        return Form(tuple(sizes), x.dtype)

    def reference(self, *inputs: Array) -> Array:
        return np.pad(inputs[0], self.widths, constant_values=inputs[1])


@dataclass(frozen=True)
class Concat(Movement):
    axis: int
    moves_halves = True

    def infer(self, *inputs: Form) -> Form:
        def resized(form: Form, size: int) -> Form:
            return Form((*form.shape[: self.axis], size, *form.shape[self.axis + 1 :]), form.dtype)

        first = inputs[0]
        for form in inputs:
            if len(form.shape) != len(first.shape) or resized(form, 0) != resized(first, 0):
                raise InputError(f"cannot join {first} and {form} along axis {self.axis}")
        return resized(first, sum(form.shape[self.axis] for form in inputs))

    def reference(self, *inputs: Array) -> Array:
        return np.concatenate(list(map(_without_gaps, inputs)), self.axis)


@dataclass(frozen=True)
class Take(Movement):
    """NumPy's `take`, with each index clamped into the axis."""

    axis: int

    def infer(self, *inputs: Form) -> Form:
        x, indices = inputs
        if indices.dtype.kind not in "iu":
            raise InputError(f"indices must be integers, not {indices.dtype}")
        if indices.size and not x.shape[self.axis]:
            raise InputError(f"indices: axis {self.axis} of {x} is empty")
        return Form((*x.shape[: self.axis], *indices.shape, *x.shape[self.axis + 1 :]), x.dtype)

    def reference(self, *inputs: Array) -> Array:
        return np.take(inputs[0], inputs[1].astype(np.int64), self.axis, mode="clip")


@dataclass(frozen=True)
class Reorder(Take):
    """Takes rows of `[batch, row, channel]` in a constant order. Every reader can afford that."""


@dataclass(frozen=True)
class Sample(Take):
    """From `[pixels, channels]`, each channel of the pixel that `[..., 1 or channels]` names.

    Its `axis` is 0. The indices are computed beside the reads, and never stored.
    """

    def infer(self, *inputs: Form) -> Form:
        x, indices = inputs
        return super().infer(x, Form(indices.shape[:-1], indices.dtype))

    def reference(self, *inputs: Array) -> Array:
        x, indices = inputs
        return x[np.clip(indices.astype(np.int64), 0, len(x) - 1), np.arange(x.shape[1])]


def window_count(size: int, window: int, stride: int, dilation: int) -> int:
    """How many places a window has on an axis that is already padded."""
    if any(n < 1 for n in (window, stride, dilation)):
        raise InputError(
            f"kernel ({window}), stride ({stride}) and dilation ({dilation}) must be positive"
        )
    if any(n >= 2**31 for n in (size, stride, dilation)):
        raise InputError(f"the padded size ({size}), stride and dilation must be below 2**31")
    reach = (window - 1) * dilation + 1
    if reach > size:
        raise InputError(f"a kernel that spans {reach} does not fit a padded input of {size}")
    return (size - reach) // stride + 1


@dataclass(frozen=True)
class Windows(Movement):
    """Sliding windows: `[batch, *image, channels]` to `[batch, *places, *size, channels]`."""

    size: Shape
    stride: Shape
    dilation: Shape

    @property
    def traits(self) -> object:
        return self.size, self.stride, self.dilation

    def infer(self, *inputs: Form) -> Form:
        (x,) = inputs
        if not len(self.size) == len(self.stride) == len(self.dilation) == len(x.shape) - 2:
            raise InputError(f"a window of {self.size} does not suit the shape {x.shape}")
        places = map(window_count, x.shape[1:-1], self.size, self.stride, self.dilation)
        return Form((x.shape[0], *places, *self.size, x.shape[-1]), x.dtype)

    def reference(self, *inputs: Array) -> Array:
        rank = len(self.size)
        reach = [(size - 1) * gap + 1 for size, gap in zip(self.size, self.dilation, strict=True)]
        view = sliding_window_view(inputs[0], reach, tuple(range(1, rank + 1)))
        steps = (slice(None, None, step) for step in (1, *self.stride, 1, *self.dilation))
        return np.moveaxis(view[tuple(steps)], rank + 1, -1)
