"""Gives the attention of one query the work before it: rotary embedding, and the cache's append."""

import math
from collections.abc import Mapping, Sequence

from tilework.core.symbols import same
from tilework.graph.fused import Fused, is_view, overwritten_by
from tilework.graph.graph import Graph, substitute
from tilework.graph.passes.folding import share_common
from tilework.graph.passes.regions import MAX_OPERATORS, sources_of
from tilework.graph.recurrence import Recurrence
from tilework.graph.value import Value, ancestry, apply, layer, placeholder
from tilework.ops.contraction import Attention
from tilework.ops.growth import Overwrite
from tilework.ops.movement import Broadcast, Reshape, Slice, Transpose

_KEY_AXIS = 2


def carry_appends(graph: Graph, most_sources: int) -> Graph:
    """Takes a graph of steps. A cache that attention writes is an input, and an output as it is."""
    widened = {x: _widened(x, graph, most_sources) for x in graph.nodes() if _attends_once(x)}
    if not any(widened.values()):
        return graph
    made: dict[Value, Value] = {}
    for node in graph.nodes():
        new, caches = widened.get(node) or (node, {})
        made[node] = new.reading(tuple(made.get(x, x) for x in new.inputs))
        made |= caches
    return Graph(graph.inputs, tuple(made.get(x, x) for x in graph.outputs))


def _attends_once(step: Value) -> bool:
    anchors = step.op.anchors if isinstance(step.op, Fused) else []
    return any(isinstance(x.op, Attention) and same(x.shape[1], 1) for x in anchors)


def _widened(
    attention: Value, graph: Graph, most_sources: int
) -> tuple[Value, Mapping[Value, Value]] | None:
    """The step that does more, and the buffer of each append that it takes the place of."""
    readers, caches = graph.readers(), {}
    for step in attention.inputs:
        buffer = overwritten_by(step)
        is_private = set(readers[step]) <= {attention, None}
        if buffer is not None and is_private and readers[buffer] == [step]:
            caches[step] = buffer
    steps = [attention, *caches]
    before = dict.fromkeys(x for step in steps for x in step.inputs)
    maps = [x for x in before if _is_map(x) and set(readers[x]) <= set(steps)]
    for taken in ([*maps, *caches], [*caches]) if caches else ():
        merged = _merged(attention, taken)
        assert isinstance(merged.op, Fused)
        if _fits(merged.op, most_sources) and _adds_one_key(merged.op):
            return merged, caches
    return None


def _is_map(step: Value) -> bool:
    op = step.op
    return isinstance(op, Fused) and not (
        op.anchors or isinstance(op.root.op, Recurrence | Overwrite)
    )


def _merged(last: Value, taken: Sequence[Value]) -> Value:
    parameters: dict[Value, Value] = {}

    def opened(step: Value) -> Value:
        if step is not last and step not in taken:
            return parameters.setdefault(step, placeholder(step.form))
        assert isinstance(step.op, Fused)
        sources = zip(step.op.parameters, map(opened, step.inputs), strict=True)
        return substitute(step.op.root, dict(sources))

    root = opened(last)
    body = share_common(Graph(tuple(parameters.values()), (root,)))
    with layer(*dict.fromkeys(name for step in (*taken, last) for name in step.layers)):
        return apply(Fused(body.inputs, body.outputs[0]), *parameters)


def _fits(step: Fused, most_sources: int) -> bool:
    constants = (x for node in step.nodes for x in node.inputs if x.is_constant)
    sources = len(step.parameters) + len(sources_of(constants))
    return sources <= most_sources and len(step.nodes) <= MAX_OPERATORS


def _adds_one_key(step: Fused) -> bool:
    """Whether the caches are read only as keys and values, of which one and the same is new."""
    (anchor,) = step.anchors
    queries, keys, values, *masks = anchor.inputs
    places = {x.inputs[2] for x in step.appends}
    rows = (x.inputs[1] for x in step.appends)
    others = ancestry([step.root, queries, *masks, *rows], lambda x: x is anchor or x.is_constant)
    if len(places) > 1 or not same(places.pop().size, 1) or set(others) & set(step.appends):
        return False
    return all(_counts_rows(x) and x.shape[3] % 4 == 0 for x in (keys, values))


def _counts_rows(x: Value) -> bool:
    """Whether each key is a view of the cache's row of the same number."""
    axis = _KEY_AXIS
    while is_view(x):
        source = x.inputs[0]
        match x.op:
            case Transpose(axes):
                axis = axes[axis]
            case Slice(spans) if not same((spans[axis].start, spans[axis].step), (0, 1)):
                return False
            case Broadcast() | Reshape():
                if (kept := _kept_axis(x, axis)) is None:
                    return False
                axis = kept
        x = source
    return isinstance(x.op, Overwrite) and x.op.axis == axis


def _kept_axis(x: Value, axis: int) -> int | None:
    """That of its input, if a reshape or a broadcast leaves the axis whole."""
    shape, length = x.inputs[0].shape, x.shape[axis]
    if isinstance(x.op, Broadcast):
        places = [axis + len(shape) - x.ndim]
    else:
        inner = math.prod(x.shape[axis + 1 :])
        places = [i for i in range(len(shape)) if same(math.prod(shape[i + 1 :]), inner)]
    return next((i for i in places if i >= 0 and same(shape[i], length)), None)
