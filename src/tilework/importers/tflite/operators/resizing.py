"""Resizing images, at the coordinates that LiteRT's arithmetic gives."""

from functools import partial, reduce

import numpy as np

from tilework.core.errors import InputError, ModelError
from tilework.core.types import FLOAT32, INT8, INT32, UINT8, Array, Shape
from tilework.graph import build as g
from tilework.graph.build import Value, resize
from tilework.importers.limits import check_shape
from tilework.importers.tflite import gemmlowp, rounding
from tilework.importers.tflite.geometry import along, positions, shape_of
from tilework.importers.tflite.model import Node
from tilework.importers.tflite.registry import CODES, FLOAT, REAL, operator

# The fractional bits of a coordinate in an int8 image.
_POINT = 10


@operator("RESIZE_NEAREST_NEIGHBOR", REAL)
def nearest(node: Node, x: Value, size: Value) -> Value:
    to_cell = rounding.round_away if node.options.align_corners else np.floor
    for axis, outputs in enumerate(_image(x, size), 1):
        x = resize.pick(x, axis, to_cell(_coordinates(node, x.shape[axis], outputs)))
    return x


@operator("RESIZE_BILINEAR", FLOAT + CODES)
def bilinear(node: Node, x: Value, size: Value) -> Value:
    if node.options.align_corners and node.options.half_pixel_centers:
        raise ModelError("it has both align_corners and half_pixel_centers")
    image = _image(x, size)
    if image == x.shape[1:3]:
        return x
    make_taps = _fixed_taps if x.dtype == INT8 else _float_taps
    rows, columns = map(partial(make_taps, node), x.shape[1:3], image)
    if x.dtype == INT8:
        total = _blend(_blend(g.convert(x, INT32), 1, rows), 2, columns)
        return g.convert(gemmlowp.halve(total, 2 * _POINT), INT8)
    if x.dtype == UINT8:
        return g.convert(g.elementwise("add_exactly", _corner_sum(x, rows, columns), 0.5), UINT8)
    if node.is_exact:
        return _corner_sum(x, rows, columns)
    return _blend(_blend(x, 1, rows), 2, columns)


def _image(x: Value, size: Value) -> Shape:
    image = shape_of(size)
    if x.ndim != 4 or len(image) != 2 or 0 in image + x.shape[1:3]:
        raise InputError(f"cannot resize the shape {x.shape} to {image}")
    check_shape((x.shape[0], *image, x.shape[3]))
    return image


def _spans(node: Node, length: int, outputs: int) -> tuple[int, int]:
    """The distances in the input and in the output that correspond."""
    trim = int(node.options.align_corners and outputs > 1)
    return length - trim, outputs - trim


def _coordinates(node: Node, length: int, outputs: int) -> Array:
    given, wanted = map(np.float32, _spans(node, length, outputs))
    offset = 0.5 * node.options.half_pixel_centers
    return (positions(outputs).astype(FLOAT32) + offset) * (given / wanted)


def _float_taps(node: Node, length: int, outputs: int) -> resize.Taps:
    at = _coordinates(node, length, outputs) - 0.5 * node.options.half_pixel_centers
    lower = np.maximum(np.floor(at), 0)
    return _taps(lower, np.ceil(at), at - lower, 1)


def _fixed_taps(node: Node, length: int, outputs: int) -> resize.Taps:
    (given, wanted), one = _spans(node, length, outputs), 1 << _POINT
    step = (one * given + wanted // 2) // wanted
    at = positions(outputs) * step + (step // 2 - one // 2) * node.options.half_pixel_centers
    lower = np.maximum(at // one, 0)
    return _taps(lower, -(-at // one), at - lower * one, one)


def _taps(lower: Array, upper: Array, fraction: Array, one: int) -> resize.Taps:
    return resize.Taps(np.stack([lower, upper], 1), np.stack([one - fraction, fraction], 1))


def _blend(x: Value, axis: int, taps: resize.Taps) -> Value:
    lower, upper = (
        resize.pick(x, axis, cells) * along(weights, axis, 4)
        for cells, weights in zip(taps.indices.T, taps.weights.T, strict=True)
    )
    return lower + upper


def _corner_sum(x: Value, rows: resize.Taps, columns: resize.Taps) -> Value:
    """In float32, rounding each product and sum in LiteRT's order."""

    def term(row: int, column: int) -> Value:
        corner = resize.pick(resize.pick(x, 1, rows.indices[:, row]), 2, columns.indices[:, column])
        weights = along(rows.weights[:, row], 1, 4), along(columns.weights[:, column], 2, 4)
        return reduce(
            partial(g.elementwise, "multiply_exactly"), weights, g.convert(corner, FLOAT32)
        )

    terms = (term(row, column) for column in range(2) for row in range(2))
    return reduce(partial(g.elementwise, "add_exactly"), terms)
