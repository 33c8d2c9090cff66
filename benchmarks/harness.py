"""Timing, checking and recording, for all the benchmarks."""

import importlib.metadata
import inspect
import os
import statistics
import tempfile
import time
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

import numpy as np

import tilework as tw

_PACKAGES = (
    "tilework",
    "numpy",
    "pyopencl",
    "torch",
    "cupy-cuda13x",
    "onnxruntime",
    "ai-edge-litert",
)
_TURNS = 5


class Row(NamedTuple):
    """One comparison. `ratio` is above 1 where Tilework is the better."""

    case: str
    unit: str
    ours: float
    peer: str
    theirs: float
    ratio: float
    target: float | None = None
    #: Further figures, such as the untuned time or other peers'.
    extra: dict | None = None


def faster(case, ours, peer, theirs, target=None, **extra):
    """A row from two times in seconds. The `extra` times are in seconds too."""
    extra = {name: 1e3 * seconds for name, seconds in extra.items()}
    return Row(case, "ms", 1e3 * ours, peer, 1e3 * theirs, theirs / ours, target, extra)


def median_seconds(call, finish=lambda: None, calls=1, at_least=0.5):
    """The median time of one call, over rounds of `calls` calls that each end in `finish`."""
    times = []
    while sum(times) * calls < at_least or len(times) < (3 if sum(times) * calls > 1 else 7):
        start = time.perf_counter()
        for _ in range(calls):
            call()
        finish()
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times[2:])


def check(got, want, tolerance):
    """A benchmark of a wrong answer is worthless, so it stops."""
    got, want = np.asarray(got), np.asarray(want)
    assert got.shape == want.shape, f"the shape {got.shape} should be {want.shape}"
    if not tolerance:
        assert np.array_equal(got, want), "the integers differ"
        return
    gap = np.linalg.norm((got.astype(np.float32) - want.astype(np.float32)).astype(np.float64))
    error = gap / np.linalg.norm(want.astype(np.float64))
    assert error <= tolerance, f"the error {error:.2g} exceeds {tolerance}"


@contextmanager
def empty_cache():
    """Tilework's cache, with no tuned choice in it."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TILEWORK_CACHE_DIR"] = folder
        yield folder


@contextmanager
def untuned_and_tuned(load, operands, names=None, **search):
    """Two copies of a model that have both run. The tuning starts from an empty cache."""
    with load() as tuned, load() as untuned:
        with empty_cache():
            tuned.tune(dict(zip(names or tuned.inputs, operands, strict=True)), **search)
        with empty_cache():
            untuned(*operands)
            yield untuned, tuned


def in_turns(runs, seconds, **timing):
    """The time of each run. A host's speed drifts, so they take turns, each for `seconds`."""
    turns = [
        [median_seconds(call, at_least=seconds / _TURNS, **timing) for call in runs]
        for _ in range(_TURNS)
    ]
    return np.median(turns, axis=0).tolist()


def model_beside_peers(load, arrays, want, tolerance, *peers, budget, seconds):
    """The times of a model untuned, of the same tuned, and of each peer."""
    with untuned_and_tuned(load, arrays, budget=budget) as models:
        for model in models:
            check(model(*arrays), want, tolerance)
        return in_turns([*(partial(model, *arrays) for model in models), *peers], seconds)


def operator_times(function, operands, want, tolerance, seconds, calls=1, effort=1):
    """Untuned and tuned, on tensors of a device, and the scratch bytes that the tuned one takes."""
    device, names = operands[0].device, list(inspect.signature(function).parameters)
    names = names[: len(operands)]
    load = partial(tw.compile, function, device=device)
    with untuned_and_tuned(load, operands, names, mode="rapid", budget=4 * effort) as models:
        for model in models:
            check(model(*operands).numpy(), want, tolerance)
        runs = [partial(model, *operands) for model in models]
        times = in_turns(runs, seconds, finish=device.finish, calls=calls)
        return *times, model.memory(dict(zip(names, operands, strict=True))).scratch


def environment(device):
    if device is None:
        return {
            "device": "no device",
            "driver": "Debian 13's Mesa 25.0.7",
            "cores": 0,
            "versions": {},
        }
    versions = {}
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {
        "device": device.name,
        "backend": device.backend,
        "driver": device.driver_version,
        "cores": os.cpu_count(),
        "versions": versions,
    }
