"""Shapes, axes and windows, as TFLite's operands and options give them."""

from collections.abc import Sequence

from tilework.core.errors import InputError, UnsupportedError
from tilework.core.symbols import is_open
from tilework.core.types import INT32, Shape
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
    return g.known_sizes(operand)


def integer(operand: Value) -> int:
    if operand.size != 1:
        raise InputError(f"one integer is needed, not {operand.form}")
    return integers(operand)[0]


def shape_of(operand: Value) -> Shape:
    """The shape that an operand lists, within the limits."""
    shape = tuple(integers(operand))
    if any(size < 0 for size in shape):
        raise InputError(f"the shape {list(shape)} has a negative size")
    check_shape(shape)
    return shape


def positions(count: int) -> Value:
    """Int32 numbers from 0, within the limits."""
    if not is_open(count):
        count_generated(count * _WORKING_COPIES)
    return g.iota(count)


def indices_within(indices: Value, lengths: int | Sequence[int]) -> Value:
    """Int32 indices below `lengths`. Unlike ONNX's, negative ones are out of range too."""
    if indices.dtype.kind != "i":
        raise InputError(f"indices must be signed integers, not {indices.dtype}")
    wide = g.widen(indices)
    each = lengths if isinstance(lengths, Sequence) else [lengths]
    # A plan serves many lengths, so its message cannot name an open one.
    axes = "its axis" if any(map(is_open, each)) else f"the length {lengths}"
    fits = (wide >= 0) & (wide < g.constant(lengths, wide.dtype))
    return g.convert(g.require(wide, fits, f"an index is out of range for {axes}"), INT32)


def along(vector: Value, axis: int, rank: int) -> Value:
    """Shapes a vector to broadcast along one axis."""
    return g.reshape(vector, (vector.size,) + (1,) * (rank - 1 - axis))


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
