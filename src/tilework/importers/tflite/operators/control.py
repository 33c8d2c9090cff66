"""Branches and loops, which are decided and unrolled as the model is traced."""

import itertools

from tilework.core.errors import InputError
from tilework.core.types import BOOL
from tilework.graph import build as g
from tilework.graph.build import Value
from tilework.importers.common import MAX_TRIPS, check_limit
from tilework.importers.tflite.model import Node
from tilework.importers.tflite.registry import ANY, BOOLEAN, operator

#: Each such trip costs a plan of all the trips before it.
MAX_DATA_DEPENDENT_TRIPS = 60


@operator("IF", BOOLEAN)
def if_(node: Node, condition: Value, *inputs: Value) -> tuple[Value, ...]:
    return tuple(node.bodies["then" if _holds(condition) else "else"](inputs))


@operator("WHILE", ANY)
def while_(node: Node, *state: Value) -> tuple[Value, ...]:
    questions = 0
    for trip in itertools.count(1):
        (condition,) = node.bodies["cond"](state)
        if not _holds(condition):
            break
        questions += not condition.is_constant
        check_limit(questions, MAX_DATA_DEPENDENT_TRIPS, "loop trips that depend on the inputs")
        check_limit(trip, MAX_TRIPS, "loop trips")
        state = tuple(node.bodies["body"](state))
    return state


@operator("STABLEHLO_COMPOSITE", ANY)
def composite(node: Node, *inputs: Value) -> tuple[Value, ...]:
    """A named group of operators, such as a normalisation. The file holds its definition."""
    return tuple(node.bodies["decomposition"](inputs))


def _holds(condition: Value) -> bool:
    if condition.size != 1 or condition.dtype != BOOL:
        raise InputError(f"a condition must be one bool, not {condition.form}")
    return g.known(condition).item()
