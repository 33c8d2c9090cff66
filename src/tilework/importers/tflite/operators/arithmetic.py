"""Element-wise operators of two or more tensors."""

from functools import partial, reduce
from typing import Any

import numpy as np

from tilework.core.fixed_point import quantize_multiplier
from tilework.core.types import FLOAT32, INT16, INT32
from tilework.graph import build as g
from tilework.graph.build import Value
from tilework.importers.tflite import gemmlowp, rounding, sixteen
from tilework.importers.tflite.model import Node
from tilework.importers.tflite.registry import (
    CODES,
    COMPLEX,
    FLOAT,
    INDICES,
    NUMBERS,
    SIXTEEN,
    Complex,
    operator,
)
from tilework.importers.tflite.rounding import compute

_SUM_HEADROOM, _SHORT_SUM_HEADROOM, _SQUARE_HEADROOM = 20, 15, 7


@operator("ADD", FLOAT + CODES + INDICES + SIXTEEN)
def add(node: Node, a: Value, b: Value) -> Value:
    return _add_or_subtract(node, "add", a, b)


@operator("SUB", FLOAT + CODES + INDICES + SIXTEEN)
def subtract(node: Node, a: Value, b: Value) -> Value:
    return _add_or_subtract(node, "subtract", a, b)


@operator("ADD_N", FLOAT + INDICES)
def add_n(node: Node, *terms: Value) -> Value:
    return reduce(partial(compute, node, "add"), terms)


@operator("MUL", (*FLOAT, *CODES, *INDICES, "uint32", *COMPLEX, *SIXTEEN))
def multiply(node: Node, a: Value | Complex, b: Value | Complex) -> Value | Complex:
    if isinstance(a, Complex) or isinstance(b, Complex):
        return _complex_product(a, b)
    if not node.input().is_coded:
        return rounding.activate(node, compute(node, "multiply", a, b))
    first, second, output = node.input(0), node.input(1), node.output
    acc = g.centre(a, first.zero) * g.centre(b, second.zero)
    real = first.step * second.step / output.step
    return rounding.requantize(acc, real, output, rounding.fused_bounds(node))


@operator("DIV", (*FLOAT, *CODES, "int32", *SIXTEEN))
def divide(node: Node, a: Value, b: Value) -> Value:
    if not node.input().is_coded:
        return rounding.activate(node, compute(node, "divide", a, _divisor(b)))
    first, second, output = node.input(0), node.input(1), node.output
    divisor = _divisor(g.centre(b, second.zero))
    dividend = g.centre(a, first.zero) * g.clip(divisor, -1, 1)
    inverse, zeros = gemmlowp.reciprocal(g.elementwise("abs", divisor))
    headroom = gemmlowp.leading_zeros(dividend ^ dividend >> 31) - 1
    multiplier, shift = map(int, quantize_multiplier(first.step / (second.step * output.step)))
    quotient = gemmlowp.LONG.multiply(dividend << headroom, inverse)
    scaled = gemmlowp.LONG.multiply(quotient, multiplier)
    steps = gemmlowp.halve_far(scaled, headroom + (31 + shift) - zeros)
    return rounding.to_codes(steps, output, rounding.fused_bounds(node))


@operator("FLOOR_DIV", (*FLOAT, "int8", "int16", *INDICES))
def floor_divide(node: Node, a: Value, b: Value) -> Value:
    quotient = g.floor_divide(a, _divisor(b))
    if a.dtype != FLOAT32:
        return quotient
    # Python's `//` differs at the infinities.
    is_finite = g.maximum(g.elementwise("abs", a), g.elementwise("abs", b)) < np.inf
    return g.where(is_finite, quotient, a / b)


@operator("FLOOR_MOD", (*FLOAT, "int8", "int16", *INDICES))
def floor_mod(node: Node, a: Value, b: Value) -> Value:
    return g.remainder(a, _divisor(b))


@operator("POW", (*FLOAT, "int32"))
def power(node: Node, base: Value, exponent: Value) -> Value:
    if exponent.dtype == INT32:
        exponent = g.require(exponent, exponent >= 0, "an integer has a negative exponent")
    return g.power(base, exponent)


@operator("SQUARED_DIFFERENCE", (*FLOAT, "int8", "int32"))
def squared_difference(node: Node, a: Value, b: Value) -> Value:
    if not node.input().is_coded:
        difference = compute(node, "subtract", a, b)
        return compute(node, "multiply", difference, difference)
    a, b, scale = _aligned(node, a, b, _SQUARE_HEADROOM)
    difference, real = a - b, scale * scale / node.output.step
    return rounding.requantize(difference * difference, real, node.output)


@operator("MAXIMUM", NUMBERS)
def maximum(node: Node, a: Value, b: Value) -> Value:
    return g.maximum(a, b)


@operator("MINIMUM", NUMBERS)
def minimum(node: Node, a: Value, b: Value) -> Value:
    return g.minimum(a, b)


@operator("ATAN2", FLOAT)
def atan2(node: Node, y: Value, x: Value) -> Value:
    height, width = g.elementwise("abs", y), g.elementwise("abs", x)
    slope = g.where(g.equal(height, width), g.convert(width > 0, FLOAT32), height / width)
    angle = g.elementwise("atan", slope)
    angle = g.where(g.bitcast(x, INT32) < 0, np.pi - angle, angle)
    return g.where(g.bitcast(y, INT32) < 0, -angle, angle)


def _complex_product(a: Any, b: Any) -> Complex:
    real = a.real * b.real - a.imaginary * b.imaginary
    return Complex(real, a.real * b.imaginary + a.imaginary * b.real)


def _divisor(b: Value) -> Value:
    return b if b.dtype.kind == "f" else g.require(b, ~g.equal(b, 0), "an integer is divided by 0")


def _add_or_subtract(node: Node, function: str, a: Value, b: Value) -> Value:
    if not node.input().is_coded:
        return rounding.activate(node, compute(node, function, a, b))
    if a.dtype == INT16 and node.options.pot_scale_int16 and (shifts := _shifts(node)):
        a, b = (gemmlowp.halve(g.widen(x), n) for x, n in zip((a, b), shifts, strict=True))
        return rounding.to_codes(
            g.elementwise(function, a, b), node.output, rounding.fused_bounds(node)
        )
    a, b, scale = _aligned(node, a, b, _SHORT_SUM_HEADROOM if a.dtype == INT16 else _SUM_HEADROOM)
    acc, real = g.elementwise(function, a, b), scale / node.output.step
    return rounding.requantize(acc, real, node.output, rounding.fused_bounds(node))


def _shifts(node: Node) -> list[int]:
    """What takes each input to the output's scale, if all are powers of two and none is coarser."""
    *inputs, output = (
        sixteen.exponent_of(x.step) for x in (node.input(0), node.input(1), node.output)
    )
    shifts = [output - x for x in inputs if x is not None and output is not None]
    return shifts if len(shifts) == 2 and min(shifts) >= 0 and max(shifts) < 32 else []


def _aligned(node: Node, a: Value, b: Value, headroom: int) -> tuple[Value, Value, float]:
    """Both inputs in steps of one finer scale, and that scale."""
    common = 2 * float(max(node.input(0).scale, node.input(1).scale))

    def aligned(x: Value, position: int) -> Value:
        tensor = node.input(position)
        steps, ratio = g.centre(x, tensor.zero), tensor.step / common
        if ratio == 0.5:
            return steps * 2 ** (headroom - 1)
        return g.rescale(steps * 2**headroom, ratio)

    return aligned(a, 0), aligned(b, 1), common / 2**headroom
