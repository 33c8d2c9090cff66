"""Finds attention among the products and softmaxes that exporters write."""

from collections import defaultdict
from dataclasses import replace

from tilework.core.capabilities import Capabilities
from tilework.core.types import FLOAT32
from tilework.graph import build as g
from tilework.graph.graph import Graph, rewrite
from tilework.graph.passes.regions import MAX_SOURCES, sources_of
from tilework.graph.value import Value, apply
from tilework.ops.contraction import Attention, MatMul
from tilework.ops.elementwise import Where
from tilework.ops.movement import Reshape, Transpose
from tilework.ops.reduction import Reduce

#: One work-item walks through all the keys, and its loops are limited.
MAX_KEYS = 16384
_MAX_HEAD = 256
_FEW_KEYS, _FEW_QUERIES = 512, 16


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
            with _layers_of(*(product for product, _ in layers), *group):
                merged[source] = g.matmul(x, weights) + g.concat(biases, 0)
        first = sum(earlier.shape[-1] for earlier in group[: group.index(node)])
        return g.slice_axis(merged[source], -1, first, first + node.shape[-1])

    return rewrite(graph, rule)


def _layers_of(*values: Value) -> g.layer:
    return g.layer(*dict.fromkeys(name for value in values for name in value.layers))


def _dense(node: Value) -> tuple[Value, Value | None] | None:
    """The product and any bias of a float layer with constant weights."""
    product, bias = node.inputs if node.op.name == "add" else (node, None)
    if not isinstance(product.op, MatMul) or product.is_constant or product.form != node.form:
        return None
    weights = product.inputs[1]
    if not weights.is_constant or weights.ndim != 2 or weights.dtype != FLOAT32:
        return None
    if bias is None:
        return product, None
    return (product, bias) if bias.is_constant and bias.shape == weights.shape[1:] else None


def fuse_attention(graph: Graph, capabilities: Capabilities) -> Graph:
    readers = graph.readers()

    def rule(node: Value, inputs: tuple[Value, ...]) -> Value | None:
        if len(readers[node.inputs[0]]) > 1:
            return None
        shares, silenced = _before_silencing(inputs[0])
        scores = _before_softmax(shares)
        if scores is None:
            return None
        with _layers_of(*scores.inputs, scores, shares, inputs[0], node):
            mixed = _masked_attention(node, scores, inputs[1])
            if mixed is None or not _is_better_fused(mixed, capabilities):
                return None
            if silenced is not None and _finds_nans(silenced, shares):
                assert isinstance(mixed.op, Attention)
                mixed, silenced = apply(replace(mixed.op, drops_nans=True), *mixed.inputs), None
            result = g.reshape(g.transpose(mixed, (0, 2, 1, 3)), node.shape)
            return result if silenced is None else g.where(silenced, 0, result)

    return rewrite(graph, rule, MatMul)


def _is_better_fused(attention: Value, device: Capabilities) -> bool:
    (batch, heads, queries, depth), keys = attention.inputs[0].shape, attention.inputs[1].shape[2]
    widest = min(_MAX_HEAD, device.local_memory_bytes // 32)
    if keys > MAX_KEYS or max(depth, attention.shape[3]) > widest:
        return False
    # Over many keys, separate products make better use of matrix units, or of idle cores.
    prefers_apart = keys > _FEW_KEYS and ("matrix" in device.features or queries < _FEW_QUERIES)
    return not prefers_apart or 4 * batch * heads * queries * keys > device.max_buffer_bytes // 8


def _before_silencing(shares: Value) -> tuple[Value, Value | None]:
    """Exporters put zeros in the rows whose keys are all masked: those marked, or those of NaNs."""
    if isinstance(shares.op, Where) and not shares.is_constant:
        test, zero, plain = shares.inputs
        marks_rows = _finds_nans(test, plain) or test.shape[-1:] in ((), (1,))
        is_zero = zero.is_constant and zero.size == 1 and not g.known(zero).any()
        if is_zero and plain.form == shares.form and marks_rows:
            return plain, test
    return shares, None


def _finds_nans(test: Value, x: Value) -> bool:
    return test.op.name == "isnan" and test.inputs[0] is x


def _before_softmax(shares: Value) -> Value | None:
    if shares.op.name != "divide" or shares.is_constant:
        return None
    powers, total = shares.inputs
    last = (shares.ndim - 1,)
    if powers.op.name != "exp" or total.op != Reduce("sum", last) or total.inputs[0] is not powers:
        return None
    if powers.inputs[0].op.name != "subtract":
        return None
    scores, peak = powers.inputs[0].inputs
    return scores if peak.op == Reduce("max", last) and peak.inputs[0] is scores else None


def _masked_attention(result: Value, scores: Value, values: Value) -> Value | None:
    for terms in (scores.inputs, scores.inputs[::-1]) if scores.op.name == "add" else [(scores,)]:
        product, scale = _unscaled(terms[0])
        if (
            isinstance(product.op, MatMul)
            and not product.is_constant
            and product.form == scores.form
        ):
            return _attention(result, product, scale, values, *terms[1:])
    return None


def _attention(
    result: Value, product: Value, scale: float, values: Value, *mask: Value
) -> Value | None:
    (queries, first), (keys, second) = map(_unscaled, product.inputs)
    keys = g.move_axis(keys, -1, -2)
    batches = {x.shape[:-2] for x in (queries, keys, values, result)}
    heads = queries.shape[-1], values.shape[-1]
    if len(batches) > 1 or result.ndim > 4:
        return None
    if any(size % 4 for size in heads) or values.dtype.kind != "f":
        return None
    if len(sources_of([queries, keys, values, *mask])) > MAX_SOURCES:
        if keys.dtype != values.dtype:
            return None
        both = g.concat([keys, values], -1)
        keys, values = g.slice_axis(both, -1, 0, heads[0]), g.slice_axis(both, -1, heads[0], None)
    operands = (g.reshape(x, (1,) * (4 - x.ndim) + x.shape) for x in (queries, keys, values, *mask))
    return apply(Attention(scale * first * second), *operands)


def _unscaled(x: Value) -> tuple[Value, float]:
    """`x` without the constant factors among its last moves, and their product."""
    if x.is_constant:
        return x, 1.0
    if isinstance(x.op, Reshape | Transpose):
        inner, scale = _unscaled(x.inputs[0])
        return x if inner is x.inputs[0] else apply(x.op, inner), scale
    if x.op.name in ("multiply", "divide") and x.dtype == FLOAT32:
        source, factor = x.inputs[
            :: -1 if x.op.name == "multiply" and x.inputs[0].is_constant else 1
        ]
        if factor.is_constant and factor.size == 1 and source.shape == x.shape:
            number = g.known(factor).item()
            # An extreme factor may be all that keeps the product in range.
            if 1e-3 < abs(number) < 1e3:
                return source, number if x.op.name == "multiply" else 1 / number
    return x, 1.0
