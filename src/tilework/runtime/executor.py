"""Runs a trace on a device, making a plan for each kind of input as it first appears."""

from __future__ import annotations

import math
import threading
import time
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tilework.backends.device import Device, Driver
from tilework.core.spec import Form
from tilework.core.types import Array
from tilework.graph.blueprint import Trace
from tilework.graph.evaluate import answering
from tilework.graph.graph import Graph
from tilework.graph.passes import lower
from tilework.graph.value import Value, ancestry, placeholder
from tilework.runtime import inspection
from tilework.runtime.plan import Plan, make_plan
from tilework.runtime.reference import ReferencePlan
from tilework.runtime.reports import MemoryUse, StepProfile, Tuning, Verification
from tilework.runtime.resident import Data, form_of, on_host
from tilework.runtime.tuning.search import CANDIDATES, Progress, search
from tilework.runtime.workspace import Workspace, common_workspace

MODES = tuple(CANDIDATES)
PRECISIONS = ("fp32", "fp16")

Inputs = Mapping[str, Data]

_PLANS = 64
_SHAPE_ARITHMETIC_ELEMENTS = 64


@dataclass(frozen=True)
class _Question:
    """A value that the trace asked for, and so the next part of the plan's key."""

    plan: Plan | ReferencePlan


@dataclass(frozen=True)
class _Planned:
    names: tuple[str, ...]
    plan: Plan | ReferencePlan


class Executor:
    """Safe to share between threads. Inputs are plain arrays, or tensors of this device."""

    def __init__(
        self, trace: Trace, device: Device, precision: str = "fp32", *, is_eager: bool = False
    ) -> None:
        self.device = device
        self._trace = trace
        self._precision = precision
        self._open_workspace = common_workspace if is_eager else Workspace
        self._entries: OrderedDict[Hashable, _Question | _Planned] = OrderedDict()
        self._workspace: Workspace | None = None
        self._lock = threading.RLock()

    def run(self, inputs: Inputs, *, resident: bool = False) -> dict[str, Data]:
        """The outputs by name: new arrays, or tensors on the device if `resident`."""
        planned = self._find(inputs)
        results = planned.plan.run(list(inputs.values()), resident)
        return dict(zip(planned.names, results, strict=True))

    def prepare(self, forms: Mapping[str, Form]) -> None:
        """Compiles the kernels that inputs of these forms need."""
        self._find({name: np.zeros(*form) for name, form in forms.items()})

    def profile(self, inputs: Inputs) -> list[StepProfile]:
        plan, data = self._find(inputs).plan, list(inputs.values())
        return inspection.profile(plan, data) if isinstance(plan, Plan) else plan.profile(data)

    def verify(self, inputs: Inputs) -> Verification:
        """The reference device has no step that could differ from the reference."""
        plan, data = self._find(inputs).plan, list(inputs.values())
        return inspection.verify(plan, data) if isinstance(plan, Plan) else Verification(())

    def memory(self, inputs: Inputs) -> MemoryUse:
        plan = self._find(inputs).plan
        return inspection.memory(plan) if isinstance(plan, Plan) else MemoryUse(0, 0, 0, 0)

    def tune(
        self, inputs: Inputs, mode: str, budget: float | None, progress: Progress | None = None
    ) -> Tuning:
        """`progress` hears what share of the search is done. An interrupt keeps what was found."""
        deadline = time.monotonic() + (math.inf if budget is None else budget)
        plan = self._find(inputs).plan
        if not isinstance(plan, Plan):
            return Tuning(0, 0, 0, 0.0, 0.0)
        try:
            report = search(plan, mode, deadline, progress)
        finally:
            self.close()
        self._find(inputs)
        return report

    def close(self) -> None:
        """Frees the plans and their memory. A later run makes them again."""
        with self._lock:
            self._entries.clear()
            self._workspace = None

    def _find(self, inputs: Inputs) -> _Planned:
        data = list(inputs.values())
        root: tuple[Hashable, ...] = (tuple(inputs), *map(form_of, data))
        with self._lock:
            key = root
            while (entry := self._entries.get(key)) is not None:
                self._entries.move_to_end(key)
                if isinstance(entry, _Planned):
                    return entry
                key += (_ask(entry, data).tobytes(),)
            return self._trace_and_plan(root, list(inputs), data)

    def _trace_and_plan(
        self, key: tuple[Hashable, ...], names: list[str], data: list[Data]
    ) -> _Planned:
        inputs = tuple(placeholder(form_of(item)) for item in data)
        answers: dict[Value, Array] = {}
        # Exporters repeat themselves, and each question costs a run: equal values share one.
        firsts: dict[Hashable, Value] = {}
        equal = {value: value for value in inputs}

        def oracle(value: Value) -> Array:
            nonlocal key
            for node in ancestry([value], lambda x: x in equal or x.is_constant):
                if node not in equal and not node.is_constant:
                    recipe = (node.op, *(x.digest or equal[x] for x in node.inputs))
                    equal[node] = firsts.setdefault(recipe, node)
            value = equal[value]
            if value not in answers:
                question = self._entries.get(key)
                if not isinstance(question, _Question):
                    question = _Question(self._plan_question(Graph(inputs, (value,))))
                self._remember(key, question)
                answers[value] = _ask(question, data)
                key += (answers[value].tobytes(),)
            return answers[value]

        with answering(oracle):
            outputs = self._trace(dict(zip(names, inputs, strict=True)))
        planned = _Planned(tuple(outputs), self._plan(Graph(inputs, tuple(outputs.values()))))
        self._remember(key, planned)
        return planned

    def _plan_question(self, graph: Graph) -> Plan | ReferencePlan:
        sizes = (value.size for value in ancestry(graph.outputs, lambda value: value.is_constant))
        if not graph.nodes() or max(sizes) <= _SHAPE_ARITHMETIC_ELEMENTS:
            return ReferencePlan(graph)
        return self._plan(graph)

    def _plan(self, graph: Graph) -> Plan | ReferencePlan:
        if not isinstance(self.device, Driver):
            return ReferencePlan(graph)
        self._workspace = self._workspace or self._open_workspace(self.device)
        return make_plan(self._workspace, lower(graph, self.device.capabilities, self._precision))

    def _remember(self, key: Hashable, entry: _Question | _Planned) -> None:
        self._entries[key] = entry
        while len(self._entries) > _PLANS:
            self._entries.popitem(last=False)


def _ask(question: _Question, data: Sequence[Data]) -> Array:
    return on_host(question.plan.run(data, False)[0])
