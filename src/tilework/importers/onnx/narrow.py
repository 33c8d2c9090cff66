"""Types that a wider one holds: a float32 for the narrow floats, and a byte for small codes."""

import math
from typing import NamedTuple

from onnx import TensorProto

from tilework.core.types import FLOAT32, INT8, INT32, UINT8
from tilework.graph import build as g
from tilework.graph.value import Value

_FRACTION_BITS = 23


class Narrow(NamedTuple):
    fraction_bits: int
    #: That of the smallest normal number.
    least_exponent: int
    largest: float
    #: What a larger number becomes, unless the cast saturates.
    beyond: float
    has_negative_zero: bool = True


NARROW: dict[int, Narrow] = {
    TensorProto.BFLOAT16: Narrow(7, -126, math.inf, math.inf),
    TensorProto.FLOAT8E4M3FN: Narrow(3, -6, 448, math.nan),
    TensorProto.FLOAT8E4M3FNUZ: Narrow(3, -7, 240, math.nan, has_negative_zero=False),
    TensorProto.FLOAT8E5M2: Narrow(2, -14, 57344, math.inf),
    TensorProto.FLOAT8E5M2FNUZ: Narrow(2, -15, 57344, math.nan, has_negative_zero=False),
}
#: Types that weights may have, though no cast makes them.
STORED = {getattr(TensorProto, name, -1): name for name in ("FLOAT4E2M1", "FLOAT8E8M0")}
#: The integers that share bytes in a file: the type that holds each, and its bits.
PACKED = {
    getattr(TensorProto, f"{sign}INT{bits}"): (dtype, bits)
    for sign, dtype in (("", INT8), ("U", UINT8))
    for bits in (2, 4)
    if hasattr(TensorProto, f"{sign}INT{bits}")
}
#: The type that holds each of all these.
HELD = dict.fromkeys([*NARROW, *STORED], FLOAT32) | {code: x for code, (x, _) in PACKED.items()}


def saturated(codes: Value, code: int) -> Value:
    """Bytes, clamped to a packed type."""
    dtype, bits = PACKED[code]
    lowest = -(2 ** (bits - 1)) if dtype == INT8 else 0
    return g.clip(codes, lowest, lowest + 2**bits - 1)


def rounded(x: Value, code: int, saturate: bool) -> Value:
    """The nearest number of the type, with ties to even, as a float32."""
    narrow, real = NARROW[code], g.convert(x, FLOAT32)
    bits, dropped = g.bitcast(real, INT32), _FRACTION_BITS - narrow.fraction_bits
    magnitude = bits & 2**31 - 1
    kept = (magnitude + (2 ** (dropped - 1) - 1) + (magnitude >> dropped & 1)) & -(2**dropped)
    sign = bits & -(2**31)
    if math.isfinite(narrow.largest):
        step, size = (
            2.0 ** (narrow.least_exponent - narrow.fraction_bits),
            g.elementwise("abs", real),
        )
        small = g.elementwise("round_even", size * (1 / step)) * step
        kept = g.where(size < 2.0**narrow.least_exponent, g.bitcast(small, INT32), kept)
        beyond = _bits(narrow.largest if saturate else narrow.beyond)
        kept = g.where(kept > _bits(narrow.largest), beyond, kept)
        sign = sign if narrow.has_negative_zero else g.where(kept > 0, sign, 0)
    return g.bitcast(g.where(magnitude > _bits(math.inf), bits, kept | sign), FLOAT32)


def _bits(number: float) -> Value:
    return g.bitcast(g.constant(number, FLOAT32), INT32)
