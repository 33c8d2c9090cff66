"""Matrix products and convolutions. They give accumulators: float32, or int32 for bytes."""

import math
from dataclasses import replace

from tilework.core.errors import InputError
from tilework.core.symbols import same
from tilework.core.types import BYTES, INT16, INT32, Shape
from tilework.graph.build.arithmetic import convert
from tilework.graph.build.blocks import block_product
from tilework.graph.build.movement import (
    broadcast_to,
    expand_dims,
    full,
    move_axis,
    pad,
    reshape,
    squeeze,
)
from tilework.graph.build.pooling import Window, sum_pool
from tilework.graph.build.reduction import reduce
from tilework.graph.evaluate import known
from tilework.graph.value import Operand, Value, apply, as_value
from tilework.ops.contraction import Conv, MatMul
from tilework.ops.elementwise import Convert

_NO_PADDING = ((0, 0), (0, 0))


def matmul(a: Value, b: Value) -> Value:
    """NumPy's `matmul`. Integers wider than a byte accumulate as `reduce` sums them."""
    if not a.ndim or not b.ndim:
        raise InputError(f"a {a.shape} and b {b.shape} must each have an axis")
    if b.ndim == 1:
        return squeeze(matmul(a, expand_dims(b, 1)), -1)
    if a.ndim == 1:
        return squeeze(matmul(expand_dims(a, 0), b), -2)
    if a.dtype == b.dtype and a.dtype.kind in "iu" and a.dtype not in BYTES:
        MatMul().infer(a.form._replace(dtype=BYTES[0]), b.form._replace(dtype=BYTES[0]))
        wide = INT32 if a.dtype.itemsize < 4 else a.dtype
        terms = expand_dims(convert(a, wide), -1) * expand_dims(convert(b, wide), -3)
        return reduce("sum", terms, -2)
    product = block_product(a, b)
    return apply(MatMul(), a, b) if product is None else product


def matmul_integer(a: Value, b: Value, a_zero: Operand = 0, b_zero: Operand = 0) -> Value:
    """`(a - a_zero) @ (b - b_zero)` for bytes, exactly, with the zero points out of the loop.

    `a_zero` is a scalar or `[..., M, 1]`; `b_zero` is a scalar, `[N]` or `[..., 1, N]`.
    """
    if a.dtype not in BYTES or b.dtype not in BYTES:
        raise InputError(f"a and b must be int8 or uint8, not {a.dtype} and {b.dtype}")
    if b.ndim == 1:
        return squeeze(matmul_integer(a, expand_dims(b, 1), a_zero, b_zero), -1)
    if a.ndim == 1 and b.ndim:
        return squeeze(matmul_integer(expand_dims(a, 0), b, a_zero, b_zero), -2)
    total = matmul(a, b)
    za, zb = _zero_point(a_zero), _zero_point(b_zero)
    if za is not None and a.shape[-2] == 1 and not b.is_constant:
        # The column sums would read `b` a second time, and reading it is all the work.
        right = convert(b, INT32) if zb is None else convert(b, INT32) - zb
        return reduce("sum", move_axis(convert(a, INT32) - za, -1, -2) * right, -2, keepdims=True)
    if za is not None:
        column_sums = reduce("sum", b, -2, keepdims=True)
        centred = column_sums if zb is None else column_sums - zb * a.shape[-1]
        total = total - _spread(za, centred.shape) * centred
    if zb is not None:
        total = total - zb * reduce("sum", a, -1, keepdims=True)
    return total


def conv(x: Value, weights: Value, window: Window, groups: int = 1, fill: int = 0) -> Value:
    """NHWC by OHWI, with `window.size` that of the weights."""
    op = Conv(window.stride, window.padding, window.dilation, groups, fill)
    form = op.infer(x.form, weights.form)
    if weights.size and form.size and not x.size:
        # The image is all border.
        border = pad(x, ((0, 0), *window.padding, (0, 0)), fill)
        return conv(border, weights, replace(window, padding=_NO_PADDING), groups, fill)
    return apply(op, x, weights) if weights.size else full(form.shape, 0, form.dtype)


def conv_integer(
    x: Value,
    weights: Value,
    window: Window,
    groups: int = 1,
    x_zero: int = 0,
    weight_zero: Operand = 0,
) -> Value:
    """The exact convolution of `x - x_zero` by `weights - weight_zero`, for bytes.

    `weight_zero` is a scalar or has one value for each filter.
    """
    if x.dtype not in BYTES or weights.dtype not in BYTES:
        raise InputError(f"x and weights must be int8 or uint8, not {x.dtype} and {weights.dtype}")
    total = conv(x, weights, window, groups, x_zero)
    zw = _zero_point(weight_zero)
    centred = convert(weights, INT32)
    if zw is not None:
        centred = centred - reshape(zw, (-1, 1, 1, 1))
        if isinstance(total.op, Conv) and total.op.is_depthwise(weights.form):
            total = conv(x, convert(centred, INT16), window, groups, x_zero)
        else:
            total = total - zw * _window_sums(x, window, groups, x_zero, weights.shape[0])
    return total - reduce("sum", centred, (1, 2, 3)) * x_zero if x_zero else total


def channels_last(x: Value) -> Value:
    return move_axis(x, 1, -1)


def channels_first(x: Value) -> Value:
    return move_axis(x, -1, 1)


def _window_sums(x: Value, window: Window, groups: int, fill: int, filters: int) -> Value:
    """The row sums of the im2col matrix, for each filter or, with one group, for all."""
    depth = x.shape[3] // groups
    sums = reduce("sum", reshape(x, (*x.shape[:3], groups, depth)), -1)
    if math.prod(window.size + window.stride) > 1 or not same(window.padding, _NO_PADDING):
        sums = sum_pool(sums, window, fill * depth)
    if groups == 1:
        return sums
    spread = broadcast_to(expand_dims(sums, -1), (*sums.shape, filters // groups))
    return reshape(spread, (*sums.shape[:3], filters))


def _spread(zero: Value, shape: Shape) -> Value:
    """Broadcasts a measured scalar before its conversions, which then need no step of their own."""
    if zero.is_constant or zero.ndim:
        return zero
    if isinstance(zero.op, Convert):
        return convert(_spread(zero.inputs[0], shape), zero.dtype)
    return broadcast_to(zero, shape)


def _zero_point(zero: Operand) -> Value | None:
    """As int32, or `None` if its term can be skipped."""
    value = convert(as_value(zero, INT32), INT32)
    return None if value.is_constant and not known(value).any() else value
