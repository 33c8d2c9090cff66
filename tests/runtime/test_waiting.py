"""While one thread traces, compiles or packs, the calls of others go on."""

import importlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilework as tw
from tilework.runtime import executor, packing

PATIENCE = 120
RNG = np.random.default_rng(0)
W = RNG.normal(size=(8, 8)).astype("float32")
KNOWN, NEW = RNG.normal(size=(4, 8)).astype("float32"), RNG.normal(size=(3, 3, 8)).astype("float32")


def layer(x):
    return tw.tanh(x @ (W * x.ndim))


def check(model, x):
    np.testing.assert_allclose(model(x), np.tanh(x @ (W * x.ndim)), atol=1e-4)


def place_of(step, device):
    if step == "planning":
        return executor, "make_plan"
    if step == "packing":
        return packing, "packed_bytes"
    device._programs.clear()
    if device.backend == "gles":
        from tilework.backends.gles import driver

        return driver, "build_programs"
    return importlib.import_module(f"tilework.backends.{device.backend}.driver"), "build_program"


@pytest.mark.parametrize("step", ["planning", "compiling", "packing"])
def test_calls_that_have_their_plans_go_on(device, monkeypatch, step):
    busy, other = (tw.compile(layer, device=device) for _ in range(2))
    for model in (busy, other):
        check(model, KNOWN)
    owner, name = place_of(step, device)
    entered, released, real = threading.Event(), threading.Event(), getattr(owner, name)

    def blocked(*arguments, **keywords):
        entered.set()
        released.wait(2 * PATIENCE)
        return real(*arguments, **keywords)

    monkeypatch.setattr(owner, name, blocked)
    with ThreadPoolExecutor(3) as threads:
        try:
            first = threads.submit(check, busy, NEW)
            assert entered.wait(PATIENCE)
            second = threads.submit(check, busy, NEW)
            for model in (other, busy):
                threads.submit(check, model, KNOWN).result(PATIENCE)
            assert not first.done()
        finally:
            released.set()
        first.result(), second.result()
    assert busy.stats().plans == 2


def test_one_build_does_not_hold_up_another(device, monkeypatch):
    if device.kind != "cpu" and device.backend == "opencl":
        pytest.skip("a GPU's compiler takes one kernel at a time")
    assert device.capabilities
    owner, name = place_of("compiling", device)
    meeting, real, met = threading.Barrier(2), getattr(owner, name), []

    def meet(*arguments):
        if not met:
            met.append(meeting.wait(PATIENCE))
        return real(*arguments)

    monkeypatch.setattr(owner, name, meet)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda x: check(tw.compile(layer, device=device), x), (KNOWN, NEW)))
    assert len(met) == 2


def test_gles_builds_in_its_own_context_if_it_gets_no_other(monkeypatch, device):
    if device.backend != "gles":
        pytest.skip("only GLES has contexts to share")
    from tilework.backends.gles.calls import egl

    device._programs.clear()
    device._context._spares.clear()
    monkeypatch.setattr(egl, "CreateContext", lambda *_: None)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(check, tw.compile(layer, device=device), KNOWN).result()
