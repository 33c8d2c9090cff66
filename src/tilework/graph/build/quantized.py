"""Between real values, accumulators and integer codes."""

import numpy as np
from numpy.typing import ArrayLike

from tilework.core.fixed_point import quantize_multiplier
from tilework.core.types import FLOAT32, INT32, DType, extremes
from tilework.graph.build.arithmetic import clip, convert
from tilework.graph.evaluate import known
from tilework.graph.value import Operand, Value, as_value, elementwise


def scale_fixed(acc: Value, multiplier: Operand, shift: Operand) -> Value:
    """`acc * multiplier * 2**(-31 - shift)` in int32, rounding twice. Shifts run from -31 to 31."""
    right = as_value(shift, INT32)
    if not right.is_constant or (known(right) < 0).any():
        acc = elementwise("saturating_shift_left", acc, clip(-right, 0, 31))
    high = elementwise("multiply_fixed", acc, multiplier)
    return elementwise("rounding_shift_right", high, clip(right, 0, 31))


def rescale(acc: Value, real: ArrayLike) -> Value:
    """`acc * real` in int32, by the two-step fixed-point stage."""
    return scale_fixed(acc, *quantize_multiplier(real))


def saturate(
    x: Value, zero_point: Operand, dtype: DType, limits: tuple[int, int] | None = None
) -> Value:
    """The codes `x + zero_point` of whole numbers `x`, clamped to `limits` or else to the type."""
    lowest, highest = limits or extremes(dtype)
    zero = convert(as_value(zero_point, INT32), INT32)
    if dtype.itemsize >= 4:
        return convert(_add_saturating(convert(x, INT32), zero, int(lowest), int(highest)), dtype)
    # Clamping first keeps the sum from wrapping.
    return convert(clip(convert(x, INT32), lowest - zero, highest - zero) + zero, dtype)


def quantize(x: Value, scale: Operand, zero_point: Operand, dtype: DType) -> Value:
    """Codes for real values: the quotient is correctly rounded, and ties go to even."""
    divisor = convert(as_value(scale, FLOAT32), FLOAT32)
    steps = elementwise("divide_exactly", convert(x, FLOAT32), divisor)
    return saturate(elementwise("round_even", steps), zero_point, dtype)


def centre(codes: Value, zero_point: Operand) -> Value:
    """`codes - zero_point` in int32."""
    zero = convert(as_value(zero_point, INT32), INT32)
    wide = convert(codes, INT32)
    return wide if zero.is_constant and not zero.ndim and not known(zero) else wide - zero


def dequantize(codes: Value, scale: Operand, zero_point: Operand) -> Value:
    """The float32 values of codes."""
    factor = convert(as_value(scale, FLOAT32), FLOAT32)
    return elementwise("multiply_exactly", convert(centre(codes, zero_point), FLOAT32), factor)


def _add_saturating(x: Value, zero: Value, lowest: int, highest: int) -> Value:
    floor, ceiling = np.iinfo(INT32).min, np.iinfo(INT32).max
    room = clip(x, floor - clip(zero, None, 0), ceiling - clip(zero, 0, None))
    return clip(room + zero, max(lowest, floor), min(highest, ceiling))
