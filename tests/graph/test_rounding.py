"""Neither a pass nor a driver's compiler regroups floats where that changes the result."""

import re

import numpy as np
import pytest
from support.onnx_models import one_node
from support.operators import assert_close

import tilework as tw

RANDOM = np.random.default_rng(0)
# Few enough digits that every product and sum is exact in any order, and never a tie.
X = RANDOM.integers(-4, 5, (1, 4, 4, 8)).astype("float32")
W = (RANDOM.integers(-8, 9, (8, 1, 1, 8)) / 8).astype("float32")
BIAS = (np.arange(8) / 8 + 1 / 32).astype("float32")
WHOLE = np.float32(1.5 * 2**23)

SOURCES = {
    "map": lambda x: x * 0.125 + BIAS,
    "product": lambda x: x @ W[:, 0, 0] + BIAS,
    "convolution": lambda x: tw.conv2d(x, W, BIAS),
    "reduction": lambda x: tw.sum(x * 0.125 + 1 / 128, 1),
}


def exact(function, *arrays):
    return tw.compile(function, device="reference")(*arrays)


@pytest.mark.parametrize("source", SOURCES)
def test_a_large_term_rounds(device, source):
    before, vector = SOURCES[source], np.full(8, WHOLE)

    def rounded(x, k, same):
        constants = [(before(x * 2.0**n) + c) - c for n, c in enumerate((WHOLE, vector))]
        return *constants, (before(x * 4) + k) - k, (k + before(x * 8)) + -same

    results = tw.compile(rounded, device=device)(X, WHOLE, vector)
    for n, got in enumerate(results):
        np.testing.assert_array_equal(got, np.rint(exact(before, X * 2**n)))


def test_a_small_term_rounds_smaller_numbers(device):
    unit = np.float32(2.0**-20)
    k = WHOLE * unit

    def rounded(x):
        return ((tw.conv2d(x, W * unit, BIAS * unit) + k) * 2 - 2 * k) / (2 * unit)

    want = np.rint(exact(SOURCES["convolution"], X))
    np.testing.assert_array_equal(tw.compile(rounded, device=device)(X), want)


def test_what_a_sum_loses_and_the_halves_of_a_product(device):
    a, b = RANDOM.standard_normal((2, 64), "float32") * np.float32([[1e4], [1]])

    def lost(a, b):
        return b - ((a + b) - a)

    def upper_half(a, b):
        scaled = a * 4097
        return scaled - (scaled - a)

    for function in (lost, upper_half):
        np.testing.assert_array_equal(tw.compile(function, device=device)(a, b), function(a, b))


def test_scores_are_rounded_before_a_softmax(device):
    def attend(x):
        scores = ((x * 0.125) @ x.transpose(0, 1, 3, 2) + WHOLE) - WHOLE
        return tw.softmax(scores) @ x

    assert_close(tw.compile(attend, device=device)(X), exact(attend, X), "float32")


@pytest.mark.parametrize("size", [1e30, 1e-30])
def test_a_scale_is_not_folded_into_weights_that_cannot_hold_it(device, size):
    def scaled(x):
        return tw.conv2d(x, W * np.float32(size)) * size**0.5

    x = X / np.float32(size)
    np.testing.assert_allclose(
        tw.compile(scaled, device=device)(x), exact(scaled, x), 1e-5, 1e-5 * size**0.5
    )


def test_batch_norm_far_from_zero(device):
    mean, x = np.full(8, 1e6, "float32"), X + np.float32(1e6)
    statistics = BIAS + 1, BIAS, mean, BIAS + 2
    want = X / np.sqrt(BIAS.astype("float64") + 2 + 1e-5) * (BIAS + 1) + BIAS
    assert_close(tw.batch_normalization(tw.tensor(x, device=device), *statistics), want, "float32")
    model, _ = one_node("BatchNormalization", x.reshape(16, 8), *statistics)
    got = tw.load(model.SerializeToString(), device=device)(x.reshape(16, 8))
    assert_close(got, want.reshape(16, 8), "float32")


def test_an_ordinary_epilogue_has_one_bias_and_no_barrier(device, sources):
    def block(x):
        normal = tw.batch_normalization(tw.conv2d(x, W, BIAS), BIAS + 1, BIAS, BIAS * 3, BIAS + 2)
        total = normal + x
        return total * tw.clip(total + 3, 0, 6)

    assert_close(tw.compile(block, device=device)(X), exact(block, X), "float32")
    (source,) = sources
    assert not re.search(r"opaque\d*\(", source)
