"""Quantized operands, and their products on the integer primitives.

A QDQ file writes float operators between DequantizeLinear and QuantizeLinear. A product of two
dequantized operands is the integer product times both scales, so it is computed that way.
"""

import math
from dataclasses import dataclass, replace
from functools import reduce
from operator import sub

from tilework.core.symbols import hint
from tilework.core.types import FLOAT32, INT32
from tilework.graph import build as g
from tilework.graph.build.convolution import conv_nd
from tilework.graph.build.quantized import dequantized_parts
from tilework.graph.value import Value
from tilework.importers.onnx.arguments import along, one_int
from tilework.ops.contraction import MatMul
from tilework.ops.elementwise import Convert, Elementwise

# No sum of this many products of centred bytes leaves int32.
_MAX_EXACT_DEPTH = 2**31 // 255**2


@dataclass(frozen=True)
class Coded:
    """Byte codes, with a float32 scale and an int32 zero point that broadcast against them."""

    codes: Value
    scale: Value
    zero: Value

    def varies_only_along(self, *axes: int) -> bool:
        """`axes` count from the end."""
        sizes = (enumerate(part.shape, -part.ndim) for part in (self.scale, self.zero))
        return all(size == 1 or axis in axes for part in sizes for axis, size in part)

    def transposed(self) -> "Coded":
        """With the last two axes swapped."""
        parts = (self.codes, self.scale, self.zero)
        return Coded(*(g.move_axis(g.expand_dims(x, range(2 - x.ndim)), -1, -2) for x in parts))


def coded(codes: Value, scale: Value | None, zero: Value | None, axis: int = -1) -> Coded:
    """From an operator's inputs, where a vector holds a value for each index of `axis`."""

    def shaped(part: Value) -> Value:
        return along(part, axis, codes.ndim) if part.ndim <= 1 else part

    return Coded(
        codes,
        g.constant(1, FLOAT32) if scale is None else shaped(g.convert(scale, FLOAT32)),
        g.constant(0, INT32) if zero is None else shaped(g.convert(zero, INT32)),
    )


def dequantized_from(x: Value) -> Coded | None:
    parts = dequantized_parts(x)
    return parts and Coded(*parts)


def product(a: Coded, b: Coded) -> tuple[Value, Value]:
    """A matrix product's int32 accumulators, and their scale."""
    total = g.matmul_integer(a.codes, b.codes, a.zero, b.zero)
    return total, exactly("multiply", a.scale, b.scale)


def suits_product(a: Coded, b: Coded) -> bool:
    return (
        min(a.codes.ndim, b.codes.ndim) >= 2
        and a.codes.shape[-1] <= _MAX_EXACT_DEPTH
        and a.varies_only_along(-2)
        and b.varies_only_along(-1)
    )


def convolution(x: Coded, weights: Coded, window: g.Window, groups: int) -> tuple[Value, Value]:
    """The channels-last int32 accumulators of channels-first operands, and their scale."""
    image, filters = g.channels_last(x.codes), g.channels_last(weights.codes)
    x_zero, weight_zero = g.reshape(x.zero, ()), along(weights.zero, 0, 1)
    fixed_zero = one_int(x_zero) if x_zero.is_constant else 0

    def convolve(image: Value, filters: Value, window: g.Window, groups: int) -> Value:
        return g.conv_integer(image, filters, window, groups, fixed_zero, weight_zero)

    if x_zero.is_constant:
        total = conv_nd(image, filters, window, groups, convolve, fixed_zero)
    else:
        # A zero point that is measured in each run cannot be part of a kernel or a plan's key.
        border = g.convert(x_zero, image.dtype)
        padded = g.pad(image, ((0, 0), *window.padding, (0, 0)), border)
        inside = replace(window, padding=((0, 0),) * len(window.size))
        sums = g.reduce("sum", g.centre(weights.codes, weights.zero), range(1, filters.ndim))
        total = conv_nd(padded, filters, inside, groups, convolve) - x_zero * sums
    return total, exactly("multiply", g.reshape(x.scale, ()), along(weights.scale, 0, 1))


def suits_convolution(x: Coded, weights: Coded) -> bool:
    return (
        math.prod(weights.codes.shape[1:]) <= _MAX_EXACT_DEPTH
        and x.varies_only_along()
        and weights.varies_only_along(-weights.codes.ndim)
    )


def to_real(total: Value, scale: Value, bias: Value | None = None) -> Value:
    real = exactly("multiply", *sharing_a_table(g.convert(total, FLOAT32), scale))
    return real if bias is None else exactly("add", real, g.widen(bias))


def sharing_a_table(real: Value, scale: Value) -> tuple[Value, Value]:
    """The same two values. If `real` is a product's accumulators and `scale` is measured in each
    run, the scale and the zero points' terms come from one table, so that one step has buffers
    enough to multiply and rescale.
    """
    if real.op != Convert(FLOAT32) or scale.dtype != FLOAT32 or scale.is_constant:
        return real, scale
    total, terms = real.inputs[0], []
    count = hint(total.size)
    while total.op == Elementwise("subtract") and hint(total.inputs[1].size) < count:
        total, term = total.inputs
        terms.append(term)
    if not isinstance(total.op, MatMul) or not terms or hint(scale.size) >= count:
        return real, scale
    parts = [g.bitcast(scale, INT32), *terms]
    table, start = g.concat([g.reshape(part, (-1,)) for part in parts], 0), 0
    for index, part in enumerate(parts):
        parts[index] = g.reshape(g.slice_axis(table, 0, start, start + part.size), part.shape)
        start += part.size
    return g.convert(reduce(sub, parts[1:], total), FLOAT32), g.bitcast(parts[0], FLOAT32)


def requantize(total: Value, scale: Value, y_scale: Value, y_zero: Value) -> Value:
    """ONNX rescales in float32, and rounds ties to even."""
    steps = to_real(total, exactly("divide", scale, along(g.widen(y_scale), -1, 1)))
    return g.saturate(g.elementwise("round_even", steps), along(y_zero, -1, 1), y_zero.dtype)


def exactly(function: str, a: g.Operand, b: g.Operand) -> Value:
    """Rounded on its own, so that the codes that follow are the same on every device."""
    return g.elementwise(f"{function}_exactly", a, b)
