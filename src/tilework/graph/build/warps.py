"""Reading NHWC images between their pixels, at places that follow from matrices or boxes."""

from tilework.core.errors import InputError
from tilework.core.symbols import maximum as larger
from tilework.core.types import FLOAT32, INT32, Shape, real_type
from tilework.graph.build.arithmetic import clip, convert, maximum, minimum, where
from tilework.graph.build.movement import broadcast_to, concat, iota, reshape, slice_axis
from tilework.graph.value import Value, apply, constant, elementwise
from tilework.ops.movement import Sample


def warp(images: Value, matrix: Value, size: Shape, inverse: bool, fill: Value | None) -> Value:
    """`matrix` is `[count, 2 or 3, 3]`, and takes a source's x and y to the result's.

    One image or one matrix serves all the others. With no `fill`, the edges go on for ever.
    """
    count, rows, _ = matrix.shape
    if images.shape[0] != 1 and count not in (1, images.shape[0]):
        raise InputError(f"there are {count} matrices for {images.shape[0]} images")
    shape = (images.shape[0] if count == 1 else count, *size, images.shape[3])
    entries = _columns(reshape(matrix if inverse else _inverted(matrix), (count, 3 * rows)), shape)
    y, x = (convert(_along(axis, shape), FLOAT32) for axis in (1, 2))
    places = [entries[n] * x + (entries[n + 1] * y + entries[n + 2]) for n in range(0, 3 * rows, 3)]
    if rows == 3:
        places = [place / places[2] for place in places[:2]]
    batch = None if images.shape[0] == 1 else _along(0, shape)
    return _bilinear(images, batch, places[1], places[0], fill)


def crop_and_resize(images: Value, boxes: Value, batch: Value | None, size: Shape) -> Value:
    """`boxes` are left, top, right and bottom in pixels, and `batch` has the image of each."""
    shape = (boxes.shape[0], *size, images.shape[3])
    sides, places = _columns(boxes, shape), []
    for axis, start, end in ((1, sides[1], sides[3]), (2, sides[0], sides[2])):
        centres = convert(_along(axis, shape), FLOAT32) + 0.5
        place = centres * ((end - start) * (1 / shape[axis])) + (start - 0.5)
        # As when the box is cut out first, pixels beyond it have no say.
        first = elementwise("floor", minimum(start, end))
        last = elementwise("ceil", maximum(start, end)) - 1
        places.append(maximum(minimum(place, last), first))
    if batch is not None:
        (batch,) = _columns(reshape(batch, (shape[0], 1)), shape)
    return _bilinear(images, batch, places[0], places[1], None)


def _inverted(matrix: Value) -> Value:
    count, rows, _ = matrix.shape
    if rows == 2:
        matrix = concat([matrix, broadcast_to(constant([0, 0, 1], FLOAT32), (count, 1, 3))], 1)
    flat = reshape(matrix, (count, 9))

    def shifted(down: int, right: int) -> Value:
        cells = [(j + down) % 3 * 3 + (i + right) % 3 for i in range(rows) for j in range(3)]
        return apply(Sample(1), flat, constant(cells, INT32))

    adjugate = shifted(1, 1) * shifted(2, 2) - shifted(1, 2) * shifted(2, 1)
    if rows == 3:  # The perspective's division cancels the determinant.
        return adjugate
    a, b, _, c, d, *_ = _columns(flat, (count, 6))
    return adjugate / (a * d - b * c)


def _columns(table: Value, shape: Shape) -> list[Value]:
    """All have the whole `shape` from the start, so that none is worth a launch of its own."""
    upright = (table.shape[0],) + (1,) * (len(shape) - 1)
    columns = (slice_axis(table, 1, n, n + 1) for n in range(table.shape[1]))
    return [broadcast_to(reshape(column, upright), shape) for column in columns]


def _along(axis: int, shape: Shape) -> Value:
    upright = (shape[axis],) + (1,) * (len(shape) - 1 - axis)
    return broadcast_to(reshape(iota(shape[axis]), upright), shape)


def _bilinear(images: Value, batch: Value | None, y: Value, x: Value, fill: Value | None) -> Value:
    _, height, width, channels = images.shape
    if not (height and width):
        raise InputError(f"cannot read pixels from images of the shape {images.shape}")
    real, levels = real_type(images.dtype, FLOAT32), reshape(images, (images.size,))
    (rows, down), (columns, right) = _taps(y, height, fill), _taps(x, width, fill)
    first = _along(3, y.shape)
    if batch is not None:
        first = first + batch * (height * width * channels)

    def level(row: tuple[Value, Value], column: tuple[Value, Value]) -> Value:
        index = row[0] * (width * channels) + (column[0] * channels + first)
        found = convert(apply(Sample(0), levels, index), real)
        return found if fill is None else where(row[1] & column[1], found, convert(fill, real))

    def mixed(near: Value, far: Value, share: Value) -> Value:
        return near + (far - near) * convert(share, real)

    upper, lower = (mixed(level(row, columns[0]), level(row, columns[1]), right) for row in rows)
    return mixed(upper, lower, down)


def _taps(place: Value, length: int, fill: Value | None) -> tuple[list[tuple[Value, Value]], Value]:
    """The two cells around each place, with whether each is inside; and the second's weight."""
    lowest, highest = (0, length - 1) if fill is None else (-1, length)
    # A NaN, which a singular matrix gives, fails the test and so lies outside.
    place = where(place > lowest, minimum(place, highest), lowest)
    below = elementwise("floor", place)
    cells = convert(below, INT32), convert(below, INT32) + 1
    last = larger(length - 1, 0)
    return [(clip(cell, 0, last), (cell >= 0) & (cell < length)) for cell in cells], place - below
