"""Conditions that the device works out and the host reads after the run."""

from tilework.graph.graph import Graph, rewrite
from tilework.graph.value import Value
from tilework.ops.base import Require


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
