"""Recognises indices that count evenly along their axes, as those made from open sizes do.

With fixed sizes they are constants. Knowing the pattern, a gather or a scatter is a slice, whose
range a guard checks once and not the device in each run.
"""

import math
from typing import NamedTuple

import numpy as np

from tilework.core.symbols import same
from tilework.core.types import INT32, INT64, Shape
from tilework.graph.evaluate import known
from tilework.graph.shape_arithmetic import ShapeArithmetic
from tilework.graph.value import Value
from tilework.ops.elementwise import Convert
from tilework.ops.movement import Broadcast, Concat, Reshape, Slice
from tilework.ops.sizes import Iota

_MOST_DEPTH = 12


class _Ramp(NamedTuple):
    """Element `i` is `start + dot(steps, i)`. Nothing is negative; an axis of 1 has the step 0."""

    start: int
    steps: Shape


def first_of_run(indices: Value) -> int | None:
    """The first of the indices, if they count up from it by ones."""
    shape, ramp = indices.shape, _ramp(indices)
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(indices.ndim))
    return ramp.start if ramp and same(ramp.steps, _on_long_axes(strides, shape)) else None


def corner_of_box(indices: Value) -> list[int] | None:
    """The first of the tuples along the last axis, if they list a box's elements in order."""
    grid = indices.shape[:-1]
    has_a_part_for_each_axis = same((len(indices.inputs), indices.shape[-1]), (len(grid),) * 2)
    if indices.op != Concat(len(grid)) or not has_a_part_for_each_axis:
        return None
    corner = []
    for axis, ramp in enumerate(map(_ramp, indices.inputs)):
        unit = tuple(int(other == axis) for other in range(len(grid)))
        if not (ramp and same(ramp.steps[:-1], _on_long_axes(unit, grid))):
            return None
        corner.append(ramp.start)
    return corner


def _ramp(x: Value, depth: int = _MOST_DEPTH) -> _Ramp | None:
    """No part is negative, so none has wrapped if the last index is in range."""
    if not depth or x.dtype not in (INT32, INT64) or same(x.size, 0):
        return None
    if same(x.size, 1) and (entries := ShapeArithmetic(known).of(x)) is not None:
        found: _Ramp | None = _Ramp(entries.item(), (0,) * x.ndim)
    else:
        found = _of_constant(x) if x.is_constant else _of_operator(x, depth)
    if found is None or any(number < 0 for number in (found.start, *found.steps)):
        return None
    return _Ramp(found.start, _on_long_axes(found.steps, x.shape))


def _of_constant(x: Value) -> _Ramp | None:
    array = known(x)
    gaps = [np.diff(array, axis=axis) for axis in range(x.ndim)]
    if any(gap.size and (gap != gap.flat[0]).any() for gap in gaps):
        return None
    return _Ramp(int(array.flat[0]), tuple(int(gap.flat[0]) if gap.size else 0 for gap in gaps))


def _of_operator(x: Value, depth: int) -> _Ramp | None:
    op = x.op
    if isinstance(op, Iota):
        return _Ramp(op.start, (1,))
    if not (
        isinstance(op, Broadcast | Convert | Reshape | Slice) or op.name in ("add", "multiply")
    ):
        return None
    parts = []
    for source in x.inputs:
        if (part := _ramp(source, depth - 1)) is None:
            return None
        parts.append(part)
    if isinstance(op, Reshape):
        return _reshaped(parts[0], x.inputs[0].shape, x.shape)
    a, b = (_Ramp(start, (0,) * (x.ndim - len(steps)) + steps) for start, steps in (parts * 2)[:2])
    if isinstance(op, Slice):
        pairs = list(zip(op.spans, a.steps, strict=True))
        start = a.start + sum(span.start * step for span, step in pairs)
        return _Ramp(start, tuple(span.step * step for span, step in pairs))
    if op.name == "add":
        return _Ramp(a.start + b.start, tuple(map(sum, zip(a.steps, b.steps, strict=True))))
    if op.name == "multiply":
        for ramp, (factor, steps) in ((a, b), (b, a)):
            if same(steps, (0,) * x.ndim):
                return _Ramp(ramp.start * factor, tuple(step * factor for step in ramp.steps))
        return None
    return a


def _reshaped(ramp: _Ramp, old: Shape, new: Shape) -> _Ramp | None:
    """If only axes of 1 come and go."""
    long = [(n, step) for n, step in zip(old, ramp.steps, strict=True) if not same(n, 1)]
    if not same(tuple(n for n, _ in long), tuple(n for n in new if not same(n, 1))):
        return None
    steps = (step for _, step in long)
    return _Ramp(ramp.start, tuple(0 if same(n, 1) else next(steps) for n in new))


def _on_long_axes(steps: Shape, shape: Shape) -> Shape:
    return tuple(0 if same(n, 1) else step for step, n in zip(steps, shape, strict=True))
