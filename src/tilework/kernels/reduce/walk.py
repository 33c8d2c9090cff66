"""The elements that one work-item of a reduction reads, and the results that it writes."""

from collections.abc import Sequence
from typing import NamedTuple

from tilework.core.capabilities import Capabilities
from tilework.core.spec import Form
from tilework.core.types import FLOAT32, INT32
from tilework.graph.value import Value
from tilework.kernels.codegen.expression import Expression
from tilework.kernels.codegen.index import ZERO, Index, variable
from tilework.kernels.codegen.signature import Storage
from tilework.kernels.codegen.vector import Vector, arithmetic_type, join
from tilework.kernels.family import ceil_div
from tilework.kernels.reduce.monoids import Located, State
from tilework.kernels.reduce.problem import Reduction


class ReduceChoice(NamedTuple):
    #: Vectors run along the reduced axis; else across neighbouring outputs.
    along_rows: bool
    #: Consecutive elements of the reduced axis that one place holds.
    run: int
    #: Results of one team.
    outputs: int
    #: Places that a work-item reads before it needs any of them. 0 is all, with no loop.
    unroll: int
    #: Work-items that share their outputs.
    team: int
    group_size: int
    #: Parts of the reduced axis, whose results a second launch merges.
    splits: int


class Walk:
    def __init__(
        self,
        problem: Reduction,
        choice: ReduceChoice,
        capabilities: Capabilities,
        root: Value,
        positions: Value | None,
    ) -> None:
        """`positions` has the index that each element stands for, where that is not its own."""
        self._problem, self._choice, self._capabilities = problem, choice, capabilities
        self._root, self._positions = root, positions
        self._rows: list[Index] = []
        self.tasks = ceil_div(problem.outputs, choice.outputs)
        self.places, self.leftover = divmod(problem.length, choice.run)
        self.share = ceil_div(ceil_div(self.places, choice.splits), choice.team) * choice.team
        self.splits = ceil_div(self.places, self.share)
        self.is_unrolled = choice.unroll == 0
        self.span = choice.run if choice.along_rows else choice.outputs
        self.lanes = min(self.span, capabilities.vector_lanes)
        self.output_lanes = min(choice.outputs, capabilities.vector_lanes)
        self.ragged = problem.outputs % choice.outputs > 0
        self.ragged_reads = self.ragged and not choice.along_rows
        self._first_output = variable("task", self.tasks) * choice.outputs

    @property
    def partials(self) -> Form:
        """What the splits give: their values, and then their indices if there are any."""
        dtype = self._problem.source.dtype
        wide = dtype if dtype.itemsize >= 4 else FLOAT32 if dtype.kind == "f" else INT32
        planes = 1 + self._problem.op.gives_index
        return Form((planes, self.splits, self.tasks * self._choice.outputs), wide)

    def variables(self, name: str, lanes: int, count: int) -> list[State]:
        base = arithmetic_type(self._problem.source.dtype, self._capabilities)
        parts = [(name, base), (f"{name}_at", "int")][
            : 1 + isinstance(self._problem.monoid, Located)
        ]
        return [tuple(Vector(f"{x}_{i}_", kind, lanes) for x, kind in parts) for i in range(count)]

    def start(self, code: Expression) -> list[State]:
        outputs = self._choice.outputs
        if not self._choice.along_rows:
            return self.variables("acc", self.lanes, outputs // self.lanes)
        self._rows = [self._first_output + row for row in range(outputs)]
        if self.ragged:
            self._rows = [code.clamped(row, self._problem.outputs) for row in self._rows]
        return self.variables("acc", self.lanes, outputs)

    def absorb(self, code: Expression, states: Sequence[State], unroll: int) -> list[State]:
        problem, run, team = self._problem, self._choice.run, self._choice.team
        if self.is_unrolled:
            places, position = [ZERO + place for place in range(unroll)], "0"
        else:
            names = (code.let("int", 1, f"first + place + {i * team}", "i") for i in range(unroll))
            places, position = [variable(x.text, self.places) for x in names], f"place * {run}"
        reads = [(place * run, i * team * run) for i, place in enumerate(places)]
        if self._choice.along_rows:
            parts = [(at + i, gap + i) for at, gap in reads for i in range(0, run, self.lanes)]
            items = [
                [(problem.along(code, row, at, self.lanes), gap) for at, gap in parts]
                for row in self._rows
            ]
        else:
            firsts = (self._first_output + i * self.lanes for i in range(len(states)))
            items = [
                [(problem.across(code, first, at, self.lanes), gap) for at, gap in reads]
                for first in firsts
            ]
        pairs = zip(states, items, strict=True)
        return [problem.monoid.absorb(code, state, read, position) for state, read in pairs]

    def absorb_leftover(self, code: Expression, states: Sequence[State]) -> list[State]:
        problem, position = self._problem, f"(tail - first * {self._choice.run})"
        reads = (
            problem.along(code, row, variable("tail", problem.length), 1) for row in self._rows
        )
        pairs = zip(states, reads, strict=True)
        return [problem.monoid.absorb(code, state, [(x, 0)], position) for state, x in pairs]

    def side_by_side(self, rows: Sequence[State], vector: int) -> State:
        chosen = rows[vector * self.output_lanes :][: self.output_lanes]
        return tuple(map(join, zip(*chosen, strict=True)))

    def store(self, code: Expression, states: Sequence[State], result: Storage) -> str:
        first = f"first * {self._choice.run}"
        totals = [self._problem.monoid.finish(code, state, first) for state in states]
        if self._choice.splits > 1:
            return self._store_partials(code, totals, result)
        values = []
        for vector, total in enumerate(totals):
            start = self._first_output + vector * self.output_lanes
            given = {self._problem.anchor: self._looked_up(code, total[-1], start)}
            values.append(code.run(self._root, start, self.output_lanes, given))
        return code.store(result, self._first_output, values)

    def _store_partials(self, code: Expression, totals: Sequence[State], result: Storage) -> str:
        _, splits, pitch = self.partials.shape
        start = variable("split", splits) * pitch + self._first_output
        planes = list(zip(*totals, strict=True))
        stores = [code.store(result, start, planes[0])]
        for indices in planes[1:]:
            if result.dtype.itemsize == 8:
                wide = arithmetic_type(result.dtype, self._capabilities)
                indices = tuple(
                    Vector(f"to_{x._replace(base=wide).type}({x})", wide, x.lanes) for x in indices
                )
            stored_as = result.retyped(INT32) if result.dtype.itemsize == 4 else result
            stores.append(code.store(stored_as, start + splits * pitch, indices))
        return "\n".join(stores)

    def _looked_up(self, code: Expression, found: Vector, start: Index) -> Vector:
        if self._positions is None:
            return found
        found, problem = code.named(found), self._problem
        names = (code.named(found.part(lane)).text for lane in range(found.lanes))
        places = [(variable(name, problem.length), start + i) for i, name in enumerate(names)]
        return code.named(join([code.at(self._positions, place, 1) for place in places]))
