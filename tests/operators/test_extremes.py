"""No axes, no elements and very long rows, for the operators whose other tests draw neither."""

import numpy as np
import pytest
from support.operators import assert_equal, assert_matches, together

import tilework as tw

QUANT = tw.Quant(0.5, 3)


def test_powers_of_special_values(device):
    values = np.float32([0, -0.0, 1, -1, 0.5, -0.5, 2, -2, 3, -3, -2e38, np.inf, -np.inf, np.nan])
    x, y = np.meshgrid(values, values)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose((tw.tensor(x, device=device) ** y).numpy(), x**y, 1e-4, 1e-37)


def test_products_of_nothing(device):
    def codes(*shape):
        return tw.tensor(np.ones(shape, "int8"), device=device, quant=QUANT)

    def floats(*shape):
        return tw.tensor(np.ones(shape, "float32"), device=device)

    bias, zero_code = np.float32([1, 2]), np.int8(QUANT.zero_point)
    for got, shape, value in [
        (tw.matmul_integer(codes(2, 0), codes(0, 3), 1, 2), (2, 3), np.int32(0)),
        (tw.matmul_integer(codes(0, 2), codes(2, 3), 1, 2), (0, 3), np.int32(0)),
        (tw.matmul_integer(codes(5), codes(5), 2, 4), (), np.int32(15)),
        (tw.matmul(codes(2, 0), codes(0, 3), out_quant=QUANT), (2, 3), zero_code),
        (tw.fully_connected(floats(3, 0), floats(2, 0), bias), (3, 2), bias),
        (tw.fully_connected(floats(0, 2, 3), floats(2, 6), bias), (0, 2), bias),
        (tw.conv2d(floats(1, 3, 3, 0), floats(2, 3, 3, 0), bias), (1, 1, 1, 2), bias),
        (tw.conv2d(codes(0, 4, 4, 3), codes(2, 3, 3, 3), out_quant=QUANT), (0, 2, 2, 2), zero_code),
        (tw.im2col(floats(0, 4, 4, 3), 3), (0, 4, 27), np.float32(0)),
        (tw.im2col(codes(1, 0, 0, 1), 2, padding=1), (1, 1, 4), zero_code),
        (tw.requantize(tw.full((), 100, "int32", device=device), 2**30, 1), (), np.int8(25)),
        (tw.requantize(tw.full((0, 2), 1, "int32", device=device), 1, 1), (0, 2), np.int8(0)),
    ]:
        assert_equal(got, np.broadcast_to(value, shape))


@pytest.mark.parametrize(
    ("length", "dtype"),
    [
        (70_001, "int8"),
        *(pytest.param(70_001, t, marks=pytest.mark.slow) for t in ("float16", "int16", "int32")),
        *(pytest.param(20_000_003, t, marks=pytest.mark.slow) for t in ("float32", "uint8")),
    ],
)
def test_every_reduction_of_a_long_row(device, length, dtype):
    x = np.ones((1, length), dtype)
    x[0, [5, length // 2, -1]] = 3, 2, 3
    x = x * x.dtype.type(1 if dtype != "int8" else -1)
    operators = tw.sum, tw.prod, tw.sum_square, tw.min, tw.max, tw.argmin, tw.argmax
    got = together(device, lambda x: [operator(x, 1) for operator in operators], x)
    wide, total = x.astype(np.float64), dtype if x.dtype.kind == "f" else "int64"
    want = wide.sum(1), wide.prod(1), (wide**2).sum(1), x.min(1), x.max(1), x.argmin(1), x.argmax(1)
    for results in zip(got, want, [total] * 3 + [dtype] * 2 + ["int64"] * 2, strict=True):
        assert_matches(*results)


def test_the_index_of_a_quantized_extreme(device):
    x = tw.tensor(np.int8([[3, -128, 127, 127, -128]]), device=device, quant=QUANT)
    highest, lowest = together(device, lambda x: (tw.argmax(x, 1), tw.argmin(x, 1)), x)
    assert (highest.item(), lowest.item(), highest.quant) == (2, 1, None)


def test_a_refusal_comes_before_any_launch(device, monkeypatch):
    x = tw.tensor(np.ones((2, 0), "float32"), device=device)
    monkeypatch.setattr(device, "launch", pytest.fail, raising=False)
    with pytest.raises(tw.InputError, match="axis"):
        tw.compile(lambda x: tw.max(x + tw.sum(x), 1), device=device)(x)


@pytest.mark.parametrize(
    ("length", "axis"), [(4096, 1), pytest.param(4096, 0, marks=pytest.mark.slow), (200_002, 1)]
)
def test_no_part_of_a_product_overflows(device, length, axis):
    """Whichever elements a lane, a sub-group or a split takes, their product is out of range."""
    alternating = np.resize(np.float32([2.0**100, 2.0**-100]), length)
    x = np.stack([alternating, np.sort(alternating), np.full(length, 1e30), alternating] * 2)
    x[:4, 7] *= -1.5, 3, 0, np.inf
    x[4:, -1] = np.nan, 2.0**-20, 1, 2.0**-124
    x = tw.tensor(np.moveaxis(x, 1, axis), device=device)
    want = np.float32([-1.5, 3, 0, np.inf, np.nan, 2.0**-120, np.inf, 2.0**-24])
    assert_equal(tw.prod(x, axis), want)


def test_no_part_of_a_running_product_overflows(device):
    x = np.full((2, 48), 1e4, "float32")
    x[0, 3] = 0
    x[1, :16], x[1, 32:] = 1e-2, 1e-4
    got = tw.cumprod(tw.tensor(x, device=device), 1).numpy()
    np.testing.assert_allclose(got, np.cumprod(x, 1, np.float64), 1e-5)


def test_the_border_of_an_int64_max_pool(device):
    x = np.int64([-(2**31), -7, -9, -8]).reshape(1, 1, 4, 1)
    got = tw.max_pool(tw.tensor(x, device=device), (1, 2), padding=((0, 0), (1, 1)))
    assert_equal(got.numpy().ravel(), np.int64([-(2**31), -7, -7, -8, -8]))
