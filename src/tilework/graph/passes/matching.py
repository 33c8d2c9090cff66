"""Small questions about a value, of which the passes build their patterns."""

from tilework.core.types import FLOAT16, FLOAT32
from tilework.graph import build as g
from tilework.graph.fused import behind_reshapes
from tilework.graph.value import Value
from tilework.ops.elementwise import Convert


def operands_of(value: Value, name: str) -> tuple[Value, ...]:
    """Nothing, unless that operator computes it, behind any reshapes."""
    value = behind_reshapes(value)
    return value.inputs if value.op.name == name and not value.is_constant else ()


def with_constant(value: Value, name: str) -> tuple[Value, Value | None]:
    """The operands of a sum or a product, if one is a constant. Otherwise `value` and `None`."""
    if value.op.name != name or sum(x.is_constant for x in value.inputs) != 1:
        return value, None
    side = value.inputs[0].is_constant
    return value.inputs[side], value.inputs[1 - side]


def number_of(value: Value) -> float | None:
    return float(g.known(value).item()) if value.is_constant and value.size == 1 else None


def same_floats(value: Value) -> bool:
    """Whether it converts floats to halves, or back."""
    if not isinstance(value.op, Convert):
        return False
    return {value.dtype, value.inputs[0].dtype} == {FLOAT16, FLOAT32}
