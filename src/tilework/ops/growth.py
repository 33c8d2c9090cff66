"""Operators that add rows to a cache. The rows lie along `axis`, and axis 0 is the batch."""

from dataclasses import dataclass

import numpy as np

from tilework.core.errors import InputError
from tilework.core.spec import Form
from tilework.core.types import Array, Shape
from tilework.ops.base import Op


def with_length(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


@dataclass(frozen=True)
class Append(Op):
    """`(x, rows, starts)`: `x` up to `starts`, then `rows`, then zeros up to `length`.

    `starts` is int32, with one entry or one for each of the batch, and the rows must fit. One that
    `keeps_tail` goes on with `x` instead of zeros, and wraps around at its end.
    """

    axis: int
    length: int
    keeps_tail: bool = False

    def infer(self, *inputs: Form) -> Form:
        x, rows, starts = inputs
        forms = [Form(with_length(y.shape, self.axis, 0), y.dtype) for y in (x, rows)]
        if forms[0] != forms[1] or rows.shape[self.axis] > self.length:
            raise InputError(f"cannot write {rows} into {x} along axis {self.axis}")
        if starts.shape != (1,) and not (self.axis and starts.shape == x.shape[:1]):
            raise InputError(f"{x} cannot be written from {starts.size} positions")
        return Form(with_length(x.shape, self.axis, self.length), x.dtype)

    def reference(self, *inputs: Array) -> Array:
        x, rows, starts = inputs
        result = np.zeros(with_length(x.shape, self.axis, self.length), x.dtype)
        for number, start in enumerate(starts.tolist()):
            batch = slice(None) if len(starts) == 1 else slice(number, number + 1)
            into, old, new = (np.moveaxis(y[batch], self.axis, 0) for y in (result, x, rows))
            kept = old[: self.length if self.keeps_tail else start]
            into[: len(kept)] = kept
            into[(start + np.arange(len(new))) % self.length] = new
        return result


@dataclass(frozen=True)
class Overwrite(Op):
    """`(buffer, rows, places)`: NumPy's `put_along_axis`, in the memory of `buffer`, an input.

    The int32 `places` broadcast to the shape of `rows`, and are the same along the later axes.
    """

    axis: int

    def infer(self, *inputs: Form) -> Form:
        return inputs[0]

    def reference(self, *inputs: Array) -> Array:
        buffer, rows, places = inputs
        result = buffer.copy()
        np.put_along_axis(result, np.broadcast_to(places, rows.shape), rows, self.axis)
        return result
