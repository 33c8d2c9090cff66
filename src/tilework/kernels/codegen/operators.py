"""The kernel expression of each element-wise operator.

In a pattern, `{0}` and `{1}` are the operands, `#` is their vector width and `@` their type.
The functions come from the dialect or from `kernels/prelude`.
"""

from collections.abc import Sequence

from tilework.core.capabilities import Capabilities
from tilework.core.types import BOOL, DType
from tilework.kernels.codegen.vector import Vector, suffix, wide, zero

_ANY = {
    "equal": "is_equal#({0}, {1})",
    "less": "is_less#({0}, {1})",
    "less_equal": "is_at_most#({0}, {1})",
}

_FLOAT = {
    **_ANY,
    "negative": "-{0}",
    "abs": "absolute#({0})",
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "fmod": "float_remainder#({0}, {1})",
    "power": "float_power#({0}, {1})",
    "maximum": "float_maximum#({0}, {1})",
    "minimum": "float_minimum#({0}, {1})",
    "add_exactly": "opaque#(opaque#({0}, {zero}) + opaque#({1}, {zero}), {zero})",
    "subtract_exactly": "opaque#(opaque#({0}, {zero}) - opaque#({1}, {zero}), {zero})",
    "multiply_exactly": "opaque#({0} * {1}, {zero})",
    "divide_exactly": "divide_exactly#({0}, {1})",
    "isnan": "is_nan#({0})",
    **{
        name: name + "#({0})"
        for name in ("round_even", "round_away", "round_to_half", "sqrt_exactly", "sigmoid")
    },
    **{name: name + "({0})" for name in ("floor", "ceil", "trunc", "sqrt", "exp")},
    **{
        name: f"math_{name.replace('1p', '_above_one').replace('m1', '_less_one')}" + "#({0})"
        for name in (
            *("erf", "expm1", "log", "log1p", "sin", "cos", "tan", "asin", "acos", "atan"),
            *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
        )
    },
}

# The feature "double" promises built-ins that are accurate over their whole range.
_DOUBLE = {
    **_FLOAT,
    "fmod": "fmod({0}, {1})",
    "power": "pow({0}, {1})",
    "maximum": "double_maximum#({0}, {1})",
    "minimum": "double_minimum#({0}, {1})",
    "isnan": "1 - is_equal#({0}, {0})",
    "round_away": "round({0})",
    "sigmoid": "1.0 / (1.0 + exp(-{0}))",
    **{name: name + "({0})" for name, text in _FLOAT.items() if text.startswith("math_")},
}

# Signed overflow is undefined in OpenCL C, so arithmetic that may wrap is unsigned: `$` converts.
_INTEGER = {
    **_ANY,
    "negative": "to_@#(-$({0}))",
    "abs": "max({0}, to_@#(-$({0})))",
    "add": "to_@#($({0}) + $({1}))",
    "subtract": "to_@#($({0}) - $({1}))",
    "multiply": "to_@#($({0}) * $({1}))",
    "divide": "divide_@#({0}, {1})",
    "fmod": "remainder_@#({0}, {1})",
    "power": "power_@#({0}, {1})",
    "maximum": "max({0}, {1})",
    "minimum": "min({0}, {1})",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "shift_left": "shift_left_@#({0}, {1})",
    "shift_right": "shift_right_@#({0}, {1})",
    "leading_zeros": "leading_zeros#({0})",
    "multiply_high": "high_word#({0}, {1})",
    **{
        name: name + "#({0}, {1})"
        for name in ("multiply_fixed", "saturating_shift_left", "rounding_shift_right")
    },
}

_LONG, _ROOM_FOR_LONG = {"sin", "cos", "tan", "fmod", "power"}, 192
_OVERRIDES = {("abs", "uint"): "{0}"}
_MAY_WRAP = {"negative", "abs", "add", "subtract", "multiply", "divide", "power", "shift_left"}


def goes_by_lane(function: str, dtype: DType, device: Capabilities) -> bool:
    """On a vector, these would hold the many values of all its lanes at once."""
    return function in _LONG and dtype.kind == "f" and device.registers < _ROOM_FOR_LONG


def needs_opaque_zero(function: str) -> bool:
    return "{zero}" in _FLOAT.get(function, "")


def expression(function: str, operands: Sequence[Vector], dtype: DType, zero: str = "") -> str:
    """`operands` have one width, and hold values of `dtype`."""
    base, lanes = operands[0].base, operands[0].lanes
    if base == "wide":
        return f"{function}_wide{suffix(lanes)}({', '.join(map(str, operands))})"
    table = {"float": _FLOAT, "double": _DOUBLE}.get(base, _INTEGER)
    pattern = _OVERRIDES.get((function, base), table[function])
    pattern = pattern.replace("$", "to_ulong#" if base == "long" else "to_uint#")
    text = pattern.replace("@", base).replace("#", suffix(lanes)).format(*operands, zero=zero)
    return wrapped(text, dtype) if function in _MAY_WRAP else text


def choice(test: Vector, yes: Vector, no: Vector) -> str:
    n = suffix(yes.lanes)
    if yes.base == "wide":
        return f"choose_wide{n}({test}, {yes}, {no})"
    is_long = yes.base in ("long", "double")
    return f"choose{n}({f'to_long{n}({test})' if is_long else test}, {yes}, {no})"


def conversion(x: Vector, source: DType, target: DType, base: str) -> str:
    """`base` is the arithmetic type of `target`."""
    n = suffix(x.lanes)
    if x.base == "wide":
        return _from_wide(x, target, base)
    if x.base == "uint" and base == "wide":
        return wide(x, zero("uint", x.lanes)).text
    if target == BOOL:
        return f"1 - is_equal{n}({x}, make_{x.base}{n}(0))"
    if source.kind == "f" and target.kind != "f":
        word = "double_to" if x.base == "double" else "saturate"
        return wrapped(f"{word}_{base}{n}({x})", target)
    text = x.text if x.base == base else f"to_{base}{n}({x})"
    widens = source.itemsize < target.itemsize and (source.kind != "i" or target.kind == "i")
    return text if widens or source == BOOL else wrapped(text, target)


def _from_wide(x: Vector, target: DType, base: str) -> str:
    n, (low, high) = suffix(x.lanes), x.words
    if base == "float":
        return f"wide_to_float{n}({x})"
    if target == BOOL:
        return f"to_int{n}(min({low} | {high}, 1u))"
    return x.text if base == "wide" else wrapped(f"to_{base}{n}({low})", target)


def clamped_index(index: Vector, last: str) -> str:
    """An integer of any type as an `int` from 0 to `last`."""
    n = suffix(index.lanes)
    if index.base == "wide":
        low, high = index.words
        inside = f"min({low} | (min({high}, 1u) << 31u), to_uint({last}))"
        return f"to_int{n}({inside} & ~sign_mask{n}({high}))"
    return f"to_int{n}(clamp({index}, make_{index.type}(0), make_{index.type}({last})))"


def wrapped(text: str, dtype: DType) -> str:
    """Brings an `int` into the range of a narrow type, modulo its size."""
    if dtype.kind not in "iu" or dtype.itemsize >= 4:
        return text
    mask, sign = 256**dtype.itemsize - 1, 256**dtype.itemsize // 2
    if dtype.kind == "u":
        return f"({text}) & {mask}"
    return f"((({text}) & {mask}) ^ {sign}) - {sign}"
