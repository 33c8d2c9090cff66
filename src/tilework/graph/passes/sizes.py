"""Turns the shape arithmetic that a graph computes with into arguments of its kernels."""

from tilework.core.guards import LARGEST
from tilework.core.symbols import has_open_sizes, hint, is_open
from tilework.core.types import Array
from tilework.graph import build as g
from tilework.graph.evaluate import known
from tilework.graph.graph import Graph, substitute_all
from tilework.graph.shape_arithmetic import ShapeArithmetic
from tilework.graph.value import Value, ancestry, layer
from tilework.ops.elementwise import Pointwise
from tilework.ops.sizes import Sizes


def pass_sizes(graph: Graph) -> Graph:
    if not any(isinstance(node.op, Sizes) for node in graph.nodes()):
        return graph
    arithmetic, replacements, tables = ShapeArithmetic(known), {}, _tables(graph)

    def is_replaced(value: Value) -> bool:
        entries = None if value.is_constant or value in tables else arithmetic.of(value)
        # An argument has 32 bits, so the device works out what is larger.
        if entries is not None and (isinstance(value.op, Sizes) or all(map(_fits, entries.flat))):
            with layer(*value.layers):
                replacements[value] = _tensor(entries, value)
        return value.is_constant or value in replacements

    ancestry(graph.outputs, is_replaced)
    return Graph(graph.inputs, substitute_all(graph.outputs, replacements))


def from_sizes(graph: Graph) -> set[Value]:
    """The values that would be constants if no size were open, such as masks and positions."""
    found: set[Value] = set()
    for node in graph.nodes():
        sources = [x for x in node.inputs if not x.is_constant]
        if found.issuperset(sources) and (sources or has_open_sizes(node.op)):
            found.add(node)
    return found


def _tables(graph: Graph) -> set[Value]:
    """What follows from spreading a size over a vector, as a resize's coordinates do.

    The device works those out: each entry would be an argument, and each comparison a guard.
    """
    found: set[Value] = set()
    for node in graph.nodes():
        sources = [x for x in node.inputs if not x.is_constant]
        spreads = isinstance(node.op, Pointwise) and any(
            hint(x.size) < hint(node.size) for x in sources
        )
        if spreads or not found.isdisjoint(sources):
            found.add(node)
    return found


def _fits(size: int) -> bool:
    return not is_open(size) or (abs(hint(size)) <= LARGEST and -LARGEST <= size <= LARGEST)


def _tensor(entries: Array, like: Value) -> Value:
    parts = [
        g.convert(g.iota(1, x), like.dtype)
        if is_open(x) and _fits(x)
        else g.constant([int(x)], like.dtype)
        for x in entries.flat
    ]
    return g.reshape(g.concat(parts, 0), like.shape)
