"""Under `precision="fp16"`, tensors that the data show to be out of a half's range."""

import numpy as np
import pytest
from support.tflite_oracle import relative_error

import tilework as tw
from tilework.runtime import widening

RNG = np.random.default_rng(0)
A, B = np.abs(RNG.normal(size=(2, 64, 64))).astype("float32")
C = RNG.normal(size=(64, 8)).astype("float32") / 64
SMALL = np.abs(RNG.normal(size=(4, 64))).astype("float32")
LARGE = SMALL * 100


def layers(x):
    """The second product is near 2,000 times the input."""
    return tw.relu(tw.relu(x @ A) @ B) @ C


def want(x):
    return x.astype("float64") @ A @ B @ C


@pytest.fixture
def surveys(monkeypatch):
    made, real = [], widening._survey
    monkeypatch.setattr(widening, "_survey", lambda *x: made.append(x) or real(*x))
    return made


@pytest.fixture
def model(device):
    model = tw.compile(layers, device=device, precision="fp16")
    assert relative_error(model(SMALL), want(SMALL)) < 2e-3
    return model


def test_only_the_tensor_that_overflows_is_widened_and_only_once(model, surveys):
    planned = model.memory({"x": SMALL}).planned
    for x in (LARGE, LARGE * 1.5, SMALL, np.tile(LARGE, (2, 1))):
        assert relative_error(model(x), want(x)) < 2e-3
        model.close()
    assert len(surveys) == 1
    assert model.memory({"x": SMALL}).planned == planned + 2 * SMALL.size


def test_many_layers_are_widened_at_once(model, surveys):
    assert relative_error(model(LARGE * 1e6), want(LARGE * 1e6)) < 2e-3
    assert len(surveys) == 1


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("columns", [5, 64])
def test_an_overflow_that_the_next_layer_would_hide(device, rows, columns):
    """Only the last element overflows, and `tanh` makes an infinity look like a result."""
    first = np.eye(columns, dtype="float32") * 8
    second = np.eye(columns, dtype="float32") / 1024
    model = tw.compile(lambda x: tw.tanh(x @ first @ second / 100), device=device, precision="fp16")
    x = np.full((rows, columns), 100, "float32")
    for x[-1, -1] in (100, -1e4):
        np.testing.assert_allclose(model(x), np.tanh(x / 12800), rtol=5e-3)


def test_what_lies_beyond_a_tensor_raises_no_alarm(device, surveys):
    w = np.eye(5, dtype="float32")
    model = tw.compile(lambda x, y: (x @ w + y) @ w, device=device, precision="fp16")
    ones = np.ones((3, 5), "float32")
    # It shares its memory with a longer tensor, whose further elements are huge.
    tw.full((64,), 1e30, "float32", device=device).numpy()
    for given in (ones, ones, tw.tensor(ones, device=device)):
        assert (np.asarray(model(given, given)) == 2).all()
    assert not surveys


def test_a_spoiled_tensor_names_its_layer_and_the_next_call_is_right(model, device):
    given = [tw.tensor(x, device=device) for x in (SMALL, LARGE, SMALL)]
    before, spoiled, after = map(model, given)
    derived = tw.tanh(spoiled)
    for read in (derived.numpy, spoiled.numpy, lambda: spoiled + 1):
        with pytest.raises(tw.InputError, match="layer 'relu_1'"):
            read()
    assert all(relative_error(x.numpy(), want(SMALL)) < 2e-3 for x in (before, after))
    assert relative_error(model(given[1]).numpy(), want(LARGE)) < 2e-3


def test_an_alarm_is_not_blamed_on_another_model(model, device, surveys):
    other = tw.compile(layers, device=device, precision="fp16")
    other(SMALL)
    spoiled = model(tw.tensor(LARGE, device=device))
    assert relative_error(other(SMALL), want(SMALL)) < 2e-3
    assert not surveys
    with pytest.raises(tw.InputError):
        spoiled.numpy()


def test_an_array_may_change_before_its_run_is_examined(device):
    model = tw.compile(lambda x, y: layers(x * y), device=device, precision="fp16")
    one, x = tw.full((), 1, "float32", device=device), LARGE.copy()
    model(SMALL, one)
    spoiled = model(x, one)
    x[:] = 1
    with pytest.raises(tw.InputError):
        spoiled.numpy()


def test_an_overflow_in_a_long_chain_of_unread_calls(device):
    model = tw.compile(
        lambda x: x @ np.eye(64, dtype="float32") @ (2 * np.eye(64)),
        device=device,
        precision="fp16",
    )
    x = tw.tensor(SMALL, device=device)
    with pytest.raises(tw.InputError, match="matmul_0"):
        for _ in range(80):
            x = model(x)


def test_a_first_call_on_tensors_is_repaired(device):
    model = tw.compile(layers, device=device, precision="fp16")
    assert relative_error(model(tw.tensor(LARGE, device=device)).numpy(), want(LARGE)) < 2e-3


def test_a_nan_in_the_input_widens_nothing_and_hides_nothing(model):
    planned, x = model.memory({"x": SMALL}).planned, SMALL.copy()
    x[0, 0] = np.nan
    assert relative_error(model(x)[1:], want(x)[1:]) < 2e-3
    assert model.memory({"x": SMALL}).planned == planned
    assert relative_error(model(x * 100)[1:], want(x * 100)[1:]) < 2e-3


def test_results_that_are_infinite_in_float32_too(device, surveys):
    model = tw.compile(lambda x, mask: layers(x) + mask, device=device, precision="fp16")
    mask = np.where(np.arange(8) < 4, 0, -np.inf).astype("float32")
    for given in (np.zeros_like(mask), tw.tensor(mask, device=device), mask):
        got = np.asarray(model(SMALL, given))
        assert relative_error(got[:, :4], want(SMALL)[:, :4]) < 2e-3
    assert (got[:, 4:] == -np.inf).all() and len(surveys) == 1


def test_tiny_tensors_are_found_after_a_warm_up_on_zeros(device):
    model = tw.compile(layers, device=device, precision="fp16")
    assert not model(SMALL * 0).any()
    assert relative_error(model(SMALL * 1e-9), want(SMALL * 1e-9)) < 2e-3


def test_a_later_underflow_does_not_become_a_nan(device):
    def unit(x):
        y = x @ A @ B
        return y / tw.sqrt(tw.sum(y * y, -1, keepdims=True))

    model = tw.compile(unit, device=device, precision="fp16")
    assert relative_error(model(SMALL), model(SMALL * 1e-12)) < 2e-3


def test_a_photo_of_sixteen_bits(device):
    """Matrix units round the input of a first convolution."""
    filters = RNG.normal(size=(64, 3, 3, 3)).astype("float32") / 1000
    photo = RNG.uniform(0, 1, (2, 32, 32, 3)).astype("float32")
    half, full = (
        tw.compile(lambda x: tw.conv2d(x, filters), device=device, precision=precision)
        for precision in ("fp16", "fp32")
    )
    for x in (photo, photo * 1e5):
        assert relative_error(half(x), full(x)) < 2e-3
