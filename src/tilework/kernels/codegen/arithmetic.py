"""Integer arithmetic as a person would write it, without the parts that change nothing."""

from collections.abc import Sequence
from typing import NamedTuple


class Term(NamedTuple):
    factors: tuple[str, ...]
    is_subtracted: bool = False


def literal_term(number: int) -> Term:
    return Term((str(abs(number)),), number < 0)


def signed_sum(terms: Sequence[Term]) -> str:
    first, *others = sorted(terms, key=lambda term: term.is_subtracted)
    rest = (f" {'-' if x.is_subtracted else '+'} {' * '.join(x.factors)}" for x in others)
    return "-" * first.is_subtracted + " * ".join(first.factors) + "".join(rest)


def wrapping_sum(terms: Sequence[Term]) -> str:
    unsigned = [x._replace(factors=tuple(f"to_uint({y})" for y in x.factors)) for x in terms]
    return f"to_int({signed_sum(unsigned)})"


def times(operand: str, factor: int) -> str:
    return operand if factor == 1 else f"{operand} * {factor}"


def plus(operand: str, term: int) -> str:
    return operand if term == 0 else f"{operand} + {term}"


def over(operand: str, power_of_two: int) -> str:
    return operand if power_of_two == 1 else f"{operand} >> {power_of_two.bit_length() - 1}"


def modulo(operand: str, power_of_two: int) -> str:
    return "0" if power_of_two == 1 else f"{operand} & {power_of_two - 1}"


def nth(part: str, size: int, place: str) -> str:
    """The index of a `place` in a `part` of that size."""
    return part if size == 1 else f"{part} * {size} + {place}"


FOR_TEMPLATES = {function.__name__: function for function in (times, plus, over, modulo, nth)}
