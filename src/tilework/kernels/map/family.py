"""The map family's parameter space."""

import itertools
import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from tilework.graph.value import Value
from tilework.kernels.codegen.expression import Expression
from tilework.kernels.codegen.index import (
    Coordinates,
    Index,
    flatten,
    lane_index,
    unflatten,
    variable,
)
from tilework.kernels.codegen.signature import Signature
from tilework.kernels.family import Family, ceil_div, per_word, powers_of_two, type_tag
from tilework.ops.movement import Movement, Reshape, Transpose


class MapChoice(NamedTuple):
    lanes: int
    vectors: int
    repeats: int
    group_size: int
    #: For a transpose: neighbours in the source that a work-item reads at once, a run for each.
    across: int = 1
    #: Neighbouring work-items read neighbouring memory, rather than write it.
    follows_source: bool = False


class MapFamily(Family):
    def space(self) -> Iterator[MapChoice]:
        root, device = self.step.root, self.capabilities
        groups = [1] if device.serial_groups else powers_of_two(64, min(device.max_group_size, 256))
        for lanes in powers_of_two(per_word(root.dtype), device.vector_lanes):
            for vectors in (1, 2, 4) if lanes == device.vector_lanes else (1,):
                if vectors == 1 or root.size % (lanes * vectors) == 0:
                    for repeats in (64, 1024) if device.serial_groups else (1,):
                        yield from (MapChoice(lanes, vectors, repeats, size) for size in groups)
        if self._source_axis is None:
            return
        lanes = math.gcd(root.shape[-1], device.vector_lanes)
        across = math.gcd(root.shape[self._source_axis], 4)
        if lanes >= per_word(root.dtype) and root.shape[self._source_axis] >= 16:
            for vectors, size in itertools.product((1, 2, 4, 8), groups):
                if (
                    root.shape[-1] % (lanes * vectors) == 0
                    and lanes * vectors * root.dtype.itemsize <= 64
                ):
                    yield MapChoice(
                        lanes, vectors, 64 if device.serial_groups else 1, size, across, True
                    )

    @cached_property
    def _source_axis(self) -> int | None:
        """The result's axis along which a transposed source is contiguous, unless the last."""
        for node in self.step.nodes:
            if isinstance(node.op, Transpose) and node.shape == self.step.root.shape:
                axis = node.op.axes.index(node.ndim - 1)
                return axis if axis < node.ndim - 1 else None
        return None

    def cost(self, choice: MapChoice) -> float:
        root, device = self.step.root, self.capabilities
        if choice.follows_source:
            run_bytes = choice.lanes * choice.vectors * root.dtype.itemsize
            return abs(math.log2(run_bytes / 32)) + 0.1 * (choice.group_size != 128)
        # Vectors that straddle rows are gathered lane by lane, which is slow to compile and to run.
        moves = any(
            (isinstance(node.op, Movement) and not isinstance(node.op, Reshape))
            or any(1 < source.size < node.size for source in node.inputs)
            for node in self.step.nodes
        )
        row = root.shape[-1] if moves and root.ndim else 0
        span = choice.lanes * choice.vectors
        best = math.gcd(row, max(16 // root.dtype.itemsize, device.vector_lanes))
        if root.size < 4096 * device.compute_units:
            best = min(best, device.vector_lanes)
        repeats = 1024 if root.size > 1 << 18 else 64
        misfit = abs(math.log2(choice.group_size / 128)) + (choice.repeats != repeats)
        return 4 + abs(math.log2(span / best)) + 0.1 * misfit

    def unrolled(self, choice: MapChoice) -> tuple[int, ...]:
        return choice.vectors * choice.across, choice.lanes

    def build(self, choice: MapChoice) -> Value:
        root = self.step.root
        span = choice.lanes * choice.vectors
        runs = ceil_div(root.size, span * choice.across)
        signature = Signature(self.capabilities, self.constants)
        return signature.launch(
            "map/map.jinja",
            f"map_{type_tag(root.dtype)}_x{span}",
            root.form,
            ceil_div(runs, choice.repeats * choice.group_size),
            choice.group_size,
            code=Expression(signature).nested(
                choice.across if choice.follows_source else span, root.size % span > 0
            ),
            choice=choice,
            root=root,
            run_count=runs,
            places=self._places(choice, variable("run", runs)),
        )

    def _places(self, choice: MapChoice, run: Index) -> list[tuple[Index, list[Coordinates]]]:
        """For each of a work-item's runs: where it starts, and the coordinates of its vectors."""
        shape, axis, span = self.step.root.shape, self._source_axis, choice.lanes * choice.vectors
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
