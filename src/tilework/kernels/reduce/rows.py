"""Steps that reduce rows and then rewrite them, such as softmax and layer normalisation."""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

from tilework.core.symbols import gcd, is_open
from tilework.graph.passes.regions import MAX_ROW
from tilework.graph.value import Value
from tilework.kernels.codegen.buffers import Storage
from tilework.kernels.codegen.expression import Expression
from tilework.kernels.codegen.index import Coordinates, flatten, lane_index, variable
from tilework.kernels.codegen.signature import Signature
from tilework.kernels.codegen.sliding import slides
from tilework.kernels.codegen.vector import Vector, arithmetic_type, join, ramp
from tilework.kernels.family import Family, ceil_div, per_word, powers_of_two, type_tag
from tilework.kernels.reduce.monoids import State
from tilework.kernels.reduce.problem import Reduction


class RowsChoice(NamedTuple):
    lanes: int
    #: The size of a sub-group: the work-items that share a row.
    members: int
    group_size: int


class RowsFamily(Family):
    @cached_property
    def _passes(self) -> list[Reduction]:
        return [Reduction(anchor) for anchor in self.step.anchors]

    @cached_property
    def _bundle(self) -> int:
        """The rows of one sub-group: the fewest that fill whole words of the result."""
        elements = per_word(self.step.root.dtype)
        return 1 if self._slides else elements // gcd(elements, self._passes[0].length)

    @cached_property
    def _slides(self) -> bool:
        return slides(self.step.root, self._passes[0].length, self.capabilities)

    def space(self) -> Iterator[RowsChoice]:
        device, length = self.capabilities, self._passes[0].length
        lanes = device.vector_lanes if self._slides else gcd(length, device.vector_lanes)
        sizes = device.group_sizes(64, serial=[1, 16])
        if not device.shares_work:
            yield from (RowsChoice(lanes, 1, size) for size in sizes)
            return
        # An open row may be of any length that is fused.
        places, iterations = (MAX_ROW // lanes, 256) if is_open(length) else (length // lanes, 128)
        for size in sizes:
            members = powers_of_two(ceil_div(places, iterations), min(size, places))
            yield from (RowsChoice(lanes, count, size) for count in members)

    def cost(self, choice: RowsChoice) -> float:
        first = self._passes[0]
        crowded = first.outputs >= 32 * self.capabilities.compute_units
        if not self.capabilities.shares_work:
            return float(crowded == (choice.group_size == 1))
        steps = first.length / (choice.lanes * choice.members)
        best = 3.0 if crowded else 1.0
        if self.capabilities.is_wide:
            best = min(max(first.outputs / (3 * self.capabilities.compute_units), 1), 7)
        return abs(math.log2(steps / best)) + 0.1 * (choice.group_size != 128)

    def unrolled(self, choice: RowsChoice) -> tuple[int, ...]:
        return (1,)

    def build(self, choice: RowsChoice) -> Value:
        first, root = self._passes[0], self.step.root
        signature = Signature(self.capabilities, self.constants, writes_unaligned=self._slides)
        return signature.launch(
            "reduce/rows.jinja",
            f"rows_{'_'.join(x.op.monoid for x in self._passes[:3])}_{type_tag(root.dtype)}",
            root.form,
            ceil_div(ceil_div(first.outputs, self._bundle) * choice.members, choice.group_size),
            choice.group_size,
            code=Expression(signature),
            choice=choice,
            passes=self._passes,
            bundle=self._bundle,
            slides=self._slides,
            may_be_short=self._slides and is_open(first.length),
            absorbed=self._absorbed,
            write=self._write,
            word=self._word,
            root=root,
            named=_named,
            results=self._results,
        )

    def _coordinates(self, lanes: int) -> Coordinates:
        first = self._passes[0]
        if self._slides:
            start = variable("column", first.length - lanes + 1)
        else:
            start = variable("place", first.length // lanes) * lanes
        return first.coordinates(variable("row", first.outputs), start + lane_index(lanes))

    def _absorbed(
        self, code: Expression, problem: Reduction, state: State, totals: Mapping[Value, Vector]
    ) -> State:
        lanes = state[0].lanes
        items = code.at(problem.source, self._coordinates(lanes), lanes, totals)
        if self._slides and lanes > 1:
            is_seen = code.let(
                "int", lanes, f"is_less{lanes}({ramp(lanes)}, make_int{lanes}(next - column))"
            )
            items = code.choose(is_seen, problem.monoid.identity(code, lanes)[0], items)
        return problem.monoid.absorb(code, state, [(items, 0)], "")

    def _write(
        self, code: Expression, lanes: int, totals: Mapping[Value, Vector], result: Storage
    ) -> str:
        root, at = self.step.root, self._coordinates(lanes)
        start, value = flatten(at, root.shape).at_lane(0), code.at(root, at, lanes, totals)
        if self._slides:
            return code.store_unaligned(result, start, value)
        return code.store(result, start, [value])

    def _word(self, code: Expression, totals: Mapping[Value, Vector], result: Storage) -> str:
        """Stores the `word`-th word of a bundle. `totals` are arrays over its rows."""
        first, root = self._passes[0], self.step.root
        elements, length = per_word(root.dtype), code.signature.argument("row_length", first.length)
        lanes = []
        for lane in range(elements):
            at = code.let("int", 1, f"word * {elements}" + f" + {lane}" * (lane > 0), "i")
            slot = code.let("int", 1, code.signature.quotient(at.text, first.length), "i")
            row = code.clamped(code.ahead(f"task * {self._bundle} + {slot}", 0), first.outputs)
            place = variable(
                code.let("int", 1, f"{at} - {slot} * {length}", "i").text, first.length
            )
            given = {anchor: x._replace(text=f"{x}[{slot}]") for anchor, x in totals.items()}
            lanes.append(code.at(root, first.coordinates(row, place), 1, given))
        start = variable("(first_word + word)", ceil_div(root.size, elements)) * elements
        return code.store(result, start, [join(lanes)])

    def _results(self, name: str) -> dict[Value, Vector]:
        """A variable for each reduction's result."""
        return {
            x.anchor: Vector(f"{name}_{i}_", arithmetic_type(x.monoid.dtype, self.capabilities), 1)
            for i, x in enumerate(self._passes)
        }


def _named(name: str, like: State, lanes: int) -> State:
    return tuple(Vector(f"{name}_{i}_", part.base, lanes) for i, part in enumerate(like))
