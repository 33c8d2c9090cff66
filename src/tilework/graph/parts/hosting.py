"""A step on the host whose operands or result are in parts."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tilework.core.types import Array, Shape
from tilework.graph.parts.boxes import Box


@dataclass(frozen=True)
class OnSlabs:
    """Gives one box of a function's result, from the slabs of its operands."""

    function: Callable[..., Array]
    #: The shape of each operand, and the number of its slabs.
    operands: tuple[tuple[Shape, int], ...]
    shape: Shape
    box: Box

    def __call__(self, *slabs: Array) -> Array:
        flat = (x.ravel() for x in slabs)
        arrays = [
            np.concatenate(list(itertools.islice(flat, count))).reshape(shape)
            for shape, count in self.operands
        ]
        result = np.reshape(self.function(*arrays), self.shape)
        return result[tuple(slice(start, start + length) for start, length, _ in self.box)]
