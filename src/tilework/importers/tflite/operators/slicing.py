"""Operators that cut tensors and join them."""

from itertools import accumulate, pairwise
from operator import gt

from tilework.core.errors import InputError, ModelError, UnsupportedError
from tilework.core.symbols import same
from tilework.core.types import FLOAT32, INT32, UINT8
from tilework.graph import build as g
from tilework.graph.build import Value
from tilework.graph.shape_arithmetic import ShapeArithmetic
from tilework.importers.tflite import rounding
from tilework.importers.tflite.geometry import along, indices_within, integer, integers, positions
from tilework.importers.tflite.model import Node, Tensor
from tilework.importers.tflite.registry import REAL, movement, operator


@movement("CONCATENATION")
def concatenation(node: Node, *parts: Value) -> Value:
    if node.options.fused_activation_function:
        return rounding.activate(node, _floats(g.concat(parts, node.options.axis)))
    recoded = [_recoded(part, node.input(at), node.output) for at, part in enumerate(parts)]
    return (g.concat if parts[0].ndim else g.stack)(recoded, node.options.axis)


@movement("PACK")
def pack(node: Node, *parts: Value) -> Value:
    return g.stack(parts, node.options.axis)


@movement("UNPACK")
def unpack(node: Node, x: Value) -> tuple[Value, ...]:
    axis = node.options.axis
    return tuple(g.squeeze(part, axis) for part in _cut(x, axis, [1] * len(node.outputs)))


@movement("SPLIT", typed_by=1)
def split(node: Node, axis: Value, x: Value) -> tuple[Value, ...]:
    at, count = g.axis_index(integer(axis), x.ndim), len(node.outputs)
    return _cut(x, at, [x.shape[at] // count] * count)


@movement("SPLIT_V")
def split_v(node: Node, x: Value, sizes: Value, axis: Value) -> tuple[Value, ...]:
    at, listed = g.axis_index(integer(axis), x.ndim), integers(sizes)
    rest = x.shape[at] - sum(listed) - 1
    return _cut(x, at, [rest if size == -1 else size for size in listed])


@movement("SLICE")
def slice_(node: Node, x: Value, begin: Value, size: Value) -> Value:
    sizes = integers(size)
    if ShapeArithmetic(g.known).of(begin) is None and not begin.is_constant and -1 not in sizes:
        return _sliding_slice(x, begin, sizes)
    parts = []
    for start, count, length in zip(integers(begin), sizes, x.shape, strict=True):
        stop = length if count == -1 else start + count
        if not 0 <= start <= stop <= length:
            raise InputError(f"{count} elements from {start} do not lie in an axis of {length}")
        parts.append(slice(start, stop))
    return g.strided_slice(x, parts)


@movement("STRIDED_SLICE")
def strided_slice(node: Node, x: Value, begin: Value, end: Value, strides: Value) -> Value:
    """NumPy's basic indexing: bit `n` of each mask says what kind of index the `n`th is."""
    options = node.options
    entries = list(zip(integers(begin), integers(end), integers(strides), strict=True))
    if (options.ellipsis_mask % 2 ** len(entries)).bit_count() > 1:
        raise ModelError("it has more than one ellipsis")
    added = (options.new_axis_mask & ~options.ellipsis_mask) % 2 ** len(entries)
    slices: list[slice] = []
    dropped = []
    for position, (start, stop, step) in enumerate(entries):
        bit, axis = 1 << position, len(slices)
        if options.ellipsis_mask & bit:
            later = len(entries) - position - 1 - (added >> position).bit_count()
            slices += [slice(None)] * (x.ndim - axis - later)
        elif added & bit:
            x = g.expand_dims(x, axis)
            slices.append(slice(None))
        elif options.shrink_axis_mask & bit:
            index = 0 if options.begin_mask & bit else start
            slices.append(slice(index, index + 1 or None))
            dropped.append(axis)
        else:
            first = None if options.begin_mask & bit else start
            if options.offset:
                stop += _first_index(first, step, x.shape[axis])
                # Before the first element, and not counted from the end.
                stop -= x.shape[axis] if stop < 0 else 0
            slices.append(slice(first, None if options.end_mask & bit else stop, step))
    return g.squeeze(g.strided_slice(x, slices), dropped)


@operator("DYNAMIC_UPDATE_SLICE", REAL)
def dynamic_update_slice(node: Node, x: Value, update: Value, begin: Value) -> Value:
    """Each start is clamped so that the update fits."""
    if begin.size != x.ndim or update.ndim != x.ndim or any(map(gt, update.shape, x.shape)):
        raise InputError(f"the update {update.shape} and its start do not suit the shape {x.shape}")
    inside, sizes = g.as_value(True), update.shape
    for axis, (length, count) in enumerate(zip(x.shape, sizes, strict=True)):
        if not same(count, length):
            start = g.convert(g.clip(_entry(begin, axis), 0, length - count), INT32)
            offsets = along(positions(length), axis, x.ndim) - start
            inside = inside & (offsets >= 0) & (offsets < count)
            update = g.take_clamped(update, g.reshape(g.relu(offsets), (length,)), axis)
    return g.where(inside, update, x) if all(sizes) else x


def _first_index(start: int | None, step: int, length: int) -> int:
    """Where Python's slice begins."""
    lowest, highest = (0, length) if step > 0 else (-1, length - 1)
    if start is None:
        return lowest if step > 0 else highest
    return max(start + length, lowest) if start < 0 else min(start, highest)


def _cut(x: Value, axis: int, sizes: list[int]) -> tuple[Value, ...]:
    length = x.shape[g.axis_index(axis, x.ndim)]
    if any(size < 0 for size in sizes) or sum(sizes) != length:
        raise InputError(f"an axis of {length} does not split into {len(sizes)} such parts")
    return tuple(g.slice_axis(x, axis, *ends) for ends in pairwise(accumulate(sizes, initial=0)))


def _sliding_slice(x: Value, begin: Value, sizes: list[int]) -> Value:
    """A gather, so that one plan serves every start."""
    room = [length - count + 1 for length, count in zip(x.shape, sizes, strict=True)]
    if any(size < 0 for size in sizes) or begin.shape != (x.ndim,):
        raise InputError(f"the sizes {sizes} and their starts do not suit the shape {x.shape}")
    starts = indices_within(begin, room)
    for axis, count in enumerate(sizes):
        x = g.take_clamped(x, _entry(starts, axis) + positions(count), axis)
    return x


def _entry(vector: Value, at: int) -> Value:
    return g.reshape(g.slice_axis(g.reshape(vector, (-1,)), 0, at, at + 1), ())


def _floats(x: Value) -> Value:
    if x.dtype != FLOAT32:
        raise UnsupportedError(f"a fused activation on {x.dtype}")
    return x


def _recoded(part: Value, source: Tensor, output: Tensor) -> Value:
    """Only uint8 parts may have a quantization of their own."""
    if part.dtype.kind == "f" or not (source.is_quantized and output.is_quantized):
        return part
    if source.quant == output.quant:
        return part
    if part.dtype != UINT8:
        raise UnsupportedError(f"{source.type} inputs of different quantization")
    factor = source.scale * (1 / output.scale)

    def table(codes: Value) -> Value:
        real = g.known(codes).astype(FLOAT32) * factor + -source.zero * factor
        return rounding.to_codes(g.constant(rounding.round_away(real), FLOAT32), output)

    return rounding.look_up(part, table)
