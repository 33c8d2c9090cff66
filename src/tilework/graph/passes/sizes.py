"""Turns the shape arithmetic that a graph computes with into arguments of its kernels."""

from tilework.core.symbols import is_open
from tilework.core.types import Array
from tilework.graph import build as g
from tilework.graph.evaluate import known
from tilework.graph.graph import Graph, substitute_all
from tilework.graph.shape_arithmetic import ShapeArithmetic
from tilework.graph.value import Value, ancestry, layer
from tilework.ops.sizes import Sizes


def pass_sizes(graph: Graph) -> Graph:
    if not any(isinstance(node.op, Sizes) for node in graph.nodes()):
        return graph
    arithmetic, replacements = ShapeArithmetic(known), {}

    def is_replaced(value: Value) -> bool:
        entries = None if value.is_constant else arithmetic.of(value)
        if entries is not None:
            with layer(*value.layers):
                replacements[value] = _tensor(entries, value)
        return value.is_constant or entries is not None

    ancestry(graph.outputs, is_replaced)
    return Graph(graph.inputs, substitute_all(graph.outputs, replacements))


def _tensor(entries: Array, like: Value) -> Value:
    parts = [
        g.convert(g.iota(1, x), like.dtype) if is_open(x) else g.constant([x], like.dtype)
        for x in entries.flat
    ]
    return g.reshape(g.concat(parts, 0), like.shape)
