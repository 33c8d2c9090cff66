"""Branches and loops, which are decided and unrolled as the model is traced."""

import itertools

from tilework.core.errors import InputError
from tilework.core.types import BOOL
from tilework.graph import build as g
from tilework.graph.build import Value
from tilework.graph.value import ancestry
from tilework.importers.limits import MAX_TRIPS, check_limit
from tilework.importers.tflite.model import Node
from tilework.importers.tflite.registry import ANY, BOOLEAN, REAL, operator

#: Each such trip costs a plan of all the trips before it.
MAX_DATA_DEPENDENT_TRIPS = 60


@operator("IF", BOOLEAN)
def if_(node: Node, condition: Value, *inputs: Value) -> tuple[Value, ...]:
    return tuple(node.bodies["then" if _holds(condition) else "else"](inputs))


@operator("WHILE", ANY)
def while_(node: Node, *state: Value) -> tuple[Value, ...]:
    state, questions = _with_known_counts(node, state), 0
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


@operator("READ_VARIABLE", REAL)
def read_variable(node: Node, value: Value) -> Value:
    """By now its input is the variable's value; see `variables.py`."""
    return value


def _with_known_counts(node: Node, state: tuple[Value, ...]) -> tuple[Value, ...]:
    """Fixes the integers that the condition reads, such as a length, so that counting folds."""
    read = set(ancestry(node.bodies["cond"](state), lambda value: value in state))
    return tuple(
        g.constant(g.known(x)) if x in read and x.size == 1 and x.dtype.kind == "i" else x
        for x in state
    )


def _holds(condition: Value) -> bool:
    if condition.size != 1 or condition.dtype != BOOL:
        raise InputError(f"a condition must be one bool, not {condition.form}")
    return g.known(condition).item()
