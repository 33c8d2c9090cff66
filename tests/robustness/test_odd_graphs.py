"""Valid functions that no exporter would write."""

import subprocess
import sys

import numpy as np
import pytest
from support.operators import assert_close, assert_equal, random_array

import tilework as tw
from tilework.runtime.workspace import common_workspace

X = random_array(np.random.default_rng(0), (6, 8), "float32")


def test_a_large_constant_that_grew_from_a_scalar(device):
    model = tw.compile(lambda x: x @ tw.full((2100, 2100), 1.0, "float32"), device=device)
    assert_equal(model(np.ones((4, 2100), "float32")), np.full((4, 2100), 2100), "float32")


@pytest.mark.parametrize(
    "move",
    [
        lambda x, library: library.pad(x, ((1, 0), (0, 0)))[::-1][:-1],
        lambda x, library: x.T.reshape(6, 8),
    ],
    ids=["flip", "shuffle"],
)
def test_long_chains_of_moves(device, move):
    def chain(x, library=tw):
        for _ in range(200):
            x = move(x, library)
        return x

    assert_equal(tw.compile(lambda x: chain(x), device=device)(X), chain(X, np))


def test_rounding_by_a_huge_bias_is_kept(device):
    weights = np.eye(8, dtype="float32")
    model = tw.compile(lambda x: (x @ weights + 12582912.0) - 12582912.0, device=device)
    assert_equal(model(X), np.rint(X))


def test_the_one_quotient_that_overflows_32_bits(device):
    x = tw.tensor(np.array([-(2**31)]), device=device)
    assert_equal((x // -1).numpy(), [2**31])


def test_a_window_beyond_32_bit_indices_is_refused():
    with pytest.raises(tw.InputError, match="stride"):
        tw.conv2d(np.ones((1, 5, 5, 2)), np.ones((3, 1, 1, 2)), stride=2**32, padding=2**32)


def test_an_image_that_is_all_border(device):
    empty = tw.tensor(np.ones((1, 0, 5, 2), "float32"), device=device)
    result = tw.conv2d(empty, np.ones((3, 1, 1, 2)), padding=1)
    assert_equal(result.numpy(), np.zeros((1, 2, 7, 3)), "float32")


def test_tiny_weights_keep_their_digits_in_fp16(device):
    weights = X.T * np.float32(1e-7)
    model = tw.compile(lambda x: x @ weights, device=device, precision="fp16")
    assert_close(model(X), X.astype(float) @ weights)


@pytest.mark.parametrize("dtype", ["(2,", ("i4", -1)])
def test_what_is_not_a_type(dtype):
    with pytest.raises(tw.InputError, match="not a type"):
        tw.full(2, 1, dtype)


def test_a_thread_may_outlive_the_main_one(device):
    script = f"""
import threading, numpy as np, tilework as tw
model = tw.compile(lambda x: x + np.arange(3), device={device.id!r})
def serve():
    threading.main_thread().join()
    print(model(np.ones(3, "float32")))
threading.Thread(target=serve).start()
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.stdout == "[1. 2. 3.]\n", run.stderr


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y, z: x @ y.T + y + z,
        lambda x, y, z: x.T @ x.T + x + y * z,
        lambda x, y, z: (tw if isinstance(x, tw.Tensor) else np).sum(x, 0) + x[0] + y[0] + z[0],
    ],
)
def test_an_operand_that_the_epilogue_reads_too(device, function):
    arrays = random_array(np.random.default_rng(0), (3, 8, 8), "float32")
    assert_close(tw.compile(function, device=device)(*arrays), function(*arrays.astype(float)))


def test_an_unrolled_reduction_that_starts_in_the_padding(device):
    model = tw.compile(lambda x: tw.argmin(tw.pad(x, ((0, 0), (1, 1))), axis=1), device=device)
    assert_equal(model(np.ones((64, 5), "float32")), np.zeros(64, "int64"))
    assert tw.compile(lambda x: tw.sum(tw.pad(x, 1)), device=device)(np.ones(5, "float32")) == 5


def test_single_operators_share_their_intermediates_memory(device):
    workspace = common_workspace(device)
    before = set(workspace.users)
    tw.softmax(tw.tensor(np.ones((61, 12), "float32"), device=device), axis=0)
    assert set(workspace.users) - before
