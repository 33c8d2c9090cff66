"""A graph, and the one loop that every pass uses to rewrite it."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from tilework.graph.value import Value, ancestry, apply, layer


@dataclass(frozen=True)
class Graph:
    """The outputs, and through them everything that they depend on."""

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]

    def nodes(self) -> list[Value]:
        """The values that are computed when the graph runs, inputs first."""
        order = ancestry(self.outputs, lambda value: value.is_constant)
        return [value for value in order if value.inputs and not value.is_constant]

    def readers(self) -> dict[Value, list[Value | None]]:
        """Who reads each value, once for every use; `None` is the caller."""
        readers: dict[Value, list[Value | None]] = defaultdict(list)
        for node in self.nodes():
            for source in node.inputs:
                readers[source].append(node)
        for output in self.outputs:
            readers[output].append(None)
        return readers


Rule = Callable[[Value, tuple[Value, ...]], Value | None]


def rewrite(graph: Graph, rule: Rule) -> Graph:
    """Rebuilds a graph. `rule(node, new_inputs)` gives a node's replacement, or `None` to keep it."""
    replaced: dict[Value, Value] = {}
    for node in graph.nodes():
        inputs = tuple(replaced.get(source, source) for source in node.inputs)
        with layer(*node.layers):
            new = rule(node, inputs)
            if new is None:
                new = node if inputs == node.inputs else apply(node.op, *inputs)
        replaced[node] = new
    return Graph(graph.inputs, tuple(replaced.get(value, value) for value in graph.outputs))
