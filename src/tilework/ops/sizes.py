"""Tensors whose elements follow from the sizes of a call's inputs."""

from dataclasses import dataclass

import numpy as np

from tilework.core.spec import Form
from tilework.core.types import INT32, Array
from tilework.ops.base import Op
from tilework.ops.elementwise import Pointwise


@dataclass(frozen=True)
class Sizes(Op):
    """A few integers, such as a shape, of which some are open. Lowering makes `Iota`s of them."""

    entries: tuple[int, ...]
    form: Form

    def infer(self, *inputs: Form) -> Form:
        return self.form

    def reference(self, *inputs: Array) -> Array:
        return np.array(self.entries, self.form.dtype).reshape(self.form.shape)


@dataclass(frozen=True)
class Iota(Pointwise):
    """`length` consecutive int32s from `start`.

    It takes a constant 0, so that it folds like any operator once its sizes are known.
    """

    start: int
    length: int

    def infer(self, *inputs: Form) -> Form:
        return Form((self.length,), INT32)

    def reference(self, *inputs: Array) -> Array:
        return np.arange(self.start, self.start + self.length, dtype=INT32)
