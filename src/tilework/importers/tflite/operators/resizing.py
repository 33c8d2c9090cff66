"""Resizing images, at the coordinates that LiteRT's arithmetic gives."""

from functools import partial, reduce
from typing import NamedTuple

from tilework.core.errors import InputError, ModelError
from tilework.core.symbols import same
from tilework.core.types import FLOAT32, INT8, INT16, INT32, INT64, UINT8, Shape
from tilework.graph import build as g
from tilework.graph.build import Value, resize
from tilework.importers.limits import check_shape
from tilework.importers.tflite import gemmlowp
from tilework.importers.tflite.geometry import along, positions, shape_of
from tilework.importers.tflite.model import Node
from tilework.importers.tflite.registry import CODES, FLOAT, REAL, SIXTEEN, operator

# The fractional bits of a coordinate in an int8 image.
_POINT = 10


class _Tap(NamedTuple):
    """For each output along an axis, a cell that it reads and that cell's weight."""

    cells: Value
    weights: Value


_Taps = tuple[_Tap, _Tap]


@operator("RESIZE_NEAREST_NEIGHBOR", REAL)
def nearest(node: Node, x: Value, size: Value) -> Value:
    to_cell = "round_away" if node.options.align_corners else "floor"
    for axis, outputs in enumerate(_image(x, size), 1):
        x = resize.pick(x, axis, g.elementwise(to_cell, _coordinates(node, x.shape[axis], outputs)))
    return x


@operator("RESIZE_BILINEAR", FLOAT + CODES + SIXTEEN)
def bilinear(node: Node, x: Value, size: Value) -> Value:
    if node.options.align_corners and node.options.half_pixel_centers:
        raise ModelError("it has both align_corners and half_pixel_centers")
    image = _image(x, size)
    if same(image, x.shape[1:3]):
        return x
    make_taps = _fixed_taps if x.dtype in (INT8, INT16) else _float_taps
    rows, columns = map(partial(make_taps, node), x.shape[1:3], image)
    if x.dtype == INT8:
        total = _blend(_blend(g.convert(x, INT32), 1, rows), 2, columns)
        return g.convert(gemmlowp.halve(total, 2 * _POINT), INT8)
    if x.dtype == INT16:
        total = _blend(g.convert(_blend(g.convert(x, INT32), 1, rows), INT64), 2, columns)
        half = 1 << 2 * _POINT - 1
        return g.convert((total + half - g.convert(total < 0, INT64)) >> 2 * _POINT, INT16)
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


def _coordinates(node: Node, length: int, outputs: int) -> Value:
    given, wanted = (g.constant(span, FLOAT32) for span in _spans(node, length, outputs))
    centres = g.convert(positions(outputs), FLOAT32) + 0.5 * node.options.half_pixel_centers
    return g.elementwise(
        "multiply_exactly", centres, g.elementwise("divide_exactly", given, wanted)
    )


def _float_taps(node: Node, length: int, outputs: int) -> _Taps:
    subtract = partial(g.elementwise, "subtract_exactly")
    at = subtract(_coordinates(node, length, outputs), 0.5 * node.options.half_pixel_centers)
    lower = g.relu(g.elementwise("floor", at))
    fraction = subtract(at, lower)
    return _Tap(lower, subtract(1, fraction)), _Tap(g.elementwise("ceil", at), fraction)


def _fixed_taps(node: Node, length: int, outputs: int) -> _Taps:
    (given, wanted), one = _spans(node, length, outputs), 1 << _POINT
    step = (one * given + wanted // 2) // wanted
    whole = INT32 if (length + outputs) * one < 2**31 else INT64
    at = g.convert(positions(outputs), whole) * step
    at = at + (step // 2 - one // 2) * node.options.half_pixel_centers
    lower = g.relu(at >> _POINT)
    fraction = g.convert(at - lower * one, INT32)
    return _Tap(lower, one - fraction), _Tap((at + (one - 1)) >> _POINT, fraction)


def _blend(x: Value, axis: int, taps: _Taps) -> Value:
    lower, upper = (
        resize.pick(x, axis, cells) * along(g.convert(weights, x.dtype), axis, 4)
        for cells, weights in taps
    )
    return lower + upper


def _corner_sum(x: Value, rows: _Taps, columns: _Taps) -> Value:
    """In float32, rounding each product and sum in LiteRT's order."""

    def term(row: _Tap, column: _Tap) -> Value:
        corner = resize.pick(resize.pick(x, 1, row.cells), 2, column.cells)
        weights = along(row.weights, 1, 4), along(column.weights, 2, 4)
        return reduce(
            partial(g.elementwise, "multiply_exactly"), weights, g.convert(corner, FLOAT32)
        )

    terms = (term(row, column) for column in columns for row in rows)
    return reduce(partial(g.elementwise, "add_exactly"), terms)
