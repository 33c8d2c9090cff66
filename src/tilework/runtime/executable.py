"""A plan on a device. A run works out its sizes, copies its inputs, launches and reads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby

import numpy as np

from tilework.backends.device import Launch, Program, R
from tilework.core.errors import InputError
from tilework.core.expressions import Size, compiled
from tilework.core.spec import Form
from tilework.core.types import FLOAT16, FLOAT32, Array
from tilework.graph.evaluate import known
from tilework.runtime.binding import Bindings
from tilework.runtime.plan import KernelCall, Plan, Step, Tensor
from tilework.runtime.resident import Allocation, Data, Resident, check_inputs, pool_of
from tilework.runtime.status import Launches
from tilework.runtime.workspace import Workspace

#: Gives the memory for a resident result, by its position, or leaves that to the pool.
Place = Callable[[int, Form], Allocation | None]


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
        calls = [call for step in plan.steps for call in step.calls]
        self._expressions = _expressions_of(plan)
        self._evaluate = compiled(self._expressions)
        self._values: dict[Size, int] = {}
        self._sizes: Sequence[int] | None = None
        self._look_up(sizes)
        launches = list(map(self._prepared, calls, programs))
        self._open_launches = [
            (launch, call.groups, call.arguments)
            for launch, call in zip(launches, calls, strict=True)
            if not all(isinstance(x, int) for x in (call.groups, *call.arguments))
        ]
        self._bindings = Bindings(workspace, plan, launches)
        queued = iter(launches)
        #: Those of each step.
        self.launches = [
            Launches.of([(next(queued), call.text) for call in step.calls]) for step in plan.steps
        ]
        # Neighbouring steps on the device are queued in one call.
        self._stretches: list[Step | Launches] = []
        pairs = zip(plan.steps, self.launches, strict=True)
        for on_host, steps in groupby(pairs, lambda pair: pair[0].host is not None):
            if on_host:
                self._stretches += [step for step, _ in steps]
            else:
                self._stretches.append(Launches.joined([each for _, each in steps]))
        self._read = {x.number for x in plan.outputs} | {x for call in calls for x in call.buffers}
        self._read |= {x.number for y in plan.steps for x in y.reads if isinstance(x, Tensor)}
        self._checked = [tensor for tensor, _ in plan.checks]
        self._read |= {x.number for x in self._checked}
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
        results = self.driver.holding(run)
        if not resident:
            check_inputs(inputs)
        return results

    def with_inputs(
        self,
        inputs: Sequence[Data],
        sizes: Sequence[int],
        action: Callable[[], R],
        memory: dict[int, Allocation] | None = None,
    ) -> R:
        """Calls `action` with every launch ready. `memory` is that of results, by their numbers."""
        self._resize(sizes)
        memory, arrays = {} if memory is None else memory, []
        for tensor, data in zip(self.plan.inputs, inputs, strict=True):
            if not isinstance(data, Resident):
                arrays.append((tensor.number, data))
            elif isinstance(data.memory, Allocation):
                memory[tensor.number] = data.memory
        try:
            self._bindings.bind(memory)
            for number, array in arrays:
                if number in self._read:
                    self.driver.write(self._bindings.regions[number], array)
            return action()
        finally:
            if memory:
                self._bindings.release(memory)

    def reads_input(self, position: int) -> bool:
        return self.plan.inputs[position].number in self._read

    def value(self, size: Size) -> int:
        """In the present run, as are the methods below."""
        return size if isinstance(size, int) else self._values[size]

    def form(self, tensor: Tensor) -> Form:
        shape = tuple(map(self.value, tensor.shape)) if self._values else tensor.shape
        return Form(shape, tensor.dtype)  # type: ignore[arg-type]

    def read(self, tensor: Tensor) -> Array:
        """A tensor that is alive, or its first elements under a smaller shape."""
        return self._fetch([tensor])[0]

    def write(self, tensor: Tensor, array: Array) -> None:
        self.driver.write(self._bindings.regions[tensor.number], array)

    def run_on_host(self, step: Step, heeds_alarm: bool = False) -> None:
        assert step.host
        fetched = iter(self._fetch([x for x in step.reads if isinstance(x, Tensor)], heeds_alarm))
        arrays = [next(fetched) if isinstance(x, Tensor) else known(x) for x in step.reads]
        shape, dtype = self.form(step.result)
        with np.errstate(all="ignore"):
            widened = (x.astype(FLOAT32) if x.dtype == FLOAT16 else x for x in arrays)
            result = np.reshape(step.host.function(*widened), shape)
            self.write(step.result, np.ascontiguousarray(result, dtype))

    def _prepared(self, call: KernelCall, program: Program) -> Launch:
        status = self.status.buffer if call.text.counts or call.text.watch else None
        arguments = list(map(self.value, call.arguments))
        return self.driver.prepare(program, self.value(call.groups), arguments, status)

    def _look_up(self, sizes: Sequence[int]) -> None:
        self._values = dict(zip(self._expressions, self._evaluate(sizes), strict=True))

    def _resize(self, sizes: Sequence[int]) -> None:
        if self._sizes is not None and (not self._expressions or sizes == self._sizes):
            return
        self._sizes = None
        self._look_up(sizes)
        value = self._values.get
        for launch, groups, arguments in self._open_launches:
            launch.resize(value(groups, groups), list(map(value, arguments, arguments)))  # type: ignore[arg-type]
        self._bindings.resize(list(map(value, self.plan.nbytes, self.plan.nbytes)))  # type: ignore[arg-type]
        self._sizes = list(sizes)

    def _run(
        self,
        inputs: Sequence[Data],
        sizes: Sequence[int],
        resident: bool,
        examine: Callable[[], None] | None,
        heeds_alarm: bool,
        place: Place | None,
    ) -> list[Data]:
        plan, status = self.plan, self.status
        if heeds_alarm and status.is_armed:
            # So that an alarm can only be this run's.
            status.read([])
        replay = partial(self._replay, resident, heeds_alarm)
        if not resident:
            return self.with_inputs(inputs, sizes, replay)
        self._resize(sizes)
        pairs = zip(plan.inputs, inputs, strict=True)
        given = {x.number: data for x, data in pairs if isinstance(data, Resident)}
        pool = pool_of(self.driver)
        slots = [(x.number, place(i, self.form(x))) for i, x in enumerate(plan.outputs) if place]
        memory = {x: slot for x, slot in slots if slot}
        others = self._read.intersection(self._bindings.edges).difference(given, memory)
        memory |= {x: pool.allocate(self.value(plan.nbytes[x])) for x in others}
        self.with_inputs(inputs, sizes, replay, memory)
        own = status.receipt()
        if examine is not None:
            own = status.suspect(examine, sum(self.form(x).nbytes for x in plan.inputs))
        receipts = status.unsettled([own, *(x for data in given.values() for x in data.receipts)])
        return [
            Resident(self.driver, self.form(x), memory[x.number], receipts, self.workspace.origin)
            for x in plan.outputs
        ]

    def _replay(self, resident: bool, heeds_alarm: bool) -> list[Data]:
        for stretch in self._stretches:
            if isinstance(stretch, Launches):
                self.status.launch(stretch)
            else:
                self.run_on_host(stretch, heeds_alarm)
        if resident and not (self._checked or heeds_alarm):
            return []
        wanted = [*self._checked, *(() if resident else self.plan.outputs)]
        arrays = self._fetch(wanted, heeds_alarm)
        for holds, (_, refusal) in zip(arrays, self.plan.checks, strict=False):
            if not holds:
                raise InputError(refusal)
        return list(arrays[len(self._checked) :])

    def _fetch(self, tensors: Sequence[Tensor], heeds_alarm: bool = False) -> list[Array]:
        """In one wait for the device."""
        regions = self._bindings.regions
        copies = [(regions[x.number], np.empty(*self.form(x))) for x in tensors]
        if self.status.read(copies) and heeds_alarm:
            raise NotFiniteError
        return [array for _, array in copies]


def _expressions_of(plan: Plan) -> list[Size]:
    sizes = list(plan.nbytes)
    tensors = [*plan.inputs, *plan.outputs]
    for step in plan.steps:
        tensors += [x for x in (*step.reads, step.result) if isinstance(x, Tensor)]
        sizes += [x for call in step.calls for x in (call.groups, *call.arguments)]
        sizes.append(step.operations)
    sizes += [size for tensor in tensors for size in tensor.shape]
    return [size for size in dict.fromkeys(sizes) if not isinstance(size, int)]
