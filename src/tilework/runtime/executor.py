"""Runs a trace on a device, making a plan for each call that none of its plans holds for."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import Context, copy_context
from dataclasses import astuple, replace
from functools import cache, partial
from typing import Any

import numpy as np

from tilework.backends.device import Device, Driver, Program
from tilework.core.counters import current_counters
from tilework.core.errors import DeviceError
from tilework.core.spec import Form
from tilework.core.threads import Lock
from tilework.graph.evaluate import answering
from tilework.graph.loops import MAX_TRIPS, Loop, MoreStateError
from tilework.graph.value import Value
from tilework.runtime import inspection
from tilework.runtime.choices import Lookups
from tilework.runtime.executable import Executable
from tilework.runtime.growth import Feedback, first_rows, trace_copy
from tilework.runtime.loops import Trips
from tilework.runtime.planning import Traced, make_plan
from tilework.runtime.reference import ReferencePlan
from tilework.runtime.repeats import Repeat
from tilework.runtime.reports import MemoryUse, StepProfile, Tuning, Verification
from tilework.runtime.resident import Data, Resident, check_inputs, check_size, form_of, on_host
from tilework.runtime.routines import RoutineCache, programs_of, working_routines
from tilework.runtime.stages import Call, Run, Stages, Work
from tilework.runtime.staging import StagedTrace
from tilework.runtime.stand_in import StandIn, StandInPlan
from tilework.runtime.storage.entries import Storage, own_storage
from tilework.runtime.storage.plans import NoBodyError, PlanStore, StoredStages
from tilework.runtime.tuning import CANDIDATES, Progress
from tilework.runtime.widening import Widening
from tilework.runtime.workspace import Workspace, common_workspace

MODES = tuple(CANDIDATES)

Inputs = Mapping[str, Data]
Trace = Callable[[Mapping[str, Value]], Mapping[Hashable, Value]]

_log = logging.getLogger("tilework")


class Executor:
    """Safe to share between threads. Inputs are plain arrays, or tensors of this device.

    The first call gets a plan for just its sizes, which is the fastest. An axis that is then seen
    to vary stays open in the plans that follow.
    """

    def __init__(
        self,
        trace: Trace,
        device: Device,
        precision: str = "fp32",
        *,
        is_eager: bool = False,
        always_varies: bool = False,
        open_axes: Mapping[str, int] | None = None,
        storage: Storage | None = None,
    ) -> None:
        """Even its first plan leaves an axis open: each if it `always_varies`, else those that
        `open_axes` gives by the inputs' names.
        """
        self.device = device
        self._trace = trace
        self._precision = precision
        self._always_varies, self._open_axes = always_varies, open_axes or {}
        self._origin = origin = object()
        self._open_workspace = common_workspace if is_eager else partial(Workspace, origin=origin)
        self._feedback = None
        if isinstance(device, Driver | StandIn) and not is_eager:
            self._feedback = Feedback(origin, partial(_copied, device), device)
        self._storage = storage
        # A single operator is planned quickly, and the reference is what symbols are checked by.
        self._leaves_open = isinstance(device, Driver | StandIn) and not is_eager
        #: Held for tracing and planning. A call that has its plans does not take it.
        self._lock = Lock()
        narrows = precision == "fp16" and isinstance(device, Driver)
        self._widening = Widening() if narrows else None
        self._forget()

    def run(
        self, inputs: Inputs, *, resident: bool = False, waits: bool = False
    ) -> dict[Hashable, Data]:
        """The outputs by name: new arrays, or tensors on the device if `resident`.

        A run that `waits` gives no tensor that a half's overflow could still prove wrong.
        """
        check_inputs(inputs.values())
        widening, data = self._widening, list(inputs.values())
        repeat = self.repeat_for(inputs, resident)
        if repeat and (results := repeat.run(data, resident)) is not None:
            return dict(zip(repeat.outputs, results, strict=True))
        if widening is not None:
            return widening.run(self._find, inputs, resident, waits)
        call = self._find(inputs)
        return call.named(call.run_of().results(resident))

    def repeat_for(self, inputs: Inputs, resident: bool) -> Repeat | None:
        """The latest call, if these inputs have its names and forms."""
        repeat, widening = self._stages.repeat, self._widening
        if repeat is None or [*inputs] != repeat.inputs or not repeat.suits(inputs.values()):
            return None
        if widening and (resident or not widening.is_calibrated or widening.layers != repeat.wide):
            return None
        return repeat

    @property
    def widened(self) -> frozenset[str]:
        """The layers that have been found not to suit halves."""
        return self._widening.layers if self._widening else frozenset()

    def shortened(self, cache: Data, axis: int, length: int) -> Data:
        """The first rows of a result that is only appended to, as one that can be fed back."""
        if self._feedback and isinstance(cache, Resident):
            return first_rows(cache, axis, length, self._feedback.copier)
        return on_host(cache).take(range(length), axis)

    def preload(self) -> None:
        """Does ahead what the first call is likely to need of the cache."""
        if store := self._store:
            self._lock.holding(partial(store.preload, self._opened_workspace))

    def unload(self) -> None:
        """Frees what `preload` has bound, if no call has taken it."""
        if store := self._store:
            store.preloaded = {}

    def prepare(self, forms: Mapping[str, Form]) -> None:
        """Compiles the kernels that inputs of these forms need."""
        for form in forms.values():
            check_size(form)
        if store := self._store:
            store.lends = False
        call = self._find({name: np.zeros(*form) for name, form in forms.items()})
        # They outlast the plan, which may be forgotten before it is first used.
        for run in call.device_runs():
            self._prepared.update(programs_of(run.work.routines))

    def plan(self, inputs: Inputs) -> None:
        """Makes the plans of a call. It runs every stage but the last."""
        self._find(inputs).run_of()

    def profile(self, inputs: Inputs) -> list[StepProfile]:
        call = self._find(inputs)
        work, data, *_ = call.run_of()
        if isinstance(work.runner, ReferencePlan):
            return work.runner.profile(data)
        return [row for run in call.device_runs() for row in inspection.profile(run)]

    def verify(self, inputs: Inputs) -> Verification:
        """The reference device has no step that could differ from the reference."""
        runs = self._traced_runs(inputs)
        return Verification(tuple(step for run in runs for step in inspection.verify(run)))

    def memory(self, inputs: Inputs) -> MemoryUse:
        """Stages run in turn in the same blocks. What they carry is held until the call ends."""
        call = self._find(inputs)
        uses = [astuple(inspection.memory(run)) for run in call.device_runs()]
        most = MemoryUse(*map(max, zip((0, 0, 0, 0), *uses, strict=True)))
        carried = sum(form_of(item).nbytes for item in call.carried.values())
        return replace(most, planned=most.planned + carried)

    def tune(
        self, inputs: Inputs, mode: str, budget: float | None, progress: Progress | None = None
    ) -> Tuning:
        """`progress` hears what share of the search is done. An interrupt keeps what was found."""
        from tilework.runtime.tuning.search import search

        deadline = time.monotonic() + (math.inf if budget is None else budget)
        runs = self._traced_runs(inputs)
        if not runs:
            return Tuning(0, 0, 0, 0.0, 0.0)
        try:
            report = search(runs, mode, deadline, progress)
        finally:
            self.close()
        self._find(inputs)
        return report

    def close(self) -> None:
        """Frees the plans and their memory. A later run makes them again."""
        self._lock.holding(self._forget)

    def _forget(self) -> None:
        #: Is replaced whenever the stages may have changed.
        self._revision = object()
        self._store: PlanStore | None = None
        if self._storage and isinstance(self.device, Driver):
            self._store = PlanStore(self._storage, self.device, self._precision)
        self._drop_stages()
        self._prepared: set[Program] = set()
        self._workspace: Workspace | None = None
        self._routines: RoutineCache | None = None
        #: For each kind of call: the first one's sizes, and the axes that have differed from them.
        self._seen: dict[Hashable, tuple[list[int], frozenset[int]]] = {}

    def _drop_stages(self) -> None:
        self._stages = StoredStages(self._store) if self._store else Stages()

    def _traced_runs(self, inputs: Inputs) -> list[Run]:
        """With their routines, which stored plans lack."""
        if store := self._store:
            store.restores = False
        runs = (call := self._find(inputs)).device_runs()
        if any(step.calls for x in runs if not x.work.routines for step in x.executable.plan.steps):
            return self._anew(call).device_runs()
        return runs

    def _anew(self, call: Call) -> Call:
        """Starts again with no stages. The old ones keep the weights on the device meanwhile."""
        _old = self._stages
        self._lock.holding(self._drop_stages)
        return self._follow(call.restarted())

    def _find(self, inputs: Inputs, wide: frozenset[str] | None = None) -> Call:
        """A call that has come to its last stage, after running the questions before it."""
        wide = self.widened if wide is None else wide
        call = Call(inputs, wide, Trips(self.device, self._find_trip), self._feedback)
        if (store := self._store) and store.is_steady(call):
            store.lends = False
            return self._anew(call)
        stages = self._stages
        try:
            call = self._follow(call)
        except NoBodyError:
            assert self._store
            self._store.restores_loops = False
            return self._anew(call)
        if not (store and store.steady):
            stages.repeat = Repeat.of(call)
        return call

    def _find_trip(self, loop: Loop, inputs: Sequence[Data], trips: Trips) -> Call:
        named = {str(i): x for i, x in enumerate(inputs)}
        return self._follow(Call(named, frozenset(), trips, self._feedback, loop))

    def _follow(self, call: Call) -> Call:
        revision, workspace = self._revision, self._workspace
        if (workspace is None or workspace.is_intact) and self._reaches_last(call):
            return call
        return self._lock.holding(partial(self._planned, call, revision))

    def _reaches_last(self, call: Call) -> bool:
        """Takes a call through the stages that exist."""
        try:
            while stage := self._stages.next_for(call):
                if stage.names is not None:
                    call.last = stage
                    return True
                (call.repeat if stage.loop else call.advance)(stage)
        except MoreStateError:
            self._drop_stages()
        return False

    def _planned(self, call: Call, revision: object) -> Call:
        if self._workspace and not self._workspace.is_intact:
            self._forget()
        # Another thread may have made the missing plan meanwhile.
        if revision is not self._revision and self._reaches_last(call := call.restarted()):
            return call
        store = self._store
        while store and (
            stage := store.restore(call, self._axes_for(call), self._opened_workspace)
        ):
            self._stages.add(call.key, stage)
            self._revision = object()
            self._stages.trim(call)
            if not self._stages.next_for(call):
                break
            if self._reaches_last(call):
                return call
        # A trace sets context variables, which an exception must not leave set in the caller.
        # A body's trace takes none from the trace that may be running its loop.
        context = Context() if call.loop else copy_context()
        call = context.run(current_counters().during, self._traced, call, self._axes_for(call))
        if store:
            store.save(self._routines.lookups if self._routines else Lookups())
        return call

    def _axes_for(self, call: Call) -> frozenset[int] | None:
        if call.questions:
            return call.questions[0].open_axes
        axes = self._varying_axes((call.loop and call.loop.layers, call.kind), call.sizes)
        names = [(name, axis) for name, x in call.inputs.items() for axis in range(len(x.shape))]
        expected = {i for i, (name, axis) in enumerate(names) if self._open_axes.get(name) == axis}
        return None if axes is None else axes | expected

    def _varying_axes(self, kind: Hashable, sizes: list[int]) -> frozenset[int] | None:
        if not self._leaves_open:
            return None
        if self._always_varies:
            return frozenset(range(len(sizes)))
        first, axes = self._seen.get(kind, (sizes, frozenset()))
        axes |= {axis for axis, size in enumerate(sizes) if size != first[axis]}
        self._seen[kind] = first, axes
        return axes

    def _traced(self, call: Call, axes: frozenset[int] | None) -> Call:
        call, plan = call.restarted(), partial(self._plan, call.wide)
        trace = StagedTrace(call, self._stages, plan, self._precision, axes, self._varying_axes)
        outputs: Mapping[Any, Value]
        try:
            with answering(trace.content, trace.sizes, trace.repeat):
                if call.loop:
                    outputs = dict(enumerate(call.loop.trace(trace.inputs)))
                else:
                    outputs = self._trace(dict(zip(call.inputs, trace.inputs, strict=True)))
            trace.conclude(outputs)
        except Exception as error:
            would_recur = isinstance(error, DeviceError | NoBodyError)
            if not trace.is_open or would_recur or call.trips.count > MAX_TRIPS:
                raise
            failure = error
        else:
            return call if trace.is_consistent else self._follow(call.restarted())
        finally:
            self._revision = object()
            self._stages.trim(call)
        # With numbers for symbols, a fault of the call's is put in its own words.
        call = self._traced(call, None)
        _log.info("planned for one size only, since open ones failed", exc_info=failure)
        return call

    def _plan(self, wide: frozenset[str], traced: Traced, precision: str) -> Work:
        current_counters().plans += 1
        driver = self.device
        if not isinstance(driver, Driver | StandIn):
            return Work(traced.guards, ReferencePlan(traced.graph), [])
        self._routines = self._routines or RoutineCache(driver.capabilities, driver.identity)
        if isinstance(driver, StandIn):
            plan, routines = make_plan(traced, self._routines, precision, wide, driver.accepted)
            return Work(plan.guards, StandInPlan(traced.graph, driver, self._origin), routines)
        compiled = partial(working_routines, driver)
        plan, routines = make_plan(traced, self._routines, precision, wide, compiled)
        _log.debug("planned:\n%s", plan)
        workspace = self._opened_workspace()
        # Packed ahead, while others have the device. The executable finds them while they are held.
        _weights = workspace.weights(plan.weights.values())
        executable = driver.holding(
            partial(Executable, workspace, plan, programs_of(routines), traced.sizes)
        )
        return Work(plan.guards, executable, routines)

    def _opened_workspace(self) -> Workspace:
        driver = self.device
        assert isinstance(driver, Driver)
        self._workspace = self._workspace or driver.holding(partial(self._open_workspace, driver))
        return self._workspace


@cache
def _copier(driver: Device) -> Executor:
    return Executor(trace_copy, driver, always_varies=True, storage=own_storage("copy"))


def _copied(driver: Device, inputs: Inputs) -> Resident:
    (copy,) = _copier(driver).run(inputs, resident=True).values()
    assert isinstance(copy, Resident)
    return copy
