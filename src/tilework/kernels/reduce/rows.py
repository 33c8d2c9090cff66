"""Steps that reduce rows and then rewrite them, such as softmax and layer normalisation."""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

from tilework.graph.value import Value
from tilework.kernels.codegen.expression import Expression
from tilework.kernels.codegen.index import flatten, lane_index, variable
from tilework.kernels.codegen.signature import Signature, Storage
from tilework.kernels.codegen.vector import Vector, join
from tilework.kernels.family import Family, ceil_div, per_word, powers_of_two, type_tag
from tilework.kernels.reduce.monoids import State
from tilework.kernels.reduce.problem import Reduction


class RowsChoice(NamedTuple):
    lanes: int
    team: int
    group_size: int


class RowsFamily(Family):
    @cached_property
    def _passes(self) -> list[Reduction]:
        return [Reduction(anchor) for anchor in self.step.anchors]

    @cached_property
    def _bundle(self) -> int:
        """The rows of one team: the fewest that fill whole words of the result."""
        elements = per_word(self.step.root.dtype)
        return elements // math.gcd(elements, self._passes[0].length)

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

    def unrolled(self, choice: RowsChoice) -> tuple[int, ...]:
        return (1,)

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
            ceil_div(ceil_div(first.outputs, self._bundle) * choice.team, choice.group_size),
            choice.group_size,
            code=Expression(signature),
            choice=choice,
            passes=self._passes,
            places=places,
            bundle=self._bundle,
            word=self._word,
            at=at,
            start=flatten(at, root.shape).at_lane(0),
            root=root,
            named=_named,
        )

    def _word(self, code: Expression, totals: Mapping[Value, Vector], result: Storage) -> str:
        """Stores the `word`-th word of a bundle. `totals` are arrays over its rows."""
        first, root = self._passes[0], self.step.root
        elements, length = per_word(root.dtype), code.signature.argument("row_length", first.length)
        lanes = []
        for lane in range(elements):
            at = code.let("int", 1, f"word * {elements} + {lane}", "i")
            turn = code.let("int", 1, code.signature.quotient(at.text, first.length), "i")
            row = code.clamped(code.ahead(f"task * {self._bundle} + {turn}", 0), first.outputs)
            place = variable(
                code.let("int", 1, f"{at} - {turn} * {length}", "i").text, first.length
            )
            given = {anchor: x._replace(text=f"{x}[{turn}]") for anchor, x in totals.items()}
            lanes.append(code.at(root, first.coordinates(row, place), 1, given))
        start = variable("(first_word + word)", ceil_div(root.size, elements)) * elements
        return code.store(result, start, [join(lanes)])


def _named(name: str, like: State, lanes: int) -> State:
    return tuple(Vector(f"{name}_{i}_", part.base, lanes) for i, part in enumerate(like))
