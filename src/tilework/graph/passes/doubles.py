"""Doubles: maps and reductions on a device that has them, and host steps on one that has not."""

from collections import defaultdict
from dataclasses import dataclass

from tilework.core.capabilities import Capabilities
from tilework.core.types import BOOL, FLOAT64, Array
from tilework.graph import build as g
from tilework.graph.fused import Fused
from tilework.graph.graph import Graph, rewrite, substitute
from tilework.graph.value import Value, at_run_time, layer, placeholder
from tilework.ops.base import Host
from tilework.ops.contraction import Conv, MatMul


def place_doubles(graph: Graph, capabilities: Capabilities) -> Graph:
    if "double" in capabilities.features:
        return rewrite(graph, _as_reduction, MatMul | Conv)
    return _on_host(graph)


def _as_reduction(node: Value, inputs: tuple[Value, ...]) -> Value | None:
    """The contract core has no doubles. The terms of these sums are never stored."""
    if node.dtype != FLOAT64:
        return None
    a, b = g.as_reals(*inputs)
    if not isinstance(node.op, Conv):
        return g.reduce("sum", g.expand_dims(a, -1) * g.expand_dims(b, -3), -2)
    op, (_, height, width, depth) = node.op, b.shape
    # The groups are a third axis of the image, whose window of one cell meets a group's filters.
    window = g.Window((height, width, 1), (*op.stride, 1), (*op.padding, (0, 0)), (*op.dilation, 1))
    cells = g.windows(g.reshape(a, (*a.shape[:3], op.groups, depth)), window)
    filters = g.move_axis(g.reshape(b, (op.groups, -1, height, width, depth)), 1, 3)
    return g.reshape(g.reduce("sum", cells * filters, (4, 5, 7)), node.shape)


def _on_host(graph: Graph) -> Graph:
    hosted = _hosted(graph)
    # A step has one result, so a value that two steps need is the result of a third.
    roots: dict[Value, Value] = {}
    for node in reversed(graph.nodes()):
        if node in hosted:
            wanted = {roots.get(x) if x is not None else None for x in graph.readers()[node]}
            root = wanted.pop()
            roots[node] = node if wanted or root is None else root
    bodies: dict[Value, list[Value]] = defaultdict(list)
    for node in reversed(roots):
        bodies[roots[node]].append(node)
    made: dict[Value, Value] = {}
    for node in graph.nodes() if hosted else ():
        inputs = tuple([made.get(x, x) for x in node.inputs])
        if node in bodies:
            made[node] = _host_step(node, bodies[node], made)
        elif node not in hosted and inputs != node.inputs:
            made[node] = node.reading(inputs)
    # Not even a constant can be written by a kernel.
    constants = [x for x in graph.outputs if x.is_constant and x.dtype == FLOAT64]
    made |= {x: _host_step(x, [], made) for x in constants}
    return Graph(graph.inputs, tuple(made.get(x, x) for x in graph.outputs)) if made else graph


def _hosted(graph: Graph) -> set[Value]:
    """What reads or makes doubles, and the logic that leads from such operators only to others."""
    hosted: set[Value] = set()
    logic = []
    for node in graph.nodes():
        if isinstance(node.op, Host):
            continue
        if node.dtype == FLOAT64 or FLOAT64 in [x.dtype for x in node.inputs]:
            hosted.add(node)
        elif node.dtype == BOOL and all(x in hosted or x.is_constant for x in node.inputs):
            hosted.add(node)
            logic.append(node)
    for node in reversed(logic):
        if not hosted.issuperset(graph.readers()[node]):
            hosted.remove(node)
    return hosted


@dataclass(frozen=True)
class _InNumPy:
    """Unlike a bound method, it is plain data, which a stored plan can hold."""

    step: Fused

    def __call__(self, *inputs: Array) -> Array:
        return self.step.reference(*inputs)


def _host_step(root: Value, body: list[Value], made: dict[Value, Value]) -> Value:
    inside = set(body)
    leaves = (x for node in body for x in node.inputs if x not in inside and not x.is_constant)
    parameters = {x: placeholder(x.form) for x in leaves}
    step = Fused(tuple(parameters.values()), substitute(root, parameters))
    with layer(*dict.fromkeys(name for node in body for name in node.layers)):
        op = Host("doubles", _InNumPy(step), root.form)
        return at_run_time(op, *(made.get(x, x) for x in parameters))
