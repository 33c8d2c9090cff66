"""Loops. The runtime traces a body like a model of its own, and runs it once for each trip."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from tilework.core.errors import InputError, UnsupportedError
from tilework.core.spec import Form
from tilework.core.types import BOOL, INT32, INT64
from tilework.graph import build as g
from tilework.graph import state
from tilework.graph.evaluate import DependsOnDataError, answering, loop_oracle
from tilework.graph.value import Value, placeholder

#: In one call, nested loops included. It is there to end a loop that would never end.
MAX_TRIPS = 2**17
#: So few trips are traced one after another, so that they fold and fuse with what is around them.
FEW_TRIPS = 8


class Trip(NamedTuple):
    """What one trip gives: whether to go on, the next carried values, and a row of each scan."""

    going: Value | None
    carried: Sequence[Any]
    rows: Sequence[Value] = ()


#: Takes the trip's number, the carried values and the captured ones. It reads no other tensor,
#: except for constants.
Body = Callable[[Value, Sequence[Any], Sequence[Any]], Trip]
#: The last carried values, and each scan's rows along a new first axis.
Results = tuple[list[Any], list[Value]]


@dataclass(frozen=True, eq=False)
class Loop:
    """Its operands are the most trips, whether to start, the carried values and the captured."""

    #: From the trip's number and the operands after the first two, to the rows, whether to go on,
    #: and the carried values.
    trace: Callable[[Sequence[Value]], Sequence[Value]]
    carried: int
    scans: int
    layers: tuple[str, ...]


class MoreStateError(Exception):
    """A body has met a variable that its loop does not carry, so the call must be traced again."""


def check_trips(count: int) -> None:
    if count > MAX_TRIPS:
        raise UnsupportedError(f"the model's loops take more than the limit of {MAX_TRIPS} trips")


def repeat(
    body: Body,
    carried: Sequence[Any],
    captured: Sequence[Any] = (),
    *,
    most: Value | None = None,
    going: Value | None = None,
    scans: int = 0,
    count_question: Callable[[], None] = lambda: None,
) -> Results:
    """Runs `body` at most `most` times, while `going`. A captured value may be a list or `None`.

    A loop that carries anything but tensors is traced through, however long it is. It calls
    `count_question` for each trip that then waits for its condition.
    """
    most = g.constant(2**62, INT64) if most is None else g.convert(g.reshape(most, ()), INT64)
    going = _condition(going)
    if not all(isinstance(x, Value) for x in carried):
        count = g.known_sizes(most)[0]
        return _traced_through(body, carried, captured, count, going, scans, count_question)
    if most.is_constant:
        variables = state.current().values
        before = dict(variables)
        with suppress(DependsOnDataError), answering(_no_answer, None, _no_answer):
            return _traced_through(body, carried, captured, int(g.known(most)), going, scans, None)
        variables.update({x: g.constant(x.start) for x in variables} | before)
    if run := loop_oracle():
        return _run(run, body, carried, captured, most, going, scans)
    return _without_data(body, carried, captured, most, going)


def scan(
    step: Callable[[Sequence[Value], Sequence[Value], Sequence[Any]], Trip],
    carried: Sequence[Value],
    sequences: Sequence[Value],
    captured: Sequence[Any],
    scans: int,
) -> Results:
    """`step` takes a row of each sequence, in the place of the trip's number."""
    count = len(sequences)
    if any(x.shape[0] != sequences[0].shape[0] for x in sequences):
        raise InputError(f"the scanned inputs differ in length: {[x.shape[0] for x in sequences]}")

    def body(number: Value, carried: Sequence[Value], captured: Sequence[Any]) -> Trip:
        return step([_row(x, number) for x in captured[:count]], carried, captured[count:])

    most = g.constant(sequences[0].shape[0], INT64)
    return repeat(body, carried, [*sequences, *captured], most=most, scans=scans)


def _row(x: Value, number: Value) -> Value:
    if not x.shape[0]:
        return g.full(x.shape[1:], 0, x.dtype)
    if number.is_constant:
        index = int(g.known(number))
        return g.squeeze(g.slice_axis(x, 0, index, index + 1), 0)
    return g.take_clamped(x, number)


def _condition(going: Value | None) -> Value:
    if going is not None and (going.size != 1 or going.dtype != BOOL):
        raise InputError(f"a condition must be one bool, not {going.form}")
    return g.constant(True, BOOL) if going is None else g.reshape(going, ())


def _no_answer(*_: object) -> NoReturn:
    raise DependsOnDataError("the loop cannot be traced through")


def _traced_through(
    body: Body,
    carried: Sequence[Any],
    captured: Sequence[Any],
    most: int,
    going: Value,
    scans: int,
    count_question: Callable[[], None] | None,
) -> Results:
    """With no `count_question`, it gives up after a few trips."""
    rows: list[Sequence[Value]] = []
    while len(rows) < most and g.known(going):
        if count_question is None and len(rows) == FEW_TRIPS:
            _no_answer()
        if count_question and not going.is_constant:
            count_question()
        trip = body(g.constant(len(rows), INT32), carried, captured)
        going, carried = _condition(trip.going), trip.carried
        rows.append(trip.rows)
    if not rows:
        return list(carried), _no_rows(body, carried, captured) if scans else []
    return list(carried), [g.stack(column, 0) for column in zip(*rows, strict=True)]


def _no_rows(body: Body, carried: Sequence[Any], captured: Sequence[Any]) -> list[Value]:
    rows = body(g.constant(0, INT32), carried, captured).rows
    return [g.full((0, *row.shape), 0, row.dtype) for row in rows]


def _run(
    run: Callable[[Loop, Sequence[Value]], list[Value]],
    body: Body,
    carried: Sequence[Value],
    captured: Sequence[Any],
    most: Value,
    going: Value,
    scans: int,
) -> Results:
    """The model's variables are carried too. Captured constants stay constants in the body."""
    outer, count = state.current(), len(carried)
    variables = list(outer.values)

    def trace(inputs: Sequence[Value]) -> Sequence[Value]:
        number, rest = inputs[0], iter(inputs[1 + count :])
        inner = state.TracedState({x: next(rest) for x in variables}, g.constant, outer.uses)
        try:
            with inner.active():
                trip = body(number, inputs[1 : 1 + count], _replaced(captured, rest))
        finally:
            if len(inner.values) > len(variables):
                outer.values.update(
                    {x: g.constant(x.start) for x in inner.values.keys() - variables}
                )
                raise MoreStateError
        if len(trip.carried) != count or not all(isinstance(x, Value) for x in trip.carried):
            raise InputError(f"its body does not give {count} tensors for the next trip")
        return *trip.rows, _condition(trip.going), *trip.carried, *inner.values.values()

    loop = Loop(trace, count + len(variables), scans, placeholder(going.form).layers)
    results = run(loop, [most, going, *carried, *outer.values.values(), *_tensors(captured)])
    outer.values.update(zip(variables, results[count:], strict=False))
    rows = results[loop.carried :]
    return results[:count], rows if len(rows) == scans else _no_rows(body, carried, captured)


def _tensors(items: Sequence[Any]) -> Iterator[Value]:
    for item in items:
        if isinstance(item, Sequence):
            yield from _tensors(item)
        elif isinstance(item, Value) and not item.is_constant:
            yield item


def _replaced(item: Any, tensors: Iterator[Value]) -> Any:
    """With others in the places of its `_tensors`."""
    if isinstance(item, Sequence):
        return getattr(item, "_make", list)([_replaced(part, tensors) for part in item])
    return next(tensors) if isinstance(item, Value) and not item.is_constant else item


def _without_data(
    body: Body, carried: Sequence[Value], captured: Sequence[Any], most: Value, going: Value
) -> Results:
    """For a graph that is only looked at: stand-ins, with the sizes that one trip shows."""

    def unknown() -> int:
        return g.known_sizes(placeholder(Form((), INT32)))[0]

    trip = body(placeholder(Form((), INT32)), [placeholder(x.form) for x in carried], captured)
    conditions = going, _condition(trip.going)
    is_counted = most.is_constant and all(x.is_constant and g.known(x) for x in conditions)
    if is_counted:
        check_trips(int(g.known(most)))
    last = []
    for old, new in zip(carried, trip.carried, strict=True):
        pairs = zip(old.shape if old.ndim == new.ndim else [-1] * new.ndim, new.shape, strict=True)
        last.append(
            placeholder(Form(tuple(b if a == b else unknown() for a, b in pairs), new.dtype))
        )
    count = 0 if not trip.rows else int(g.known(most)) if is_counted else unknown()
    return last, [placeholder(Form((count, *row.shape), row.dtype)) for row in trip.rows]
