"""Merges the dense layers that give a transformer its queries, keys and values."""

from collections import defaultdict

from tilework.core.types import FLOAT32
from tilework.graph import build as g
from tilework.graph.graph import Graph, rewrite
from tilework.graph.value import Value
from tilework.ops.contraction import MatMul
from tilework.ops.movement import Reshape


def merge_projections(graph: Graph) -> Graph:
    """Dense layers that read one tensor and are then split into heads become one wider layer."""
    readers = graph.readers()
    siblings: dict[Value, list[Value]] = defaultdict(list)
    for node in graph.nodes():
        dense = _dense(node)
        if not dense or (dense[0] is not node and len(readers[dense[0]]) > 1):
            continue
        if all(x is not None and isinstance(x.op, Reshape) for x in readers[node]):
            siblings[dense[0].inputs[0]].append(node)
    sources = {node: x for x, group in siblings.items() if len(group) > 1 for node in group}
    merged: dict[Value, Value] = {}

    def rule(node: Value, inputs: tuple[Value, ...]) -> Value | None:
        if node not in sources:
            return None
        source = sources[node]
        group = siblings[source]
        if source not in merged:
            x = inputs[0] if isinstance(node.op, MatMul) else inputs[0].inputs[0]
            layers = [found for found in map(_dense, group) if found]
            weights = g.concat([product.inputs[1] for product, _ in layers], 1)
            biases = [g.full(y.shape[-1:], 0, FLOAT32) if b is None else b for y, b in layers]
            with layers_of(*(product for product, _ in layers), *group):
                merged[source] = g.matmul(x, weights) + g.concat(biases, 0)
        first = sum(earlier.shape[-1] for earlier in group[: group.index(node)])
        return g.slice_axis(merged[source], -1, first, first + node.shape[-1])

    return rewrite(graph, rule)


def layers_of(*values: Value) -> g.layer:
    return g.layer(*dict.fromkeys(name for value in values for name in value.layers))


def _dense(node: Value) -> tuple[Value, Value | None] | None:
    """The product and any bias of a float layer with constant weights."""
    product, bias = node.inputs if node.op.name == "add" else (node, None)
    if not isinstance(product.op, MatMul) or product.is_constant or product.ndim != node.ndim:
        return None
    weights = product.inputs[1]
    if not weights.is_constant or weights.ndim != 2 or weights.dtype != FLOAT32:
        return None
    if bias is None:
        return product, None
    return (product, bias) if bias.is_constant and bias.shape == weights.shape[1:] else None
