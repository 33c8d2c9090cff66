"""Conditions that the device works out and the host reads after the run."""

from tilework.core.types import FLOAT32, INT64, UINT32
from tilework.graph import build as g
from tilework.graph.graph import Graph, rewrite
from tilework.graph.value import Value, apply
from tilework.ops.base import Require
from tilework.ops.elementwise import Convert, Elementwise
from tilework.ops.reduction import Reduce

_MAY_GROW = {"negative", "abs", "add", "subtract", "multiply", "power", "sum", "prod"}
_TOO_WIDE = "this device holds int64 in 32 bits, and a result does not fit"


def hoist_checks(graph: Graph) -> tuple[Graph, tuple[str, ...]]:
    """Makes each `Require`'s condition an output, so that it does not stand in fusion's way.

    The run goes on past a false one, which is safe because kernels clamp their indices.
    """
    conditions: dict[str, Value] = {}

    def rule(node: Value, inputs: tuple[Value, ...]) -> Value | None:
        assert isinstance(node.op, Require)
        earlier = conditions.get(node.op.message)
        conditions[node.op.message] = inputs[1] if earlier is None else earlier & inputs[1]
        return inputs[0]

    outputs = rewrite(graph, rule, Require).outputs
    return Graph(graph.inputs, (*outputs, *conditions.values())), tuple(conditions)


def guard_narrow_integers(graph: Graph) -> Graph:
    """For a device that holds int64 in 32 bits: refuses a result that has wrapped."""

    def rule(node: Value, inputs: tuple[Value, ...]) -> Value | None:
        if node.dtype != INT64:
            return None
        op, source = node.op, inputs[0].dtype
        if isinstance(op, Convert) and (source == UINT32 or source.kind == "f"):
            real = g.convert(inputs[0], FLOAT32)
            too_high = inputs[0] >= 2**31 if source == UINT32 else real >= 2.0**31
            return g.require(apply(op, *inputs), ~(too_high | (real < -(2.0**31))), _TOO_WIDE)
        if not isinstance(op, Elementwise | Reduce):
            return None
        if op.name == "divide":
            wraps = g.equal(inputs[0], -(2**31)) & g.equal(inputs[1], -1)
            return g.require(apply(op, *inputs), ~wraps, _TOO_WIDE)
        reals = [g.convert(x, FLOAT32) for x in inputs]
        if op.name == "shift_left":
            rough = reals[0] * g.power(2.0, g.minimum(reals[1], 64))
        elif op.name in _MAY_GROW:
            rough = apply(op, *reals)
        else:
            return None
        # The same sum in floats is close to the truth, from which a wrapped result is 2**32 away.
        result = apply(op, *inputs)
        gap = g.elementwise("abs", rough - g.convert(result, FLOAT32))
        return g.require(result, gap < 2.0**30, _TOO_WIDE)

    return rewrite(graph, rule)
