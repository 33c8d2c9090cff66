"""Operators that rearrange one tensor's axes."""

import math
from collections.abc import Sequence

from tilework.core.errors import InputError, UnsupportedError
from tilework.core.symbols import same
from tilework.core.types import INT32
from tilework.graph import build as g
from tilework.graph.build import Operand, Value, borders
from tilework.importers.tflite.geometry import integer, integers, shape_of
from tilework.importers.tflite.model import Node
from tilework.importers.tflite.registry import REAL, movement, operator
from tilework.importers.tracing import count_generated

_MIRRORS: dict[int, borders.Mode] = {0: "reflect", 1: "symmetric"}


@movement("RESHAPE")
def reshape(node: Node, x: Value, shape: Value | None = None) -> Value:
    # Old files give the shape as an option, and a scalar's as [0]. An int32 vector overrides it.
    sizes = node.options.new_shape or ()
    if shape is not None and shape.ndim == 1 and (shape.dtype == INT32 or not sizes):
        return g.reshape(x, integers(shape))
    return g.reshape(x, () if sizes == (0,) else sizes)


@movement("SQUEEZE")
def squeeze(node: Node, x: Value) -> Value:
    axes = {g.axis_index(axis, x.ndim) for axis in node.options.squeeze_dims or ()}
    return g.squeeze(x, axes or None)


@movement("EXPAND_DIMS")
def expand_dims(node: Node, x: Value, axis: Value) -> Value:
    return g.expand_dims(x, integer(axis))


@movement("TRANSPOSE")
def transpose(node: Node, x: Value, order: Value) -> Value:
    return g.transpose(x, integers(order))


@movement("BROADCAST_TO")
def broadcast_to(node: Node, x: Value, shape: Value) -> Value:
    return g.broadcast_to(x, shape_of(shape))


@movement("TILE")
def tile(node: Node, x: Value, multiples: Value) -> Value:
    pairs = list(zip(shape_of(multiples), x.shape, strict=True))
    spaced = g.expand_dims(x, range(0, 2 * x.ndim, 2))
    copies = g.broadcast_to(spaced, (size for pair in pairs for size in pair))
    return g.reshape(copies, map(math.prod, pairs))


@movement("REVERSE_V2")
def reverse(node: Node, x: Value, axes: Value) -> Value:
    turned = g.axis_indices(integers(axes), x.ndim)
    return g.strided_slice(x, [slice(None, None, -1 if a in turned else 1) for a in range(x.ndim)])


@operator("PAD", REAL)
@operator("PADV2", REAL)
def pad(node: Node, x: Value, widths: Value, fill: Value | None = None) -> Value:
    return g.pad(x, _pairs(widths), _real_zero(node) if fill is None else fill)


@movement("MIRROR_PAD")
def mirror_pad(node: Node, x: Value, widths: Value) -> Value:
    if node.options.mode not in _MIRRORS:
        raise UnsupportedError(f"the mode number {node.options.mode}")
    skips_edge = int(_MIRRORS[node.options.mode] == "reflect")
    for axis, (length, (before, after)) in enumerate(zip(x.shape, _pairs(widths), strict=True)):
        if same((before, after), (0, 0)):
            continue
        if not all(0 <= width <= length - skips_edge for width in (before, after)):
            raise InputError(f"an axis of {length} cannot be mirrored by {before} and {after}")
        count_generated(before + length + after)
        x = borders.extend(x, axis, before, after, _MIRRORS[node.options.mode])
    return x


@operator("DILATE", REAL)
def dilate(node: Node, x: Value, dilations: Value, fill: Value) -> Value:
    for axis, (length, gap) in enumerate(zip(x.shape, shape_of(dilations), strict=True)):
        spaced = g.pad_axis(g.expand_dims(x, axis + 1), axis + 1, 0, gap - 1, fill)
        merged = g.reshape(spaced, (*x.shape[:axis], length * gap, *x.shape[axis + 1 :]))
        x = g.slice_axis(merged, axis, 0, (length - 1) * gap + 1)
    return x


@movement("SPACE_TO_DEPTH")
def space_to_depth(node: Node, x: Value) -> Value:
    (batch, height, width, channels), block = x.shape, node.options.block_size
    split = g.reshape(x, (batch, height // block, block, width // block, block * channels))
    merged = batch, height // block, width // block, block * block * channels
    return g.reshape(g.move_axis(split, 2, 3), merged)


@movement("DEPTH_TO_SPACE")
def depth_to_space(node: Node, x: Value) -> Value:
    (batch, height, width, channels), block = x.shape, node.options.block_size
    split = g.reshape(x, (batch, height, width, block, channels // block))
    merged = batch, height * block, width * block, channels // block**2
    return g.reshape(g.move_axis(split, 3, 2), merged)


@operator("SPACE_TO_BATCH_ND", REAL)
def space_to_batch(node: Node, x: Value, block_shape: Value, widths: Value) -> Value:
    block = shape_of(block_shape)
    rank, rest = len(block), x.shape[1 + len(block) :]
    padded = g.pad(x, [(0, 0), *_pairs(widths), *[(0, 0)] * len(rest)], _real_zero(node))
    image = [size // step for size, step in zip(padded.shape[1:], block, strict=False)]
    split = g.reshape(padded, (x.shape[0], *_woven(image, block), math.prod(rest)))
    order = (*range(2, 2 * rank + 1, 2), 0, *range(1, 2 * rank + 2, 2))
    return g.reshape(g.transpose(split, order), (x.shape[0] * math.prod(block), *image, *rest))


@movement("BATCH_TO_SPACE_ND")
def batch_to_space(node: Node, x: Value, block_shape: Value, crops: Value) -> Value:
    block = shape_of(block_shape)
    rank, batch = len(block), x.shape[0] // math.prod(block)
    image, rest = x.shape[1 : 1 + rank], x.shape[1 + rank :]
    split = g.reshape(x, (*block, batch, *image, math.prod(rest)))
    order = (rank, *_woven(range(rank + 1, 2 * rank + 1), range(rank)), 2 * rank + 1)
    whole = [size * step for size, step in zip(image, block, strict=True)]
    kept = [slice(a, size - b) for size, (a, b) in zip(whole, _pairs(crops), strict=True)]
    if any(not 0 <= part.start <= part.stop <= n for part, n in zip(kept, whole, strict=True)):
        raise InputError(f"the crops {_pairs(crops)} do not suit the image {whole}")
    merged = g.reshape(g.transpose(split, order), (batch, *whole, *rest))
    return g.strided_slice(merged, [slice(None), *kept])


def _pairs(widths: Value) -> list[tuple[int, int]]:
    listed = integers(widths)
    return list(zip(listed[::2], listed[1::2], strict=True))


def _woven(first: Sequence[int], second: Sequence[int]) -> list[int]:
    return [item for pair in zip(first, second, strict=True) for item in pair]


def _real_zero(node: Node) -> Operand:
    return node.output.zero if node.output.is_quantized else 0
