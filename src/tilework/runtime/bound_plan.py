"""A plan on a device: its launches, at the present sizes and bound to its tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import groupby

import numpy as np

from tilework.backends.device import Launch, Program, R, Recording
from tilework.core.expressions import Size, evaluated
from tilework.core.spec import Form
from tilework.core.types import FLOAT16, FLOAT32, Array, quietly
from tilework.graph.evaluate import known
from tilework.runtime.binding import Bindings
from tilework.runtime.plan import KernelCall, Plan, Step, Tensor
from tilework.runtime.recycling import LARGE_BYTES
from tilework.runtime.resident import Allocation, Data, Resident
from tilework.runtime.sizing import Sizes, forms_of, integers_of
from tilework.runtime.slabs import separated
from tilework.runtime.status import Launches, Receipt
from tilework.runtime.workspace import Workspace

#: By the tensors' numbers.
Memory = dict[int, Allocation]
Arrays = list[tuple[int, Array]]


class NotFiniteError(Exception):
    """A watched step of this run wrote an infinity or a NaN."""


class BoundPlan:
    """The caller holds the device."""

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
        self._sizes, self._is_sized = list(sizes), False
        #: Whether the launches may have other integers than they were prepared with.
        self._has_other_integers = False
        # Hundreds of launches have a few dozen sizes between them.
        launches = list(map(partial(self._prepared, cache(self.value)), calls, programs))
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

    def _prepared(self, value: Callable[[Size], int], call: KernelCall, program: Program) -> Launch:
        status = self.status.buffer if call.text.counts or call.text.watch else None
        arguments = list(map(value, call.arguments))
        return self.driver.prepare(program, value(call.groups), arguments, status)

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
