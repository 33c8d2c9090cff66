import gc
import pickle

import numpy as np
import pytest
from support.operators import assert_equal

import tilework as tw
from tilework.runtime.executor import Executor

X = np.arange(12, dtype="float32").reshape(3, 4)


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


ODD_ARRAYS = {
    "fortran": np.asfortranarray(X),
    "reversed": X[::-1, ::-1],
    "stepped": np.tile(X, (2, 3))[::2, ::3],
    "broadcast": np.broadcast_to(X[0], X.shape),
    "read-only and unaligned": unaligned(X),
    "big-endian": X.astype(">f4"),
    "big-endian float64": X.astype(">f8"),
    "nested lists": X.tolist(),
}


@pytest.mark.parametrize("array", ODD_ARRAYS.values(), ids=ODD_ARRAYS)
def test_odd_arrays_are_like_plain_ones(device, array):
    plain, resident = np.array(array, "float32"), tw.tensor(X, device=device)
    assert_equal(tw.tensor(array, device=device), plain)
    assert_equal(resident - array, X - plain)
    assert_equal(tw.compile(lambda x: x - array, device=device)(array), plain * 0)
    assert_equal(np.asarray(array), plain, np.asarray(array).dtype)


@pytest.mark.parametrize("dtype", ["float16", "int64", "uint32", "int16", "uint8", "bool"])
@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (7,)])
def test_round_trip(device, shape, dtype):
    array = np.resize(np.array([0, 1, 100], dtype), shape)
    x = tw.tensor(array, device=device)
    assert (x.shape, x.dtype, x.quant, x.device) == (shape, dtype, None, device)
    assert_equal(x.numpy(), array)


def test_a_tensor_shares_memory_with_no_array(device):
    array = X.copy()
    x = tw.tensor(array, device=device)
    array[:] = -1
    x.numpy()[:] = -2
    assert_equal(x, X)


def test_operands_are_read_anew_and_results_survive(device):
    x, operand = tw.tensor(X, device=device), X.copy()
    first = x - operand
    operand += 1
    assert_equal(x - operand, np.full_like(X, -1))
    assert_equal(first, X * 0)


@pytest.fixture
def traces(monkeypatch):
    """Grows by one whenever an executor traces."""
    heard, original = [], Executor.__init__

    def listening(self, trace, *options, **named):
        original(self, lambda inputs: heard.append(inputs) or trace(inputs), *options, **named)

    monkeypatch.setattr(Executor, "__init__", listening)
    return heard


def test_a_new_scalar_needs_no_new_plan(traces):
    x = tw.tensor(np.int8([1, 2]), device="reference", quant=tw.Quant(0.125, 1))
    for factor in (2.0, 3.5, -7):
        assert_equal(x * factor, [0, factor / 8], "float32")
    assert len(traces) == 1


def test_options_that_compare_equal_are_told_apart():
    x = tw.tensor(X, device="reference")
    axes = [1]
    assert tw.sum(x, 1).shape == tw.sum(x, axes).shape == (3,)
    axes[0] = 0
    assert tw.sum(x[:2], [1]).shape == (2,)
    for axis in (1.0, True):
        with pytest.raises(tw.InputError, match="axis"):
            tw.sum(x, axis)


def test_reshape_runs_nothing(device, monkeypatch):
    x = tw.tensor(X, device=device)
    monkeypatch.setattr(Executor, "run", lambda *_, **__: pytest.fail("a plan ran"))
    assert_equal(tw.squeeze(tw.expand_dims(x.reshape(2, -1), 0)), X.reshape(2, 6))


def test_two_devices_do_not_mix(device):
    if device.id == "reference":
        pytest.skip("needs a second device")
    here, there = tw.tensor(X, device=device), tw.tensor(X, device="reference")
    with pytest.raises(tw.InputError, match=f"reference.*{device.id}"):
        here + there
    with pytest.raises(tw.InputError, match="device"):
        tw.compile(tw.relu, device=device)(there)
    assert_equal(here - tw.tensor(there, device=device), X * 0)


def test_arrays_alone_go_to_the_default_device(monkeypatch):
    monkeypatch.setenv("TILEWORK_DEVICE", "reference")
    assert tw.sum(X).device.id == tw.tensor(1.5).device.id == "reference"


def test_the_listed_devices(device):
    listed = tw.devices()
    assert "reference" not in [other.id for other in listed]
    assert device.id in ("reference", *(x.id for x in listed))


def test_python_protocols():
    x = tw.tensor(X, device="reference")
    assert (len(x), x.ndim, x.size, x.T.shape) == (3, 2, 12, (4, 3))
    assert [float(row[1]) for row in x] == [1, 5, 9]
    assert x[0, 1] == 1
    assert x != "text"
    assert repr(x) == "<Tensor float32[3, 4], on reference>"
    with pytest.raises(tw.InputError, match="not one number"):
        bool(x)
    with pytest.raises(TypeError):
        x[0] = 1


def test_a_tensor_pickles(device):
    x = tw.tensor(np.int8([1, 2]), device=device, quant=tw.Quant(2))
    copy = pickle.loads(pickle.dumps(x))
    assert (copy.device, copy.quant) == (device, x.quant)
    assert_equal(copy, x)


@pytest.mark.parametrize(
    ("array", "quant"),
    [
        (X.astype(complex), None),
        ("text", None),
        ([[1], []], None),
        (X, tw.Quant(1)),
        (np.int8([1]), 0.5),
    ],
)
def test_what_cannot_be_a_tensor(array, quant):
    with pytest.raises(tw.InputError):
        tw.tensor(array, device="reference", quant=quant)


def test_every_public_name_exists_and_is_documented():
    assert all(getattr(tw, name).__doc__ for name in tw.__all__)
    assert not hasattr(tw, "numpy")


def test_memory_of_a_tensor_that_dies_in_a_cycle_is_used_again(device):
    for number in range(3):
        cycle = [tw.tensor(np.full(777, number, "float32"), device=device)]
        cycle.append(cycle)
        assert (cycle[0].numpy() == number).all()
        del cycle
        gc.collect()
