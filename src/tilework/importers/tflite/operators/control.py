"""Branches, which are decided as the model is traced, and loops."""

from collections.abc import Sequence

from tilework.core.errors import InputError, ModelError
from tilework.core.types import BOOL
from tilework.graph import build as g
from tilework.graph import loops
from tilework.graph.build import Value
from tilework.importers.tflite.model import Node
from tilework.importers.tflite.registry import ANY, BOOLEAN, REAL, operator
from tilework.importers.tracing import count_question, retraceable


@operator("IF", BOOLEAN)
def if_(node: Node, condition: Value, *inputs: Value) -> tuple[Value, ...]:
    return tuple(node.bodies["then" if _holds(condition) else "else"](inputs))


@operator("WHILE", ANY)
def while_(node: Node, *state: Value) -> tuple[Value, ...]:
    """What the body only passes on, such as weights, is captured and not carried."""
    body, cond = node.bodies["body"], node.bodies["cond"]
    if not len(state) == len(body.subgraph.inputs) == len(body.subgraph.outputs):
        raise ModelError(f"its body does not take and give {len(state)} tensors")
    changes = [a is not b for a, b in zip(body.subgraph.inputs, body.subgraph.outputs, strict=True)]

    def part(whole: Sequence[Value], changing: bool) -> list[Value]:
        return [x for x, does in zip(whole, changes, strict=True) if does == changing]

    def joined(carried: Sequence[Value], captured: Sequence[Value]) -> list[Value]:
        parts = iter(captured), iter(carried)
        return [next(parts[does]) for does in changes]

    def trip(_: Value, carried: Sequence[Value], captured: Sequence[Value]) -> loops.Trip:
        following = body(joined(carried, captured))
        (going,) = cond(following)
        return loops.Trip(going, part(following, True))

    (going,), kept = cond(state), part(state, False)
    last, _ = loops.repeat(
        retraceable(trip), part(state, True), kept, going=going, count_question=count_question
    )
    return tuple(joined(last, kept))


@operator("STABLEHLO_COMPOSITE", ANY)
def composite(node: Node, *inputs: Value) -> tuple[Value, ...]:
    """A named group of operators, such as a normalisation. The file holds its definition."""
    return tuple(node.bodies["decomposition"](inputs))


@operator("READ_VARIABLE", REAL)
def read_variable(node: Node, value: Value) -> Value:
    """By now its input is the variable's value; see `variables.py`."""
    return value


def _holds(condition: Value) -> bool:
    if condition.size != 1 or condition.dtype != BOOL:
        raise InputError(f"a condition must be one bool, not {condition.form}")
    return g.known(condition).item()
