"""A run of a plan, which finds memory for its inputs and results, launches and reads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import filterfalse

from tilework.backends.device import Program, R
from tilework.core.counters import current_counters
from tilework.core.errors import InputError
from tilework.core.spec import Form
from tilework.core.types import Array
from tilework.runtime.binding import SMALL_BYTES
from tilework.runtime.bound_plan import Arrays, BoundPlan, Memory
from tilework.runtime.loans import loans_of
from tilework.runtime.plan import Plan
from tilework.runtime.resident import Allocation, Data, Resident, check_inputs, pool_of
from tilework.runtime.sizing import brevity
from tilework.runtime.slabs import gathered
from tilework.runtime.status import Launches
from tilework.runtime.workspace import Workspace

#: Gives the memory for a resident result, by its position, or leaves that to the pool.
Place = Callable[[int, Form], Allocation | None]


class Executable(BoundPlan):
    def __init__(
        self,
        workspace: Workspace,
        plan: Plan,
        programs: Sequence[Program],
        sizes: Sequence[int] = (),
    ) -> None:
        super().__init__(workspace, plan, programs, sizes)
        self._pool = pool_of(self.driver)
        self._outputs = list(dict.fromkeys(x.number for x in plan.outputs))
        self._is_brief = brevity(plan)
        self.is_watched = any(step.is_watched for step in plan.steps)
        #: Whether even a run with resident results has to wait for the device.
        self.waits = bool(plan.checks) or any(step.host for step in plan.steps)

    def run(
        self,
        inputs: Sequence[Data],
        sizes: Sequence[int],
        resident: bool,
        *,
        examine: Callable[[], None] | None = None,
        heeds_alarm: bool = True,
        place: Place | None = None,
    ) -> list[Data]:
        """A watched plan raises `NotFiniteError`, unless `examine` is to look into that later.

        It takes the device itself.
        """
        heeds_alarm &= self.is_watched and examine is None
        run = partial(self._run, inputs, sizes, resident, examine, heeds_alarm, place)
        is_brief = not resident and self._is_brief(sizes)
        results = self.driver.holding_briefly(run) if is_brief else self.driver.holding(run)
        if not resident:
            check_inputs(inputs)
        if self.plan.wholes:
            return gathered(results, self.plan.wholes, self.driver.capabilities.max_buffer_bytes)
        return results

    def _run(
        self,
        inputs: Sequence[Data],
        sizes: Sequence[int],
        resident: bool,
        examine: Callable[[], None] | None,
        heeds_alarm: bool,
        place: Place | None,
    ) -> list[Data]:
        status = self.status
        if heeds_alarm and status.is_armed:
            # So that an alarm can only be this run's.
            status.read([])
        replay = partial(self._replay, resident, heeds_alarm)
        self._resize(sizes)
        memory, arrays, inherited = self._parted(inputs)
        play = self._bound
        # Lending means waiting. So does a large copy, and a single step takes little longer.
        if self._lends and (not resident or (arrays and (self.waits or len(self.plan.steps) == 1))):
            play = partial(self._in_place, resident)
        if not resident:
            return play(memory, arrays, replay)
        if place:
            for position, (number, form) in enumerate(self._made):
                if position not in self.plan.wholes and (slot := place(position, form)):
                    memory.setdefault(number, slot)
        nbytes, others = self._bindings.nbytes, [*filterfalse(memory.__contains__, self._outputs)]
        for number, _ in arrays:
            # The workspace would keep a large array's block for good.
            if nbytes(number) > SMALL_BYTES and number not in self._outputs:
                others.append(number)
        memory.update(zip(others, self._pool.allocate_all([*map(nbytes, others)]), strict=True))
        play(memory, arrays, replay)
        if examine is not None:
            inherited.append(status.suspect(examine, sum(map(nbytes, self._inputs))))
        receipts, origin = status.receipts(inherited), self.workspace.origin
        return [Resident(self.driver, form, memory[x], receipts, origin) for x, form in self._made]

    def _in_place(
        self, resident: bool, memory: Memory, arrays: Arrays, replay: Callable[..., R]
    ) -> R:
        """As `_bound`, but kernels take the large arrays and results where they lie."""
        # An input that is a result too is copied both ways.
        inputs = {x: array for x, array in arrays if x not in self._outputs}
        made = () if resident else filterfalse(self._inputs.__contains__, self._outputs)
        outputs = {x: self._bindings.nbytes(x) for x in made}

        def run(lent: Memory, results: dict[int, Array]) -> R:
            if lent and resident and not self.waits:
                current_counters().waits += 1
            copied = [pair for pair in arrays if pair[0] not in lent]
            return self._bound(memory | lent, copied, partial(replay, results))

        return loans_of(self.driver).during(inputs, outputs, run)

    def _replay(
        self, resident: bool, heeds_alarm: bool, results: dict[int, Array] | None = None
    ) -> list[Data]:
        for stretch in self._stretches:
            if isinstance(stretch, Launches):
                if stretch.calls[0].follows_flush:
                    self.driver.flush()
                self.status.queue(stretch)
            else:
                self.run_on_host(stretch, heeds_alarm)
        if resident and not (self._checked or heeds_alarm):
            self.driver.flush()
            return []
        tensors = self._checked if resident else self._results
        arrays = self._fetch(tensors, self._forms, heeds_alarm, results)
        for holds, (_, refusal) in zip(arrays, self.plan.checks, strict=False):
            if not holds:
                raise InputError(refusal)
        return list(arrays[len(self._checked) :])
