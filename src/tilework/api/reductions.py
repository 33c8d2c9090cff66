"""Operators that collapse or run along axes, with NumPy's `axis` and `keepdims`."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tilework.api.dispatch import call
from tilework.api.promotion import real
from tilework.api.quantization import channel_axis, check_quant, encoded, on_axis
from tilework.api.tensors import Tensor, TensorLike
from tilework.api.tracing import Term
from tilework.core.errors import InputError
from tilework.core.spec import Quant
from tilework.core.types import FLOAT32, INT32, INT64, UINT32, DType, Shape, element_type, extremes
from tilework.graph import build as g
from tilework.graph.build.scan import Running, cumulative
from tilework.ops.reduction import Monoid

Axes = int | tuple[int, ...] | None


def sum(
    x: TensorLike, axis: Axes = None, *, keepdims: bool = False, out_quant: Quant | None = None
) -> Tensor:
    """Floats accumulate in float32. Narrow integers give int32, which wraps."""
    return _call("sum", x, axis, keepdims, out_quant)


def mean(
    x: TensorLike, axis: Axes = None, *, keepdims: bool = False, out_quant: Quant | None = None
) -> Tensor:
    """The mean of plain integers is float32, and that of nothing is NaN."""
    return _call("mean", x, axis, keepdims, out_quant)


def prod(
    x: TensorLike, axis: Axes = None, *, keepdims: bool = False, out_quant: Quant | None = None
) -> Tensor:
    """The product, with the types of `sum`."""
    return _call("prod", x, axis, keepdims, out_quant)


def sum_square(
    x: TensorLike, axis: Axes = None, *, keepdims: bool = False, out_quant: Quant | None = None
) -> Tensor:
    """The sum of the squares, with the types of `sum`."""
    return _call("sum_square", x, axis, keepdims, out_quant)


def min(
    x: TensorLike, axis: Axes = None, *, keepdims: bool = False, out_quant: Quant | None = None
) -> Tensor:
    """The smallest element; NaN wins."""
    return _call("min", x, axis, keepdims, out_quant)


def max(
    x: TensorLike, axis: Axes = None, *, keepdims: bool = False, out_quant: Quant | None = None
) -> Tensor:
    """The largest element; NaN wins."""
    return _call("max", x, axis, keepdims, out_quant)


def argmax(
    x: TensorLike, axis: int | None = None, *, keepdims: bool = False, dtype: DTypeLike = "int64"
) -> Tensor:
    """The index of the largest element. NaN wins, and so does the first of equals."""
    return _call_index("argmax", x, axis, keepdims, dtype)


def argmin(
    x: TensorLike, axis: int | None = None, *, keepdims: bool = False, dtype: DTypeLike = "int64"
) -> Tensor:
    """The index of the smallest element. NaN wins, and so does the first of equals."""
    return _call_index("argmin", x, axis, keepdims, dtype)


def cumsum(x: TensorLike, axis: int | None = None) -> Tensor:
    """Running sums, with the types of `sum`. Without an axis, `x` is flattened."""
    return call("cumsum", _running, {"x": x}, monoid="sum", axis=axis)


def cumprod(x: TensorLike, axis: int | None = None) -> Tensor:
    """Running products, with the types of `sum`. Without an axis, `x` is flattened."""
    return call("cumprod", _running, {"x": x}, monoid="prod", axis=axis)


def _call(kind: str, x: TensorLike, axis: Axes, keepdims: bool, out_quant: Quant | None) -> Tensor:
    options = {"kind": kind, "axis": axis, "keepdims": bool(keepdims), "out_quant": out_quant}
    return call(kind, _reduce, {"x": x}, **options)


def _call_index(kind: str, x: TensorLike, axis: Axes, keepdims: bool, dtype: DTypeLike) -> Tensor:
    options = {"kind": kind, "axis": axis, "keepdims": bool(keepdims), "dtype": element_type(dtype)}
    return call(kind, _index, {"x": x}, **options)


def _reduce(x: Term, *, kind: str, axis: Axes, keepdims: bool, out_quant: Quant | None) -> Term:
    axes = g.axis_indices(axis, x.value.ndim)
    shape = tuple(
        1 if index in axes else size
        for index, size in enumerate(x.value.shape)
        if keepdims or index not in axes
    )
    if x.quant is None:
        if out_quant is not None:
            raise InputError("out_quant is for a quantized x; for others, use tw.quantize")
        return Term(g.reshape(_plain(kind, x.value, axes), shape))
    mixes_channels = channel_axis(x) in axes
    if mixes_channels and out_quant is None:
        raise InputError("out_quant is needed to reduce over channels that have their own scales")
    kept = None if mixes_channels else _surviving_quant(x, () if keepdims else axes)
    target = check_quant(
        kept if out_quant is None else out_quant, shape, x.value.dtype, "out_quant"
    )
    if mixes_channels or kind == "prod":
        result = _plain(kind, real(x), axes)
    elif kind in ("min", "max"):
        extreme = Term(g.reshape(_plain(kind, x.value, axes), shape), kept)
        if target == kept:
            return extreme
        result = real(extreme)
    else:
        result = _sum_of_codes(kind, x.value, x.quant, axes)
    return encoded(g.reshape(result, shape), target, x.value.dtype, "out_quant")


def _plain(kind: Any, x: g.Value, axes: Shape) -> g.Value:
    """Keeps the axes, at length 1."""
    if kind == "mean":
        return g.mean(x, axes, keepdims=True)
    if kind != "sum_square":
        return g.reduce(kind, x, axes, keepdims=True)
    wide = g.widen(x)
    total = g.reduce("sum", wide * wide, axes, keepdims=True)
    return g.convert(total, x.dtype) if x.dtype.kind == "f" else total


def _surviving_quant(x: Term, dropped: Shape) -> Quant | None:
    channels = channel_axis(x)
    if channels is None:
        return x.quant
    return on_axis(x.quant, channels - len([axis for axis in dropped if axis < channels]))


def _sum_of_codes(kind: str, codes: g.Value, quant: Quant, axes: Shape) -> g.Value:
    """A real sum, mean or sum of squares. Integers are added, so every device gets the same."""
    scale, zero = quant.arrays(codes.ndim)
    count = math.prod(codes.shape[axis] for axis in axes)
    lowest, highest = extremes(codes.dtype)
    exponent = 2 if kind == "sum_square" else 1
    centred = g.centre(codes, zero)
    total = g.convert(g.reduce("sum", g.power(centred, exponent), axes, keepdims=True), FLOAT32)
    if count * (highest - lowest) ** exponent >= 2**31:
        # The integer sum is right modulo 2**32, and a float sum tells how often it wrapped.
        rough = g.reduce("sum", g.power(g.convert(centred, FLOAT32), exponent), axes, keepdims=True)
        total = total + g.elementwise("round_even", (rough - total) * 2.0**-32) * 2.0**32
    factor = scale**exponent / (count if kind == "mean" and count else 1)
    return g.elementwise("multiply_exactly", total, np.asarray(factor))


def _index(x: Term, *, kind: Monoid, axis: int | None, keepdims: bool, dtype: DType) -> g.Value:
    if dtype not in (INT64, INT32, UINT32):
        raise InputError(f"dtype must be int64, int32 or uint32, not {dtype}")
    axes = g.axis_indices(None if axis is None else g.axis_index(axis, x.value.ndim), x.value.ndim)
    ordered = real(x) if channel_axis(x) in axes else x.value
    return g.convert(g.reduce(kind, ordered, axes, keepdims=keepdims), dtype)


def _running(x: Term, *, monoid: Running, axis: int | None) -> g.Value:
    value = real(x)
    if axis is None:
        return cumulative(monoid, g.reshape(value, (value.size,)), 0)
    return cumulative(monoid, value, axis)
