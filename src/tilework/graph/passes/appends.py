"""An append either becomes a copy of the whole cache, or writes its rows into a larger buffer."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tilework.core.spec import Form
from tilework.core.symbols import hint, is_multiple, same
from tilework.core.types import FLOAT64
from tilework.graph import build as g
from tilework.graph.graph import Graph, rewrite
from tilework.graph.passes.folding import share_common
from tilework.graph.value import Value, ancestry, apply, layer, placeholder
from tilework.ops.growth import Append, Overwrite, with_length
from tilework.ops.movement import Concat, Slice, Span

# The host works out where rows go, from tensors as large as a mask of tokens.
_HOST_ELEMENTS = 1 << 16


class InPlace(NamedTuple):
    #: It takes a buffer for each cache, and then the results of `starts`. It gives the buffers.
    graph: Graph
    #: For the host, which must know where the rows go.
    starts: Graph
    #: For each cache: which result of `starts` is its own. Rows that a `Concat` adds have none.
    start_numbers: list[int | None]


def spell_out_appends(graph: Graph) -> Graph:
    def rule(node: Value, inputs: tuple[Value, ...]) -> Value:
        assert isinstance(node.op, Append)
        (x, rows, starts), axis, length = inputs, node.op.axis, node.op.length
        count = rows.shape[axis]
        offsets = _along(g.iota(length), axis, x.ndim) - _along(starts, 0, x.ndim)
        if node.op.keeps_tail:
            offsets = g.where(offsets < 0, offsets + length, offsets)
            return g.where(offsets < count, _gathered(rows, offsets, node), x)
        new = g.where(offsets < count, _gathered(rows, offsets, node), 0)
        if length >= x.shape[axis]:
            x = g.pad_axis(x, axis, 0, length - x.shape[axis])
        return g.where(offsets < 0, g.slice_axis(x, axis, 0, length), new)

    return rewrite(graph, rule, Append)


def find_appends(graph: Graph) -> dict[int, Value]:
    """The outputs that only add rows to an input, by the position of that input."""
    positions = {value: position for position, value in enumerate(graph.inputs)}
    found: dict[int, Value] = {}
    for node in graph.outputs:
        if node.is_constant or not isinstance(node.op, Append | Concat):
            continue
        x = node.inputs[0]
        if x.is_constant or x not in positions or x.dtype == FLOAT64:
            continue
        # Work-items write whole words.
        fills_words = is_multiple(row_bytes(x.form, node.op.axis), 4)
        if fills_words and (isinstance(node.op, Concat) or _is_sole_use(node, graph)):
            found.setdefault(positions[x], node)
    return found


def in_place(graph: Graph, appends: Mapping[int, Value], capacities: Sequence[int]) -> InPlace:
    """Whatever read a cache or its successor then reads a slice of their buffer."""
    wanted = [node for node in appends.values() if isinstance(node.op, Append)]
    shared = share_common(Graph(graph.inputs, tuple(node.inputs[2] for node in wanted))).outputs
    distinct = list(dict.fromkeys(shared))
    numbers = dict(zip(wanted, map(distinct.index, shared), strict=True))
    starts = [placeholder(value.form) for value in distinct]
    inputs, made = list(graph.inputs), {}
    buffers: dict[Value, Value] = {}
    for (position, node), capacity in zip(appends.items(), capacities, strict=True):
        x, axis = node.inputs[0], axis_of(node)
        buffer = placeholder(Form(with_length(x.shape, axis, capacity), x.dtype))
        inputs[position] = buffers[node] = buffer
        made[x] = _prefix(buffer, x)
    firsts = {(node.op, node.inputs): node for node in buffers}
    for node in graph.nodes():
        sources = tuple(made.get(x, x) for x in node.inputs)
        first = firsts.get((node.op, node.inputs)) if node.inputs[:1] else None
        with layer(*node.layers):
            if first is None:
                if sources != node.inputs:
                    made[node] = node.reading(sources)
                continue
            if first not in made:
                own = starts[numbers[first]] if first in numbers else None
                buffers[first] = _overwritten(buffers[first], node, sources, own)
                made[first] = _prefix(buffers[first], node)
            made[node] = made[first]
    outputs = tuple(buffers.get(x, made.get(x, x)) for x in graph.outputs)
    return InPlace(
        Graph((*inputs, *starts), outputs),
        Graph(graph.inputs, tuple(distinct)),
        [numbers.get(node) for node in appends.values()],
    )


def axis_of(append: Value) -> int:
    assert isinstance(append.op, Append | Concat)
    return append.op.axis


def row_bytes(form: Form, axis: int) -> int:
    return Form(form.shape[axis + 1 :], form.dtype).nbytes


def _is_sole_use(append: Value, graph: Graph) -> bool:
    """Its rows replace some of the input's, so nothing else may read that."""
    behind = ancestry(append.inputs[2:], lambda x: x.is_constant)
    suits_host = all(x.dtype.kind != "f" and hint(x.size) <= _HOST_ELEMENTS for x in behind)
    return suits_host and graph.readers()[append.inputs[0]] == [append]


def _overwritten(
    buffer: Value, node: Value, sources: tuple[Value, ...], starts: Value | None
) -> Value:
    axis = axis_of(node)
    rows = g.concat(sources[1:], axis) if starts is None else sources[1]
    first = sources[0].shape[axis] if starts is None else 0
    places = _along(g.iota(rows.shape[axis], first), axis, rows.ndim)
    if starts is not None:
        places, capacity = places + _along(starts, 0, rows.ndim), buffer.shape[axis]
        places = g.where(places < capacity, places, places - capacity)
    return apply(Overwrite(axis), buffer, rows, places)


def _prefix(buffer: Value, like: Value) -> Value:
    if same(buffer.shape, like.shape):
        return buffer
    return apply(Slice(tuple(Span(0, size) for size in like.shape)), buffer)


def _gathered(rows: Value, offsets: Value, like: Value) -> Value:
    """Each place's row, or some row where its offset is out of range."""
    axis = axis_of(like)
    if same(offsets.size, like.shape[axis]):
        return g.take_clamped(rows, g.maximum(g.reshape(offsets, (offsets.size,)), 0), axis)
    # Whole rows of the batch are read from one table, so that each is a run of memory.
    outer = like.shape[:axis]
    firsts = g.iota(Form(outer, rows.dtype).size) * rows.shape[axis]
    places = g.reshape(g.clip(offsets, 0, rows.shape[axis] - 1), offsets.shape[: axis + 1])
    table = g.reshape(rows, (firsts.size * rows.shape[axis], *rows.shape[axis + 1 :]))
    return g.take_clamped(table, g.reshape(firsts, (*outer, 1)) + places)


def _along(line: Value, axis: int, rank: int) -> Value:
    return g.reshape(line, with_length((1,) * rank, axis, line.size))
