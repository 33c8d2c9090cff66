"""Work that a device drops without a word, as a GPU does when it is reset."""

from contextlib import contextmanager, suppress

import numpy as np
import pytest

import tilework as tw

RNG = np.random.default_rng(0)
W = RNG.normal(size=(8, 8)).astype("float32")
OLD, NEW = RNG.normal(size=(2, 4, 8)).astype("float32")


def layers(x):
    return tw.tanh(tw.tanh(x @ W) @ W) @ W


def check(got, x):
    np.testing.assert_allclose(got, np.tanh(np.tanh(x @ W) @ W) @ W, atol=1e-4)


@contextmanager
def dropping(device, lost=slice(None)):
    def launch(launches):
        kept = list(launches)
        del kept[lost]
        real(kept)

    real = device.launch
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(device, "launch", launch)
        yield


@pytest.mark.parametrize("lost", [slice(None), slice(0, 1), slice(1, 2), slice(2, 3)])
def test_any_dropped_launch_is_an_error_and_the_next_call_is_right(device, lost):
    if device.capabilities.stops_at_faults:
        lost = slice(lost.start, None)
    model = tw.compile(layers, device=device)
    check(model(OLD), OLD)
    with dropping(device, lost), pytest.raises(tw.DeviceError, match="did not finish"):
        model(NEW)
    check(model(NEW), NEW)


def test_a_lost_tensor_spoils_what_is_made_from_it_and_nothing_else(device):
    model, x = tw.compile(layers, device=device), tw.tensor(NEW, device=device)
    earlier = model(x)
    check(earlier.numpy(), NEW)
    with dropping(device):
        lost = model(x)
    derived = (lost + 1).reshape(-1)
    for use in (derived.numpy, derived.numpy, lost.numpy, lambda: model(lost), lambda: -lost):
        with pytest.raises(tw.DeviceError, match="did not finish"):
            use()
    check(earlier.numpy(), NEW)
    check((model(x) + 1).numpy() - 1, NEW)


def test_a_loss_that_another_call_finds_is_remembered(device):
    x = tw.tensor(OLD, device=device)
    x.numpy()
    with dropping(device):
        lost = x * 2
    with pytest.raises(tw.DeviceError):
        tw.compile(layers, device=device)(OLD)
    with pytest.raises(tw.DeviceError):
        lost.numpy()


def test_weights_are_uploaded_again_after_a_loss(device, monkeypatch):
    model = tw.compile(layers, device=device)
    tw.full((1,), 0, "float32", device=device).numpy()
    with monkeypatch.context() as patch, dropping(device), pytest.raises(tw.DeviceError):
        patch.setattr(device, "write", lambda *_: None)
        model(OLD)
    check(model(OLD), OLD)


@pytest.mark.parametrize("later", [0, 1, 200])
def test_an_upload_that_no_launch_follows(device, monkeypatch, later):
    tw.tensor(OLD, device=device).numpy()
    with monkeypatch.context() as patch:
        patch.setattr(device, "write", lambda *_: None)
        lost = tw.tensor(NEW, device=device)
    with suppress(tw.DeviceError):
        for _ in range(later):
            tw.tensor(OLD, device=device)
    with pytest.raises(tw.DeviceError):
        (lost + 1).numpy()


def test_weights_that_are_lost_while_preparing(device, monkeypatch):
    model = tw.compile(layers, device=device)
    tw.tensor(OLD, device=device).numpy()
    with monkeypatch.context() as patch:
        patch.setattr(device, "write", lambda *_: None)
        model.prepare({"x": OLD.shape})
    with pytest.raises(tw.DeviceError):
        model(OLD)
    check(model(OLD), OLD)


def test_a_dropped_read(device, monkeypatch):
    doubled = tw.tensor(OLD, device=device) * 2
    doubled.numpy()
    with monkeypatch.context() as patch, pytest.raises(tw.DeviceError):
        patch.setattr(device, "read", lambda _: None)
        doubled.numpy()
    np.testing.assert_array_equal(doubled.numpy(), OLD * 2)


def test_small_inputs_travel_in_one_copy_at_any_sizes(device, monkeypatch):
    model = tw.compile(lambda a, b, c, d: (a * 2 - tw.sum(b), c + d[0], a), device=device)
    writes = []
    for rows in (3, 5, 4, 9000, 40, 4):
        a, b, c = (RNG.integers(0, 9, (rows + i, 3)).astype("float32") for i in range(3))
        d = RNG.integers(0, 9, (rows, 3), "int8")
        mixes = (a, b, c, d), (a, tw.tensor(b, device=device), c, d)
        for got in (model(*inputs) for inputs in mixes):
            for ours, theirs in zip(got, (a * 2 - b.sum(), c + d[0], a), strict=True):
                np.testing.assert_array_equal(ours, theirs)
    monkeypatch.setattr(device, "write", lambda *x, real=device.write: writes.append(real(*x)))
    model(a, b, c, d)
    assert len(writes) == 1


def test_a_call_waits_once_however_many_results_it_has(device, monkeypatch):
    model, reads = tw.compile(lambda x: (x + 1, x * 2, -x), device=device), []
    model(OLD)
    monkeypatch.setattr(device, "read", lambda x, real=device.read: reads.append(x) or real(x))
    assert [x[0, 0] for x in model(NEW)] == [NEW[0, 0] + 1, NEW[0, 0] * 2, -NEW[0, 0]]
    assert len(reads) == 1
