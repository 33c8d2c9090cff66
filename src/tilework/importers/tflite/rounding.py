"""From accumulators and real values to an output's codes, rounded as LiteRT rounds them."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from tilework.core.errors import UnsupportedError
from tilework.core.fixed_point import round_away
from tilework.core.types import FLOAT32, INT16, INT32, INT64, UINT32, Array, DType, extremes
from tilework.graph import build as g
from tilework.graph.build import Operand, Value
from tilework.importers.tflite import sixteen
from tilework.importers.tflite.consistency import check_symmetric
from tilework.importers.tflite.model import Node, Tensor

Bounds = tuple[int | None, int | None]

UNBOUNDED: Bounds = (None, None)
#: The fused activations that clamp, by the schema's numbers: NONE, RELU, RELU_N1_TO_1, RELU6.
CLAMPS: dict[int, Bounds] = {0: UNBOUNDED, 1: (0, None), 2: (-1, 1), 3: (0, 6)}

# `scale_once` holds a product as 11 whole bits and 21 fractional ones, and two further words.
_POINT = 21


def fused_bounds(node: Node) -> Bounds:
    activation = node.options.fused_activation_function
    if activation not in CLAMPS:
        raise UnsupportedError(f"the fused activation number {activation}")
    return CLAMPS[activation]


def activate(node: Node, x: Value) -> Value:
    """Applies the node's fused activation to real values."""
    return g.clip(x, *fused_bounds(node))


def compute(node: Node, function: str, *operands: Operand) -> Value:
    """An element-wise function, correctly rounded and unfused if the node needs that."""
    values = g.as_values(*operands)
    if not node.is_exact or values[0].dtype != FLOAT32:
        return g.elementwise(function, *values)
    if function == "subtract":
        return g.elementwise("add_exactly", values[0], -values[1])
    return g.elementwise(f"{function}_exactly", *values)


def code_limits(output: Tensor, bounds: Bounds) -> tuple[int, int]:
    """The codes of two real bounds, within the output's type."""
    ends = extremes(output.dtype)
    with np.errstate(over="ignore"):
        lowest, highest = (
            end if bound is None else output.zero + round_away(np.float32(bound) / output.scale)
            for bound, end in zip(bounds, ends, strict=True)
        )
    return int(max(lowest, ends[0])), int(min(highest, ends[1]))


def to_codes(steps: Value, output: Tensor, bounds: Bounds = UNBOUNDED) -> Value:
    """The codes of whole multiples of the output's scale."""
    return g.saturate(steps, output.zero, output.dtype, code_limits(output, bounds))


def requantize(acc: Value, real: ArrayLike, output: Tensor, bounds: Bounds = UNBOUNDED) -> Value:
    """The codes of `acc * real` by the two-step stage."""
    return to_codes(acc if np.all(real == 1) else g.rescale(acc, real), output, bounds)


def quantize(x: Value, scale: Operand, zero: Operand, dtype: DType) -> Value:
    """Codes for real values. Unlike ONNX's, ties go away from zero."""
    steps = g.elementwise("divide_exactly", x, g.as_value(scale, FLOAT32))
    return g.saturate(g.elementwise("round_away", steps), zero, dtype)


def scale_once(acc: Value, real: ArrayLike) -> Value:
    """`round_half_away(float64(acc) * real)` in 32-bit words; beyond 511 it may saturate.

    The product is exact. Float64 would round it to 53 bits first, which only matters where that
    lifts it onto a tie, so half a unit of that last place is added before the one rounding.
    """
    if acc.dtype == INT64:
        return sixteen.scale_once(acc, real)
    factor = np.minimum(np.asarray(real, np.float64), 2.0 ** (30 - _POINT))
    shift = np.maximum(np.frexp(factor)[1] + _POINT, 0)
    rest, upper = np.modf(np.ldexp(factor, _POINT + 32 - shift))
    upper, lower = upper.astype(UINT32), np.ldexp(rest, 32).astype(UINT32)

    shifted = g.elementwise("saturating_shift_left", acc, shift)
    size = g.bitcast(g.elementwise("abs", shifted), UINT32)
    high = g.elementwise("multiply_high", size, upper)
    whole = high >> _POINT
    half_unit = g.where(
        whole > 0,
        2**31 >> g.elementwise("leading_zeros", whole | 1),
        g.convert(size * lower >= 3 << 30, UINT32),
    )
    below = g.elementwise("multiply_high", size, lower) + half_unit
    carry = g.convert(size * upper + below < below, UINT32)
    rounded = g.bitcast((high + carry + (1 << _POINT - 1)) >> _POINT, INT32)
    return g.where(acc < 0, -rounded, rounded)


def look_up(x: Value, function: Callable[[Value], Value]) -> Value:
    """A function of codes, as a table that is worked out on the host."""
    lowest, highest = map(int, extremes(x.dtype))
    table = function(g.constant(np.arange(lowest, highest + 1), x.dtype))
    return g.take_clamped(table, g.centre(x, lowest))


def tabulate(node: Node, x: Value, function: Callable[[Array], Array]) -> Value:
    """The codes of a float32 function of the real values of codes."""
    source, output = node.input(), node.output
    if x.dtype == INT16:
        check_symmetric(source, output)
        return sixteen.interpolate(x, function, source.scale, 0, output.scale)

    def table(codes: Value) -> Value:
        with np.errstate(all="ignore"):
            real = function(g.known(g.dequantize(codes, source.scale, source.zero)))
            steps = round_away(real * (1 / output.scale))
        return to_codes(g.constant(steps, FLOAT32), output)

    return look_up(x, table)


def as_float32(function: Callable[[Array], Array], x: Array) -> Array:
    """A correctly rounded function: NumPy's own float32 ones differ between processors."""
    return function(x.astype(np.float64)).astype(FLOAT32)
