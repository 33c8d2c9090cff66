"""Between real values, accumulators and integer codes."""

import numpy as np
from numpy.typing import ArrayLike

from tilework.core.fixed_point import quantize_multiplier
from tilework.core.symbols import same
from tilework.core.types import BYTES, FLOAT32, INT32, INT64, UINT32, DType, extremes
from tilework.graph.build.arithmetic import clip, convert, equal, where
from tilework.graph.evaluate import known
from tilework.graph.value import Operand, Value, as_value, elementwise
from tilework.ops.elementwise import Convert, Elementwise


def scale_fixed(acc: Value, multiplier: Operand, shift: Operand) -> Value:
    """`acc * multiplier * 2**(-31 - shift)` in int32, rounding twice. Shifts run from -31 to 31."""
    right = as_value(shift, INT32)
    if not right.is_constant or (known(right) < 0).any():
        acc = elementwise("saturating_shift_left", acc, clip(-right, 0, 31))
    high = elementwise("multiply_fixed", acc, multiplier)
    return elementwise("rounding_shift_right", high, clip(right, 0, 31))


def rescale(acc: Value, real: ArrayLike) -> Value:
    """`acc * real` in int32, by the two-step fixed-point stage."""
    return staged(acc, real, *quantize_multiplier(real))


def staged(acc: Value, real: ArrayLike, multiplier: Operand, shift: Operand) -> Value:
    """As `scale_fixed`. An int64 beyond the stage's 32 bits is multiplied by `real` as a float."""
    narrow = convert(acc, INT32)
    steps = scale_fixed(narrow, multiplier, shift)
    if acc.dtype != INT64:
        return steps
    product = elementwise("multiply_exactly", convert(acc, FLOAT32), np.asarray(real))
    beyond = convert(elementwise("round_away", product), INT32)
    return where(equal(convert(narrow, INT64), acc), steps, beyond)


def saturate(
    x: Value, zero_point: Operand, dtype: DType, limits: tuple[int, int] | None = None
) -> Value:
    """The codes `x + zero_point` of whole numbers `x`, clamped to `limits` or else to the type."""
    lowest, highest = limits or extremes(dtype)
    whole = _holding(dtype)
    zero = convert(as_value(zero_point, whole), whole)
    if dtype.itemsize >= 4:
        return convert(_add_saturating(convert(x, whole), zero, int(lowest), int(highest)), dtype)
    # Clamping first keeps the sum from wrapping.
    return convert(clip(convert(x, INT32), lowest - zero, highest - zero) + zero, dtype)


def quantize(x: Value, scale: Operand, zero_point: Operand, dtype: DType) -> Value:
    """Codes for real values: the quotient is correctly rounded, and ties go to even."""
    divisor = convert(as_value(scale, FLOAT32), FLOAT32)
    steps = elementwise("divide_exactly", convert(x, FLOAT32), divisor)
    return saturate(elementwise("round_even", steps), zero_point, dtype)


def centre(codes: Value, zero_point: Operand) -> Value:
    """`codes - zero_point` in int32, or in int64 where that could be too narrow."""
    whole = _holding(codes.dtype)
    zero = convert(as_value(zero_point, whole), whole)
    if codes.dtype == INT32 and zero.is_constant and known(zero).any():
        whole, zero = INT64, convert(zero, INT64)
    wide = convert(codes, whole)
    return wide if zero.is_constant and not zero.ndim and not known(zero) else wide - zero


def dequantize(codes: Value, scale: Operand, zero_point: Operand) -> Value:
    """The float32 values of codes."""
    factor = convert(as_value(scale, FLOAT32), FLOAT32)
    return elementwise("multiply_exactly", convert(centre(codes, zero_point), FLOAT32), factor)


def dequantized_parts(x: Value) -> tuple[Value, Value, Value] | None:
    """The bytes, the scale and the zero point that `dequantize` made `x` from, if it did."""
    if x.op != Elementwise("multiply_exactly") or x.inputs[0].op != Convert(FLOAT32):
        return None
    (centred,), scale, zero = x.inputs[0].inputs, x.inputs[1], as_value(0, INT32)
    if centred.op == Elementwise("subtract"):
        centred, zero = centred.inputs
    if centred.op != Convert(INT32) or centred.inputs[0].dtype not in BYTES:
        return None
    codes = centred.inputs[0]
    return (codes, scale, zero) if same(codes.shape, x.shape) else None


def _holding(dtype: DType) -> DType:
    return INT64 if dtype in (UINT32, INT64) else INT32


def _add_saturating(x: Value, zero: Value, lowest: int, highest: int) -> Value:
    floor, ceiling = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    room = clip(x, floor - clip(zero, None, 0), ceiling - clip(zero, 0, None))
    return clip(room + zero, max(lowest, floor), min(highest, ceiling))
