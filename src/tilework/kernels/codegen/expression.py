"""Statements that compute a fused value at given coordinates.

Movement operators cost nothing: each only changes the coordinates at which its input is read.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tilework.core.symbols import gcd, is_open, same, surely_at_most
from tilework.core.types import INT8, UINT8, DType
from tilework.graph.evaluate import known
from tilework.graph.fused import is_view, table_of
from tilework.graph.value import Value
from tilework.kernels.codegen import operators
from tilework.kernels.codegen.block import Block
from tilework.kernels.codegen.blocks import Rows, in_panels, start_of
from tilework.kernels.codegen.gathers import gathered_bytes
from tilework.kernels.codegen.index import (
    ZERO,
    Coordinates,
    Index,
    broadcast_from,
    flatten,
    lane_index,
    unflatten,
    variable,
)
from tilework.kernels.codegen.packing import pack, unpack
from tilework.kernels.codegen.vector import Vector, arithmetic_type, join, lane_of, ramp, suffix
from tilework.kernels.codegen.views import View, source_coordinates, view_of
from tilework.ops import elementwise, movement
from tilework.ops.base import Input
from tilework.ops.blocks import BlockRows, Blocks
from tilework.ops.sizes import Iota

#: Each with its corner in the whole.
Pieces = list[tuple[Value, list[int]]]


class Place(NamedTuple):
    """Which elements are wanted. Memory is read only where `guard` holds."""

    coordinates: Coordinates
    lanes: int
    guard: str = ""

    def moved(self, coordinates: Sequence[Index]) -> Place:
        return Place(tuple(coordinates), self.lanes, self.guard)

    def lane(self, lane: Index | int) -> Place:
        return Place(tuple(at.at_lane(lane) for at in self.coordinates), 1, self.guard)


class Expression(Block):
    _given: Mapping[Value, Vector] = {}

    def run(
        self, value: Value, start: Index, lanes: int, given: Mapping[Value, Vector] | None = None
    ) -> Vector:
        """Consecutive elements of `value`. `given` holds those that the template has computed."""
        return self.at(value, unflatten(start + lane_index(lanes), value.shape), lanes, given)

    def at(
        self,
        value: Value,
        coordinates: Coordinates,
        lanes: int,
        given: Mapping[Value, Vector] | None = None,
    ) -> Vector:
        self._given = given or {}
        return self._value(value, Place(coordinates, lanes)).spread(lanes)

    def broadcast_at(self, operand: Value, coordinates: Coordinates, lanes: int) -> Vector:
        """As `at`, at the coordinates of a result that `operand` is broadcast to."""
        return self.at(operand, broadcast_from(coordinates, operand.shape), lanes)

    def combine(self, function: str, dtype: DType, *operands: Vector) -> Vector:
        """One of the element-wise functions, on operands that hold values of `dtype`."""
        spread = _same_width(operands)
        lanes = spread[0].lanes
        if lanes > 1 and operators.goes_by_lane(function, dtype, self.signature.capabilities):
            parts = (self.combine(function, dtype, *lane_of(operands, i)) for i in range(lanes))
            return self.named(join(list(parts)))
        opaque = operators.needs_opaque_zero(function)
        zero = self.signature.argument("opaque_zero", 0) if opaque else ""
        base = "int" if elementwise.FUNCTIONS[function].is_test else spread[0].base
        return self.let(base, spread[0].lanes, operators.expression(function, spread, dtype, zero))

    def choose(self, test: Vector, yes: Vector, no: Vector) -> Vector:
        test, yes, no = _same_width((test, yes, no))
        return self.let(yes.base, yes.lanes, operators.choice(test, yes, no))

    def index(self, wanted: Vector, length: int) -> Index:
        """An integer that was computed, clamped into an axis."""
        return variable(self._clamped(wanted, length).text, length)

    def _clamped(self, wanted: Vector, length: int) -> Vector:
        last = self.signature.argument("last_index", length - 1)
        return self.let("int", wanted.lanes, operators.clamped_index(wanted, last))

    def _value(self, value: Value, place: Place) -> Vector:
        if value in self._given:
            return self._given[value]
        is_scalar = value.is_constant and value.size == 1
        key = value if is_scalar else (value, place)
        vector: Vector | None = self._known.get(key)
        if vector is None:
            vector = (
                self.signature.scalar(known(value)) if is_scalar else self._compute(value, place)
            )
            self._known[key] = vector
        return vector

    def _compute(self, value: Value, place: Place) -> Vector:
        op, at = value.op, place.coordinates
        if isinstance(op, movement.Broadcast):
            return self._broadcast(value.inputs[0], place)
        if value.is_constant or not isinstance(op, movement.Movement | elementwise.Pointwise):
            storage = self.signature.storage(value)
            return self.load(storage, flatten(at, value.shape), place.lanes, place.guard)
        if isinstance(op, Iota):
            return self._counted(at[0] + op.start, place.lanes)
        if view := self._view_of_input(value):
            storage, address = self.signature.storage(view.source), view.distance(at) + view.offset
            return self.load(storage, address, place.lanes, place.guard)
        source = value.inputs[0]
        match op:
            case movement.Reshape() | movement.Transpose() | movement.Slice() | movement.Windows():
                return self._value(source, place.moved(source_coordinates(value, at)))
            case movement.Pad(widths):
                corner = [before for before, _ in widths]
                return self._mosaic(value, [(source, corner)], value.inputs[1], place)
            case movement.Concat(axis):
                ends = itertools.accumulate((part.shape[axis] for part in value.inputs), initial=0)
                corners = [[end * (i == axis) for i in range(value.ndim)] for end in ends]
                return self._mosaic(
                    value, list(zip(value.inputs, corners, strict=False)), None, place
                )
            case BlockRows(blocks):
                return self._block_rows(blocks, in_panels(source), value, place)
            case movement.Take(axis):
                if (table := table_of(value)) is not None:
                    self.signature.set_apart(table)
                return self._take(value, axis, place)
        operands = [
            self._value(x, place)
            if same(x.shape, value.shape) or (x.is_constant and x.size == 1)
            else self._broadcast(x, place)
            for x in value.inputs
        ]
        return self._pointwise(value, operands)

    def _counted(self, index: Index, lanes: int) -> Vector:
        if lanes > 1 and (start := index.run_start(lanes)) is not None:
            return self.let("int", lanes, f"{self.integer(start)} + {ramp(lanes)}")
        places = [index.at_lane(lane) for lane in range(lanes if index.has_lane else 1)]
        return self.named(join([self.let("int", 1, self.integer(place)) for place in places]))

    def _view_of_input(self, value: Value) -> View | None:
        """A chain of moves is followed once, however many of its elements are read."""
        views = self.signature.views
        if value not in views:
            view = view_of(value) if is_view(value) else None
            views[value] = view if view and isinstance(view.source.op, Input) else None
        return views[value]

    def _broadcast(self, value: Value, place: Place) -> Vector:
        return self._value(value, place.moved(broadcast_from(place.coordinates, value.shape)))

    def _pointwise(self, value: Value, operands: list[Vector]) -> Vector:
        op, source, first = value.op, value.inputs[0].dtype, operands[0]
        base = arithmetic_type(value.dtype, self.signature.capabilities)
        if isinstance(op, elementwise.Truncate):
            return self.let(base, first.lanes, f"to_{base}{suffix(first.lanes)}({first})")
        if isinstance(op, elementwise.Elementwise):
            if op.function == "shift_right" and base == "int" and _is_short_count(value.inputs[1]):
                return self.let(base, first.lanes, f"{first} >> {operands[1]}")
            return self.combine(op.function, source, *operands)
        if isinstance(op, elementwise.Where):
            return self.choose(*operands)
        if isinstance(op, elementwise.Bitcast):
            # Sixteen doubles are more words than a vector has, and unpacking takes any bits.
            bits = first if source.itemsize == 8 else pack(first, source)
            text = unpack(bits.text, value.dtype, first.lanes)
        else:
            text = operators.conversion(first, source, value.dtype, base)
        return first if text == first.text else self.let(base, first.lanes, text)

    def _mosaic(self, whole: Value, pieces: Pieces, fill: Value | None, place: Place) -> Vector:
        """Reads whichever piece, set down at its corner, covers the place; else `fill`."""
        edges: dict[Index, None] = {}
        for piece, corner in pieces:
            axes = zip(place.coordinates, corner, piece.shape, whole.shape, strict=True)
            for index, first, size, outer in axes:
                if not index.has_lane or same(size, outer):
                    continue
                start = index.run_start(place.lanes)
                if (
                    start is not None
                    and gcd((start - first).alignment(place.lanes), size) == place.lanes
                ):
                    continue
                if start is None or not self.moves_freely(start):
                    lanes = [self._value(whole, place.lane(i)) for i in range(place.lanes)]
                    return self.named(join(lanes))
                inner = (x for x in (first, first + size) if not (same(x, 0) or same(x, outer)))
                edges |= dict.fromkeys(start + (place.lanes - 1 - x) for x in inner)
        if not edges:
            return self._from_one_piece(whole, pieces, fill, place)
        # The lanes are split if the last has passed an edge by less than their count.
        clear = (f"{self.unsigned(x)} >= {place.lanes - 1}u" for x in edges)
        return self.together_or_by_lane(
            " && ".join(clear),
            place.lanes,
            lambda code: code._from_one_piece(whole, pieces, fill, place),
            lambda code, lane: code._value(whole, place.lane(lane)),
        )

    def _from_one_piece(
        self, whole: Value, pieces: Pieces, fill: Value | None, place: Place
    ) -> Vector:
        """For lanes that all lie in the same piece as the first."""
        result = None if fill is None else self._value(fill, place.moved(()))
        for piece, corner in pieces:
            at = [i - start for i, start in zip(place.coordinates, corner, strict=True)]
            if result is not None and any(map(_misses, at, piece.shape)):
                continue
            covered = ""
            for index, size, outer in zip(at, piece.shape, whole.shape, strict=True):
                if not same(size, outer):
                    covered = self.inside(index.at_lane(0), size, covered)
            guard = " && ".join(filter(None, (place.guard, covered)))
            inner = self._value(piece, Place(tuple(at), place.lanes, guard))
            if result is not None and covered:
                inner, result = _same_width((inner, result))
                inner = self.let(inner.base, inner.lanes, f"{covered} ? {inner} : {result}")
            result = inner
            if not covered:
                break
        assert result is not None
        return result

    def _take(self, value: Value, axis: int, place: Place) -> Vector:
        source, indices = value.inputs
        end, length = axis + value.ndim - source.ndim + 1, source.shape[axis]
        if isinstance(value.op, movement.Sample):
            wanted = self._broadcast(indices, place)
        else:
            wanted = self._value(indices, place.moved(place.coordinates[axis:end]))
        clamped = self._clamped(wanted, length)

        def read(where: Place, index: Vector) -> Vector:
            at = where.coordinates
            chosen = variable(self.named(index).text, length)
            with self.addressing_by_values():
                return self._value(source, where.moved([*at[:axis], chosen, *at[end:]]))

        if clamped.lanes == 1:
            return read(place, clamped)
        around = place.moved([*place.coordinates[:axis], ZERO, *place.coordinates[end:]])
        return self._level(source, axis, clamped, around) or self.named(
            join([read(place.lane(i), clamped.part(i)) for i in range(place.lanes)])
        )

    def _level(self, images: Value, axis: int, chosen: Vector, around: Place) -> Vector | None:
        """One channel of pixels that fit in a word. The other channels share its reads."""
        *pixel, channel = around.coordinates
        count = images.shape[-1]
        if self.ragged or images.dtype.itemsize > 1 or is_open(count) or count > 4:
            return None
        if axis == len(pixel) or channel.terms or any(at.has_lane for at in pixel):
            return None
        view = view_of(images) if isinstance(images.op, Input) else self._view_of_input(images)
        if not (view and channel.within(count) and same(view.strides[-1], int(count > 1))):
            return None
        storage = self.signature.storage(view.source)
        start, stride = view.distance(pixel) + view.offset, view.strides[axis]
        with self.addressing_by_values():
            words = gathered_bytes(self, storage, start, chosen, stride, count, around.guard)
        level = f"to_int{words.lanes}({words} >> {8 * channel.constant}u)"
        byte = INT8 if images.dtype == INT8 else UINT8
        return self.let("int", words.lanes, operators.wrapped(level, byte))

    def _block_rows(self, blocks: Blocks, panels: Value, value: Value, place: Place) -> Vector:
        self.signature.set_apart(panels)
        (words, indices), elements = value.inputs, []
        for lane in range(place.lanes):
            *at, cell = place.lane(lane).coordinates
            row = self.index(self._value(indices, Place(tuple(at), 1, place.guard)), words.shape[0])
            if self.ragged:
                cell = self.clamped(cell, blocks.depth)
            with self.addressing_by_values():
                rows = Rows(self, blocks, panels, start_of(self, panels, row, 1), 1, place.guard)
                elements.append(rows.any_weight(cell))
        return self.named(join(elements))


def _misses(index: Index, size: int) -> bool:
    """Whether it is a number, and outside an axis of this size."""
    place = index.constant
    return not index.terms and (surely_at_most(place, -1) or surely_at_most(size, place))


def _is_short_count(bits: Value) -> bool:
    """Whether a plain shift takes it."""
    return bits.is_constant and bits.size == 1 and 0 <= known(bits).item() < 32


def _same_width(vectors: Sequence[Vector]) -> list[Vector]:
    lanes = max(vector.lanes for vector in vectors)
    return [vector.spread(lanes) for vector in vectors]
