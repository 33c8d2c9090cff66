"""Profiling a plan, checking it step by step, and counting its memory."""

import time
from collections.abc import Callable, Sequence

import numpy as np

from tilework.backends.device import Launch, R
from tilework.core.types import FLOAT16, Array
from tilework.graph.fused import Fused
from tilework.graph.value import Value
from tilework.kernels.codegen.signature import Kernel
from tilework.ops.elementwise import Convert
from tilework.runtime.plan import Plan, Step
from tilework.runtime.reports import MemoryUse, StepCheck, StepProfile
from tilework.runtime.resident import Data
from tilework.runtime.routines import operations

_PROFILED_RUNS = 3
# A step is several operators, so it is held to what a whole model is in fp32.
_TOLERANCE, _HALF_TOLERANCE = 1e-4, 2e-3
_NEARLY_ZERO = 1e-6
# Where floats are rounded to integers, their last bits may tip this share the other way.
_TIPPED_SHARE = 0.01


def profile(plan: Plan, inputs: Sequence[Data]) -> list[StepProfile]:
    seconds = np.min(
        [_loaded(plan, inputs, lambda: _timed_run(plan)) for _ in range(_PROFILED_RUNS)], axis=0
    )
    return [_row(plan, step, float(taken)) for step, taken in zip(plan.steps, seconds, strict=True)]


def verify(plan: Plan, inputs: Sequence[Data]) -> list[StepCheck]:
    def check() -> list[StepCheck]:
        checks = []
        for node, routine, launches in plan.steps:
            if routine is None:
                plan.run_on_host(node)
                continue
            want = node.op.reference(*map(plan.read, node.inputs))
            plan.launch(launches)
            verdict = _compare(plan.read(node), want, routine.family.step)
            checks.append(StepCheck(node.layers, routine.name, *verdict))
        return checks

    return _loaded(plan, inputs, check)


def each_step(plan: Plan, inputs: Sequence[Data], look: Callable[[Plan, Value], R]) -> list[R]:
    """Runs a plan, and looks at each step's result before the next can overwrite it."""

    def step(node: Value, routine: object, launches: list[Launch]) -> R:
        if routine is None:
            plan.run_on_host(node)
        else:
            plan.launch(launches)
        return look(plan, node)

    return _loaded(plan, inputs, lambda: [step(*each) for each in plan.steps])


def _loaded(plan: Plan, inputs: Sequence[Data], action: Callable[[], R]) -> R:
    return plan.driver.holding(lambda: plan.with_inputs(inputs, action))


def memory(plan: Plan) -> MemoryUse:
    arena = plan.arena
    scratch = (life.nbytes for x, life in arena.lives.items() if isinstance(x.op, Kernel))
    return MemoryUse(
        sum(arena.blocks), arena.largest_live_set, sum(scratch), plan.workspace.weight_bytes
    )


def _timed_run(plan: Plan) -> list[float]:
    seconds: list[float] = []
    queued: list[Step] = []

    def time_queued() -> None:
        times = iter(plan.time([launch for step in queued for launch in step.launches]))
        seconds.extend(sum(next(times) for _ in step.launches) for step in queued)
        queued.clear()

    for step in plan.steps:
        if step.routine is not None:
            queued.append(step)
            continue
        time_queued()
        start = time.perf_counter()
        plan.run_on_host(step.node)
        seconds.append(time.perf_counter() - start)
    time_queued()
    return seconds


def _row(plan: Plan, step: Step, seconds: float) -> StepProfile:
    node, routine = step.node, step.routine
    tensors: set[Value] = {node, *node.inputs}
    if routine is None:
        moved = sum(tensor.form.nbytes for tensor in tensors)
        return StepProfile(node.layers, node.op.name, "host", seconds, moved, 0)
    packs = {x.digest: x for call in routine.calls for x in call.tensors if x.is_constant}
    moved = sum(tensor.form.nbytes for tensor in (*tensors, *packs.values()))
    work = operations(routine.family.step)
    return StepProfile(node.layers, routine.name, plan.driver.id, seconds, moved, work)


def _compare(got: Array, want: Array, step: Fused) -> tuple[float, bool]:
    """The error, and whether it is small enough."""
    with np.errstate(all="ignore"):
        differs = (got != want) & ~((got != got) & (want != want))
        if got.dtype.kind != "f":
            count = int(differs.sum())
            allowed = _TIPPED_SHARE * got.size + 1 if _rounds_floats(step) else 0
            far = np.abs(got[differs].astype(np.int64) - want[differs]) > 1
            return count, count <= allowed and not far.any()
        gap = float(np.linalg.norm(got[differs].astype(np.float64) - want[differs]))
        size = float(np.linalg.norm(want[np.isfinite(want)].astype(np.float64)))
    # The reference does not round the weights that fp16 narrows.
    narrows = any(x.op == Convert(FLOAT16) and x.is_constant for y in step.nodes for x in y.inputs)
    tolerance = _HALF_TOLERANCE if got.dtype == FLOAT16 or narrows else _TOLERANCE
    ok = gap <= max(tolerance * size, _NEARLY_ZERO * np.sqrt(got.size))
    return gap / size if size else gap, bool(ok)


def _rounds_floats(step: Fused) -> bool:
    """Whether a step has float arithmetic whose last bits are the driver's own."""
    exact = ("_exactly", "convert", "reshape", "round_even", "round_away", "imum")
    return any(x.dtype.kind == "f" and not x.op.name.endswith(exact) for x in step.nodes)
