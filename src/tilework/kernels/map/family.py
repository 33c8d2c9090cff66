"""The map family's parameter space."""

import itertools
import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from tilework.core.symbols import gcd, is_multiple, is_open, same
from tilework.graph.value import Value
from tilework.kernels.codegen.expression import Expression
from tilework.kernels.codegen.index import (
    ZERO,
    Coordinates,
    Index,
    flatten,
    is_long,
    lane_index,
    unflatten,
    variable,
)
from tilework.kernels.codegen.signature import Signature
from tilework.kernels.codegen.sliding import slides
from tilework.kernels.codegen.vector import interleaved
from tilework.kernels.family import (
    Family,
    ceil_div,
    grown,
    per_word,
    powers_of_two,
    spill_factor,
    type_tag,
)
from tilework.kernels.map.strips import FEW_REPEATS, MANY_REPEATS, Strips, pixel_grid, repeats_for
from tilework.ops.movement import Movement, Reshape, Transpose

_MOST_CHANNELS, _MANY_LEVELS, _FILLS_A_UNIT = 4, 1 << 14, 4096


class MapChoice(NamedTuple):
    lanes: int
    vectors: int
    repeats: int
    group_size: int
    #: For a transpose: neighbours in the source that a work-item reads at once, a run for each.
    across: int = 1
    #: Neighbouring work-items read neighbouring memory, rather than write it.
    follows_source: bool = False
    #: The last axis has a few channels. Each is one of the `vectors`, with a lane for each pixel.
    by_pixels: bool = False


class MapFamily(Family):
    def space(self) -> Iterator[MapChoice]:
        root, device = self.step.root, self.capabilities
        groups = device.group_sizes(64, serial=[1])
        repeats = (
            [FEW_REPEATS] + [MANY_REPEATS] * (not is_open(root.size))
            if device.walks_memory
            else [1]
        )
        if self._goes_by_strips:
            yield MapChoice(device.vector_lanes, 1, FEW_REPEATS, 1)
            return
        # The present length of an open row says nothing of how others are aligned.
        widest = gcd(self._row, device.vector_lanes) if is_open(self._row) else device.vector_lanes
        for lanes in powers_of_two(per_word(root.dtype), max(widest, per_word(root.dtype))):
            for vectors in (1, 2, 4) if lanes == device.vector_lanes else (1,):
                if vectors == 1 or is_multiple(root.size, lanes * vectors):
                    for count, size in itertools.product(repeats, groups):
                        yield MapChoice(lanes, vectors, count, size)
        if self._has_pixels:
            for size in groups:
                yield MapChoice(device.vector_lanes, self._row, repeats[0], size, by_pixels=True)
        if self._source_axis is None:
            return
        row, column = root.shape[-1], root.shape[self._source_axis]
        lanes = gcd(row, device.vector_lanes)
        if lanes >= per_word(root.dtype) and (is_open(column) or column >= 16):
            for vectors, size in itertools.product((1, 2, 4, 8), groups):
                span = lanes * vectors
                if is_multiple(row, span) and span * root.dtype.itemsize <= 64:
                    yield MapChoice(lanes, vectors, repeats[0], size, gcd(column, 4), True)

    @cached_property
    def _row(self) -> int:
        """The length of the runs that a vector must not straddle, or 0 if it may lie anywhere."""
        moves = any(
            (isinstance(node.op, Movement) and not isinstance(node.op, Reshape))
            or any(is_long(x.size) and _is_smaller(x.size, node.size) for x in node.inputs)
            for node in self.step.nodes
        )
        return self.step.root.shape[-1] if moves and self.step.root.ndim else 0

    @cached_property
    def _has_pixels(self) -> bool:
        """Whether the rows are so short that vectors had better go across them."""
        root, device = self.step.root, self.capabilities
        if grown(root.size) < _MANY_LEVELS or root.ndim < 2 or is_open(self._row):
            return False
        size, lanes = root.dtype.itemsize, device.vector_lanes
        if not 0 < self._row <= _MOST_CHANNELS or self._row * size >= 16 or size > 4:
            return False
        if "unaligned" in device.features:
            width = pixel_grid(root.shape)[-1]
            # An open row that turns out short is written in single elements, which must be words.
            return (is_open(width) and size == 4) or width >= lanes
        # A GPU does well with a channel or a word for each work-item, unless words split pixels.
        is_large = grown(root.size) >= _FILLS_A_UNIT * device.compute_units
        return is_large and self._row * size == 3 and root.size % (self._row * lanes) == 0

    @cached_property
    def _goes_by_strips(self) -> bool:
        # A fixed row that is aligned to half a vector is better off so.
        is_aligned = not is_open(self._row) and 2 * self._row % self.capabilities.vector_lanes == 0
        # So is a transpose of fixed sizes, which can follow its source.
        root = self.step.root
        is_turned = self._source_axis is not None and not is_open(root.size)
        return not (is_aligned or is_turned) and slides(root, self._row, self.capabilities)

    @cached_property
    def _source_axis(self) -> int | None:
        """The result's axis along which a transposed source is contiguous, unless the last."""
        for node in self.step.nodes:
            if isinstance(node.op, Transpose) and same(node.shape, self.step.root.shape):
                axis = node.op.axes.index(node.ndim - 1)
                return axis if axis < node.ndim - 1 else None
        return None

    def cost(self, choice: MapChoice) -> float:
        elements = choice.lanes * choice.vectors * choice.across
        registers = 2 * elements + 24 if self.capabilities.reads_directly else 0
        return (1 + self._misfit(choice)) * spill_factor(registers, self.capabilities)

    def _misfit(self, choice: MapChoice) -> float:
        root, device = self.step.root, self.capabilities
        if choice.follows_source:
            run_bytes = choice.lanes * choice.vectors * root.dtype.itemsize
            return abs(math.log2(run_bytes / 32)) + 0.1 * (choice.group_size != 128)
        if choice.by_pixels:
            return 2 + 0.1 * abs(math.log2(choice.group_size / 128))
        # Vectors that straddle rows are gathered lane by lane, which is slow to compile and to run.
        span = choice.lanes * choice.vectors
        best = math.gcd(self._row, max(16 // root.dtype.itemsize, device.vector_lanes))
        if root.size < _FILLS_A_UNIT * device.compute_units:
            best = min(best, device.vector_lanes)
        repeats = MANY_REPEATS if root.size > 1 << 18 else FEW_REPEATS
        misfit = abs(math.log2(choice.group_size / 128)) + (choice.repeats != repeats)
        return 4 + abs(math.log2(span / best)) + 0.1 * misfit

    def unrolled(self, choice: MapChoice) -> tuple[int, ...]:
        return choice.vectors * choice.across, choice.lanes

    def build(self, choice: MapChoice) -> Value:
        root = self.step.root
        if self._goes_by_strips or (choice.by_pixels and "unaligned" in self.capabilities.features):
            signature = Signature(self.capabilities, self.constants, writes_unaligned=True)
            downward = self._source_axis is not None and not choice.by_pixels
            return Strips(root, signature, choice.by_pixels).launch(choice.lanes, downward)
        span = choice.lanes * choice.vectors
        runs = ceil_div(root.size, span * choice.across)
        repeats = repeats_for(runs) if is_open(runs) and choice.repeats > 1 else choice.repeats
        signature = Signature(self.capabilities, self.constants)
        code = Expression(signature).nested(
            choice.across if choice.follows_source else span, not is_multiple(root.size, span)
        )

        def statements() -> str:
            result = signature.output(root.form)
            writes = []
            for start, places in self._places(choice, variable("run", runs)):
                vectors = [code.at(root, at, choice.lanes) for at in places]
                if choice.by_pixels:
                    vectors = interleaved(list(map(code.named, vectors)))
                writes.append(code.store(result, start, vectors))
            return "\n".join([code.flush(), *writes])

        return signature.launch(
            "map/map.jinja",
            f"map_{type_tag(root.dtype)}{'_pixels' * choice.by_pixels}_x{span}",
            root.form,
            ceil_div(runs, repeats * choice.group_size),
            choice.group_size,
            run_count=runs,
            is_repeated=choice.repeats > 1,
            repeats=repeats,
            statements=statements,
        )

    def _places(self, choice: MapChoice, run: Index) -> list[tuple[Index, list[Coordinates]]]:
        """For each of a work-item's runs: where it starts, and the coordinates of its vectors."""
        shape, axis, span = self.step.root.shape, self._source_axis, choice.lanes * choice.vectors
        if choice.by_pixels:
            pixels = unflatten(run * choice.lanes + lane_index(choice.lanes), shape[:-1])
            return [(run * span, [(*pixels, ZERO + n) for n in range(choice.vectors)])]
        offsets = [lane_index(choice.lanes) + first for first in range(0, span, choice.lanes)]
        if axis is None or not choice.follows_source:
            return [(run * span, [unflatten(run * span + offset, shape) for offset in offsets])]
        grid = (
            *shape[:axis],
            *shape[axis + 1 : -1],
            shape[-1] // span,
            shape[axis] // choice.across,
        )
        *outer, last, block = unflatten(run, grid)
        rows = [
            (*outer[:axis], block * choice.across + i, *outer[axis:]) for i in range(choice.across)
        ]
        return [
            (flatten((*row, last * span), shape), [(*row, last * span + x) for x in offsets])
            for row in rows
        ]


def _is_smaller(size: int, other: int) -> bool:
    return not same(size, other) if is_open(size) or is_open(other) else size < other
