"""Moves transposes towards the outputs, where those around channels-last operators cancel."""

import itertools
import math
from collections.abc import Sequence
from functools import partial

from tilework.core.symbols import hint, same
from tilework.core.types import Shape
from tilework.graph import build as g
from tilework.graph.fused import behind_reshapes
from tilework.graph.graph import Graph, rewrite
from tilework.graph.passes.regions import keeps_shape
from tilework.graph.passes.sizes import from_sizes
from tilework.graph.value import Value, apply
from tilework.ops.contraction import Conv
from tilework.ops.elementwise import Pointwise
from tilework.ops.movement import Concat, Pad, Reshape, Slice, Take, Transpose
from tilework.ops.reduction import Reduce


def sink_transposes(graph: Graph) -> Graph:
    return rewrite(graph, partial(_sunk, from_sizes(graph), _after_convolutions(graph)))


def _after_convolutions(graph: Graph) -> set[Value]:
    """The operators that already work in the layout of a convolution before them."""
    found: set[Value] = set()

    def has_layout(x: Value) -> bool:
        source = behind_reshapes(x)
        return source in found or (isinstance(source.op, Conv) and not source.is_constant)

    for node in graph.nodes():
        if isinstance(node.op, Pointwise | Concat | Slice | Pad) and any(
            has_layout(x) and (not isinstance(node.op, Pointwise) or keeps_shape(node, x))
            for x in node.inputs
        ):
            found.add(node)
    return found


def _sunk(
    tables: set[Value], settled: set[Value], node: Value, inputs: tuple[Value, ...]
) -> Value | None:
    """Like constants, the `tables` that follow from sizes take the layout of the data.

    So do the other operands of what is `settled`, or every later layer would transpose twice.
    """
    op = node.op
    if node in tables or node in settled:
        return None
    if isinstance(op, Transpose):
        return _permuted(inputs[0], op.axes)
    if isinstance(op, Reshape):
        return _reshaped(inputs[0], op.shape)
    if isinstance(op, Pointwise):
        leaders = [x for x in inputs if keeps_shape(node, x)]
    else:
        leaders = list(inputs if isinstance(op, Concat) else inputs[:1])
    axes = next(filter(None, (_order(x) for x in leaders if x not in tables)), None)
    if axes is None:
        return None
    back = sorted(range(len(axes)), key=axes.__getitem__)

    def restored(x: Value) -> Value:
        if same(x.size, 1) and isinstance(op, Pointwise):
            return g.reshape(x, ())
        return _permuted(_reshaped(x, (1,) * (len(axes) - x.ndim) + x.shape), back)

    match op:
        case Pointwise():
            inner = apply(op, *map(restored, inputs))
        case Concat(axis):
            inner = apply(Concat(axes[axis]), *map(restored, inputs))
        case Slice(spans):
            inner = apply(Slice(tuple(spans[i] for i in back)), restored(inputs[0]))
        case Pad(widths):
            inner = apply(Pad(tuple(widths[i] for i in back)), restored(inputs[0]), inputs[1])
        case Take(axis) if inputs[1].ndim == 1:
            inner = apply(Take(axes[axis]), restored(inputs[0]), inputs[1])
        case Reduce(monoid, collapsed, exact_terms):
            moved = [axes[axis] for axis in collapsed]
            if op.gives_index and moved != sorted(moved):
                return None
            inner = apply(Reduce(monoid, tuple(sorted(moved)), exact_terms), restored(inputs[0]))
        case _:
            return None
    return _permuted(inner, axes)


def _order(x: Value) -> Shape | None:
    return x.op.axes if isinstance(x.op, Transpose) and not x.is_constant else None


def _permuted(x: Value, axes: Sequence[int]) -> Value:
    """A transpose that moves only axes of length 1 is a reshape."""
    moved = g.transpose(x, axes)
    if order := _order(moved):
        source = moved.inputs[0]
        long_axes = [axis for axis in order if not same(source.shape[axis], 1)]
        if long_axes == sorted(long_axes):
            return g.reshape(source, moved.shape)
    return moved


def _reshaped(x: Value, shape: Shape) -> Value:
    """Reshapes before transposing, if the axes that merge are neighbours in the source too."""
    axes = _order(x)
    if axes is None or same(shape, x.shape):
        return g.reshape(x, shape)
    source = x.inputs[0]
    long_axes = [axis for axis in axes if not same(source.shape[axis], 1)]
    # Runs of axes that keep their order in memory; each may be split in any way.
    runs = [[long_axes[0]]] if long_axes else []
    for before, axis in itertools.pairwise(long_axes):
        if before < axis and same(math.prod(source.shape[before + 1 : axis]), 1):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    homes: list[int] = []
    for run in runs:
        wanted, size = math.prod(source.shape[axis] for axis in run), 1
        while hint(size) < hint(wanted):
            size *= shape[len(homes)]
            homes.append(run[0])
        if not same(size, wanted):
            return g.reshape(x, shape)
    homes += [source.ndim] * (len(shape) - len(homes))
    stored_order = sorted(range(len(shape)), key=homes.__getitem__)
    inner = g.reshape(source, [shape[axis] for axis in stored_order])
    return _permuted(inner, [stored_order.index(axis) for axis in range(len(shape))])
