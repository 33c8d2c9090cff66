"""`tilework bench`, `profile`, `tune` and `verify`."""

import json
import platform
import time
from collections.abc import Sequence
from importlib.metadata import version
from itertools import accumulate
from pathlib import Path

import numpy as np

from tilework.backends.device import Driver
from tilework.cli.devices import facts_of
from tilework.cli.job import Job
from tilework.cli.output import (
    milliseconds,
    note,
    scaled,
    show,
    show_fields,
    show_table,
)
from tilework.cli.progress import end_progress
from tilework.cli.writing import MARK, Destination
from tilework.core.cache import open_cache
from tilework.core.spec import Spec
from tilework.runtime.reports import StepProfile

_BENCH_SECONDS, _LEAST_RUNS, _WARM_UP_RUNS = 2.0, 5, 2
_TRACE_HEAD: dict[str, object] = {"otherData": {"comment": MARK}}


def bench(job: Job, sample: Path | None, runs: int | None, as_json: bool) -> None:
    """Times runs from arrays on the host to arrays on the host."""
    start = time.perf_counter()
    inputs = job.sample(sample)
    job.model.run(inputs)
    first, compiled = time.perf_counter() - start, len(open_cache().compiled)
    for _ in range(_WARM_UP_RUNS):
        job.model.run(inputs)
    stamps = [time.perf_counter()]
    deadline = stamps[0] + (0 if runs else _BENCH_SECONDS)
    while len(stamps) <= (runs or _LEAST_RUNS) or stamps[-1] < deadline:
        job.model.run(inputs)
        stamps.append(time.perf_counter())
    seconds, memory = np.diff(stamps), job.model.memory(inputs)
    median, p90, p99 = np.percentile(seconds, [50, 90, 99])
    rate = 1 / seconds.mean()
    if as_json:
        times = {"median_ms": median, "p90_ms": p90, "p99_ms": p99, "first_result_ms": first}
        record = {"device": job.model.device.id, "runs": len(seconds), "runs_per_second": rate}
        sizes = {"weight_bytes": memory.weights, "intermediate_bytes": memory.planned}
        record |= {name: value * 1e3 for name, value in times.items()}
        print(json.dumps(record | sizes | {"kernels_compiled": compiled}))
        return
    weights, planned = scaled(memory.weights, "B"), scaled(memory.planned, "B")
    show_fields(
        {
            "device": _device_of(job),
            "median": f"{milliseconds(median)} over {len(seconds)} runs",
            "tail": f"p90 {milliseconds(p90)}, p99 {milliseconds(p99)}",
            "throughput": f"{rate:.1f} runs/s",
            "first result": f"{milliseconds(first)}, with loading and {compiled} kernels compiled",
            "device memory": f"{weights} of weights, {planned} of intermediates",
        }
    )


def profile(job: Job, sample: Path | None, trace: Path | None, force: bool) -> None:
    destination = Destination("--trace", trace, force, "a trace", _is_trace) if trace else None
    if destination:
        destination.check_spares([*job.files, sample])
        destination.check_suffix("JSON", ".json")
        destination.check_free()
    steps = job.model.profile(job.sample(sample))
    total = sum(step.seconds for step in steps)
    rows = [
        (
            f"{step.seconds * 1e3:.3f}",
            f"{step.seconds / (total or 1):.1%}",
            _billions_a_second(step.bytes_moved, step.seconds),
            _billions_a_second(step.operations, step.seconds),
            step.device,
            step.kernel,
            _span(step.layers),
        )
        for step in steps
    ]
    show_table([">ms", ">share", ">GB/s", ">Gop/s", "device", "kernel", "layers"], rows)
    show(f"{milliseconds(total)} in {len(steps)} steps on {_device_of(job)}")
    if destination:
        with destination.opened() as file:
            file.write(json.dumps(_TRACE_HEAD | {"traceEvents": _trace_events(steps)}).encode())


def tune(job: Job, sample: Path | None, mode: str, budget: float | None) -> None:
    from rich.console import Console
    from rich.progress import Progress

    inputs = job.sample(sample)
    # Tuning that cannot be stored is wasted.
    open_cache().flush()
    end_progress()
    try:
        with Progress(console=Console(stderr=True), redirect_stdout=False) as bar:
            task = bar.add_task("Tuning", total=1)
            result = job.model.tune(
                inputs,
                mode=mode,
                budget=budget,
                progress=lambda share: bar.update(task, completed=share),
            )
    except KeyboardInterrupt:
        note("Interrupted. What was found so far is kept.")
        raise
    open_cache().flush()
    if result.kernels and not result.candidates and budget is not None:
        note("The budget ended before a candidate was tried. Planning and a first run count too.")
    tried = f"{result.candidates} for {result.kernels} kernels, {result.discarded} discarded"
    show_fields(
        {
            "device": _device_of(job),
            "candidates": tried,
            "before": milliseconds(result.seconds_before),
            "after": milliseconds(result.seconds_after),
        }
    )


def verify(job: Job, sample: Path | None) -> int:
    """Prints all that a bug report about a device needs, before anything can crash."""
    inputs, device = job.sample(sample), job.model.device
    forms = ", ".join(str(Spec(array.shape, array.dtype)) for array in inputs.values())
    system = f"Python {platform.python_version()} on {platform.platform()}"
    show_fields(
        {
            "tilework": f"{version('tilework')}, {system}",
            "model": f"{job.path.name}, {job.precision}",
            "inputs": f"{forms} ({sample.name if sample else 'made up'})",
            "device": _device_of(job),
            **(facts_of(device) if isinstance(device, Driver) else {}),
        }
    )
    result = job.model.verify(inputs)
    rows = [
        ("ok" if step.ok else "DIFFERS", f"{step.error:.2g}", step.kernel, _span(step.layers))
        for step in result.steps
    ]
    show()
    show_table(["result", ">error", "kernel", "layers"], rows)
    if result.ok:
        show(f"All {len(rows)} steps match the reference.")
    else:
        show(f"The first layer that differs is {result.layer}")
    return 0 if result.ok else 1


def _device_of(job: Job) -> str:
    return f"{job.model.device.id} ({job.model.device.name})"


def _billions_a_second(count: int, seconds: float) -> str:
    return f"{count / seconds / 1e9:.1f}" if count and seconds else "-"


def _span(layers: Sequence[str]) -> str:
    return ", ".join(layers) if len(layers) <= 2 else f"{layers[0]} ... {layers[-1]}"


def _is_trace(path: Path) -> bool:
    start = json.dumps(_TRACE_HEAD).encode()[:-1]
    with path.open("rb") as file:
        return file.read(len(start)) == start


def _trace_events(steps: Sequence[StepProfile]) -> list[dict[str, object]]:
    """Chrome's trace format, with the steps laid end to end."""
    starts = accumulate((step.seconds for step in steps), initial=0.0)
    return [
        {
            "name": step.kernel,
            "cat": step.device,
            "ph": "X",
            "pid": 1,
            "tid": 1,
            "ts": start * 1e6,
            "dur": step.seconds * 1e6,
            "args": {"layers": step.layers, "bytes": step.bytes_moved, "ops": step.operations},
        }
        for step, start in zip(steps, starts, strict=False)
    ]
