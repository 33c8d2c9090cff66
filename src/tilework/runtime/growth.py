"""Caches that grow in place: tensors that share one buffer, each seeing its own prefix.

Rows below a tensor's ends never change, so it stays right whatever is appended after it. The first
call that appends to it writes into the same buffer. Any other use copies it first.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from tilework.backends.device import Driver, Region
from tilework.core.capabilities import MAX_INDEX
from tilework.core.expressions import Size, evaluated
from tilework.core.spec import Form
from tilework.core.symbols import expression_of, hint, maximum, same
from tilework.core.types import INT32, UINT32, Array, Shape
from tilework.graph import build as g
from tilework.graph.graph import Graph
from tilework.graph.passes.appends import axis_of, find_appends, in_place, row_bytes
from tilework.graph.value import Value
from tilework.ops.growth import Append, with_length
from tilework.runtime.reference import ReferencePlan
from tilework.runtime.resident import Data, Resident, on_host
from tilework.runtime.stand_in import StandIn

# A new buffer has room for this many rows, unless they are large. A wide GPU has more, since it
# makes many rows while the host copies a model's caches.
_FEWEST_ROWS, _ROWS_IF_WIDE, _SMALL_BYTES = 64, 256, 1 << 18

#: Runs `trace_copy`.
Copier = Callable[[Mapping[str, Data]], Resident]
#: For each of the batch, or one for all.
Positions = tuple[int, ...]


class Feedback(NamedTuple):
    """How an executor knows its own results among its inputs, and copies them."""

    origin: object
    copier: Copier
    driver: Driver | StandIn

    def positions(self, candidates: Sequence[int], data: Sequence[Data]) -> tuple[int, ...]:
        return tuple([i for i in candidates if self._is_fed_back(data[i])])

    def _is_fed_back(self, x: Data) -> bool:
        return isinstance(x, Prefix) or (isinstance(x, Resident) and x.origin is self.origin)


class Room(NamedTuple):
    """A tensor's share of a buffer."""

    axis: int
    ends: Positions
    #: What the tensor holds from its ends on. Without it, that is zeros.
    tail: Resident | None
    #: Whoever takes its one item may write the buffer from the ends on.
    permit: list[None]
    copier: Copier


@dataclass(eq=False, kw_only=True)
class Prefix(Resident):
    """Its `memory` is that of the whole buffer, so only a plan that appends to it may read that."""

    buffer: Resident = field(repr=False)
    room: Room = field(repr=False)

    @cached_property
    def dense(self) -> Resident:
        """A copy with memory of its own. The caller does not hold the device."""
        axis, ends, tail, _, copier = self.room
        return _copy(copier, self.buffer, axis, self.shape[axis], ends, tail)

    @property
    def region(self) -> Region:
        return self.dense.region

    def download(self) -> Array:
        return self.dense.download()

    def reshaped(self, shape: Shape) -> Resident:
        return self.dense.reshaped(shape)


class Cache(NamedTuple):
    """An input that a plan appends to in place."""

    input: int
    outputs: tuple[int, ...]
    axis: int
    #: Of the new rows, and of the result.
    added: Size
    length: Size
    #: The least capacity, which is doubled until the result fits. A cache of fixed length has none.
    least: int | None
    #: Which of the host's results says where the rows go, unless they follow the input's last.
    starts: int | None
    keeps_tail: bool


class Claim(NamedTuple):
    """One call's right to write a cache's rows."""

    outputs: tuple[int, ...]
    shape: Shape
    room: Room

    def result(self, buffer: Data) -> Data:
        if not isinstance(buffer, Resident):
            return np.ascontiguousarray(buffer[tuple(map(slice, self.shape))])
        form = Form(self.shape, buffer.form.dtype)
        return Prefix(
            buffer.device, form, buffer.memory, buffer.receipts, buffer=buffer, room=self.room
        )


class Growth(NamedTuple):
    """What a plan does about the inputs that its outputs only add to."""

    candidates: tuple[int, ...]
    #: It serves the calls that feed back just these, and appends to them in place.
    fed_back: tuple[int, ...]
    caches: tuple[Cache, ...] = ()
    #: Gives the further inputs that say where rows go.
    starts: ReferencePlan | None = None

    def claims(self, inputs: list[Data], sizes: Sequence[int], copier: Copier) -> list[Claim]:
        """Puts buffers in the caches' places among the `inputs`, and adds the starts."""
        found = list(map(on_host, self.starts.run(inputs, sizes, False))) if self.starts else []
        claims = []
        for cache in self.caches:
            x, axis = inputs[cache.input], cache.axis
            assert isinstance(x, Resident)
            old, count = x.form.shape, evaluated(cache.added, sizes)
            if cache.starts is None:
                starts, length = (old[axis],), old[axis] + count
            else:
                starts, length = tuple(found[cache.starts].tolist()), evaluated(cache.length, sizes)
            shape, capacity, firsts, ends = _places(old, axis, starts, count, length, cache.least)
            inputs[cache.input], tail = _writable(x, cache, capacity, firsts, copier)
            claims.append(Claim(cache.outputs, shape, Room(axis, ends, tail, [None], copier)))
        inputs += found
        return claims


def grown(graph: Graph, data: Sequence[Data], feedback: Feedback) -> tuple[Graph, Growth | None]:
    """The graph for a call with this `data`, which are its first inputs."""
    appends = {i: node for i, node in find_appends(graph).items() if i < len(data)}
    if not appends:
        return graph, None
    growth = Growth(tuple(appends), feedback.positions(tuple(appends), data))
    appends = {i: appends[i] for i in growth.fed_back if _has_room(appends[i], feedback)}
    if not appends:
        return graph, growth
    leasts = [_least_capacity(x, feedback) for x in appends.values()]
    lengths = [node.shape[axis_of(node)] for node in appends.values()]
    made = in_place(graph, appends, list(map(_capacity, lengths, leasts)))
    caches = []
    for (i, node), least, number in zip(appends.items(), leasts, made.start_numbers, strict=True):
        axis, op = axis_of(node), node.op
        rows = node.inputs[1:2] if isinstance(op, Append) else node.inputs[1:]
        outputs = tuple(k for k, output in enumerate(graph.outputs) if output is node)
        sizes = map(expression_of, (sum(x.shape[axis] for x in rows), node.shape[axis]))
        keeps_tail = isinstance(op, Append) and op.keeps_tail
        caches.append(Cache(i, outputs, axis, next(sizes), next(sizes), least, number, keeps_tail))
    starts = ReferencePlan(made.starts) if made.starts.outputs else None
    return made.graph, growth._replace(caches=tuple(caches), starts=starts)


def first_rows(x: Resident, axis: int, length: int, copier: Copier) -> Prefix:
    """It has no permit, since the rows after it are another tensor's."""
    room = Room(axis, (length,), None, [], copier)
    buffer = x.buffer if isinstance(x, Prefix) else x
    return Claim((), with_length(x.shape, axis, length), room).result(buffer)  # type: ignore[return-value]


def trace_copy(inputs: Mapping[str, Value]) -> dict[Hashable, Value]:
    """Rows of words, cut or extended to a width. From its end on, each has the tail's, or zeros."""
    x, (width,) = inputs["x"], g.known_sizes(inputs["width"])
    if width > x.shape[1]:
        x = g.pad_axis(x, 1, 0, width - x.shape[1])
    else:
        x = g.slice_axis(x, 1, 0, width)
    return {"copy": g.where(g.iota(width) < inputs["ends"], x, inputs.get("tail", 0))}


def _least_capacity(append: Value, feedback: Feedback) -> int | None:
    axis = axis_of(append)
    if same(append.shape[axis], append.inputs[0].shape[axis]):
        return None
    rows = _SMALL_BYTES // (hint(append.form.nbytes) // hint(append.shape[axis]))
    is_wide = feedback.driver.capabilities.is_wide
    return min(1 << rows.bit_length() >> 1, _ROWS_IF_WIDE if is_wide else _FEWEST_ROWS)


def _capacity(length: int, least: int | None) -> int:
    """It follows from the length, so a plan needs no further symbol for it."""
    return length if least is None else maximum(1 << (length - 1).bit_length(), least)


@lru_cache(16)
def _places(
    shape: Shape, axis: int, starts: Positions, count: int, length: int, least: int | None
) -> tuple[Shape, int, Positions, Positions]:
    """A result's shape and capacity, and where its new rows start and end. Layers share these."""
    # Rows that wrap around land from the very first on.
    firsts = tuple([start * (start + count <= length) for start in starts])
    ends = tuple([min(start + count, length) for start in starts])
    return with_length(shape, axis, length), _capacity(length, least), firsts, ends


def _has_room(append: Value, feedback: Feedback) -> bool:
    most = min(feedback.driver.capabilities.max_buffer_bytes, MAX_INDEX)
    return append.form.nbytes * (1 if _least_capacity(append, feedback) is None else 2) <= most


def _writable(
    x: Resident, cache: Cache, capacity: int, firsts: Positions, copier: Copier
) -> tuple[Resident, Resident | None]:
    """A buffer that holds `x` and may be written from `firsts` on, and the result's tail."""
    axis = cache.axis
    if isinstance(x, Prefix) and x.room.axis == axis:
        _, ends, tail, permit, _ = x.room
        if (tail is not None) == cache.keeps_tail:
            follows = ends == firsts or all(map(operator.le, *_alike(ends, firsts)))
            if follows and x.buffer.form.shape[axis] == capacity and _takes(permit):
                return x.buffer, tail
            if tail is None:
                kept = tuple(map(min, *_alike(ends, firsts)))
                return _copy(copier, x.buffer, axis, capacity, kept), None
    x = x.dense if isinstance(x, Prefix) else x
    if cache.keeps_tail:
        return _copy(copier, x, axis, capacity, (capacity,)), x
    return _copy(copier, x, axis, capacity, firsts), None


def _takes(permit: list[None]) -> bool:
    """In one step, so that of two threads only one does."""
    try:
        permit.pop()
    except IndexError:
        return False
    return True


def _alike(a: Positions, b: Positions) -> tuple[Positions, Positions]:
    return a * (len(b) if len(a) == 1 else 1), b * (len(a) if len(b) == 1 else 1)


def _copy(
    copier: Copier,
    x: Resident,
    axis: int,
    length: int,
    ends: Positions,
    tail: Resident | None = None,
) -> Resident:
    """As words, so that one plan serves every shape and type."""
    outer, words = math.prod(x.shape[:axis]), row_bytes(x.form, axis) // UINT32.itemsize

    def as_words(y: Resident) -> Resident:
        return replace(y, form=Form((outer, y.shape[axis] * words), UINT32))

    inputs: dict[str, Data] = {
        "x": as_words(x),
        "width": np.array([length * words], INT32),
        "ends": np.repeat(np.array(ends, INT32) * words, outer // len(ends))[:, None],
    }
    copy = copier(inputs if tail is None else inputs | {"tail": as_words(tail)})
    return replace(copy, form=Form(with_length(x.shape, axis, length), x.form.dtype))
