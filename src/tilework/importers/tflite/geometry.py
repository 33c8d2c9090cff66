"""Shapes, axes and windows, as TFLite's operands and options give them."""

from collections.abc import Sequence

import numpy as np

from tilework.core.errors import InputError, UnsupportedError
from tilework.core.types import INT32, Array, Shape
from tilework.graph import build as g
from tilework.graph.build import Value
from tilework.importers.limits import check_limit, check_shape
from tilework.importers.tracing import count_generated

SAME, VALID = 0, 1

MAX_LISTED = 100_000
# A table of positions goes through a few arrays of its size before it is done.
_WORKING_COPIES = 4


def integers(operand: Value) -> list[int]:
    """The content of an operand that gives sizes, axes or offsets."""
    if operand.dtype.kind not in "iu":
        raise InputError(f"sizes and axes must be integers, not {operand.dtype}")
    check_limit(operand.size, MAX_LISTED, "sizes or axes")
    return g.known(operand).ravel().tolist()


def integer(operand: Value) -> int:
    if operand.size != 1:
        raise InputError(f"one integer is needed, not {operand.form}")
    return integers(operand)[0]


def shape_of(operand: Value) -> Shape:
    """The shape that an operand lists, within the limits."""
    shape = tuple(integers(operand))
    if min(shape, default=0) < 0:
        raise InputError(f"the shape {list(shape)} has a negative size")
    check_shape(shape)
    return shape


def positions(count: int) -> Array:
    """`np.arange`, within the limits."""
    count_generated(count * _WORKING_COPIES)
    return np.arange(count)


def indices_within(indices: Value, lengths: int | Sequence[int]) -> Value:
    """Int32 indices below `lengths`. Unlike ONNX's, negative ones are out of range too."""
    if indices.dtype.kind != "i":
        raise InputError(f"indices must be signed integers, not {indices.dtype}")
    wide = g.widen(indices)
    message = f"an index is out of range for the length {lengths}"
    return g.convert(g.require(wide, (wide >= 0) & (wide < np.array(lengths)), message), INT32)


def along(table: Array, axis: int, rank: int) -> Array:
    """A vector, shaped to broadcast along one axis."""
    return table.reshape((-1,) + (1,) * (rank - 1 - axis))


def window(
    padding: int, x: Value, size: Sequence[int], stride: Shape, dilation: Shape | None = None
) -> g.Window:
    """A window over the image of `x`, with the schema's `padding`."""
    dilation = dilation or (1,) * len(stride)
    if x.ndim != len(stride) + 2 or min(*size, *stride, *dilation) < 1:
        raise InputError(
            f"a window of {tuple(size)} with the stride {stride} and the dilation {dilation} "
            f"does not suit the shape {x.shape}"
        )
    if padding == VALID:
        return g.Window(tuple(size), stride, ((0, 0),) * len(stride), dilation)
    if padding != SAME:
        raise UnsupportedError(f"the padding number {padding}")
    image = x.shape[1:-1]
    widths = g.same_padding(image, size, stride, dilation)
    padded = (length + sum(pair) for length, pair in zip(image, widths, strict=True))
    check_shape((x.shape[0], *padded, x.shape[-1]))
    return g.Window(tuple(size), stride, widths, dilation)
