"""Profiling a plan, checking it step by step, and counting its memory."""

import time
from collections.abc import Callable
from itertools import groupby

import numpy as np

from tilework.backends.device import R
from tilework.core.expressions import evaluated
from tilework.core.types import FLOAT16, FLOAT32, Array
from tilework.graph.fused import Fused
from tilework.graph.specialization import at_sizes, specialized_step
from tilework.ops.elementwise import Convert
from tilework.runtime.executable import Executable
from tilework.runtime.plan import Step, Tensor
from tilework.runtime.reports import MemoryUse, StepCheck, StepProfile
from tilework.runtime.resident import padded
from tilework.runtime.stages import Run
from tilework.runtime.status import Launches

_PROFILED_RUNS = 3
# A step is several operators, so it is held to what a whole model is in fp32.
_TOLERANCE, _HALF_TOLERANCE = 1e-4, 2e-3
_NEARLY_ZERO = 1e-6
# Where floats are rounded to integers, their last bits may tip this share the other way.
_TIPPED_SHARE = 0.01


def profile(run: Run) -> list[StepProfile]:
    executable = run.executable

    def timed() -> list[StepProfile]:
        pairs = zip(executable.plan.steps, _timed_run(executable), strict=True)
        return [_row(executable, step, seconds, run.times) for step, seconds in pairs]

    rows = zip(*(_loaded(run, timed) for _ in range(_PROFILED_RUNS)), strict=True)
    return [min(tries, key=lambda row: row.seconds) for tries in rows]


def verify(run: Run) -> list[StepCheck]:
    executable, routines = run.executable, iter(run.work.routines)

    def check() -> list[StepCheck]:
        checks = []
        for step, launches in zip(executable.plan.steps, executable.launches, strict=True):
            if step.host:
                executable.run_on_host(step)
                continue
            fused = specialized_step(next(routines).family.step, at_sizes(run.sizes))
            given = [executable.read(x) for x in step.reads if isinstance(x, Tensor)]
            executable.status.launch(launches)
            verdict = _compare(executable.read(step.result), fused.reference(*given), fused)
            checks.append(StepCheck(step.layers, step.name, *verdict))
        return checks

    return _loaded(run, check)


def each_step(run: Run, look: Callable[[Executable, Step], R]) -> list[R]:
    """Runs a plan, and looks at each step's result before the next can overwrite it."""
    executable = run.executable

    def ran(step: Step, launches: Launches) -> R:
        if step.host:
            executable.run_on_host(step)
        else:
            executable.status.launch(launches)
        return look(executable, step)

    return _loaded(run, lambda: list(map(ran, executable.plan.steps, executable.launches)))


def memory(run: Run) -> MemoryUse:
    executable = run.executable
    plan, limit = executable.plan, executable.driver.capabilities.max_buffer_bytes
    nbytes = [padded(evaluated(size, run.sizes)) for size in plan.nbytes]
    results = {step.result.number for step in plan.steps}
    return MemoryUse(
        sum(plan.layout.places(nbytes, limit)[1]),
        plan.layout.largest_live_set(nbytes),
        sum(nbytes[slot.tensor] for slot in plan.layout.slots if slot.tensor not in results),
        executable.workspace.weight_bytes,
    )


def _loaded(run: Run, action: Callable[[], R]) -> R:
    executable = run.executable
    return executable.driver.holding(lambda: executable.with_inputs(run.inputs, run.sizes, action))


def _timed_run(executable: Executable) -> list[float]:
    seconds: list[float] = []
    pairs = zip(executable.plan.steps, executable.launches, strict=True)
    for on_host, stretch in groupby(pairs, lambda pair: pair[0].host is not None):
        steps, launches = zip(*stretch, strict=True)
        if not on_host:
            times = iter(executable.status.time(Launches.joined(launches)))
            seconds += [sum(next(times) for _ in step.calls) for step in steps]
            continue
        for step in steps:
            start = time.perf_counter()
            executable.run_on_host(step)
            seconds.append(time.perf_counter() - start)
    return seconds


def _row(executable: Executable, step: Step, seconds: float, times: int) -> StepProfile:
    plan = executable.plan
    tensors = {x.number for x in (*step.reads, step.result) if isinstance(x, Tensor)}
    tensors |= {x for call in step.calls for x in call.buffers if x in plan.weights}
    moved = sum(executable.value(plan.nbytes[x]) for x in tensors)
    moved += sum(x.form.nbytes for x in step.reads if not isinstance(x, Tensor))
    place, work = "host" if step.host else executable.driver.id, executable.value(step.operations)
    return StepProfile(step.layers, step.name, place, times * seconds, times * moved, times * work)


def _compare(got: Array, want: Array, step: Fused) -> tuple[float, bool]:
    """The error, and whether it is small enough."""
    if step.holds_float_bits:
        got, want = got.view(FLOAT32), want.view(FLOAT32)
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
