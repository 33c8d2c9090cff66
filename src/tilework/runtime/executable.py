"""A plan on a device. A run works out its sizes, copies its inputs, launches and reads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import filterfalse, groupby

import numpy as np

from tilework.backends.device import Launch, Program, R, Recording
from tilework.core.counters import current_counters
from tilework.core.errors import InputError
from tilework.core.expressions import Size, evaluated
from tilework.core.spec import Form
from tilework.core.types import FLOAT16, FLOAT32, Array, quietly
from tilework.graph.evaluate import known
from tilework.runtime.binding import SMALL_BYTES, Bindings
from tilework.runtime.loans import loans_of
from tilework.runtime.plan import KernelCall, Plan, Step, Tensor
from tilework.runtime.recycling import LARGE_BYTES
from tilework.runtime.resident import Allocation, Data, Resident, check_inputs, pool_of
from tilework.runtime.sizing import Sizes, brevity, forms_of, integers_of
from tilework.runtime.slabs import gathered, separated
from tilework.runtime.status import Launches, Receipt
from tilework.runtime.workspace import Workspace

#: Gives the memory for a resident result, by its position, or leaves that to the pool.
Place = Callable[[int, Form], Allocation | None]
#: By the tensors' numbers.
Memory = dict[int, Allocation]
Arrays = list[tuple[int, Array]]


class NotFiniteError(Exception):
    """A watched step of this run wrote an infinity or a NaN."""


class Executable:
    """The caller holds the device, except for `run`."""

    def __init__(
        self,
        workspace: Workspace,
        plan: Plan,
        programs: Sequence[Program],
        sizes: Sequence[int] = (),
    ) -> None:
        """There is a program for each launch. `sizes` are some that pass the plan's guards."""
        self.plan, self.workspace = plan, workspace
        self.driver, self.status = workspace.driver, workspace.status
        self._pool = pool_of(self.driver)
        calls = [call for step in plan.steps for call in step.calls]
        self._sizes, self._is_sized = list(sizes), False
        #: Whether the launches may have other integers than they were prepared with.
        self._has_other_integers = False
        launches = list(map(self._prepared, calls, programs))
        self._bindings = Bindings(workspace, plan, launches)
        queued = iter(launches)
        #: Those of each step.
        self.launches = [
            Launches.of([next(queued) for _ in step.calls], step.calls) for step in plan.steps
        ]
        # Neighbouring steps on the device are queued in one call, as far as a watchdog allows.
        self._stretches: list[Step | Launches] = []
        self._open: list[tuple[Recording, Callable[[Sizes], tuple[Array, Array]]]] = []
        pairs = zip(plan.steps, self.launches, strict=True)
        for on_host, steps in groupby(pairs, lambda pair: pair[0].host is not None):
            if on_host:
                self._stretches += [step for step, _ in steps]
            else:
                joined = Launches.joined([launches for _, launches in steps])
                self._stretches += map(self._recorded, joined.bursts())
        self._read = {x.number for x in plan.outputs} | {x for call in calls for x in call.buffers}
        self._read |= {x.number for y in plan.steps for x in y.reads if isinstance(x, Tensor)}
        self._checked = [tensor for tensor, _ in plan.checks]
        self._read |= {x.number for x in self._checked}
        self._results = [*self._checked, *plan.outputs]
        self._forms_at = forms_of(self._results)
        self._inputs = [x.number for x in plan.inputs]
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
        """A watched plan raises `NotFiniteError`, unless `examine` is to look into that later."""
        heeds_alarm &= self.is_watched and examine is None
        run = partial(self._run, inputs, sizes, resident, examine, heeds_alarm, place)
        is_brief = not resident and self._is_brief(sizes)
        results = self.driver.holding_briefly(run) if is_brief else self.driver.holding(run)
        if not resident:
            check_inputs(inputs)
        if self.plan.wholes:
            return gathered(results, self.plan.wholes, self.driver.capabilities.max_buffer_bytes)
        return results

    def with_inputs(
        self,
        inputs: Sequence[Data],
        sizes: Sequence[int],
        action: Callable[[], R],
        memory: Memory | None = None,
    ) -> R:
        """Calls `action` with every launch ready. `memory` is that of results, by their numbers."""
        self._resize(sizes)
        given, arrays, _ = self._parted(inputs)
        return self._bound({**(memory or {}), **given}, arrays, action)

    def reads_input(self, position: int) -> bool:
        return self.plan.inputs[position].number in self._read

    def value(self, size: Size) -> int:
        """In the present run, as are the methods below."""
        return size if isinstance(size, int) else evaluated(size, self._sizes)

    def form(self, tensor: Tensor) -> Form:
        return Form(tuple(map(self.value, tensor.shape)), tensor.dtype)

    def read(self, tensor: Tensor) -> Array:
        """A tensor that is alive, or its first elements under a smaller shape."""
        return self._fetch([tensor], [self.form(tensor)])[0]

    def write(self, tensor: Tensor, array: Array) -> None:
        self.driver.write(self._bindings.regions[tensor.number], array)

    def run_on_host(self, step: Step, heeds_alarm: bool = False) -> None:
        assert step.host
        tensors = [x for x in step.reads if isinstance(x, Tensor)]
        fetched = iter(self._fetch(tensors, list(map(self.form, tensors)), heeds_alarm))
        arrays = [next(fetched) if isinstance(x, Tensor) else known(x) for x in step.reads]
        shape, dtype = self.form(step.result)
        widened = (x.astype(FLOAT32) if x.dtype == FLOAT16 else x for x in arrays)
        result = np.reshape(quietly(step.host.function, *widened), shape)
        self.write(step.result, quietly(np.ascontiguousarray, result, dtype))

    def _prepared(self, call: KernelCall, program: Program) -> Launch:
        status = self.status.buffer if call.text.counts or call.text.watch else None
        arguments = list(map(self.value, call.arguments))
        return self.driver.prepare(program, self.value(call.groups), arguments, status)

    def _recorded(self, burst: Launches) -> Launches:
        calls = burst.calls
        open_grids = {i for i, call in enumerate(calls) if not isinstance(call.groups, int)}
        recording = self.driver.record(burst.launches, open_grids)
        if integers := integers_of(calls):
            self._open.append((recording, integers))
        return burst._replace(launches=recording)

    def _resize(self, sizes: Sequence[int]) -> None:
        if self._is_sized and sizes == self._sizes:
            return
        sizes = list(sizes)
        if self._has_other_integers or sizes != self._sizes:
            self._is_sized, self._has_other_integers = False, True
            for recording, integers in self._open:
                recording.resize(*integers(sizes))
        self._sizes = sizes
        self._forms = self._forms_at(sizes)
        numbers = (x.number for x in self.plan.outputs)
        self._made = list(zip(numbers, self._forms[len(self._checked) :], strict=True))
        self._bindings.resize(sizes)
        self._lends = self.driver.borrows and self._bindings.largest_edge() >= LARGE_BYTES
        self._is_sized = True

    def _parted(self, inputs: Sequence[Data]) -> tuple[Memory, Arrays, list[Receipt]]:
        """The tensors' memory, the arrays that are read, and the tensors' receipts."""
        memory: Memory = {}
        arrays: Arrays = []
        receipts: list[Receipt] = []
        latest = None
        if len(inputs) < len(self._inputs):
            inputs = separated(inputs, self.driver.capabilities.max_buffer_bytes)
        for number, data in zip(self._inputs, inputs, strict=True):
            if not isinstance(data, Resident):
                if number in self._read:
                    arrays.append((number, data))
            elif isinstance(data.memory, Allocation):
                memory[number] = data.memory
                if data.receipts is not latest:
                    receipts += (latest := data.receipts)
        return memory, arrays, receipts

    def _bound(self, memory: Memory, arrays: Arrays, action: Callable[[], R]) -> R:
        try:
            self._bindings.bind(memory)
            if arrays:
                self._bindings.write(arrays)
            return action()
        finally:
            if memory:
                self._bindings.release(memory)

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

    def _fetch(
        self,
        tensors: Sequence[Tensor],
        forms: Sequence[Form],
        heeds_alarm: bool = False,
        results: dict[int, Array] | None = None,
    ) -> list[Array]:
        """In one wait for the device. A tensor takes any bytes of its own out of `results`."""
        regions, pairs = self._bindings.regions, zip(tensors, forms, strict=False)
        copies = [
            (regions[x.number], np.ndarray(*form, results.pop(x.number, None) if results else None))
            for x, form in pairs
        ]
        if self.status.read(copies) and heeds_alarm:
            raise NotFiniteError
        return [array for _, array in copies]
