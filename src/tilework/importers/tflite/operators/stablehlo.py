"""The StableHLO operators that LiteRT runs, which converters from JAX and PyTorch leave in."""

import math
from collections.abc import Sequence

from tilework.core.errors import InputError, ModelError, UnsupportedError
from tilework.core.types import INT32, Shape
from tilework.graph import build as g
from tilework.graph.build import Value, scatter
from tilework.importers.limits import check_shape
from tilework.importers.tflite.geometry import along, positions, shape_of
from tilework.importers.tflite.model import Function, Node
from tilework.importers.tflite.registry import BOOLEAN, INTEGERS, NUMBERS, REAL, operator
from tilework.ops.reduction import Monoid

_BINARY = {
    "STABLEHLO_ADD": "add",
    "STABLEHLO_MULTIPLY": "multiply",
    "STABLEHLO_MAXIMUM": "maximum",
    "STABLEHLO_MINIMUM": "minimum",
    "STABLEHLO_AND": "and",
    "STABLEHLO_SHIFT_LEFT": "shift_left",
}
# What a body of one operator computes.
_BODIES = {"ADD": "add", "MUL": "multiply", "MAXIMUM": "maximum", "MINIMUM": "minimum"}
_BODIES |= {f"STABLEHLO_{function.upper()}": function for function in _BODIES.values()}
_BODIES |= {"LOGICAL_AND": "minimum", "STABLEHLO_AND": "minimum", "LOGICAL_OR": "maximum"}
_MONOIDS: dict[str, Monoid] = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}
_SCATTERS: dict[str, scatter.Reduction] = {
    "add": "add",
    "multiply": "mul",
    "maximum": "max",
    "minimum": "min",
}
# By the schema's numbers. The last two are ALL and ANY.
_WINDOW_FUNCTIONS = dict(
    enumerate(("add", "multiply", "minimum", "maximum", "minimum", "maximum"), 1)
)


@operator("STABLEHLO_ADD", NUMBERS)
@operator("STABLEHLO_MULTIPLY", NUMBERS)
@operator("STABLEHLO_MAXIMUM", NUMBERS)
@operator("STABLEHLO_MINIMUM", NUMBERS)
@operator("STABLEHLO_AND", INTEGERS + BOOLEAN)
@operator("STABLEHLO_SHIFT_LEFT", INTEGERS)
def binary(node: Node, a: Value, b: Value) -> Value:
    return g.elementwise(_BINARY[node.operator], a, b)


@operator("STABLEHLO_PAD", REAL)
def pad(node: Node, x: Value, fill: Value) -> Value:
    options = node.options
    widths = options.edge_padding_low, options.edge_padding_high, options.interior_padding
    return _padded(x, fill, *(part or () for part in widths))


@operator("STABLEHLO_GATHER", REAL)
def gather(node: Node, x: Value, indices: Value) -> Value:
    """Each start is moved as far as its slice needs to lie inside."""
    options, sizes = node.options, node.options.slice_sizes or ()
    if len(sizes) != x.ndim or not all(0 <= a <= b for a, b in zip(sizes, x.shape, strict=True)):
        raise InputError(f"slices of {sizes} do not suit the shape {x.shape}")
    starts = _starts(indices, options.index_vector_dim, options.start_index_map, x.ndim)
    starts = {axis: g.clip(at, 0, x.shape[axis] - sizes[axis]) for axis, at in starts.items()}
    kept = _others(options.collapsed_slice_dims, x.ndim)
    window = {axis: sizes[axis] for axis in kept}
    places = _coordinates(starts, window, options.offset_dims, x.ndim)
    return g.take_clamped(g.reshape(x, (x.size,)), _flat(places, x.shape))


@operator("STABLEHLO_SCATTER", REAL)
def scatter_(node: Node, x: Value, indices: Value, updates: Value) -> Value:
    """An update that falls outside is dropped."""
    options, body = node.options, node.bodies["update_computation"]
    starts = _starts(
        indices, options.index_vector_dim, options.scatter_dims_to_operand_dims, x.ndim
    )
    sizes = (
        updates.shape[axis] for axis in g.axis_indices(options.update_window_dims, updates.ndim)
    )
    window = dict(zip(_others(options.inserted_window_dims, x.ndim), sizes, strict=True))
    places = _coordinates(starts, window, options.update_window_dims, x.ndim)
    flat = _flat(places, x.shape)
    for at, length in zip(places, x.shape, strict=True):
        flat = g.where((at >= 0) & (at < length), flat, x.size)
    reduction = _SCATTERS[_function_of(body)] if body.subgraph.nodes else "none"
    spare = g.pad_axis(g.reshape(x, (x.size,)), 0, 0, 1)
    written = scatter.scatter_nd(spare, g.expand_dims(flat, -1), updates, reduction)
    return g.reshape(g.slice_axis(written, 0, 0, x.size), x.shape)


@operator("STABLEHLO_REDUCE_WINDOW", REAL)
def reduce_padded_windows(node: Node, x: Value, start: Value) -> Value:
    options, ones = node.options, (1,) * x.ndim
    widths, gaps = options.padding or (0, 0) * x.ndim, options.base_dilations or ones
    x = _padded(x, start, widths[::2], widths[1::2], [gap - 1 for gap in gaps])
    steps = options.window_strides or ones, options.window_dilations or ones
    return _reduced(x, start, _function_of(node.bodies["body"]), options.window_dimensions, *steps)


@operator("REDUCE_WINDOW", REAL)
def reduce_windows(
    node: Node, x: Value, start: Value, size: Value, stride: Value, dilation: Value
) -> Value:
    if node.options.reduce_function not in _WINDOW_FUNCTIONS:
        raise UnsupportedError(f"the function number {node.options.reduce_function}")
    function = _WINDOW_FUNCTIONS[node.options.reduce_function]
    return _reduced(x, start, function, *map(shape_of, (size, stride, dilation)))


def _function_of(body: Function) -> str:
    nodes = body.subgraph.nodes
    if len(nodes) != 1 or nodes[0].operator not in _BODIES:
        raise UnsupportedError("a body that is not one sum, product or extremum")
    return _BODIES[nodes[0].operator]


def _reduced(
    x: Value, start: Value, function: str, size: Shape, stride: Shape, gap: Shape
) -> Value:
    if not len(size) == len(stride) == len(gap) == x.ndim or min(*size, *stride, *gap, 1) < 1:
        raise InputError(f"a window of {size} does not suit the shape {x.shape}")
    window = g.Window(size, stride, ((0, 0),) * x.ndim, gap)
    cells = g.windows(g.reshape(x, (1, *x.shape, 1)), window)
    total = g.convert(g.reduce(_MONOIDS[function], cells, window.axes), x.dtype)
    return g.elementwise(function, g.squeeze(total, (0, -1)), g.reshape(start, ()))


def _padded(
    x: Value, fill: Value, low: Sequence[int], high: Sequence[int], between: Sequence[int]
) -> Value:
    """A negative width at an edge crops."""
    if not len(low) == len(high) == len(between) == x.ndim or min(between, default=0) < 0:
        raise ModelError(f"its padding does not suit the shape {x.shape}")
    fill = g.reshape(fill, ())
    for axis, (before, after, gap) in enumerate(zip(low, high, between, strict=True)):
        outer, length, inner = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        check_shape((*outer, length * (gap + 1) + abs(before) + abs(after), *inner))
        if gap and length:
            spaced = g.pad_axis(g.expand_dims(x, axis + 1), axis + 1, 0, gap, fill)
            x = g.slice_axis(g.reshape(spaced, (*outer, length * (gap + 1), *inner)), axis, 0, -gap)
        x = g.pad_axis(x, axis, max(before, 0), max(after, 0), fill)
        x = g.slice_axis(x, axis, max(-before, 0), min(after, 0) or None)
    return x


def _others(axes: Sequence[int], rank: int) -> list[int]:
    named = g.axis_indices(axes, rank)
    return [axis for axis in range(rank) if axis not in named]


def _starts(indices: Value, vector_axis: int, axes: Sequence[int], rank: int) -> dict[int, Value]:
    """For each of the operand's `axes`, its part of the index vectors."""
    if vector_axis == indices.ndim:
        indices = g.expand_dims(indices, -1)
    vectors = g.convert(g.clip(g.widen(indices), -(2**30), 2**31 - 1), INT32)
    vectors = g.move_axis(vectors, vector_axis, 0)
    if not axes or len(axes) != vectors.shape[0]:
        raise InputError(f"the indices {indices.shape} do not suit the axes {axes}")
    parts = (g.squeeze(g.slice_axis(vectors, 0, at, at + 1), 0) for at in range(len(axes)))
    return dict(zip(g.axis_indices(axes, rank), parts, strict=True))


def _coordinates(
    starts: dict[int, Value], window: dict[int, int], window_axes: Sequence[int], rank: int
) -> list[Value]:
    """For each axis of the operand, the coordinate of every element that is read or written.

    `window` gives the sizes along the operand's axes, which lie at `window_axes` in the result.
    """
    if list(window_axes) != sorted(window_axes):
        raise ModelError(f"the axes {window_axes} are not in rising order")
    total = next(iter(starts.values())).ndim + len(window)
    places = [g.constant(0, INT32)] * rank
    for axis, start in starts.items():
        places[axis] = g.expand_dims(start, window_axes)
    for (axis, size), at in zip(window.items(), window_axes, strict=True):
        places[axis] = places[axis] + along(positions(size), at, total)
    return places


def _flat(places: list[Value], shape: Shape) -> Value:
    first, *others = (at * math.prod(shape[axis + 1 :]) for axis, at in enumerate(places))
    return sum(others, first)
