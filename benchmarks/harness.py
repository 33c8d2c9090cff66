"""Timing, checking and recording, for all the benchmarks."""

import importlib.metadata
import os
import statistics
import tempfile
import time
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np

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


def untuned_and_tuned(model, inputs, measure, **search):
    """What `measure` gives before and after tuning."""
    before = measure()
    model.tune(inputs, **search)
    return before, measure()


def model_beside_peer(load, arrays, want, tolerance, peer, budget, seconds):
    """The times of a model untuned, of the same tuned from an empty cache, and of `peer()`.

    A host's speed drifts, so the three take turns, each for about `seconds` in all.
    """
    with empty_cache(), load() as untuned, load() as tuned:
        check(untuned(*arrays), want, tolerance)
        tuned.tune(dict(zip(tuned.inputs, arrays, strict=True)), budget=budget)
        check(tuned(*arrays), want, tolerance)
        calls = (lambda: untuned(*arrays), lambda: tuned(*arrays), peer)
        turns = [
            [median_seconds(x, at_least=seconds / _TURNS) for x in calls] for _ in range(_TURNS)
        ]
    return np.median(turns, axis=0).tolist()


def environment(device):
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
