"""Sums, products and means of integers that do not wrap.

They stay in 32 bits as far as the range and the number of their terms allow.
"""

import math

from tilework.core.types import BOOL, FLOAT32, INT32, INT64, DType, extremes
from tilework.graph.build.arithmetic import convert, floor_divide, maximum, where
from tilework.graph.build.movement import Axes, axis_indices, squeeze
from tilework.graph.build.pooling import Window, windows
from tilework.graph.build.reduction import reduce
from tilework.graph.evaluate import known
from tilework.graph.value import Value, apply, elementwise
from tilework.ops.elementwise import Convert
from tilework.ops.movement import Broadcast, Pad, Reshape, Slice, Transpose, Windows
from tilework.ops.reduction import FEWEST_EXACT_TERMS, Reduce

_LOW_WORD = 2**32 - 1
_MOST_INT32 = 2**31 - 1
_FOLLOWED_OPERATORS = 6
_READ_ELEMENTS = 4096


def magnitude(x: Value) -> int:
    """No element of the integers or bools `x` is further from zero."""
    lowest, highest = _bounds(x, _FOLLOWED_OPERATORS)
    return max(-lowest, highest)


def _bounds(x: Value, depth: int) -> tuple[int, int]:
    """Those that the last `depth` operators prove, or else those of the type."""
    limits = (0, 1) if x.dtype == BOOL else tuple(map(int, extremes(x.dtype)))
    ends = list(limits)
    if x.is_constant and 0 < x.size <= _READ_ELEMENTS:
        ends = [int(known(x).min()), int(known(x).max())]
    elif depth and x.inputs and x.inputs[0].dtype.kind != "f":
        if isinstance(x.op, Convert | Broadcast | Pad | Reshape | Slice | Transpose | Windows):
            ends = [end for source in x.inputs for end in _bounds(source, depth - 1)]
        elif x.op.name in ("add", "subtract", "multiply"):
            left, right = (_bounds(source, depth - 1) for source in x.inputs)
            name = x.op.name
            ends = [
                a * b if name == "multiply" else a + b if name == "add" else a - b
                for a in left
                for b in right
            ]
    may_wrap = min(ends) < limits[0] or max(ends) > limits[1]
    return (limits[0], limits[1]) if may_wrap else (min(ends), max(ends))


def accumulator(monoid: str, x: Value, count: int) -> DType:
    """int32 if that holds every "sum" or "prod" of `count` elements of `x`, else int64."""
    most = magnitude(x)
    reach = most * max(count, 1) if monoid == "sum" else most ** min(count, 32)
    return INT32 if reach <= _MOST_INT32 else INT64


def exact_sum(x: Value, axes: Axes) -> Value:
    """Keeps the axes, at length 1, and has the type of `accumulator`."""
    collapsed = tuple(sorted(axis_indices(axes, x.ndim)))
    dtype = accumulator("sum", x, _count(x, collapsed))
    terms = _MOST_INT32 // max(magnitude(x), 1)
    if dtype == INT64 and terms >= FEWEST_EXACT_TERMS:
        return apply(Reduce("sum", collapsed, terms), convert(x, INT32))
    return reduce("sum", convert(x, dtype), collapsed, keepdims=True)


def window_sums(x: Value, window: Window) -> Value:
    """`sum_pool`, with room to add as much again, as rounding a mean does."""
    total = squeeze(exact_sum(windows(x, window), window.axes), window.axes)
    return convert(total, accumulator("sum", x, 2 * math.prod(window.size)))


def exact_product(x: Value, axes: Axes) -> Value:
    """As `exact_sum`."""
    dtype = accumulator("prod", x, _count(x, axes))
    return reduce("prod", convert(x, dtype), axes, keepdims=True)


def exact_squares(x: Value) -> Value:
    wide = convert(x, accumulator("prod", x, 2))
    return wide * wide


def real_sum(x: Value, axes: Axes) -> Value:
    """The exact sum as float32, even if it is beyond int64."""
    if _fits_int64(x, axes):
        return convert(exact_sum(x, axes), FLOAT32)
    high, low = _sum_of_words(x, axes)
    # With words of one sign, their floats do not cancel.
    borrow = convert(high < 0, INT64)
    return convert(high + borrow, FLOAT32) * 2.0**32 + convert(low - (borrow << 32), FLOAT32)


def whole_mean(x: Value, axes: Axes) -> Value:
    """The exact mean, rounded toward zero, in the type of `x`. That of nothing is 0."""
    count = _count(x, axes)
    if _fits_int64(x, axes):
        return convert(exact_sum(x, axes) / count, x.dtype)
    high, low = _sum_of_words(x, axes)
    upper = floor_divide(high, count)
    rest = (high - upper * count) << 32 | low
    lower = rest / count
    floor = (upper << 32) + lower
    return floor + convert((floor < 0) & (lower * count < rest), INT64)


def whole_norm(x: Value, axes: Axes) -> Value:
    """The root of the sum of squares, rounded down, as int64. It is exact below 2**40."""
    real = convert(x, FLOAT32)
    rough = convert(elementwise("sqrt", reduce("sum", real * real, axes, keepdims=True)), INT64)
    squares = convert(exact_sum(exact_squares(x), axes), INT64)
    # One step of Newton's method. The squares may wrap, but their small difference does not.
    guess = maximum(rough, 1)
    root = guess + floor_divide(squares - guess * guess, 2 * guess)
    return where(rough < 2**40, root - convert(squares - root * root < 0, INT64), rough)


def _count(x: Value, axes: Axes) -> int:
    return math.prod(x.shape[axis] for axis in axis_indices(axes, x.ndim))


def _fits_int64(x: Value, axes: Axes) -> bool:
    count = _count(x, axes)
    return count < 2 or magnitude(x) * count < 2**63


def _sum_of_words(x: Value, axes: Axes) -> tuple[Value, Value]:
    """The sum of int64 as `high * 2**32 + low`, where `low` is from 0 to below 2**32."""
    high, low = (reduce("sum", word, axes, keepdims=True) for word in (x >> 32, x & _LOW_WORD))
    return high + (low >> 32), low & _LOW_WORD
