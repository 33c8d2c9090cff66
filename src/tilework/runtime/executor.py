"""Runs a trace on a device, making a plan for each kind of input as it first appears."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from contextvars import copy_context
from dataclasses import astuple, replace
from functools import partial

import numpy as np

from tilework.backends.device import Device, Driver, Program
from tilework.core.spec import Form
from tilework.core.threads import Lock
from tilework.graph.blueprint import Trace
from tilework.graph.evaluate import answering
from tilework.graph.graph import Graph
from tilework.graph.passes import lower
from tilework.runtime import inspection
from tilework.runtime.inquiry import Inquiry
from tilework.runtime.plan import Plan, make_plan
from tilework.runtime.reference import ReferencePlan
from tilework.runtime.reports import MemoryUse, StepProfile, Tuning, Verification
from tilework.runtime.resident import Data, check_inputs, check_size
from tilework.runtime.routines import Repertoire
from tilework.runtime.stages import Course, Stage, Stages
from tilework.runtime.tuning.search import CANDIDATES, Progress, search
from tilework.runtime.widening import Widening
from tilework.runtime.workspace import Workspace, common_workspace

MODES = tuple(CANDIDATES)
PRECISIONS = ("fp32", "fp16")

Inputs = Mapping[str, Data]


class Executor:
    """Safe to share between threads. Inputs are plain arrays, or tensors of this device."""

    def __init__(
        self, trace: Trace, device: Device, precision: str = "fp32", *, is_eager: bool = False
    ) -> None:
        self.device = device
        self._trace = trace
        self._precision = precision
        self._open_workspace = common_workspace if is_eager else Workspace
        self._stages = Stages()
        self._workspace: Workspace | None = None
        self._repertoire: Repertoire | None = None
        self._prepared: set[Program] = set()
        self._lock = Lock()
        narrows = precision == "fp16" and isinstance(device, Driver)
        self._widening = Widening() if narrows else None

    def run(self, inputs: Inputs, *, resident: bool = False, waits: bool = False) -> list[Data]:
        """The outputs: new arrays, or tensors on the device if `resident`.

        A run that `waits` gives no tensor that a half's overflow could still prove wrong.
        """
        check_inputs(inputs.values())
        if self._widening is not None:
            return self._widening.run(self._last_plan, inputs, resident, waits)
        last, course = self._find(inputs)
        return last.plan.run(course.inputs_of(last), resident)

    def prepare(self, forms: Mapping[str, Form]) -> None:
        """Compiles the kernels that inputs of these forms need."""
        for form in forms.values():
            check_size(form, self.device)
        for plan, _ in self._device_runs({name: np.zeros(*form) for name, form in forms.items()}):
            # They outlast the plan, which may be forgotten before it is first used.
            routines = (step.routine for step in plan.steps if step.routine)
            self._prepared.update(program for x in routines for program in x.programs)

    def profile(self, inputs: Inputs) -> list[StepProfile]:
        if not isinstance(self.device, Driver):
            last, course = self._find(inputs)
            assert isinstance(last.plan, ReferencePlan)
            return last.plan.profile(course.inputs_of(last))
        return [row for run in self._device_runs(inputs) for row in inspection.profile(*run)]

    def verify(self, inputs: Inputs) -> Verification:
        """The reference device has no step that could differ from the reference."""
        runs = self._device_runs(inputs)
        return Verification(tuple(step for run in runs for step in inspection.verify(*run)))

    def memory(self, inputs: Inputs) -> MemoryUse:
        """Stages run in turn in the same blocks. What they carry is held until the call ends."""
        last, course = self._find(inputs)
        uses = [astuple(inspection.memory(plan)) for plan, _ in course.device_runs(last)]
        most = MemoryUse(*map(max, zip((0, 0, 0, 0), *uses, strict=True)))
        return replace(most, planned=most.planned + sum(form.nbytes for _, form in course.carried))

    def tune(
        self, inputs: Inputs, mode: str, budget: float | None, progress: Progress | None = None
    ) -> Tuning:
        """`progress` hears what share of the search is done. An interrupt keeps what was found."""
        deadline = time.monotonic() + (math.inf if budget is None else budget)
        plans = [plan for plan, _ in self._device_runs(inputs)]
        if not plans:
            return Tuning(0, 0, 0, 0.0, 0.0)
        try:
            report = search(plans, mode, deadline, progress)
        finally:
            self.close()
        self._find(inputs)
        return report

    def close(self) -> None:
        """Frees the plans and their memory. A later run makes them again."""
        self._lock.holding(self._forget)

    def _forget(self) -> None:
        self._stages, self._prepared = Stages(), set()
        self._workspace = self._repertoire = None

    def _last_plan(self, inputs: Inputs, wide: frozenset[str]) -> tuple[Plan, list[Data]]:
        last, course = self._lock.holding(partial(self._follow, inputs, wide))
        assert isinstance(last.plan, Plan)
        return last.plan, course.inputs_of(last)

    def _find(self, inputs: Inputs) -> tuple[Stage, Course]:
        wide = self._widening.layers if self._widening else frozenset()
        return self._lock.holding(partial(self._follow, inputs, wide))

    def _follow(self, inputs: Inputs, wide: frozenset[str]) -> tuple[Stage, Course]:
        """The last stage, after running the questions before it."""
        if self._workspace and not self._workspace.is_intact:
            self._forget()
        course = Course.start(inputs, wide)
        while (stage := self._stages.get(course.key)) is not None and course.suits(stage):
            if stage.names is not None:
                return stage, course
            course.advance(stage)
        # A trace sets context variables, which an exception must not leave set in the caller.
        return copy_context().run(self._trace_anew, inputs, wide)

    def _trace_anew(self, inputs: Inputs, wide: frozenset[str]) -> tuple[Stage, Course]:
        course = Course.start(inputs, wide)
        inquiry = Inquiry(course, self._stages, partial(self._plan, wide), self._precision)
        try:
            with answering(inquiry.ask):
                outputs = self._trace(dict(zip(inputs, inquiry.inputs, strict=True)))
            last = inquiry.conclude(outputs)
        finally:
            self._stages.trim(course)
        return (last, course) if inquiry.is_consistent else self._follow(inputs, wide)

    def _device_runs(self, inputs: Inputs) -> list[tuple[Plan, list[Data]]]:
        last, course = self._find(inputs)
        return course.device_runs(last)

    def _plan(self, wide: frozenset[str], graph: Graph, precision: str) -> Plan | ReferencePlan:
        if not isinstance(self.device, Driver):
            return ReferencePlan(graph)
        self._workspace = self._workspace or self.device.holding(
            partial(self._open_workspace, self.device)
        )
        self._repertoire = self._repertoire or Repertoire(self.device)
        lowered = lower(graph, self.device.capabilities, precision, wide)
        return make_plan(self._workspace, lowered, self._repertoire)
