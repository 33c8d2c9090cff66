"""A graph, and the one loop that every pass uses to rewrite it."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from types import UnionType

from tilework.graph.value import Value, ancestry, apply, layer
from tilework.ops.base import Input

#: Who reads each value, once for every use; `None` is the caller.
Readers = Mapping[Value, list[Value | None]]


@dataclass(frozen=True)
class Graph:
    """The outputs, and through them everything that they depend on."""

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]

    def nodes(self) -> list[Value]:
        """The values that are computed when the graph runs, inputs first. Do not change them."""
        return self._nodes

    def readers(self) -> Readers:
        return self._readers

    @cached_property
    def _nodes(self) -> list[Value]:
        order = ancestry(self.outputs, attrgetter("is_constant"))
        return [value for value in order if not (value.digest or isinstance(value.op, Input))]

    @cached_property
    def _readers(self) -> dict[Value, list[Value | None]]:
        readers: dict[Value, list[Value | None]] = defaultdict(list)
        for node in self.nodes():
            for source in node.inputs:
                readers[source].append(node)
        for output in self.outputs:
            readers[output].append(None)
        return readers


Rule = Callable[[Value, tuple[Value, ...]], Value | None]


def rewrite(graph: Graph, rule: Rule, only: type | UnionType | None = None) -> Graph:
    """`rule(node, new_inputs)` gives each node's replacement, or `None` to keep its operator.

    With `only`, it is asked just about operators of that type.
    """
    replaced: dict[Value, Value] = {}
    own = set(graph.nodes())
    for node in graph.nodes():
        inputs, new = node.inputs, None
        if not replaced.keys().isdisjoint(inputs):
            inputs = tuple(map(replaced.get, inputs, inputs))
        if only is None or isinstance(node.op, only):
            with layer(*node.layers):
                new = rule(node, inputs)
        if new is None:
            if inputs is not node.inputs:
                replaced[node] = _with_inputs(node, inputs)
        # A rule that makes the same node again has changed nothing.
        elif new is not node and (new in own or new.inputs != node.inputs or new.op != node.op):
            replaced[node] = new
    if not replaced:
        return graph
    return Graph(graph.inputs, tuple(replaced.get(value, value) for value in graph.outputs))


def _with_inputs(node: Value, inputs: tuple[Value, ...]) -> Value:
    for new, old in zip(inputs, node.inputs, strict=True):
        if new.form != old.form:
            with layer(*node.layers):
                return apply(node.op, *inputs)
    return node.reading(inputs)


def substitute(root: Value, replacements: Mapping[Value, Value]) -> Value:
    """`root` computed from other values in place of some that it depends on."""
    return substitute_all((root,), replacements)[0]


def substitute_all(
    roots: tuple[Value, ...], replacements: Mapping[Value, Value]
) -> tuple[Value, ...]:
    replaced = dict(replacements)
    for node in ancestry(roots, lambda value: value in replacements or value.is_constant):
        inputs = tuple([replaced.get(source, source) for source in node.inputs])
        if node not in replacements and inputs != node.inputs:
            replaced[node] = node.reading(inputs)
    return tuple(replaced.get(root, root) for root in roots)
