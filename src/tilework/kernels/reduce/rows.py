"""Steps that reduce rows and then rewrite them, such as softmax and layer normalisation."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from tilework.graph.value import Value
from tilework.kernels.codegen.expression import Expression
from tilework.kernels.codegen.index import flatten, lane_index, variable
from tilework.kernels.codegen.signature import Signature
from tilework.kernels.codegen.vector import Vector
from tilework.kernels.family import Family, ceil_div, powers_of_two, type_tag
from tilework.kernels.reduce.problem import Reduction


class RowsChoice(NamedTuple):
    lanes: int
    team: int
    group_size: int


class RowsFamily(Family):
    @cached_property
    def _passes(self) -> list[Reduction]:
        return [Reduction(anchor) for anchor in self.step.anchors]

    def space(self) -> Iterator[RowsChoice]:
        device, length = self.capabilities, self._passes[0].length
        lanes = math.gcd(length, device.vector_lanes)
        if device.serial_groups:
            yield from (RowsChoice(lanes, 1, size) for size in (1, 16))
            return
        for size in powers_of_two(64, min(device.max_group_size, 256)):
            teams = powers_of_two(ceil_div(length // lanes, 128), min(size, length // lanes))
            yield from (RowsChoice(lanes, team, size) for team in teams)

    def cost(self, choice: RowsChoice) -> float:
        first = self._passes[0]
        crowded = first.outputs >= 32 * self.capabilities.compute_units
        if self.capabilities.serial_groups:
            return float(crowded == (choice.group_size == 1))
        steps = first.length / (choice.lanes * choice.team)
        return abs(math.log2(steps / (3 if crowded else 1))) + 0.1 * (choice.group_size != 128)

    def build(self, choice: RowsChoice) -> Value:
        first, root = self._passes[0], self.step.root
        places = first.length // choice.lanes
        row, place = variable("row", first.outputs), variable("place", places) * choice.lanes
        at = first.coordinates(row, place + lane_index(choice.lanes))
        signature = Signature(self.capabilities, self.constants)
        return signature.launch(
            "reduce/rows.jinja",
            f"rows_{'_'.join(x.op.monoid for x in self._passes[:3])}_{type_tag(root.dtype)}",
            root.form,
            ceil_div(first.outputs * choice.team, choice.group_size),
            choice.group_size,
            code=Expression(signature),
            choice=choice,
            passes=self._passes,
            places=places,
            at=at,
            start=flatten(at, root.shape).at_lane(0),
            root=root,
            Vector=Vector,
        )
