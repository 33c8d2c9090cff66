"""A reduction as outputs that each run through `length` elements, whatever its axes."""

import math
from functools import cached_property

from tilework.graph.value import Value, ancestry
from tilework.kernels.codegen.expression import Expression
from tilework.kernels.codegen.index import Coordinates, Index, is_long, lane_index, unflatten
from tilework.kernels.codegen.vector import Vector
from tilework.kernels.family import grown
from tilework.kernels.reduce.monoids import monoid_of
from tilework.ops.elementwise import Pointwise
from tilework.ops.movement import Movement
from tilework.ops.reduction import Reduce


class Reduction:
    def __init__(self, anchor: Value) -> None:
        assert isinstance(anchor.op, Reduce)
        self.anchor, self.op, self.source = anchor, anchor.op, anchor.inputs[0]
        self.monoid = monoid_of(self.op, self.source.dtype)
        #: What a split hands over: a value, and its index or its exponent.
        self.planes = 1 + (self.op.gives_index or self.monoid.is_paired)
        self.reduced = tuple(self.source.shape[axis] for axis in self.op.axes)
        self.length = math.prod(self.reduced)
        self.outputs = anchor.size
        # How many neighbours in memory belong to one output, or else to neighbouring outputs.
        long_axes = [axis for axis, size in enumerate(self.source.shape) if is_long(size)]
        self.along_rows = bool(long_axes) and long_axes[-1] in self.op.axes
        self.neighbours = 1
        for axis in reversed(long_axes):
            if (axis in self.op.axes) != self.along_rows:
                break
            self.neighbours *= self.source.shape[axis]

    def coordinates(self, output: Index, position: Index) -> Coordinates:
        at = list(unflatten(output, self.anchor.shape))
        for axis, index in zip(self.op.axes, unflatten(position, self.reduced), strict=True):
            at[axis] = index
        return tuple(at)

    def along(self, code: Expression, output: Index, position: Index, lanes: int) -> Vector:
        """Consecutive elements of one output."""
        return code.at(self.source, self.coordinates(output, position + lane_index(lanes)), lanes)

    def across(self, code: Expression, output: Index, position: Index, lanes: int) -> Vector:
        """One element of each of consecutive outputs."""
        return code.at(self.source, self.coordinates(output + lane_index(lanes), position), lanes)

    @cached_property
    def prologue(self) -> list[Value]:
        """The operators that make the elements, after the tensors that those read."""
        return ancestry([self.source], _is_stored)

    @cached_property
    def itemsize(self) -> int:
        """Of the largest tensor that is read, which sets the width of the accesses."""
        leaves = filter(_is_stored, self.prologue)
        return max(leaves, key=lambda leaf: grown(leaf.size)).dtype.itemsize


def _is_stored(value: Value) -> bool:
    return value.is_constant or not isinstance(value.op, Movement | Pointwise)
