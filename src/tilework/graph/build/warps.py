"""Reading NHWC images between their pixels, at places that follow from matrices or boxes.

Terms have the result's whole shape from the start, so that one step computes them all.
"""

from tilework.core.errors import InputError
from tilework.core.types import FLOAT32, INT32, UINT8, Shape, real_type
from tilework.graph.build.arithmetic import convert, maximum, minimum, where
from tilework.graph.build.movement import broadcast_to, concat, reshape, slice_axis, take_clamped
from tilework.graph.value import Value, apply, at_run_time, constant, elementwise
from tilework.ops.elementwise import Truncate
from tilework.ops.movement import Broadcast, Sample
from tilework.ops.sizes import Iota


def warp(images: Value, matrix: Value, size: Shape, inverse: bool, fill: Value | None) -> Value:
    """`matrix` is `[count, 2 or 3, 3]`, and takes a source's x and y to the result's.

    One image or one matrix serves all the others. With no `fill`, the edges go on for ever.
    """
    count, rows, _ = matrix.shape
    if images.shape[0] != 1 and count not in (1, images.shape[0]):
        raise InputError(f"there are {count} matrices for {images.shape[0]} images")
    shape = (images.shape[0] if count == 1 else count, *size, images.shape[3])
    entries = reshape(matrix if inverse else _inverted(matrix), (count, 1, 1, 3 * rows))
    y, x = (convert(_along(axis, shape), FLOAT32) for axis in (1, 2))

    def product(row: int) -> Value:
        a, b, c = (slice_axis(entries, 3, n, n + 1) for n in range(3 * row, 3 * row + 3))
        return a * x + (b * y + c)

    places = [product(1), product(0)]
    if rows == 3:
        depth = product(2)
        places = [place / depth for place in places]
    return _bilinear(images, None if images.shape[0] == 1 else _along(0, shape), places, fill)


def crop_and_resize(images: Value, boxes: Value, batch: Value | None, size: Shape) -> Value:
    """`boxes` are left, top, right and bottom in pixels, and `batch` has the image of each."""
    count = boxes.shape[0]
    shape, sides = (count, *size, images.shape[3]), reshape(boxes, (count, 1, 1, 4))

    def places(axis: int) -> Value:
        start, end = (_spread(slice_axis(sides, 3, n, n + 1), shape) for n in (2 - axis, 4 - axis))
        shares = (convert(_along(axis, shape), FLOAT32) + 0.5) * (1 / max(shape[axis], 1))
        # As when the box is cut out first, pixels beyond it have no say.
        first = elementwise("floor", minimum(start, end))
        last = elementwise("ceil", maximum(start, end)) - 1
        return maximum(minimum(shares * (end - start) + (start - 0.5), last), first)

    if batch is not None:
        batch = _spread(reshape(batch, (count, 1, 1, 1)), shape)
    return _bilinear(images, batch, [places(1), places(2)], None)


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


def _spread(x: Value, shape: Shape) -> Value:
    """If it were left a constant, all that follows from it would be tables of the whole shape."""
    return broadcast_to(x, shape) if 0 in shape else at_run_time(Broadcast(shape), x)


def _along(axis: int, shape: Shape) -> Value:
    """Each element's place on an axis."""
    counts = at_run_time(Iota(0, shape[axis]), constant(0, INT32))
    return broadcast_to(reshape(counts, (shape[axis],) + (1,) * (len(shape) - 1 - axis)), shape)


def _bilinear(images: Value, batch: Value | None, places: list[Value], fill: Value | None) -> Value:
    """`places` are y and x. Bytes stay bytes, and other types become floats."""
    count, height, width, channels = images.shape
    if not (count and height and width):
        raise InputError(f"cannot read pixels from images of the shape {images.shape}")
    # A NaN, which a singular matrix gives, fails each test and so lies outside.
    if fill is None:
        pairs = zip(places, (height, width), strict=True)
        y, x = (where(at > 0, minimum(at, length - 1), 0) for at, length in pairs)
    else:
        y, x = places
        touches = (y > -1) & (y < height) & (x > -1) & (x < width)
        y, x = (where(touches, at, 0) for at in places)
    pixels, corners = reshape(images, (count * height * width, channels)), []
    columns, real = _neighbours(x, width), real_type(images.dtype, FLOAT32)
    for row, has_row in _neighbours(y, height):
        first = (row if batch is None else row + batch * height) * width
        for column, has_column in columns:
            found = apply(Sample(0), pixels, first + column)
            found = found if fill is None else where(has_row & has_column, found, fill)
            corners.append(convert(found, real))

    down, right = (convert(at - elementwise("floor", at), real) for at in (y, x))
    a, b, c, d = corners
    upper, lower = a + (b - a) * right, c + (d - c) * right
    mixed = upper + (lower - upper) * down
    if images.dtype == UINT8:
        mixed = apply(Truncate(UINT8), mixed + 0.5)
    return mixed if fill is None else where(touches, mixed, convert(fill, mixed.dtype))


def _neighbours(places: Value, length: int) -> list[tuple[Value, Value]]:
    """The cells on both sides of each place, and whether the axis has them."""
    # A place that is on a pixel reads no other, so that a NaN spreads no further.
    low, high = (apply(Truncate(INT32), elementwise(side, places)) for side in ("floor", "ceil"))
    return [(low, low >= 0), (high, high < length)]
