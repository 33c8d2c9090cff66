"""The elements that one work-item of a reduction reads, and the results that it writes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilework.core.capabilities import Capabilities
from tilework.core.spec import Form
from tilework.core.symbols import is_multiple, is_open
from tilework.core.types import FLOAT32, INT32
from tilework.graph import build as g
from tilework.graph.value import Value
from tilework.kernels.codegen.arithmetic import times
from tilework.kernels.codegen.buffers import Storage
from tilework.kernels.codegen.expression import Expression
from tilework.kernels.codegen.index import ZERO, Index, is_long, variable
from tilework.kernels.codegen.vector import Vector, arithmetic_type, join
from tilework.kernels.family import ceil_div
from tilework.kernels.reduce.monoids import Items, Scaled, State
from tilework.kernels.reduce.problem import Reduction


class ReduceChoice(NamedTuple):
    #: Vectors run along the reduced axis; else across neighbouring outputs.
    along_rows: bool
    #: Consecutive elements of the reduced axis that one place holds.
    run: int
    #: Results of one sub-group.
    outputs: int
    #: Places that a work-item reads before it needs any of them. 0 is all, with no loop.
    unroll: int
    #: The size of a sub-group: the work-items that share their outputs.
    members: int
    group_size: int
    #: Parts of the reduced axis, whose results a second launch merges.
    splits: int


class Walk:
    def __init__(
        self,
        problem: Reduction,
        choice: ReduceChoice,
        splits: int,
        capabilities: Capabilities,
        root: Value,
        carried: Value | None,
    ) -> None:
        """In a second stage, `carried` has each element's index, or else its exponent."""
        self._problem, self._choice, self._capabilities = problem, choice, capabilities
        self._root = root
        self._positions = carried if problem.op.gives_index else None
        self._exponents = None
        if carried is not None and self._positions is None:
            self._exponents = Reduction(g.reduce("sum", carried, 0, keepdims=True))
        self._rows: list[Index] = []
        self.tasks = ceil_div(problem.outputs, choice.outputs)
        self.places = problem.length // choice.run
        self.has_leftover = not is_multiple(problem.length, choice.run)
        self.is_split = is_long(splits)
        self.share = ceil_div(ceil_div(self.places, splits), choice.members) * choice.members
        # With an open length the last splits may be empty.
        self.has_empty_splits = is_open(problem.length)
        self.splits = splits if self.has_empty_splits else ceil_div(self.places, self.share)
        self.is_unrolled = choice.unroll == 0
        self.span = choice.run if choice.along_rows else choice.outputs
        self.lanes = min(self.span, capabilities.vector_lanes)
        self.output_lanes = min(choice.outputs, capabilities.vector_lanes)
        self.ragged = not is_multiple(problem.outputs, choice.outputs)
        self.ragged_reads = self.ragged and not choice.along_rows
        self._first_output = variable("task", self.tasks) * choice.outputs

    @property
    def partials(self) -> Form:
        """What the splits give: their values, and then any indices or exponents."""
        dtype = self._problem.source.dtype
        wide = dtype if dtype.itemsize >= 4 else FLOAT32 if dtype.kind == "f" else INT32
        return Form((self._problem.planes, self.splits, self.tasks * self._choice.outputs), wide)

    def variables(self, name: str, lanes: int, count: int) -> list[State]:
        base = arithmetic_type(self._problem.source.dtype, self._capabilities)
        parts = [(name, base), (f"{name}_at", "int")][: 1 + self._problem.monoid.is_paired]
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
        run, members = self._choice.run, self._choice.members
        if self.is_unrolled:
            places, position = [ZERO + place for place in range(unroll)], "0"
        else:
            distances = range(0, unroll * members, members)
            places = [code.ahead("first + place", x, self.places - x, -x) for x in distances]
            position = f"place * {run}"
        reads = [(place * run, i * members * run) for i, place in enumerate(places)]

        def read(problem: Reduction, state: int) -> Items:
            if self._choice.along_rows:
                parts = ((at + i, gap + i) for at, gap in reads for i in range(0, run, self.lanes))
                row = self._rows[state]
                return [(problem.along(code, row, at, self.lanes), gap) for at, gap in parts]
            first = self._first_output + state * self.lanes
            return [(problem.across(code, first, at, self.lanes), gap) for at, gap in reads]

        return self._absorbed(code, states, read, position)

    def absorb_leftover(self, code: Expression, states: Sequence[State]) -> list[State]:
        def read(problem: Reduction, state: int) -> Items:
            tail = variable("tail", problem.length)
            return [(problem.along(code, self._rows[state], tail, 1), 0)]

        return self._absorbed(code, states, read, f"(tail - first * {self._choice.run})")

    def _absorbed(
        self,
        code: Expression,
        states: Sequence[State],
        read: Callable[[Reduction, int], Items],
        position: str,
    ) -> list[State]:
        monoid = self._problem.monoid
        # All the reads come first, so that they are under way together.
        items = [read(self._problem, i) for i in range(len(states))]
        updated = [monoid.absorb(code, *pair, position) for pair in zip(states, items, strict=True)]
        if self._exponents is not None:
            assert isinstance(monoid, Scaled)
            for i in range(len(states)):
                for exponent, _ in read(self._exponents, i):
                    updated[i] = monoid.raised(code, updated[i], exponent)
        return updated

    def side_by_side(self, rows: Sequence[State], vector: int) -> State:
        chosen = rows[vector * self.output_lanes :][: self.output_lanes]
        return tuple(map(join, zip(*chosen, strict=True)))

    def store(self, code: Expression, states: Sequence[State], result: Storage) -> str:
        first = times("first", self._choice.run)
        monoid = self._problem.monoid
        if self.is_split:
            partials = [monoid.hand_over(code, state, first) for state in states]
            return self._store_partials(code, partials, result)
        totals = [monoid.finish(code, state, first) for state in states]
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
