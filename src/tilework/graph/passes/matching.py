"""Small questions about a value, of which the passes build their patterns."""

from typing import NamedTuple

from tilework.core.symbols import same
from tilework.core.types import FLOAT16, FLOAT32
from tilework.graph import build as g
from tilework.graph.fused import behind_reshapes
from tilework.graph.value import Value
from tilework.ops.elementwise import Convert
from tilework.ops.movement import Reshape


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


def behind_recasts(value: Value) -> Value:
    """Behind reshapes, and conversions between floats and halves."""
    while not value.is_constant and (isinstance(value.op, Reshape) or same_floats(value)):
        value = value.inputs[0]
    return value


class Standardized(NamedTuple):
    x: Value
    epsilon: Value
    #: The divisor of both sums.
    terms: float
    #: Each statistic, after the tensor that it is summed from or spread over. Reshapes may lie
    #: between these pairs, so the caller must see that they all have the axes that it expects.
    pairs: tuple[tuple[Value, Value], ...]


def standardized(centred: Value, deviation: Value) -> Standardized | None:
    """If their quotient has the operators of `g.standardize`, however it was spelled."""
    match operands_of(centred, "subtract"), operands_of(deviation, "sqrt"):
        case (x, mean), (padded,):
            variance, epsilon = with_constant(behind_reshapes(padded), "add")
        case _:
            return None
    match operands_of(mean, "divide"), operands_of(variance, "divide"):
        case (total, count), (square_total, square_count) if terms := number_of(count):
            summed = (*operands_of(total, "sum"), *operands_of(square_total, "sum"))
        case _:
            return None
    if epsilon is None or epsilon.size != 1 or len(summed) != 2 or number_of(square_count) != terms:
        return None
    source, squares = map(behind_reshapes, summed)
    factors = [behind_reshapes(y) for y in operands_of(squares, "multiply")]
    is_square = factors == [behind_reshapes(centred)] * 2 and same(squares.size, x.size)
    if source is not behind_reshapes(x) or not is_square:
        return None
    sums = zip(summed, map(behind_reshapes, (total, square_total)), strict=True)
    return Standardized(x, g.reshape(epsilon, ()), terms, ((centred, deviation), (x, mean), *sums))
