"""Reductions, and the functions that are built on them."""

import math

from tilework.core.types import FLOAT32, INT32
from tilework.graph.build.arithmetic import as_real, convert, equal, where
from tilework.graph.build.movement import Axes, axis_indices, squeeze
from tilework.graph.evaluate import known
from tilework.graph.value import Value, apply, elementwise
from tilework.ops.reduction import Monoid, Reduce

# A mean this far from zero costs a folded batch norm 3e-6 of its result.
_MOST_DEVIATIONS = 64


def widen(x: Value) -> Value:
    """`x` in the type that its sums accumulate in."""
    if x.dtype.itemsize >= 4:
        return x
    return convert(x, FLOAT32 if x.dtype.kind == "f" else INT32)


def reduce(monoid: Monoid, x: Value, axes: Axes = None, *, keepdims: bool = False) -> Value:
    """Sums and products of narrow integers are int32, and so are indices."""
    collapsed = tuple(sorted(axis_indices(axes, x.ndim)))
    if monoid in ("sum", "prod") and x.dtype.kind != "f":
        x = widen(x)
    result = apply(Reduce(monoid, collapsed), x)
    return result if keepdims else squeeze(result, collapsed)


def mean(x: Value, axes: Axes = None, *, keepdims: bool = False) -> Value:
    """A float keeps its type; the mean of integers is float32."""
    collapsed = axis_indices(axes, x.ndim)
    total = reduce("sum", as_real(x), collapsed, keepdims=keepdims)
    average = total / math.prod(x.shape[axis] for axis in collapsed)
    return convert(average, x.dtype if x.dtype.kind == "f" else FLOAT32)


def softmax(x: Value, axes: Axes = -1) -> Value:
    powers = elementwise("exp", _below_peak(x, axes))
    return convert(powers / reduce("sum", powers, axes, keepdims=True), x.dtype)


def log_softmax(x: Value, axes: Axes = -1) -> Value:
    shifted = _below_peak(x, axes)
    # The peak's 1 would round small terms away, and they are all there is to a confident loss.
    is_peak = equal(shifted, 0)
    rest = reduce("sum", where(is_peak, 0, elementwise("exp", shifted)), axes, keepdims=True)
    ties = reduce("sum", convert(is_peak, shifted.dtype), axes, keepdims=True) - 1
    return convert(shifted - elementwise("log1p", rest + ties), x.dtype)


def standardize(x: Value, axes: Axes, epsilon: float) -> Value:
    """`(x - mean) / sqrt(variance + epsilon)`, never in halves: the core of every normalisation."""
    wide = as_real(x)
    centred = wide - mean(wide, axes, keepdims=True)
    return centred / elementwise("sqrt", mean(centred * centred, axes, keepdims=True) + epsilon)


def batch_norm(
    x: Value, scale: Value, bias: Value, mean: Value, variance: Value, epsilon: float
) -> Value:
    """A product and a sum, which fold into a convolution, unless their terms would cancel."""
    factor = scale / elementwise("sqrt", variance + epsilon)
    offset = mean * factor
    if offset.is_constant and bias.is_constant:
        lost, *kept = (math.hypot(*known(part).flat) for part in (offset, scale, bias))
        if lost <= _MOST_DEVIATIONS * math.hypot(*kept):
            return x * factor + (bias - offset)
    return (x - mean) * factor + bias


def _below_peak(x: Value, axes: Axes) -> Value:
    wide = widen(x)
    return wide - reduce("max", wide, axes, keepdims=True) if x.size else wide
