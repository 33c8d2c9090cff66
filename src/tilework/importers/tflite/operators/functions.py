"""Element-wise functions of one tensor."""

import numpy as np

from tilework.core.fixed_point import quantize_multiplier
from tilework.core.types import FLOAT32, INT8, INT16, INT32, Array, extremes
from tilework.graph import build as g
from tilework.graph.build import Value
from tilework.importers.tflite import gemmlowp, rounding
from tilework.importers.tflite.model import Node
from tilework.importers.tflite.registry import FLOAT, INDICES, SIXTEEN, operator
from tilework.importers.tflite.rounding import as_float32, compute

_PLAIN = {"SIN": "sin", "COS": "cos", "FLOOR": "floor", "CEIL": "ceil", "ROUND": "round_even"}
_ROOT_HEADROOM = 20


@operator("SIN", FLOAT)
@operator("COS", FLOAT)
@operator("FLOOR", FLOAT)
@operator("CEIL", FLOAT)
@operator("ROUND", FLOAT)
def plain(node: Node, x: Value) -> Value:
    return g.elementwise(_PLAIN[node.operator], x)


@operator("NEG", (*FLOAT, "int8", *INDICES, *SIXTEEN))
def negative(node: Node, x: Value) -> Value:
    """LiteRT negates codes as they are, whatever their zero point."""
    return -x


@operator("SIGN", (*FLOAT, "float64", "int32"))
def sign(node: Node, x: Value) -> Value:
    """Zero and NaN are their own signs."""
    return g.where(x > 0, 1, g.where(x < 0, -1, x))


@operator("ABS", (*FLOAT, "int8", "int32", *SIXTEEN))
def absolute(node: Node, x: Value) -> Value:
    if not node.input().is_coded:
        return g.elementwise("abs", x)
    steps = g.elementwise("abs", g.centre(x, node.input().zero))
    return rounding.requantize(steps, node.input().step / node.output.step, node.output)


@operator("SQUARE", FLOAT)
def square(node: Node, x: Value) -> Value:
    return compute(node, "multiply", x, x)


@operator("EXP", (*FLOAT, "int8", *SIXTEEN))
def exp(node: Node, x: Value) -> Value:
    if x.dtype == FLOAT32:
        return g.elementwise("exp", x)
    return rounding.tabulate(node, x, lambda real: as_float32(np.exp, real))


@operator("LOG", (*FLOAT, "int8", *SIXTEEN))
def log(node: Node, x: Value) -> Value:
    def logarithm(real: Array) -> Array:
        least = (extremes(x.dtype)[0] - node.output.zero) * node.output.scale
        return np.where(real > 0, as_float32(np.log, real), np.float32(least))

    return g.elementwise("log", x) if x.dtype == FLOAT32 else rounding.tabulate(node, x, logarithm)


@operator("SQRT", (*FLOAT, "int8", *SIXTEEN))
def root(node: Node, x: Value) -> Value:
    if x.dtype == FLOAT32:
        return compute(node, "sqrt", x)
    source, output = node.input(), node.output

    def table(codes: Value) -> Value:
        real = g.elementwise("sqrt_exactly", g.dequantize(codes, source.scale, source.zero))
        # LiteRT truncates here.
        return rounding.to_codes(g.elementwise("divide_exactly", real, output.scale), output)

    return rounding.look_up(_not_negative(node, x), table)


@operator("RSQRT", (*FLOAT, "int8", *SIXTEEN))
def inverse_root(node: Node, x: Value) -> Value:
    if x.dtype == FLOAT32:
        return compute(node, "divide", 1, compute(node, "sqrt", x))
    source, output = node.input(), node.output
    if x.dtype == INT16:
        most = extremes(INT16)[1] * output.scale
        return rounding.tabulate(
            node, _not_negative(node, x), lambda real: np.where(real > 0, 1 / np.sqrt(real), most)
        )
    multiplier, shift = quantize_multiplier(1 / (np.sqrt(source.step) * output.step))

    def table(codes: Value) -> Value:
        steps = g.relu(g.centre(codes, source.zero))
        inverse, places = gemmlowp.inverse_root(steps)
        fine = g.scale_fixed(g.constant(1, INT32), inverse, places - _ROOT_HEADROOM)
        coarse = g.scale_fixed(fine, multiplier, shift + _ROOT_HEADROOM)
        return g.where(steps > 0, rounding.to_codes(coarse, output), extremes(INT8)[1])

    return rounding.look_up(_not_negative(node, x), table)


def _not_negative(node: Node, codes: Value) -> Value:
    """There is no code for NaN."""
    zero = node.input().zero
    if zero == extremes(codes.dtype)[0]:
        return codes
    return g.require(codes, codes >= zero, "a quantized root has a negative argument")
