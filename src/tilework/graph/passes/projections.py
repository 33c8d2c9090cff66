"""Merges the dense layers that give a transformer its queries, keys and values."""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from tilework.core.types import FLOAT16, FLOAT32
from tilework.graph import build as g
from tilework.graph.graph import Graph, rewrite
from tilework.graph.value import Value, apply
from tilework.ops.blocks import BlockMatMul
from tilework.ops.contraction import MatMul
from tilework.ops.elementwise import Convert
from tilework.ops.movement import Reshape


class _Dense(NamedTuple):
    #: From the layer's result back to its product.
    path: list[Value]
    bias: Value | None

    @property
    def weights(self) -> Value:
        return self.path[-1].inputs[1]

    @property
    def float_bias(self) -> Value:
        if self.bias is None:
            return g.full(self.path[-1].shape[-1:], 0, FLOAT32)
        return g.convert(self.bias, FLOAT32)


def merge_projections(graph: Graph) -> Graph:
    """Dense layers that read one tensor and are then split into heads become one wider layer."""
    readers = graph.readers()

    def splits(x: Value | None) -> bool:
        """Queries may be scaled first."""
        if x is not None and x.op.name == "multiply" and _is_scalar(x.inputs[1]):
            return all(y is not None and isinstance(y.op, Reshape) for y in readers[x])
        return x is not None and isinstance(x.op, Reshape)

    siblings: dict[Hashable, dict[Value, _Dense]] = defaultdict(dict)
    for node in graph.nodes():
        dense = _dense(node)
        is_private = dense and all(len(readers[x]) == 1 for x in dense.path[1:])
        if dense and is_private and all(map(splits, readers[node])):
            product = dense.path[-1]
            siblings[product.op, product.inputs[0], dense.weights.dtype, node.dtype][node] = dense
    keys = {node: key for key, group in siblings.items() if len(group) > 1 for node in group}
    merged: dict[Hashable, Value] = {}

    def rule(node: Value, inputs: tuple[Value, ...]) -> Value | None:
        if (key := keys.get(node)) is None:
            return None
        group = siblings[key]
        if key not in merged:
            own = _dense(node.reading(inputs))
            assert own is not None
            product = own.path[-1]
            axis = 0 if isinstance(product.op, BlockMatMul) else 1
            weights = g.concat([x.weights for x in group.values()], axis)
            bias = g.concat([x.float_bias for x in group.values()], 0)
            with layers_of(*(x.path[-1] for x in group.values()), *group):
                merged[key] = g.convert(
                    apply(product.op, product.inputs[0], weights) + bias, node.dtype
                )
        members = list(group)
        first = sum(earlier.shape[-1] for earlier in members[: members.index(node)])
        return g.slice_axis(merged[key], -1, first, first + node.shape[-1])

    return rewrite(graph, rule)


def layers_of(*values: Value) -> g.layer:
    return g.layer(*dict.fromkeys(name for value in values for name in value.layers))


def _is_scalar(x: Value) -> bool:
    return x.is_constant and x.size == 1


def _dense(node: Value) -> _Dense | None:
    """A float layer with constant weights. Halves are narrowed before or after their bias."""
    path, bias = [node], None
    while not isinstance((x := path[-1]).op, MatMul | BlockMatMul):
        if x.op.name == "add" and bias is None:
            inner, bias = x.inputs[:: -1 if x.inputs[0].is_constant else 1]
        elif x.op == Convert(FLOAT16):
            inner = x.inputs[0]
        else:
            return None
        path.append(inner)
    weights = x.inputs[1]
    if x.is_constant or x.ndim != node.ndim or not weights.is_constant or weights.ndim != 2:
        return None
    is_plain = bias is None or (bias.is_constant and bias.shape == x.shape[-1:])
    is_real = weights.dtype in (FLOAT16, FLOAT32) or isinstance(x.op, BlockMatMul)
    return _Dense(path, bias) if is_plain and is_real else None
