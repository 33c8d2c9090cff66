"""Branches and loops. They are decided and unrolled as the model is traced."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from tilework.core.errors import Error, InputError, ModelError
from tilework.core.types import BOOL, INT32, INT64
from tilework.graph import build as g
from tilework.graph.evaluate import DependsOnDataError, answering
from tilework.graph.value import Value, ancestry
from tilework.importers.limits import MAX_TRIPS, check_limit
from tilework.importers.onnx.arguments import Ints, ints, one_int, scalar
from tilework.importers.onnx.body import Subgraph
from tilework.importers.onnx.registry import operator
from tilework.ops.base import Host, Require

MAX_ASKED_TRIPS = 500
_ASKED_SINGLY = 8


@operator("If")
def if_(cond: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Any, ...]:
    return then_branch() if one_int(cond) else else_branch()


@operator("Loop")
def loop(
    trip_count: Value | None = None, cond: Value | None = None, *initial: Any, body: Subgraph
) -> tuple[Any, ...]:
    if trip_count is None and cond is None:
        raise ModelError("the loop never ends")
    most = MAX_TRIPS + 1 if trip_count is None else one_int(trip_count)
    if cond is None:
        check_limit(most, MAX_TRIPS, "loop trips")
    carried = 1 + len(initial)
    # The condition and the state at the start, and then all the results of each trip.
    history = [(g.constant(True, BOOL) if cond is None else cond, *initial)]

    def trip() -> tuple[Any, ...]:
        return body(g.constant(len(history) - 1, INT64), *history[-1][:carried])

    asked: set[Value] = set()
    while len(history) <= most and (cond is None or one_int(history[-1][0])):
        check_limit(len(history), MAX_TRIPS, "loop trips")
        history.append(trip())
        going = history[-1][0]
        if cond is not None and not going.is_constant and going not in asked:
            asked.add(going)
            check_limit(len(asked), MAX_ASKED_TRIPS, "loop trips that wait for their condition")
            if len(asked) > _ASKED_SINGLY:
                _run_ahead(history, trip, min(2 * len(history), most, MAX_TRIPS))

    state, rows = history[-1][1:carried], [results[carried:] for results in history[1:]]
    if not rows and len(body.body.outputs) > carried:
        return *state, *(_no_rows(value, 0) for value in trip()[carried:])
    return *state, *(g.stack(column, 0) for column in zip(*rows, strict=True))


def _run_ahead(history: list[Any], trip: Callable[[], tuple[Any, ...]], trips: int) -> None:
    """Adds trips up to `trips`, asks how many of them really happen, and drops the others.

    Each question costs a plan and a wait for the device, so there is not one for every trip.
    Only trips that can neither fail nor ask a question of their own may be run on a guess.
    """
    sure, seen = len(history), set(ancestry([history[-1][0]]))
    going, count = g.constant(True, BOOL), g.constant(0, INT32)
    with suppress(Error), answering(_no_answer):
        while len(history) <= trips:
            added = ancestry([history[-1][0]], lambda x: x in seen or x.is_constant)
            if any(isinstance(x.op, Require | Host) and x not in seen for x in added):
                break
            seen.update(added)
            following = trip()
            going = going & scalar(history[-1][0])
            count = count + g.convert(going, INT32)
            history.append(following)
    del history[sure + one_int(count) :]


def _no_answer(value: Value) -> NoReturn:
    raise DependsOnDataError("the trip may never happen")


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
        raise InputError(f"the scanned inputs differ in length: {[x.shape[0] for x in sequences]}")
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
