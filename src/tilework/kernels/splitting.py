"""Computes a step in parts, when one kernel cannot hold it.

Each function gives a graph of smaller steps over the same parameters, or `None` if it has nothing
to split. Repeating them ends at single operators that read at most three buffers.
"""

import itertools
import math
from collections.abc import Callable

from tilework.core.capabilities import MAX_INDEX, Capabilities
from tilework.graph import build as g
from tilework.graph.fused import Fused, behind_reshapes, is_view, table_of
from tilework.graph.graph import Graph, substitute
from tilework.graph.parts.halving import halved, partial_products
from tilework.graph.passes.fusion import fuse
from tilework.graph.passes.regions import is_free
from tilework.graph.value import Value, ancestry, apply, at_run_time, placeholder
from tilework.kernels.codegen.buffers import Packed
from tilework.kernels.codegen.launch import Kernel
from tilework.kernels.contract.family import MAX_DEPTH
from tilework.ops.contraction import Conv, MatMul
from tilework.ops.movement import Broadcast, Reshape


def with_less_code(step: Fused) -> Value | None:
    """Stores a value near the middle."""
    largest = _largest(step)
    options = [x for x in _inner(step) if x.size <= largest and not is_view(x)]
    return _cut(step, options, _operators)


def with_less_scratch(step: Fused, device: Capabilities) -> Value | None:
    """For raw sums, or padded copies of operands, that no buffer holds.

    Sums that are stored before the epilogue need no padding to whole words. Beyond that, a product
    is made in two halves.
    """
    if anchors := [x for x in _inner(step) if x in step.anchors]:
        return _cut(step, anchors, _operators)
    sums = behind_reshapes(step.root)
    most = min(device.max_buffer_bytes // sums.dtype.itemsize, MAX_INDEX)
    if sums.size > most:
        return None
    if isinstance(sums.op, MatMul):
        whole = _matmul_in_halves(sums)
    elif isinstance(sums.op, Conv) and sums.op.groups == 1 < sums.shape[-1]:
        weights = sums.inputs[1]
        # A convolution's scratch is large only where it has a set of sums for each split.
        if 2 * sums.size * -(-math.prod(weights.shape[1:]) // MAX_DEPTH) <= most:
            return None
        whole = g.concat(halved(sums, 3), 3)
    else:
        return None
    return fuse(Graph(step.parameters, (whole,))).outputs[0]


def with_fewer_buffers(step: Fused, excess: int, most_bytes: int) -> Value | None:
    """Stores a value that is made from several buffers, or else copies several into one."""
    inner = _inner(step)
    parts = (Fused(step.parameters, x) for x in inner if not is_free(x))
    merging = [part.root for part in parts if part.anchors or _buffers(part) > 1]
    for attempt in (
        lambda: _cut(step, merging, _buffers),
        lambda: _joined(step, excess + 1, most_bytes),
        # What the operator reads may be smaller than the parameters, and of one type.
        lambda: _cut(step, inner, _operators),
    ):
        if (steps := attempt()) is not None:
            return steps
    return None


def with_a_constant_apart(step: Fused) -> Value | None:
    """Gives the largest of the packed constants a buffer of its own."""
    packed = _packed_constants(step)
    if not packed:
        return None
    largest = max(packed, key=lambda x: _behind_broadcasts(x).form.nbytes)
    stored = _behind_broadcasts(largest)
    parameter = placeholder(stored.form)
    root = substitute(step.root, {largest: g.broadcast_to(parameter, largest.shape)})
    return _reading(step, root, parameter, apply(Packed(), stored))


def launches_of(steps: Value, build: Callable[[Fused], Value]) -> Value:
    """Replaces each step of such a graph by the launches that `build` gives for it."""
    made: dict[Value, Value] = {}
    for node in ancestry([steps], lambda value: value.is_constant):
        if isinstance(node.op, Fused):
            tensors = (made.get(x, x) for x in map(behind_reshapes, node.inputs))
            bound = dict(zip(node.op.parameters, tensors, strict=True))
            for launch in ancestry([build(node.op)], lambda value: value.is_constant):
                if isinstance(launch.op, Kernel):
                    inputs = (bound.get(x, x) for x in launch.inputs)
                    made[node] = bound[launch] = at_run_time(launch.op, *inputs)
    return made[behind_reshapes(steps)]


def _matmul_in_halves(product: Value) -> Value:
    """Along its longest axis."""
    axis = max(range(product.ndim), key=product.shape.__getitem__)
    if product.inputs[0].shape[-1] > product.shape[axis]:
        values, combine, _ = partial_products(product)
        return combine(*values)
    return g.concat(halved(product, axis, in_vectors=True), axis)


def _inner(step: Fused) -> list[Value]:
    last = behind_reshapes(step.root)
    return [x for x in step.nodes if x is not last and not isinstance(x.op, Reshape)]


def _cut(step: Fused, options: list[Value], measure: Callable[[Fused], int]) -> Value | None:
    """Fuses the step again, with the option stored that leaves the larger part least."""
    largest = _largest(step)

    def rank(value: Value) -> tuple[int, ...]:
        stored = placeholder(value.form)
        before = Fused(step.parameters, value)
        after = Fused((*step.parameters, stored), substitute(step.root, {value: stored}))
        # The terms of a sum may be far more than any buffer holds.
        return max(value.size, largest), max(measure(before), measure(after)), value.form.nbytes

    if not options:
        return None
    return fuse(Graph(step.parameters, (step.root, min(options, key=rank)))).outputs[0]


def _joined(step: Fused, count: int, most_bytes: int) -> Value | None:
    """Copies `count` parameters into one buffer, if as many are of one type and fit."""
    read = sorted(_read_parameters(step), key=lambda x: x.size)
    groups = ([x for x in read if x.dtype == first.dtype][:count] for first in read)
    whole = [parts for parts in groups if len(parts) == count]
    parts = min(whole, key=_bytes, default=None)
    if parts is None or _bytes(parts) > most_bytes:
        return None
    flat = g.concat([g.reshape(x, (-1,)) for x in parts], 0)
    parameter = placeholder(flat.form)
    views = {
        x: g.reshape(g.slice_axis(parameter, 0, end - x.size, end), x.shape)
        for x, end in zip(parts, itertools.accumulate(x.size for x in parts), strict=True)
    }
    copy = at_run_time(Fused(tuple(parts), flat), *parts)
    return _reading(step, substitute(step.root, views), parameter, copy)


def _reading(step: Fused, root: Value, parameter: Value, tensor: Value) -> Value:
    """The step for `root`, which has one more parameter."""
    return at_run_time(Fused((*step.parameters, parameter), root), *step.parameters, tensor)


def _largest(step: Fused) -> int:
    """The size of the largest tensor that it reads or makes."""
    constants = map(_behind_broadcasts, _packed_constants(step))
    return max(x.size for x in (step.root, *step.parameters, *step.anchors, *constants))


def _operators(step: Fused) -> int:
    return len(step.nodes)


def _buffers(step: Fused) -> int:
    """What its operators read. A family may bind copies and partial results besides."""
    tables = {table for table in map(table_of, step.nodes) if table is not None}
    return len(_read_parameters(step)) + len(tables) + bool(_packed_constants(step))


def _read_parameters(step: Fused) -> list[Value]:
    read = {x for node in step.nodes for x in node.inputs}
    return [x for x in step.parameters if x in read]


def _packed_constants(step: Fused) -> list[Value]:
    tables = set(map(table_of, step.nodes))
    found = (x for node in step.nodes for x in node.inputs if x.is_constant and x not in tables)
    return [x for x in found if _behind_broadcasts(x).size > 1]


def _behind_broadcasts(value: Value) -> Value:
    while isinstance(value.op, Broadcast):
        value = value.inputs[0]
    return value


def _bytes(values: list[Value]) -> int:
    return sum(x.form.nbytes for x in values)
