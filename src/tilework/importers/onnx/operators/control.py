"""Branches and loops. They are decided and unrolled as the model is traced."""

import itertools
from collections.abc import Sequence
from typing import Any

from tilework.core.errors import InputError, ModelError
from tilework.core.types import BOOL, INT64
from tilework.graph import build as g
from tilework.graph.value import Value
from tilework.importers.common import MAX_TRIPS, check_limit
from tilework.importers.onnx.arguments import Ints, ints, one_int
from tilework.importers.onnx.body import Subgraph
from tilework.importers.onnx.registry import operator


@operator("If")
def if_(cond: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Any, ...]:
    return then_branch() if one_int(cond) else else_branch()


@operator("Loop")
def loop(
    trip_count: Value | None = None, cond: Value | None = None, *initial: Any, body: Subgraph
) -> tuple[Any, ...]:
    if trip_count is None and cond is None:
        raise ModelError("the loop never ends")
    going = g.constant(True, BOOL) if cond is None else cond
    state, rows = initial, []
    for trip in itertools.count() if trip_count is None else range(one_int(trip_count)):
        if cond is not None and not one_int(going):
            break
        check_limit(trip + 1, MAX_TRIPS, "loop trips")
        going, *results = body(g.constant(trip, INT64), going, *state)
        state = tuple(results[: len(initial)])
        rows.append(results[len(initial) :])
    if not rows and len(body.body.outputs) > 1 + len(initial):
        sample = body(g.constant(0, INT64), going, *state)[1 + len(initial) :]
        return *state, *(_no_rows(value, 0) for value in sample)
    return *state, *(g.stack(column, 0) for column in zip(*rows, strict=True))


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
    check_limit(batch, MAX_TRIPS, "loop trips")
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
    state = inputs[:count]
    sequences = [
        g.slice_axis(g.move_axis(x, axis, 0), 0, None, None, step)
        for x, axis, step in _directed(inputs[count:], scan_input_axes, scan_input_directions)
    ]
    steps = sequences[0].shape[0]
    if any(x.shape[0] != steps for x in sequences):
        raise InputError("the scanned inputs differ in length")
    check_limit(steps, MAX_TRIPS, "loop trips")
    if not steps:
        sample = body(*state, *(g.full(x.shape[1:], 0, x.dtype) for x in sequences))[count:]
        return *state, *(
            _no_rows(x, axis) for x, axis, _ in _directed(sample, scan_output_axes, ())
        )
    rows = []
    for step in range(steps):
        results = body(*state, *(at(x, 0, step) for x in sequences))
        state = results[:count]
        rows.append(results[count:])
    columns = _directed(list(zip(*rows, strict=True)), scan_output_axes, scan_output_directions)
    return *state, *(g.stack(column[::step], axis) for column, axis, step in columns)


def at(x: Value, axis: int, index: int) -> Value:
    return g.squeeze(g.slice_axis(x, axis, index, index + 1), axis)


def _directed(items: Sequence[Any], axes: Ints, directions: Ints) -> list[tuple[Any, int, int]]:
    """Each item with its axis and its step."""
    steps = [-1 if backward else 1 for backward in directions or [0] * len(items)]
    return list(zip(items, axes or [0] * len(items), steps, strict=True))


def _no_rows(sample: Value, axis: int) -> Value:
    return g.slice_axis(g.expand_dims(sample, axis), axis, 0, 0)
