"""Sums, products and means of integers, beyond 32 bits and at the edge of them."""

import math
from fractions import Fraction

import numpy as np
import onnx.parser
import pytest
from support.candidates import Case, covering
from support.environment import open_device
from support.operators import (
    assert_close,
    assert_equal,
    assert_within_one_step,
    patches,
    random_array,
    together,
)

import tilework as tw
from tilework.graph.build import totals

INTEGERS = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64"]


def on_reference(x, quant=None):
    return tw.tensor(x, device="reference", quant=quant)


def ends(dtype):
    return (False, True) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("length", [0, 1, 2, 3, 4, 5, 33, 32_768, 32_769, 33_026, 65_536, 131_073])
def test_the_furthest_values_give_numpys_totals(dtype, length):
    x = np.array(ends(dtype), dtype)[:, None].repeat(length, 1)
    wide, given = x.astype("int64"), on_reference(x)
    assert_equal(tw.sum(given, 1), wide.sum(1))
    assert_equal(tw.prod(given, 1), wide.prod(1))
    assert_equal(tw.sum_square(given, 1), (wide * wide).sum(1))
    assert_equal(tw.cumsum(given, 1), wide.cumsum(1))
    assert_equal(tw.cumprod(given, 1), wide.cumprod(1))
    assert_close(tw.mean(given, 1), x[:, 0] if length else [np.nan] * 2)


def test_the_range_of_a_wrapped_term_is_that_of_its_type():
    def terms(x):
        return (x.astype("int16") * 200 - 7).astype("uint16"), x.astype("int32") * -(2**23) - x

    x = np.full(70_000, 255, "uint8")
    sums = together("reference", lambda x: [tw.sum(term) for term in terms(x)], x)
    for got, term in zip(sums, terms(x), strict=True):
        assert_equal(got, term.sum(dtype="int64"))


@pytest.mark.parametrize("dtype", ["int32", "uint8", "int64", "float32"])
@pytest.mark.parametrize("name", ["sum", "prod", "cumsum", "cumprod"])
def test_a_dtype_is_that_of_the_terms_and_the_result(name, dtype):
    x = random_array(np.random.default_rng(0), (5, 3), "uint32")
    got, want = getattr(tw, name)(on_reference(x), 1, dtype=dtype), getattr(np, name)(x, 1, dtype)
    (assert_close if dtype == "float32" else assert_equal)(got, want)


def test_codes_take_no_dtype():
    with pytest.raises(tw.InputError, match="dtype"):
        tw.sum(on_reference(np.int8([1]), tw.Quant(1.0)), dtype="int32")


@pytest.mark.parametrize(
    "profile",
    ["gles minimum", *(pytest.param(x, marks=pytest.mark.slow) for x in ("processor", "desktop"))],
)
@pytest.mark.parametrize(("shape", "axis"), [((1_000_003,), 0), ((3, 98_304), 1), ((70_001, 4), 0)])
def test_no_schedule_lets_a_part_wrap(profile, shape, axis):
    case = Case(open_device(profile), lambda x: totals.exact_sum(x, axis), (shape, "uint16"))
    case.arrays[0] |= 0xFFFE
    choices = case.family.choices()
    fewest = min(choices, key=lambda choice: choice.splits)
    case.check([fewest, *covering(choices, np.random.default_rng(0), 1)])


def test_sums_of_bytes_are_computed_in_32_bits(device):
    def kernels(x, **options):
        model = tw.compile(lambda x: tw.sum(x, 1, **options), device=device)
        return [step.kernel for step in model.profile({"x": x})]

    x = np.full((64, 256), 255, "uint8")
    assert kernels(x) == kernels(x, dtype="int32")


def test_a_transposed_sum_keeps_its_width(device):
    x = np.full((70_000, 4), -(2**15), "int16")
    assert_equal(*together(device, lambda x: tw.sum(x.T, 1) - 1, x), x.sum(0) - 1)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_mean_does_not_lose_what_is_left_after_cancelling(device, dtype):
    x = np.array([*ends(dtype), *ends(dtype)], dtype)
    assert_close(tw.mean(tw.tensor(x, device=device)), -0.5)


def reduction_model(operator, x):
    text = f"""<ir_version: 9, opset_import: ["": 18]>
    g ({x.dtype}[N, M] x) => ({x.dtype}[N] y) <int64[1] axes = {{1}}> {{
        y = {operator}<keepdims=0>(x, axes)
    }}"""
    return onnx.parser.parse_model(text).SerializeToString()


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64"])
def test_the_mean_in_a_file_is_exact(device, dtype):
    x = random_array(np.random.default_rng(1), (200, 7), dtype)
    x[:2], x[2], x[3] = np.array(ends(dtype))[:, None], [1, 0, 0, 0, 0, 0, 0], x[3, 0]
    x[4] = -x[2]
    want = [math.trunc(Fraction(sum(row), 7)) for row in x.tolist()]
    assert_equal(tw.load(reduction_model("ReduceMean", x), device=device)(x), want, dtype)


def test_the_norm_in_a_file_is_rounded_down_exactly(device):
    sides = 2 ** np.arange(37)[:, None] + 1
    x = np.concatenate([sides * [3, -4], sides * [3, 4] - [0, 1], [[0, 0], [1, 1], [0, -1]]])
    want = [math.isqrt(a * a + b * b) for a, b in x.tolist()]
    assert_equal(tw.load(reduction_model("ReduceL2", x), device=device)(x), want)


@pytest.mark.parametrize("dtype", ["int16", "uint16", "int32", "uint32", "int64"])
def test_reductions_of_wide_codes(dtype):
    lowest, highest = ends(dtype)
    codes, scale = np.full(70_000, highest // 2 + 9, dtype), 2 / highest
    quant = tw.Quant(scale, max(lowest, -(2**20)))
    real = (float(codes[0]) - quant.zero_point) * scale
    for operator, want in [(tw.sum, 7e4 * real), (tw.mean, real), (tw.sum_square, 7e4 * real**2)]:
        out_quant = tw.Quant(want / 1000)
        got = operator(on_reference(codes, quant), out_quant=out_quant)
        assert_within_one_step(got, want, out_quant, dtype)


def test_codes_of_uint32_reach_the_top_bit():
    codes, quant = np.uint32([0, 2**31, 2**32 - 256]), tw.Quant(0.5, 2**31)
    real = tw.dequantize(on_reference(codes, quant))
    assert_close(real, (codes - 2.0**31) / 2)
    assert_equal(tw.mean(on_reference(codes[2:], quant)), codes[2])


def test_an_average_pool_of_codes_over_a_huge_window(device):
    codes = np.broadcast_to(np.int16([32_767, -32_768, 5, 20_000]), (1, 260, 260, 4))
    x = tw.tensor(codes, device=device, quant=tw.Quant(0.1, -30_000))
    assert_equal(tw.average_pool(x, 260), codes[:, :1, :1])


def near_the_ends(shape, seed):
    return np.random.default_rng(seed).integers(200, 256, shape).astype("uint8")


@pytest.mark.parametrize(
    "place", ["reference", *(pytest.param(x, marks=pytest.mark.slow) for x in ("opencl", "gles"))]
)
def test_a_deep_quantized_layer(place):
    x, weights = near_the_ends((2, 60_003), 0), near_the_ends((4, 60_003), 1)
    weights[1] //= 8
    quant, out_quant, bias = tw.Quant(0.01, 3), tw.Quant(1300.0, 2), np.int32([0, 0, -(2**30), 7])
    given = [tw.tensor(codes, device=place, quant=quant) for codes in (x, weights)]
    real = ((x - 3.0) @ (weights - 3.0).T + bias) * 1e-4
    got = tw.fully_connected(*given, bias, out_quant=out_quant)
    assert_within_one_step(got, real, out_quant, "uint8")


@pytest.mark.parametrize(("kernel", "depth"), [((3, 3), 9001), ((301, 299), 1)])
def test_a_deep_quantized_convolution(kernel, depth):
    geometry = {"stride": (2, 1), "padding": ((1, 2), (0, 1)), "dilation": (2, 1)}
    x = near_the_ends((1, 2 * kernel[0], kernel[1] + 1, 2 * depth), 0)
    weights, quant = near_the_ends((2, *kernel, depth), 1), tw.Quant(0.01, 3)
    cells = patches(x - 3.0, kernel, **geometry)
    grouped = cells.reshape(*cells.shape[:-1], 2, depth)
    real = np.einsum("nhwyxgc,gyxc->nhwg", grouped, weights - 3.0) * 1e-4
    out_quant = tw.Quant(real.max() / 250)
    given = [on_reference(codes, quant) for codes in (x, weights)]
    got = tw.conv2d(*given, groups=2, out_quant=out_quant, **geometry)
    assert_within_one_step(got, real, out_quant, "uint8")
