"""The host's time for one call of a long plan, on tensors that stay on the device."""

import statistics
import time

import numpy as np
from harness import Row, check, empty_cache

import tilework as tw

_STEPS, _CALLS, _TOGETHER, _MOST_MICROSECONDS = 200, 500, 10, 50


def replay(options):
    """Each call is timed until it returns, and the device finishes before the next."""
    rng, device = np.random.default_rng(0), options.device
    x, turns = rng.random((20, 8), np.float32), np.linalg.qr(rng.normal(size=(_STEPS, 8, 8)))[0]

    def chain(x):
        for turn in turns.astype(np.float32):
            x = x @ turn + 1
        return x

    with empty_cache(), tw.compile(chain, device=device) as model:
        resident, times, together = tw.tensor(x, device=device), [], []
        check(model(resident).numpy(), chain(x.astype(float)), 1e-4)
        assert model.stats().launches == _STEPS
        for _ in range(_CALLS):
            start = time.perf_counter()
            model(resident)
            times.append(1e6 * (time.perf_counter() - start))
            device.finish()
        for _ in range(_CALLS // _TOGETHER):
            start = time.perf_counter()
            for _ in range(_TOGETHER):
                model(resident)
            together.append(1e6 * (time.perf_counter() - start) / _TOGETHER)
            device.finish()
    taken, most = statistics.median(times), _MOST_MICROSECONDS
    extra = {"one of ten in a row": statistics.median(together)}
    yield Row(f"A call of {_STEPS} steps", "us", taken, "the limit", most, most / taken, 1.0, extra)
