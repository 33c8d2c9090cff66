"""A graph with its open sizes replaced: by numbers, or by those of another scope."""

from collections.abc import Callable, Sequence
from typing import Any

from tilework.core.expressions import evaluated
from tilework.core.symbols import map_sizes
from tilework.graph.fused import Fused
from tilework.graph.graph import Graph
from tilework.graph.value import Value, ancestry, constant, layer
from tilework.ops.sizes import Sizes

Replace = Callable[[Any], int]


def at_sizes(sizes: Sequence[int]) -> Replace:
    """Gives each open size the value that it has in a call with these sizes."""
    return lambda size: evaluated(size.expression, sizes)


def specialized(graph: Graph, replace: Replace) -> Graph:
    """What then follows from constants alone is a constant."""
    made = _rebuilt([*graph.inputs, *graph.outputs], replace, folds=True)
    return Graph(*(tuple(map(made, side)) for side in (graph.inputs, graph.outputs)))


def specialized_step(step: Fused, replace: Replace) -> Fused:
    """It has the same operators, so the same family computes it with the same choices."""
    made = _rebuilt([*step.parameters, step.root], replace, folds=False)
    if made(step.root) is step.root:
        return step
    return Fused(tuple(map(made, step.parameters)), made(step.root), step.is_watched)


def _rebuilt(roots: list[Value], replace: Replace, folds: bool) -> Callable[[Value], Value]:
    made: dict[Value, Value] = {}
    for node in ancestry(roots, lambda value: value.is_constant):
        if node.is_constant:
            continue
        op, form = map_sizes(node.op, replace), map_sizes(node.form, replace)
        inputs = tuple([made.get(source, source) for source in node.inputs])
        if op is node.op and form is node.form and inputs == node.inputs:
            continue
        with layer(*node.layers):
            if isinstance(op, Sizes):
                made[node] = constant(op.entries, form.dtype, form.shape)
            else:
                made[node] = Value(op, inputs, form, folds=folds)
    return lambda value: made.get(value, value)
