"""Operators that rearrange a tensor."""

import itertools
import math
from typing import Any, Literal

from tilework.core.errors import InputError
from tilework.core.expressions import symbols_in
from tilework.core.symbols import expression_of, hint, is_open, maximum, minimum
from tilework.core.types import INT64
from tilework.graph import build as g
from tilework.graph.build.borders import extend
from tilework.graph.value import Value
from tilework.importers.limits import check_shape
from tilework.importers.onnx.arguments import Ints, ints, scalar, shape_of
from tilework.importers.onnx.registry import operator
from tilework.importers.tracing import count_generated
from tilework.ops.elementwise import broadcast_shapes

PadMode = Literal["constant", "reflect", "edge", "wrap"]
BlockOrder = Literal["DCR", "CRD"]


@operator("Identity")
def identity(x: Any) -> Any:
    return x


@operator("Shape")
def shape(data: Value, *, start: int = 0, end: int | None = None) -> Value:
    return g.constant(data.shape[start:end], INT64)


@operator("Size")
def size(data: Value) -> Value:
    return g.constant(data.size, INT64)


@operator("Reshape", since=5)
def reshape(data: Value, shape: Value, *, allowzero: bool = False) -> Value:
    asked = ints(shape)
    sizes = [n if n or allowzero else data.shape[axis] for axis, n in enumerate(asked)]
    if -1 in sizes and 0 in sizes and not allowzero:
        # The copied sizes cancel, so an empty batch leaves the open size what it would be.
        rest = math.prod(n for axis, n in enumerate(data.shape) if asked[axis : axis + 1] != (0,))
        sizes[sizes.index(-1)] = rest // abs(math.prod(n for n in asked if n))
    return g.reshape(data, sizes)


@operator("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    split = axis if axis == x.ndim else g.axis_index(axis, x.ndim)
    return g.reshape(x, (math.prod(x.shape[:split]), math.prod(x.shape[split:])))


@operator("Squeeze")
def squeeze_1(data: Value, *, axes: Ints = ()) -> Value:
    return g.squeeze(data, axes or None)


@operator("Squeeze", since=13)
def squeeze(data: Value, axes: Value | None = None) -> Value:
    return g.squeeze(data, None if axes is None else ints(axes))


@operator("Unsqueeze")
def unsqueeze_1(data: Value, *, axes: Ints) -> Value:
    return g.expand_dims(data, axes)


@operator("Unsqueeze", since=13)
def unsqueeze(data: Value, axes: Value) -> Value:
    return g.expand_dims(data, ints(axes))


@operator("Transpose")
def transpose(data: Value, *, perm: Ints | None = None) -> Value:
    return g.transpose(data, perm)


@operator("Expand")
def expand(x: Value, shape: Value) -> Value:
    return g.broadcast_to(x, broadcast_shapes(x.shape, shape_of(shape)))


@operator("Tile", since=6)
def tile(x: Value, repeats: Value) -> Value:
    counts = shape_of(repeats)
    if len(counts) != x.ndim:
        raise InputError(f"the repeats {list(counts)} do not suit the shape {x.shape}")
    pairs = list(zip(counts, x.shape, strict=True))
    spaced = g.expand_dims(x, range(0, 2 * x.ndim, 2))
    return g.reshape(g.broadcast_to(spaced, itertools.chain(*pairs)), map(math.prod, pairs))


@operator("Concat", since=4)
def concat(*inputs: Value, axis: int) -> Value:
    return g.concat(inputs, axis)


@operator("Split", since=2)
def split_2(x: Value, *, axis: int = 0, split: Ints = (), output_count: int) -> tuple[Value, ...]:
    length = x.shape[g.axis_index(axis, x.ndim)]
    return pieces(x, axis, split or [length // output_count] * output_count)


@operator("Split", since=13)
def split(
    x: Value,
    split: Value | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    output_count: int,
) -> tuple[Value, ...]:
    if num_outputs is None:
        return split_2(x, axis=axis, split=ints(split), output_count=output_count)
    if num_outputs != output_count:
        raise InputError(f"num_outputs is {num_outputs}, but there are {output_count} outputs")
    length = x.shape[g.axis_index(axis, x.ndim)]
    step = -(-length // num_outputs)
    sizes = [minimum(step, maximum(length - i * step, 0)) for i in range(num_outputs)]
    return pieces(x, axis, sizes)


def pieces(x: Value, axis: int, sizes: Ints | list[int]) -> tuple[Value, ...]:
    if any(size < 0 for size in sizes) or sum(sizes) != x.shape[g.axis_index(axis, x.ndim)]:
        raise InputError(f"axis {axis} of {x.shape} does not split into {list(sizes)}")
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return tuple(g.slice_axis(x, axis, start, stop) for start, stop in bounds)


@operator("Slice")
def slice_1(data: Value, *, starts: Ints, ends: Ints, axes: Ints = ()) -> Value:
    return _slice(data, starts, ends, axes, ())


@operator("Slice", since=10)
def slice_10(
    data: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Value:
    return _slice(data, ints(starts), ints(ends), ints(axes), ints(steps))


def _slice(data: Value, starts: Ints, ends: Ints, axes: Ints, steps: Ints) -> Value:
    slices = [slice(None)] * data.ndim
    chosen = g.axis_indices(axes or range(len(starts)), data.ndim, "axes")
    for axis, start, end, step in zip(
        chosen, starts, ends, steps or [1] * len(starts), strict=True
    ):
        size = data.shape[axis]
        # Exporters cut a mask to each layer's keys. Knowing those equal lets the layers share it.
        if _may_be_tied(end, size) and end == size:
            end = size
        # Unlike Python, ONNX clamps a backward slice's start to the first element.
        slices[axis] = slice(max(start, -size), end, step)
    return g.strided_slice(data, slices)


def _may_be_tied(a: int, b: int) -> bool:
    """Sizes of the same symbols, such as a length and its padded one, meet only by chance."""
    differ = symbols_in(expression_of(a)) != symbols_in(expression_of(b))
    return is_open(a) and is_open(b) and hint(a) == hint(b) and differ


@operator("Pad", since=2)
def pad_2(data: Value, *, pads: Ints, mode: PadMode = "constant", value: float = 0.0) -> Value:
    return _pad(data, pads, None, mode, g.constant(value, data.dtype))


@operator("Pad", since=11)
def pad(
    data: Value,
    pads: Value,
    constant_value: Value | None = None,
    axes: Value | None = None,
    *,
    mode: PadMode = "constant",
) -> Value:
    fill = 0 if constant_value is None or not constant_value.size else scalar(constant_value)
    return _pad(data, ints(pads), None if axes is None else ints(axes), mode, fill)


def _pad(data: Value, pads: Ints, axes: Ints | None, mode: PadMode, fill: g.Operand) -> Value:
    chosen = g.axis_indices(axes, data.ndim, "axes")
    if len(pads) != 2 * len(chosen):
        raise InputError(f"the pads {list(pads)} do not suit {len(chosen)} axes")
    given = {axis: (pads[i], pads[i + len(chosen)]) for i, axis in enumerate(chosen)}
    widths = [given.get(axis, (0, 0)) for axis in range(data.ndim)]
    if any(size + sum(pair) < 0 for size, pair in zip(data.shape, widths, strict=True)):
        raise InputError(f"the pads {list(pads)} remove more than the shape {data.shape} has")
    added = [[0 if width < 0 else width for width in pair] for pair in widths]
    check_shape([size + sum(pair) for size, pair in zip(data.shape, added, strict=True)])
    crop = [slice(-low if low < 0 else 0, high if high < 0 else None) for low, high in widths]
    if mode == "constant":
        return g.strided_slice(g.pad(data, added, fill), crop)
    data = g.strided_slice(data, crop)
    for axis, (before, after) in enumerate(added):
        if (extended := extend(data, axis, before, after, mode)) is not data:
            count_generated(extended.shape[axis])
        data = extended
    return data


@operator("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: BlockOrder = "DCR") -> Value:
    batch, channels, height, width = x.shape
    depth = channels // blocksize**2
    if mode == "DCR":
        split, order = (blocksize, blocksize, depth), (0, 3, 4, 1, 5, 2)
    else:
        split, order = (depth, blocksize, blocksize), (0, 1, 4, 2, 5, 3)
    blocks = g.transpose(g.reshape(x, (batch, *split, height, width)), order)
    return g.reshape(blocks, (batch, depth, height * blocksize, width * blocksize))


@operator("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: BlockOrder = "DCR") -> Value:
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    split = g.reshape(x, (batch, channels, rows, blocksize, columns, blocksize))
    blocks = g.transpose(split, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return g.reshape(blocks, (batch, channels * blocksize**2, rows, columns))
