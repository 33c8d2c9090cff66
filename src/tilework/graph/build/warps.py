"""Reading NHWC images between their pixels, at places that follow from matrices or boxes.

The places, the four pixels around each, and their mix are a tensor each, and so a step each.
Places are `[2, count, height, width]`, with x first.
"""

import functools
import operator

from tilework.core.errors import InputError
from tilework.core.symbols import is_open
from tilework.core.types import FLOAT32, INT32, UINT8, Shape, real_type
from tilework.graph.build.arithmetic import clip, convert, maximum, minimum, where
from tilework.graph.build.movement import (
    broadcast_to,
    concat,
    expand_dims,
    iota,
    reshape,
    slice_axis,
    squeeze,
    take_clamped,
    transpose,
)
from tilework.graph.value import Value, apply, constant, elementwise
from tilework.ops.movement import Sample


def warp(images: Value, matrix: Value, size: Shape, inverse: bool, fill: Value | None) -> Value:
    """`matrix` is `[count, 2 or 3, 3]`, and takes a source's x and y to the result's.

    One image or one matrix serves all the others. With no `fill`, the edges go on for ever.
    """
    count, rows, _ = matrix.shape
    if images.shape[0] != 1 and count not in (1, images.shape[0]):
        raise InputError(f"there are {count} matrices for {images.shape[0]} images")
    shape = (2, images.shape[0] if count == 1 else count, *size)
    entries = reshape(matrix if inverse else _inverted(matrix), (count, 3 * rows))
    y, x = (convert(_along(axis, shape), FLOAT32) for axis in (2, 3))

    def product(start: int, stop: int) -> Value:
        a, b, c = (_columns(entries, start + n, stop, 3, shape) for n in range(3))
        return a * x + (b * y + c)

    places = product(0, 6) / product(6, 9) if rows == 3 else product(0, 6)
    return _bilinear(images, None if images.shape[0] == 1 else iota(shape[1]), places, fill)


def crop_and_resize(images: Value, boxes: Value, batch: Value | None, size: Shape) -> Value:
    """`boxes` are left, top, right and bottom in pixels, and `batch` has the image of each."""
    shape = (2, boxes.shape[0], *size)
    start, end = (_columns(boxes, n, n + 2, 1, shape) for n in (0, 2))
    y, x = (convert(_along(axis, shape), FLOAT32) + 0.5 for axis in (2, 3))
    shares = where(_along(0, shape) > 0, y * (1 / size[0]), x * (1 / size[1]))
    # As when the box is cut out first, pixels beyond it have no say.
    first = elementwise("floor", minimum(start, end))
    last = elementwise("ceil", maximum(start, end)) - 1
    places = maximum(minimum(shares * (end - start) + (start - 0.5), last), first)
    return _bilinear(images, batch, places, None)


def _inverted(matrix: Value) -> Value:
    count, rows, _ = matrix.shape
    if rows == 2:
        matrix = concat([matrix, broadcast_to(constant([0, 0, 1], FLOAT32), (count, 1, 3))], 1)
    flat = reshape(matrix, (count, 9))

    def shifted(down: int, right: int) -> Value:
        cells = [(j + down) % 3 * 3 + (i + right) % 3 for i in range(rows) for j in range(3)]
        return take_clamped(flat, constant(cells, INT32), 1)

    adjugate = shifted(1, 1) * shifted(2, 2) - shifted(1, 2) * shifted(2, 1)
    if rows == 3:  # The perspective's division cancels the determinant.
        return adjugate
    a, b, c, d = (broadcast_to(slice_axis(flat, 1, n, n + 1), (count, 6)) for n in (0, 1, 3, 4))
    return adjugate / (a * d - b * c)


def _columns(table: Value, start: int, stop: int, step: int, shape: Shape) -> Value:
    """It has the whole `shape` from the start, so that no term is worth a launch of its own."""
    columns = transpose(slice_axis(table, 1, start, stop, step), (1, 0))
    return broadcast_to(expand_dims(columns, (2, 3)), shape)


def _along(axis: int, shape: Shape) -> Value:
    upright = (shape[axis],) + (1,) * (len(shape) - 1 - axis)
    return broadcast_to(reshape(iota(shape[axis]), upright), shape)


def _part(x: Value, number: int) -> Value:
    return squeeze(slice_axis(x, 0, number, number + 1), 0)


def _bilinear(images: Value, batch: Value | None, places: Value, fill: Value | None) -> Value:
    count, height, width, channels = images.shape
    if not (count and height and width):
        raise InputError(f"cannot read pixels from images of the shape {images.shape}")
    is_x = _along(0, places.shape) < 1
    lengths = convert(where(is_x, constant(width, INT32), constant(height, INT32)), FLOAT32)
    lowest, highest = (0, lengths - 1) if fill is None else (-1, lengths)
    # A NaN, which a singular matrix gives, fails the test and so lies outside.
    places = where(places > lowest, minimum(places, highest), lowest)
    shape = (*places.shape[1:], channels)
    index, inside = _taps(places, batch, height, width)

    # Where much of an image of bytes is read, it pays to make a word of each pixel first.
    is_fixed = not (is_open(images.size) or is_open(index.size))
    fits = images.dtype == UINT8 and channels in (3, 4)
    is_packed = fits and is_fixed and 2 * index.size >= count * height * width
    if is_packed:
        taps = apply(Sample(0), _packed(images), index)
        if fill is not None:
            taps = where(inside, taps, _packed(broadcast_to(fill, (channels,))))
        taps = expand_dims(taps, -1)
    else:
        taps = take_clamped(reshape(images, (count * height * width, channels)), index)
        if fill is not None:
            taps = where(expand_dims(inside, -1), taps, fill)
    corners = [
        broadcast_to(_part(_part(taps, row), column), shape) for row in (0, 1) for column in (0, 1)
    ]
    if is_packed:
        corners = [elementwise("shift_right", x, iota(channels) * 8) & 255 for x in corners]

    real = real_type(images.dtype, FLOAT32)
    x, y = (broadcast_to(expand_dims(_part(places, n), -1), shape) for n in (0, 1))
    right, down = (convert(at - elementwise("floor", at), real) for at in (x, y))
    a, b, c, d = (convert(corner, real) for corner in corners)
    upper, lower = a + (b - a) * right, c + (d - c) * right
    return upper + (lower - upper) * down


def _taps(places: Value, batch: Value | None, height: int, width: int) -> tuple[Value, Value]:
    """The pixels around each place, `[row, column, count, height, width]`, and which exist."""
    shape = (2, 2, *places.shape[1:])
    cells = []
    for axis in (0, 1):
        place = broadcast_to(_part(places, 1 - axis), shape)
        # A place that is on a pixel reads no other, so that a NaN spreads no further.
        above, below = elementwise("ceil", place), elementwise("floor", place)
        cells.append(convert(where(_along(axis, shape) > 0, above, below), INT32))
    row, column = cells
    inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
    row = clip(row, 0, height - 1)
    if batch is not None:
        row = row + broadcast_to(expand_dims(batch, (1, 2)), shape) * height
    return row * width + clip(column, 0, width - 1), inside


def _packed(images: Value) -> Value:
    channels, flat = images.shape[-1], reshape(images, (images.size,))
    levels = (convert(slice_axis(flat, 0, n, None, channels), INT32) for n in range(channels))
    shifted = (elementwise("shift_left", x, 8 * n) for n, x in enumerate(levels))
    return functools.reduce(operator.or_, shifted)
