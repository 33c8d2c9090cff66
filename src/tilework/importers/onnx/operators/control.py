"""Branches, which are decided as the model is traced, and loops."""

from collections.abc import Sequence
from typing import Any

from tilework.core.errors import ModelError
from tilework.core.types import BOOL, INT64
from tilework.graph import build as g
from tilework.graph import loops
from tilework.graph.value import Value
from tilework.importers.onnx.arguments import Ints, ints, one_int
from tilework.importers.onnx.body import Subgraph
from tilework.importers.onnx.registry import operator
from tilework.importers.tracing import count_layers, count_question, retraceable


@operator("If")
def if_(cond: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Any, ...]:
    return then_branch() if one_int(cond) else else_branch()


@operator("Loop")
def loop(
    trip_count: Value | None = None, cond: Value | None = None, *initial: Any, body: Subgraph
) -> tuple[Any, ...]:
    if trip_count is None and cond is None:
        raise ModelError("the loop never ends")
    graph, names, count = body.body, body.body.captures, 1 + len(initial)
    if len(graph.outputs) < count:
        raise ModelError(f"its body has fewer than {count} outputs")
    always = g.constant(True, BOOL)
    # With no `cond`, the body's condition decides nothing, and is carried like any other value.
    given = () if cond is None else (g.constant(True, BOOL, (1,) * cond.ndim),)

    def trip(number: Value, carried: Sequence[Any], captured: Sequence[Any]) -> loops.Trip:
        inputs = g.convert(number, INT64), *given, *carried
        results = graph.trace(inputs, dict(zip(names, captured, strict=True)))
        going = g.convert(results[0], BOOL) if given else None
        return loops.Trip(going, results[len(given) : count], results[count:])

    last, rows = loops.repeat(
        retraceable(trip),
        initial if given else (always, *initial),
        [body.outer[name] for name in names],
        most=trip_count,
        going=None if cond is None else g.convert(cond, BOOL),
        scans=len(graph.outputs) - count,
        count_question=count_question,
    )
    return *last[1 - len(given) :], *rows


@operator("Scan", since=8)
def scan_8(
    sequence_lens: Value | None,
    *inputs: Value,
    body: Subgraph,
    directions: Ints = (),
    num_scan_inputs: int,
) -> tuple[Value, ...]:
    """Every input has a batch axis first, and each of its rows is scanned on its own."""
    count, (batch, steps) = len(inputs) - num_scan_inputs, inputs[-1].shape[:2]
    count_layers(batch)
    rows = []
    for row, length in enumerate(ints(sequence_lens) or [steps] * batch):
        items = [at(x, 0, row) for x in inputs]
        items[count:] = [g.slice_axis(x, 0, 0, length) for x in items[count:]]
        results = scan(
            *items, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions
        )
        rows.append(
            [*results[:count], *(g.pad_axis(x, 0, 0, steps - length) for x in results[count:])]
        )
    return tuple(g.stack(column, 0) for column in zip(*rows, strict=True))


@operator("Scan", since=9)
def scan(
    *inputs: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> tuple[Value, ...]:
    if not 1 <= num_scan_inputs <= len(inputs):
        raise ModelError(f"it cannot scan {num_scan_inputs} of its {len(inputs)} inputs")
    count = len(inputs) - num_scan_inputs
    graph, names = body.body, body.body.captures
    sequences = [
        g.slice_axis(g.move_axis(x, axis, 0), 0, None, None, step)
        for x, axis, step in _directed(inputs[count:], scan_input_axes, scan_input_directions)
    ]

    def trip(
        rows: Sequence[Value], carried: Sequence[Value], captured: Sequence[Any]
    ) -> loops.Trip:
        results = graph.trace((*carried, *rows), dict(zip(names, captured, strict=True)))
        return loops.Trip(None, results[:count], results[count:])

    captured, scans = [body.outer[name] for name in names], len(graph.outputs) - count
    last, stacked = loops.scan(retraceable(trip), inputs[:count], sequences, captured, scans)
    return *last, *(
        g.move_axis(g.slice_axis(x, 0, None, None, step), 0, axis)
        for x, axis, step in _directed(stacked, scan_output_axes, scan_output_directions)
    )


def at(x: Value, axis: int, index: int) -> Value:
    return g.squeeze(g.slice_axis(x, axis, index, index + 1), axis)


def _directed(items: Sequence[Any], axes: Ints, directions: Ints) -> list[tuple[Any, int, int]]:
    """Each item with its axis and its step."""
    steps = [-1 if backward else 1 for backward in directions or [0] * len(items)]
    return list(zip(items, axes or [0] * len(items), steps, strict=True))
