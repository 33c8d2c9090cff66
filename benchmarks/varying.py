"""Measures a model whose sizes change at every call: untuned, with NumPy arrays in and out."""

import gc
import os
import time
from pathlib import Path

import numpy as np
import onnxruntime
from harness import Row, check, empty_cache, faster

import tilework as tw

WARM_UPS, SIZES, MANY_SIZES = 3, 30, 1000
_MOST_GROWTH = 50


def new_sizes(name, source, feeds, device, tolerance=1e-4):
    """Two rows, of totals over the `feeds` that follow the warm-ups. Compiles are included."""
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 3
    oracle = onnxruntime.InferenceSession(source, settings, providers=["CPUExecutionProvider"])
    timed = feeds[WARM_UPS:]
    with empty_cache(), tw.load(source, device=device) as model:
        for inputs in feeds[:WARM_UPS]:
            model.run(inputs)
        # Each runtime goes through all the sizes alone, since idle threads spin for a while.
        new, results = _total(model.run, timed)
        seen, _ = _total(model.run, timed)
    for inputs in feeds[:WARM_UPS]:
        oracle.run(None, inputs)
    theirs, wanted = _total(lambda inputs: oracle.run(None, inputs), timed)
    for got, want in zip(results, wanted, strict=True):
        for ours, right in zip(got.values(), want, strict=True):
            check(ours, right, tolerance)
    yield faster(f"{name}, {len(timed)} new sizes", new, "seen before", seen, 0.8)
    yield faster(f"{name}, changing sizes", new, "ONNX Runtime", theirs, 0.8)


def memory_growth(name, source, first, feeds, device):
    """What the `feeds` add to the process after the `first` ones, which end in the largest."""
    count = 0
    with empty_cache(), tw.load(source, device=device) as model:
        for inputs in first:
            model.run(inputs)
        before = _resident_megabytes()
        for inputs in feeds:
            model.run(inputs)
            count += 1
        growth = _resident_megabytes() - before
    case, ratio = f"{name}, {count} sizes", _MOST_GROWTH / max(growth, 1)
    return Row(case, "MB", growth, "the limit", _MOST_GROWTH, ratio, 1.0)


def shuffled(sizes, count):
    """That many of them, all different, in an order that is the same in every run."""
    sizes = list(sizes)
    return [sizes[at] for at in np.random.default_rng(0).permutation(len(sizes))[:count]]


def _total(run, feeds):
    start = time.perf_counter()
    results = list(map(run, feeds))
    return time.perf_counter() - start, results


def _resident_megabytes():
    """A CPU driver's buffers are among them."""
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6
