"""`Model.submit`: calls in the background, in order."""

import concurrent.futures
import gc
import subprocess
import sys
import threading
import weakref
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager

import numpy as np
import pytest
from onnx import helper
from support.drivers import held
from support.onnx_models import model_of

import tilework as tw
from tilework.runtime import submissions

PATIENCE = 120
X = np.arange(12, dtype="float32").reshape(3, 4)


def affine(x):
    return x * 2 + 1


def only(future):
    (result,) = future.result(PATIENCE).values()
    return result


@pytest.fixture
def model(device):
    model = tw.compile(affine, tw.Spec(("rows", 4), "float32"), device=device)
    model(X)
    return model


@contextmanager
def first_read_blocked(device):
    """Gives an event that is set once a call waits for the device."""
    entered, released, real = threading.Event(), threading.Event(), device.read

    def read(copies):
        entered.set()
        released.wait(PATIENCE)
        real(copies)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(device, "read", read)
        try:
            yield entered
        finally:
            released.set()


def test_one_array_serves_every_frame_while_the_device_is_busy(model, device):
    frame, futures = X.copy(), []
    with held(device):
        for number in range(6):
            frame[:] = X + number
            futures.append(model.submit({"x": frame}))
        frame[:] = np.nan
        assert not any(x.done() for x in futures)
    assert isinstance(futures[0], Future) and not wait(futures, PATIENCE).not_done
    for number, future in enumerate(futures):
        np.testing.assert_array_equal(only(future), affine(X + number))
    assert model.stats().waits == 7


def test_a_gpu_gets_the_next_frame_while_it_works_on_this_one(device, monkeypatch):
    frames = np.random.default_rng(0).normal(size=(6, 10_000, 4)).astype("float32")
    model, uploads, real = tw.compile(lambda x: (x, affine(x)), device=device), [], device.upload
    model(frames[0])
    monkeypatch.setattr(device, "kind", "gpu")
    monkeypatch.setattr(device, "upload", lambda *x: uploads.append(real(*x)) or uploads[-1])
    for three in (frames[:3], frames[3:]):
        with first_read_blocked(device) as entered:
            futures = [model.submit({"x": three[0]})]
            assert entered.wait(PATIENCE)
            futures += [model.submit({"x": frame}) for frame in three[1:]]
            assert not futures[0].done()
        for frame, future in zip(three, futures, strict=True):
            same, result = future.result(PATIENCE).values()
            np.testing.assert_array_equal(same, frame)
            np.testing.assert_allclose(result, affine(frame), atol=1e-6)
    assert len(uploads) == 6 and all(uploads) and len(set(uploads)) == 3


def test_arrays_that_are_not_copied_are_kept_until_their_call_ends(model, device):
    with held(device):
        futures = [model.submit({"x": X + number}, copy=False) for number in range(4)]
        gc.collect()
    for number, future in enumerate(futures):
        np.testing.assert_array_equal(only(future), affine(X + number))


def test_tensors_give_tensors(model, device):
    result = only(model.submit({"x": tw.tensor(X, device=device)}))
    np.testing.assert_array_equal(result.numpy(), affine(X))


def test_state_advances_in_the_order_of_the_calls():
    node = helper.make_node("RandomUniformLike", ["x"], ["y"], seed=1.0)
    content = model_of([node], {"x": X}).SerializeToString()
    model, twin = (tw.load(content, device="reference") for _ in range(2))
    stream = [twin(X) for _ in range(12)]
    got = [model(X) if i % 5 == 4 else model.submit({"x": X}) for i in range(12)]
    model.reset()
    got.append(model.submit({"x": X}))
    for result, wanted in zip(got, stream + stream[:1], strict=True):
        np.testing.assert_array_equal(
            only(result) if isinstance(result, Future) else result, wanted
        )


def test_errors_come_at_once_or_through_the_future(model, device, monkeypatch):
    with pytest.raises(tw.InputError, match="expected float32 of shape"):
        model.submit({"x": X.T})
    with monkeypatch.context() as patch:
        patch.setattr(device, "launch", lambda _: None)
        assert "did not finish" in str(model.submit({"x": X}).exception(PATIENCE))
    np.testing.assert_array_equal(only(model.submit({"x": X})), affine(X))


def test_an_overflow_of_halves_is_repaired(device):
    w = np.eye(4, dtype="float32") * 2
    model = tw.compile(lambda x: x @ w @ w, device=device, precision="fp16")
    futures = [model.submit({"x": x}) for x in (X, X * 1e5)]
    np.testing.assert_allclose(only(futures[1]), X * 4e5, rtol=2e-3)


def test_a_caller_that_runs_ahead_waits(model, device, monkeypatch):
    monkeypatch.setattr(submissions, "_MOST_PENDING", 3)
    with ThreadPoolExecutor(1) as thread:
        with held(device):
            futures = [model.submit({"x": X}) for _ in range(3)]
            fourth = thread.submit(lambda: model.submit({"x": X}) and futures[0].done())
            assert wait([fourth], 0.05).not_done
        assert fourth.result(PATIENCE)
    model.close()


def test_cancelling_and_closing(model, device):
    with first_read_blocked(device) as entered:
        futures = [model.submit({"x": X}) for _ in range(3)]
        assert entered.wait(PATIENCE)
        assert [x.cancel() for x in futures[:2]] == [False, True]
    model.close()
    assert all(x.done() for x in futures) and model.stats().waits == 3
    np.testing.assert_array_equal(only(futures[2]), affine(X))


def test_a_dropped_model_finishes_and_is_not_kept_by_its_futures(device):
    model = tw.compile(affine, device=device)
    with held(device):
        future, alive = model.submit({"x": X}), weakref.ref(model)
        del model
    np.testing.assert_array_equal(only(future), affine(X))
    gc.collect()
    assert alive() is None


def test_a_callback_may_call_the_model(model, device):
    chained = Future()
    with held(device):
        first, second = (model.submit({"x": X}) for _ in range(2))
        first.add_done_callback(lambda x: chained.set_result((model(only(x)), second.done())))
    result, is_after_second = chained.result(PATIENCE)
    np.testing.assert_array_equal(result, affine(affine(X)))
    assert is_after_second


_LEAVING = """
import os, sys, threading, numpy as np, tilework as tw
released = threading.Event()
model = tw.compile(lambda x: released.wait() and x + 1, device=sys.argv[1])
futures = [model.submit({"x": np.float32([i])}) for i in range(3)]
if not os.fork():
    os._exit(not isinstance(futures[2].exception(0), tw.DeviceError))
assert os.wait()[1] == 0
futures[1].add_done_callback(lambda x: print(x.result()["output_0"]))
released.set()
"""


def test_a_fork_and_an_exit_with_calls_pending(device):
    command = [sys.executable, "-c", _LEAVING, device.id]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=False)
    assert (done.returncode, done.stdout) == (0, "[2.]\n"), done.stderr


_INTERRUPTED_WAITS = """
import faulthandler, random, signal, numpy as np, tilework as tw
def interrupt(*_):
    raise KeyboardInterrupt
signal.signal(signal.SIGALRM, interrupt)
faulthandler.dump_traceback_later(100, exit=True)
model, x, interrupts = tw.compile(lambda x: x + 1, device="reference"), np.ones(4, "float32"), 0
random.seed(0)
while interrupts < 3000:
    future = model.submit({"x": x})
    try:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, 3e-5))
        while True:
            future.done(), future.running(), future.exception(), future.result()
    except KeyboardInterrupt:
        interrupts += 1
    assert model(x).tolist() == future.result()["output_0"].tolist() == [2] * 4
"""


def test_ctrl_c_inside_a_future_stops_no_later_call():
    subprocess.run([sys.executable, "-c", _INTERRUPTED_WAITS], check=True)


@pytest.mark.parametrize("timeout", [-1, 0, 0.01])
def test_a_wait_for_a_future_can_time_out(model, device, timeout):
    with first_read_blocked(device):
        future = model.submit({"x": X})
        for ask in (future.result, future.exception):
            with pytest.raises(concurrent.futures.TimeoutError):
                ask(timeout)
    np.testing.assert_array_equal(only(future), affine(X))
