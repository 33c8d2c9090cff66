"""Operators that collapse axes."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tilework.core.errors import InputError
from tilework.core.spec import Form
from tilework.core.types import INT32, INT64, Array
from tilework.ops.base import Op

Monoid = Literal["sum", "prod", "max", "min", "argmax", "argmin"]

#: More than the longest row that one work-group reduces and rewrites.
FEWEST_EXACT_TERMS = 1 << 14


@dataclass(frozen=True)
class Reduce(Op):
    """Collapses the sorted `axes` to length 1.

    Sums and products keep their input's type, which is a float or has at least 32 bits. An index
    is an int32 that counts through the collapsed axes in order. NaN wins an extremum, and so
    does the first of equals.
    """

    monoid: Monoid
    axes: tuple[int, ...]
    #: If not 0, int32 are summed into int64, and any this many of them add up within 32 bits.
    #: It is at least `FEWEST_EXACT_TERMS`, and less than the sum's length.
    exact_terms: int = 0

    @property
    def name(self) -> str:
        return self.monoid

    @property
    def traits(self) -> object:
        return self.axes

    @property
    def gives_index(self) -> bool:
        return self.monoid in ("argmax", "argmin")

    def infer(self, *inputs: Form) -> Form:
        (x,) = inputs
        if self.monoid in ("sum", "prod"):
            if x.dtype.kind != "f" and x.dtype.itemsize < 4:
                raise InputError(f"{self.monoid} does not accumulate in {x.dtype}")
        elif any(x.shape[axis] == 0 for axis in self.axes):
            raise InputError(f"axis: {self.monoid} over nothing, in the shape {x.shape}")
        shape = tuple(1 if axis in self.axes else size for axis, size in enumerate(x.shape))
        return Form(shape, INT32 if self.gives_index else INT64 if self.exact_terms else x.dtype)

    def reference(self, *inputs: Array) -> Array:
        (x,) = inputs
        function = getattr(np, self.monoid)
        if self.gives_index:
            last = np.moveaxis(x, self.axes, range(-len(self.axes), 0))
            length = math.prod(x.shape[axis] for axis in self.axes)
            rows = last.reshape(*last.shape[: x.ndim - len(self.axes)], length)
            return np.expand_dims(function(rows, -1), self.axes)
        if self.monoid in ("max", "min"):
            return function(x, self.axes, keepdims=True)
        total = np.float64 if x.dtype.kind == "f" else INT64 if self.exact_terms else x.dtype
        return function(x, self.axes, total, keepdims=True)
