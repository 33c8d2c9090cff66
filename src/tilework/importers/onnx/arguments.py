"""The kinds of attribute that operators declare, and readers of inputs that decide a shape."""

from typing import NewType

from tilework.core.errors import InputError
from tilework.core.types import FLOAT64
from tilework.graph import build as g
from tilework.graph.value import Value
from tilework.importers.limits import MAX_LAYERS, check_limit, check_shape

Ints = tuple[int, ...]
Floats = tuple[float, ...]
Strings = tuple[str, ...]
#: The number of a type, which may be a narrow float.
TypeCode = NewType("TypeCode", int)


def ints(value: Value | None) -> Ints:
    """The content of an input such as `axes` or `pads`; none if it is absent."""
    return () if value is None else tuple(g.known_sizes(_limited(value)))


def floats(value: Value | None) -> Floats:
    return tuple(
        float(number) for number in (() if value is None else g.known(_limited(value)).flat)
    )


def one_int(value: Value) -> int:
    return ints(scalar(value))[0]


def shape_of(value: Value) -> Ints:
    """The content of an input that is the shape of a tensor yet to be made."""
    shape = ints(value)
    if any(size < 0 for size in shape):
        raise InputError(f"the shape {list(shape)} has a negative size")
    check_shape(shape)
    return shape


def scalar(value: Value) -> Value:
    """Files write a scalar with no axes, or with one element."""
    return g.reshape(value, ())


def along(vector: Value, axis: int, rank: int) -> Value:
    """Shapes a scalar, or a value for each index of `axis`, to broadcast against a tensor."""
    if vector.size == 1:
        return scalar(vector)
    return g.reshape(vector, (vector.size, *[1] * (rank - 1 - g.axis_index(axis, rank))))


def as_exact_real(x: Value) -> Value:
    """`x` as a float that has room for its digits, which a float32 lacks for a wide integer."""
    return g.convert(x, FLOAT64) if x.dtype.kind in "iu" and x.dtype.itemsize >= 4 else g.as_real(x)


def _limited(value: Value) -> Value:
    check_limit(value.size, MAX_LAYERS, "values that decide a shape")
    return value
