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
from tilework.core.symbols import is_open
from tilework.core.types import FLOAT32, INT32, INT64, UINT32, Array, DType, Shape, element_type
from tilework.graph import build as g
from tilework.graph.build import totals
from tilework.graph.build.scan import Running, cumulative
from tilework.ops.reduction import Monoid

Axes = int | tuple[int, ...] | None

_QUOTIENT_BITS = 62


def sum(
    x: TensorLike,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    dtype: DTypeLike | None = None,
    out_quant: Quant | None = None,
) -> Tensor:
    """Floats keep their type, and halves accumulate in float32. Integers and bools give int64.

    With a `dtype`, `x` is converted to it and the result has it, so "int32" wraps at 32 bits.
    """
    return _call("sum", x, axis, keepdims, out_quant, dtype)


def mean(
    x: TensorLike, axis: Axes = None, *, keepdims: bool = False, out_quant: Quant | None = None
) -> Tensor:
    """The mean of plain integers is float32, and that of nothing is NaN."""
    return _call("mean", x, axis, keepdims, out_quant)


def prod(
    x: TensorLike,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    dtype: DTypeLike | None = None,
    out_quant: Quant | None = None,
) -> Tensor:
    """The product, with the types of `sum`."""
    return _call("prod", x, axis, keepdims, out_quant, dtype)


def sum_square(
    x: TensorLike,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    dtype: DTypeLike | None = None,
    out_quant: Quant | None = None,
) -> Tensor:
    """The sum of the squares, with the types of `sum`."""
    return _call("sum_square", x, axis, keepdims, out_quant, dtype)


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


def cumsum(x: TensorLike, axis: int | None = None, *, dtype: DTypeLike | None = None) -> Tensor:
    """Running sums, with the types of `sum`. Without an axis, `x` is flattened."""
    return call("cumsum", _running, {"x": x}, monoid="sum", axis=axis, dtype=_asked(dtype))


def cumprod(x: TensorLike, axis: int | None = None, *, dtype: DTypeLike | None = None) -> Tensor:
    """Running products, with the types of `sum`. Without an axis, `x` is flattened."""
    return call("cumprod", _running, {"x": x}, monoid="prod", axis=axis, dtype=_asked(dtype))


def _asked(dtype: DTypeLike | None) -> DType | None:
    return None if dtype is None else element_type(dtype)


def _call(
    kind: str,
    x: TensorLike,
    axis: Axes,
    keepdims: bool,
    out_quant: Quant | None,
    dtype: DTypeLike | None = None,
) -> Tensor:
    options = {"kind": kind, "axis": axis, "keepdims": bool(keepdims), "out_quant": out_quant}
    return call(kind, _reduce, {"x": x}, dtype=_asked(dtype), **options)


def _call_index(kind: str, x: TensorLike, axis: Axes, keepdims: bool, dtype: DTypeLike) -> Tensor:
    options = {"kind": kind, "axis": axis, "keepdims": bool(keepdims), "dtype": element_type(dtype)}
    return call(kind, _index, {"x": x}, **options)


def _reduce(
    x: Term, *, kind: str, axis: Axes, keepdims: bool, out_quant: Quant | None, dtype: DType | None
) -> Term:
    axes = g.axis_indices(axis, x.value.ndim)
    shape = tuple(
        1 if index in axes else size
        for index, size in enumerate(x.value.shape)
        if keepdims or index not in axes
    )
    if x.quant is None:
        if out_quant is not None:
            raise InputError("out_quant is for a quantized x; for others, use tw.quantize")
        if dtype is not None:
            result = g.convert(_plain(kind, g.cast(x.value, dtype), axes), dtype)
        elif x.value.dtype.kind == "f" or kind in ("min", "max"):
            result = _plain(kind, x.value, axes)
        else:
            result = _of_integers(kind, x.value, axes)
        return Term(g.reshape(result, shape))
    if dtype is not None:
        raise InputError("dtype is for a plain x; the result of a quantized one has its type")
    mixes_channels = channel_axis(x) in axes
    if mixes_channels and out_quant is None:
        raise InputError("out_quant is needed to reduce over channels that have their own scales")
    kept = None if mixes_channels else _surviving_quant(x, () if keepdims else axes)
    target = check_quant(
        kept if out_quant is None else out_quant, shape, x.value.dtype, "out_quant"
    )
    # The squares of wide codes may pass 64 bits. None of them cancel, so floats lose little.
    if mixes_channels or kind == "prod" or (kind == "sum_square" and x.value.dtype.itemsize >= 4):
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


def _of_integers(kind: str, x: g.Value, axes: Shape) -> g.Value:
    """As `_plain`, but nothing wraps short of 64 bits."""
    if kind == "mean":
        return totals.real_sum(x, axes) / math.prod(x.shape[axis] for axis in axes)
    if kind == "prod":
        return g.convert(totals.exact_product(x, axes), INT64)
    terms = totals.exact_squares(x) if kind == "sum_square" else x
    return g.convert(totals.exact_sum(terms, axes), INT64)


def _surviving_quant(x: Term, dropped: Shape) -> Quant | None:
    channels = channel_axis(x)
    if channels is None:
        return x.quant
    return on_axis(x.quant, channels - len([axis for axis in dropped if axis < channels]))


def _sum_of_codes(kind: str, codes: g.Value, quant: Quant, axes: Shape) -> g.Value:
    """A real sum, mean or sum of squares. Integers are added, so every device gets the same."""
    scale, zero = quant.arrays(codes.ndim)
    count = math.prod(codes.shape[axis] for axis in axes)
    exponent = 2 if kind == "sum_square" else 1
    centred = g.centre(codes, zero)
    total = totals.real_sum(centred if exponent == 1 else totals.exact_squares(centred), axes)
    factor = _quotient(scale**exponent, count if kind == "mean" and count else 1)
    return g.elementwise("multiply_exactly", total, factor)


def _quotient(scale: Array, count: int) -> g.Operand:
    """`scale / count`, as float32. Int64 keeps the digits of a double where the count is open."""
    if not is_open(count):
        return np.asarray(scale / count)
    fraction, exponent = np.frexp(scale)
    rounded = g.convert(g.constant(np.ldexp(fraction, _QUOTIENT_BITS), INT64) / count, FLOAT32)
    share = g.elementwise("multiply_exactly", rounded, 2.0**-_QUOTIENT_BITS)
    return g.elementwise("multiply_exactly", share, np.asarray(np.ldexp(1.0, exponent)))


def _index(x: Term, *, kind: Monoid, axis: int | None, keepdims: bool, dtype: DType) -> g.Value:
    if dtype not in (INT64, INT32, UINT32):
        raise InputError(f"dtype must be int64, int32 or uint32, not {dtype}")
    axes = g.axis_indices(None if axis is None else g.axis_index(axis, x.value.ndim), x.value.ndim)
    ordered = real(x) if channel_axis(x) in axes else x.value
    return g.convert(g.reduce(kind, ordered, axes, keepdims=keepdims), dtype)


def _running(x: Term, *, monoid: Running, axis: int | None, dtype: DType | None) -> g.Value:
    value = real(x)
    if axis is None:
        value, axis = g.reshape(value, (value.size,)), 0
    if dtype is not None:
        value = g.cast(value, dtype)
    elif value.dtype.kind != "f":
        length = value.shape[g.axis_index(axis, value.ndim)]
        value, dtype = g.convert(value, totals.accumulator(monoid, value, length)), INT64
    return g.convert(cumulative(monoid, value, axis), value.dtype if dtype is None else dtype)
