"""Scratch tensors on which candidates are timed and checked."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from tilework.backends.device import R, Region
from tilework.core.capabilities import ALIGNMENT
from tilework.core.spec import Form
from tilework.core.types import BOOL, FLOAT16, FLOAT32, Array
from tilework.graph import build as g
from tilework.graph.graph import Graph
from tilework.graph.passes import Lowered
from tilework.graph.value import Value, placeholder
from tilework.runtime.executable import Executable
from tilework.runtime.plan import KernelCall
from tilework.runtime.planning import Traced, assemble, make_plan
from tilework.runtime.reference import ReferencePlan
from tilework.runtime.resident import Allocation, Resident, on_host, pool_of
from tilework.runtime.routines import Routine, RoutineCache, programs_of, working_routines
from tilework.runtime.status import Launches
from tilework.runtime.workspace import Workspace

# A prime number of blocks, so that the pattern that fills a large tensor lines up with no row.
_PATTERN_BYTES = 8191 * ALIGNMENT
_COMPARED_ON_HOST = 1 << 18
_TOLERANCE, _HALF_TOLERANCE = 2e-5, 2e-3
_ROUNDS = 6
_ENOUGH_SECONDS = 0.03
_HOPELESS = 1.5
# What a launch costs the host, which a model at batch 1 waits for.
_LAUNCH_SECONDS = 1e-5
# A link is timed in a launch of its own, whose start it is spared in a chain.
_START_SECONDS = 4e-6


class Bench:
    """The caller holds the device's lock."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._driver = workspace, workspace.driver
        self._rng = np.random.default_rng(0)
        self._operands: dict[tuple[Form, int], Resident] = {}
        self._comparisons: dict[tuple[Form, bool], Executable | ReferencePlan] = {}
        self._poison = np.full(_PATTERN_BYTES, 0x7B, np.uint8)

    def operand(self, form: Form, position: int) -> Resident:
        """Random values, which tell right from wrong far better than a user's zeros might."""
        if (form, position) not in self._operands:
            count = min(form.size, _PATTERN_BYTES // form.dtype.itemsize)
            if form.dtype.kind == "f":
                pattern: Array = self._rng.random(count, FLOAT32) * 2 - 0.75
            else:
                pattern = self._rng.integers(*(0, 2) if form.dtype == BOOL else (-128, 128), count)
            self._operands[form, position] = self._filled(
                self.empty(form), pattern.astype(form.dtype)
            )
        return self._operands[form, position]

    def tied_operand(self, form: Form, spacing: int) -> Resident:
        """Floats of a few values, with a NaN in about one of every `spacing` places, or in none."""
        count = min(form.size, _PATTERN_BYTES // form.dtype.itemsize)
        pattern = self._rng.integers(1, 5, count).astype(form.dtype)
        if spacing:
            pattern[self._rng.integers(0, count, max(count // spacing, 2))] = np.nan
        return self._filled(self.empty(form), pattern)

    def empty(self, form: Form) -> Resident:
        return Resident(self._driver, form, pool_of(self._driver).allocate(form.nbytes))

    def bound(self, routine: Routine) -> Executable:
        """For a compiled routine whose step reads placeholders."""
        graph = Graph(routine.step.inputs, (routine.step,))
        plan = assemble(Lowered(graph), [routine], self._driver.capabilities)
        return Executable(self._workspace, plan, routine.programs)

    def seconds(
        self, plans: list[Executable], inputs: list[Resident], result: Resident
    ) -> list[float]:
        """The least time of each plan. They take turns, since a device's clock drifts.

        One round is enough if the first plan, a challenger, is far behind the last.
        """
        measure = partial(self._least, plans)
        # The challenger is bound first: if it needs larger blocks, that unbinds the others.
        for plan in reversed(plans):
            measure = partial(_writing_into, result, plan, inputs, measure)
        return measure().tolist()

    def _least(self, plans: list[Executable]) -> Array:
        # Some drivers finish compiling at the first launch.
        self._workspace.status.launch(plans[0].launches[0])
        launches = [plan.launches[0] for plan in plans]
        least = self._round(launches)
        for _ in range(min(_ROUNDS, math.ceil(_ENOUGH_SECONDS / least.sum()))):
            if least[0] < _HOPELESS * least[-1]:
                least = np.minimum(least, self._round(launches))
        return least

    def _round(self, steps: list[Launches]) -> Array:
        times = iter(self._workspace.status.time(Launches.joined(steps)))
        return np.array([sum(_in_a_plan(next(times), call) for call in x.calls) for x in steps])

    def run(self, plan: Executable, inputs: list[Resident], result: Resident) -> None:
        """Spoils the result first, so that an earlier candidate's cannot pass for this one's."""
        launch = partial(plan.status.launch, plan.launches[0])
        _writing_into(self._filled(result, self._poison), plan, inputs, launch)

    def agree(self, got: Resident, want: Resident, as_floats: bool = False) -> bool:
        form = want.form
        if (key := (form, as_floats)) not in self._comparisons:
            pair = placeholder(form), placeholder(form)
            compared = (g.bitcast(x, FLOAT32) if as_floats else x for x in pair)
            graph = Graph(pair, _gap_and_size(*compared))
            is_small = form.size <= _COMPARED_ON_HOST
            self._comparisons[key] = ReferencePlan(graph) if is_small else self._planned(graph)
        gap, size = (float(on_host(x)) for x in self._comparisons[key].run([got, want], (), False))
        return gap <= size * (_HALF_TOLERANCE if form.dtype == FLOAT16 else _TOLERANCE)

    def _planned(self, graph: Graph) -> Executable:
        cache = RoutineCache(self._driver.capabilities, self._driver.identity)
        compiled = partial(working_routines, self._driver)
        plan, routines = make_plan(Traced(graph), cache, accepted=compiled)
        return Executable(self._workspace, plan, programs_of(routines))

    def _filled(self, tensor: Resident, pattern: Array) -> Resident:
        buffer, _, nbytes = tensor.region
        data = pattern.view(np.uint8)
        for offset in range(0, tensor.form.nbytes, _PATTERN_BYTES):
            self._driver.write(Region(buffer, offset, nbytes - offset), data[: nbytes - offset])
        return tensor


def _in_a_plan(seconds: float, call: KernelCall) -> float:
    return max(seconds - _START_SECONDS, seconds / 4) if call.chain else seconds + _LAUNCH_SECONDS


def _writing_into(
    result: Resident, plan: Executable, inputs: list[Resident], action: Callable[[], R]
) -> R:
    assert isinstance(result.memory, Allocation)
    return plan.with_inputs(inputs, (), action, {plan.plan.outputs[0].number: result.memory})


def _gap_and_size(got: Value, want: Value) -> tuple[Value, Value]:
    """The largest difference, and the size that it is measured against: 0 for integers."""
    got, want = g.reshape(got, (-1,)), g.reshape(want, (-1,))
    if want.dtype.kind != "f":
        return g.reduce("max", ~g.equal(got, want)), g.constant(0.0, FLOAT32)
    same = g.equal(got, want) | (g.elementwise("isnan", got) & g.elementwise("isnan", want))
    gap, size = (g.elementwise("abs", x) for x in (g.widen(got) - g.widen(want), g.widen(want)))
    return g.reduce("max", g.where(same, 0, gap)), g.reduce(
        "max", g.where(size < math.inf, size, 0)
    )
