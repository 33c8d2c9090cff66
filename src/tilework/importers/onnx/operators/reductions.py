"""Operators that collapse axes, running totals, and the softmax family."""

import math
from collections.abc import Callable
from functools import partial

from tilework.core.types import INT64, extremes
from tilework.graph import build as g
from tilework.graph.build import totals
from tilework.graph.build.scan import Running, cumulative
from tilework.graph.value import Value
from tilework.importers.onnx.arguments import Ints, ints, one_int
from tilework.importers.onnx.operators.generators import counting
from tilework.importers.onnx.registry import operator
from tilework.ops.reduction import Monoid

#: Collapses the given axes to length 1, in any type that converts to the input's.
Reducer = Callable[[Value, Ints], Value]


def _collapse(monoid: Monoid, x: Value, axes: Ints) -> Value:
    return g.reduce(monoid, x, axes, keepdims=True) if axes else x


def total(x: Value, axes: Ints) -> Value:
    return _collapse("sum", g.widen(x), axes)


def _product(x: Value, axes: Ints) -> Value:
    return _collapse("prod", g.widen(x), axes)


def _extremum(monoid: Monoid, x: Value, axes: Ints) -> Value:
    if x.size:
        return _collapse(monoid, x, axes)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return g.full(shape, extremes(x.dtype)[monoid == "min"], x.dtype)


def _mean(x: Value, axes: Ints) -> Value:
    if x.dtype.kind != "f":
        return totals.whole_mean(x, axes)
    return total(x, axes) / math.prod(x.shape[axis] for axis in axes)


def norm_1(x: Value, axes: Ints) -> Value:
    return total(g.elementwise("abs", x), axes)


def _sum_square(x: Value, axes: Ints) -> Value:
    wide = g.widen(x)
    return total(wide * wide, axes)


def norm_2(x: Value, axes: Ints) -> Value:
    if x.dtype.kind != "f":
        return totals.whole_norm(x, axes)
    return g.elementwise("sqrt", _sum_square(x, axes))


def _log_sum(x: Value, axes: Ints) -> Value:
    return g.elementwise("log", total(x, axes) if x.dtype.kind == "f" else totals.real_sum(x, axes))


def _log_sum_exp(x: Value, axes: Ints) -> Value:
    real = g.as_real(x)
    peak = _extremum("max", real, axes)
    shift = g.where(g.elementwise("abs", peak) < math.inf, peak, 0)
    return _log_sum(g.elementwise("exp", real - shift), axes) + shift


def _register_reduction(name: str, reducer: Reducer, axes_input_since: int = 18) -> None:
    @operator(name)
    def by_attribute(data: Value, *, axes: Ints = (), keepdims: bool = True) -> Value:
        collapsed = g.axis_indices(axes or None, data.ndim, "axes")
        result = g.convert(reducer(data, collapsed), data.dtype)
        return result if keepdims else g.squeeze(result, collapsed)

    @operator(name, since=axes_input_since)
    def by_input(
        data: Value,
        axes: Value | None = None,
        *,
        keepdims: bool = True,
        noop_with_empty_axes: bool = False,
    ) -> Value:
        if noop_with_empty_axes and not ints(axes):
            return g.convert(reducer(data, ()), data.dtype)
        return by_attribute(data, axes=ints(axes), keepdims=keepdims)


_register_reduction("ReduceSum", total, axes_input_since=13)
_register_reduction("ReduceProd", _product)
_register_reduction("ReduceMax", partial(_extremum, "max"))
_register_reduction("ReduceMin", partial(_extremum, "min"))
_register_reduction("ReduceMean", _mean)
_register_reduction("ReduceL1", norm_1)
_register_reduction("ReduceL2", norm_2)
_register_reduction("ReduceSumSquare", _sum_square)
_register_reduction("ReduceLogSum", _log_sum)
_register_reduction("ReduceLogSumExp", _log_sum_exp)


def _register_search(name: str, monoid: Monoid) -> None:
    @operator(name)
    def search(
        data: Value, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False
    ) -> Value:
        if not select_last_index:
            return g.convert(g.reduce(monoid, data, axis, keepdims=keepdims), INT64)
        from_end = g.reduce(
            monoid, g.slice_axis(data, axis, None, None, -1), axis, keepdims=keepdims
        )
        return g.convert(data.shape[axis] - 1 - from_end, INT64)


_register_search("ArgMax", "argmax")
_register_search("ArgMin", "argmin")


def _register_running(name: str, monoid: Running) -> None:
    @operator(name)
    def running(x: Value, axis: Value, *, exclusive: bool = False, reverse: bool = False) -> Value:
        wide = cumulative(monoid, x, one_int(axis), exclusive=exclusive, reverse=reverse)
        return g.convert(wide, x.dtype)


_register_running("CumSum", "sum")
_register_running("CumProd", "prod")


def _hardmax(x: Value, axes: Ints) -> Value:
    """`axes` are neighbours."""
    if not x.size:
        return x
    first, last = axes[0], axes[-1] + 1
    shape = x.shape[first:last] + (1,) * (x.ndim - last)
    places = g.reshape(counting(math.prod(shape)), shape)
    return g.convert(g.equal(_collapse("argmax", x, axes), places), x.dtype)


def _register_softmax(name: str, function: Reducer) -> None:
    @operator(name)
    def over_the_last_axes(x: Value, *, axis: int = 1) -> Value:
        return function(x, tuple(range(g.axis_index(axis, x.ndim), x.ndim)))

    @operator(name, since=13)
    def over_one_axis(x: Value, *, axis: int = -1) -> Value:
        return function(x, (g.axis_index(axis, x.ndim),))


_register_softmax("Softmax", g.softmax)
_register_softmax("LogSoftmax", g.log_softmax)
_register_softmax("Hardmax", _hardmax)
